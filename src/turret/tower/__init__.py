"""What a tower function sees, and how it is called."""
