"""`FullySharded`: each worker holds a part of the weights, the gradients and the optimizer's state."""
