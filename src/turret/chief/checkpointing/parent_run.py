"""Find the checkpoint of another run at which a branch begins."""

import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import NamedTuple

from turret.checkpoint import checkpoints, weights
from turret.checkpoint.checkpoints import Saved
from turret.checkpoint.places import Url
from turret.errors import CheckpointError, TurretError
from turret.integrations.object_storage.downloads import RemoteRun


class ParentRun(NamedTuple):
    path: Path | Url  # of a run, or of one checkpoint
    step: int | None

    def __str__(self) -> str:
        return f"{self.path}" + ("" if self.step is None else f" at step {self.step}")

    def check_apart(self, run_dir: Path | str | None) -> None:
        places = (each.identity if isinstance(each, Url) else each for each in (self.path, run_dir))
        path, own = (str(each.resolve() if isinstance(each, Path) else each) for each in places)
        if run_dir and own == re.sub(rf"/{checkpoints.FOLDER}/[^/]+$", "", path):
            raise TurretError(f"A Branch leaves {self.path} as it is, so it needs another `run_dir`.")

    def find(self) -> Saved:
        """Return the checkpoint. For a URL, download the run's log too, to where a run directory has it."""
        if isinstance(self.path, Url):
            with RemoteRun(self.path) as run, weights.naming_older_ones():
                newest = partial(run.newest, or_older=False)
                saved = self._pick(run.steps(), lambda: weights.found_in(run.url, newest()), run.checkpoint)
                run.get_log()
            return saved
        kept = checkpoints.listing(self.path)
        found = partial(weights.find, self.path, files=checkpoints.TENSORS)
        return self._pick(kept, found, lambda step: checkpoints.verify(kept[step]))

    def _pick(self, kept: Collection[int], newest: Callable[[], Saved], of_step: Callable[[int], Saved]) -> Saved:
        if self.step is None or not kept:
            saved = newest()
            if self.step in (None, saved.step):
                return saved
            kept = [saved.step]
        if self.step is None or self.step not in kept:
            steps = ", ".join(map(str, list(kept)[-40:]))
            raise CheckpointError(f"{self.path} has no checkpoint of step {self.step}. Branch from one of: {steps}.")
        return of_step(self.step)
