"""Start, watch, signal and end processes."""
