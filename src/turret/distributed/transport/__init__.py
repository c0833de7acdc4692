"""Carry messages, objects and tensors between workers."""
