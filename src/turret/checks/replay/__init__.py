"""Run a tower again on another worker. Another result means that it depends on the devices, or that one is faulty."""
