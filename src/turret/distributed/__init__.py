"""Devices, processes and the ways that they talk: the only code that starts processes."""
