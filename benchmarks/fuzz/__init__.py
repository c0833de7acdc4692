"""A differential fuzzer: a disturbed run on any devices must have the bits of an undisturbed one on one."""
