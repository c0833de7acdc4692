"""Where a branch begins."""

from pathlib import Path
from typing import NamedTuple

from turret.errors import CheckpointError, TurretError
from turret.runs import checkpoints, weights
from turret.runs.checkpoints import Saved


class Origin(NamedTuple):
    path: Path  # of a run, or of one checkpoint
    step: int | None

    def __str__(self) -> str:
        return f"{self.path}" + ("" if self.step is None else f" at step {self.step}")

    def check_apart(self, run_dir: Path | None) -> None:
        path = self.path.resolve()
        run = path.parent.parent if path.parent.name == checkpoints.FOLDER else path
        if run_dir and run_dir.resolve() == run:
            raise TurretError(f"A Branch leaves {self.path} as it is, so it needs another `run_dir`.")

    def find(self) -> Saved:
        kept = checkpoints.listing(self.path)
        if self.step is None or not kept:
            saved = weights.find(self.path)
            if self.step in (None, saved.step):
                return saved
            kept = {saved.step: saved.path}
        if self.step not in kept:
            steps = ", ".join(map(str, list(kept)[-40:]))
            raise CheckpointError(f"{self.path} has no checkpoint of step {self.step}. Branch from one of: {steps}.")
        return checkpoints.verify(kept[self.step])
