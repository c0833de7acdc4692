"""Checks that a run's result does not depend on its devices, and warnings about common mistakes."""
