"""Ways to turn the workers' gradients into one update, behind the protocol in `base`."""
