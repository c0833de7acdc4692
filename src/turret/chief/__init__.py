"""What only the chief does: check arguments, command the workers, run callbacks, save and resume."""
