"""How far a call of `fit` is to train."""

from typing import NamedTuple


class Limits(NamedTuple):
    """Both count from the start of the run."""

    steps: int | None
    epochs: int | None

    @property
    def only_load(self) -> bool:
        """Whether the call asks for no training at all, as `fit(steps=0)` does to load a checkpoint."""
        return 0 in self

    def are_reached(self, step: int, epochs: int) -> bool:
        return (self.steps is not None and step >= self.steps) or (self.epochs is not None and epochs >= self.epochs)
