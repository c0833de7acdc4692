"""Save a trainer to a checkpoint, resume it from one, or branch off from another run's."""
