"""Rerun a tower on another worker. A different result means that it depends on the devices, or a device is faulty."""
