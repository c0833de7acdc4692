"""One update and its parts, and evaluation."""
