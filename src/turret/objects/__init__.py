"""Look into the user's objects, find what has changed in them, and repeat or undo that."""
