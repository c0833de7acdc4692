"""The update, and the executor that makes one after another."""
