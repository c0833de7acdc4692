"""A trainer's run directory: decide whether to resume, and save."""

from pathlib import Path

from turret.chief.preparation import prepare
from turret.chief.saving import Saver, identity
from turret.chief.workers import Workers
from turret.errors import CheckpointError, logger
from turret.runs.checkpoints import Saved
from turret.runs.directory import RunDirectory
from turret.runs.tensors import copy_parts


class Storage:
    def __init__(self, path: Path, workers: Workers) -> None:
        self.directory = RunDirectory(path)
        self._workers = workers
        self._state = workers.state
        self._saver: Saver | None = None
        self._warned = False
        self._level = False  # whether the trainer and the directory tell of the same run

    def resume(self, towers_given: bool) -> None:
        """Go on from the newest checkpoint, unless this trainer has itself gone on from there."""
        workers, directory = self._workers, self.directory
        if self._level and directory.untouched and not workers.interrupted:
            return
        self._level = False
        saved = directory.newest()
        if saved and not towers_given:
            workers.job.towers = saved.state["identity"]["towers"]
        workers.summon()
        prepare(workers.job, self._state, workers.devices[0], workers.size, for_loading=saved is not None)
        self._saver = self._saver or Saver(workers)
        if saved:
            self._restore(self._saver, saved)
        elif self._state.step:
            directory.adopt(self._state.history)
        else:
            self._state.history = directory.rewind(None)
        self._level, directory.untouched, workers.interrupted = True, True, False

    def _restore(self, saver: Saver, saved: Saved) -> None:
        try:
            saver.restore(saved)
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise CheckpointError(f"{saved.path} does not fit this trainer: {type(error).__name__}: {error}") from error
        self._state.history = self.directory.rewind(saved)
        logger.info("Resumed from %s.", saved.path)

    def warn_if_not_resumed(self, method: str) -> None:
        if not self._saver and not self._warned and (step := self.directory.newest_step()):
            self._warned = True
            logger.warning(
                "%s uses the model as it is, not step %d of %s: only fit resumes. For that step, call fit(steps=0) or "
                "turret.load_weights first.",
                *(method, step, self.directory.path),
            )

    def rehearse(self) -> None:
        assert self._saver is not None
        self._saver.rehearse()

    def save(self, keep: int | None, best: int | None) -> None:
        """Copy the state, and leave the writing to the background."""
        assert self._saver is not None
        job = self._workers.job
        self.directory.await_save()
        with self._workers.all_gathered():
            trees, write = copy_parts(self._saver.capture())
        self.directory.save(
            self._state.history,
            {"identity": identity(job, self._state), "precision": job.precision} | trees,
            write,
            keep,
            best,
        )

    def let_go(self) -> None:
        if self._level:
            self.directory.let_go(self._state.history)
