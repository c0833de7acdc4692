"""Tensors that live in files, so that the system can page them out."""
