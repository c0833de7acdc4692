"""Checks that a run keeps Turret's promise, and warnings about common slips."""
