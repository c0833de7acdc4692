"""A trainer's run directory: decide whether to resume, and save."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from turret.callbacks.checkpoint import Checkpoint
from turret.checkpoint import shard_writing
from turret.checkpoint.directory import RunDirectory
from turret.checkpoint.places import Url
from turret.checkpoint.tensors import TensorsByFile, copies_of, write_parts
from turret.chief.checkpointing.branching import branch
from turret.chief.checkpointing.frozen import FrozenWeights
from turret.chief.checkpointing.parent_run import ParentRun
from turret.chief.checkpointing.resuming import refusal_of, resume
from turret.chief.checkpointing.saving import Saver, fitting, prepare_for
from turret.chief.limits import Limits
from turret.chief.workers import Workers
from turret.disk import scratch
from turret.errors import CheckpointError, logger
from turret.integrations.object_storage.directory import MirroredDirectory


class Storage:
    def __init__(self, place: Path | Url, workers: Workers) -> None:
        self.directory = MirroredDirectory(place) if isinstance(place, Url) else RunDirectory(place)
        self.frozen: FrozenWeights | None = None  # set if checkpoints are to leave out frozen weights
        self._workers = workers
        workers.local_run_dir = None if isinstance(place, Url) else place
        self._state = workers.state
        self._saver: Saver | None = None
        self._edited: str | None = None  # why a checkpoint that has only been loaded must not be trained on
        self._warned = False
        self._level = False  # whether the trainer and the directory hold the same run

    @property
    def has_begun(self) -> bool:
        return self._saver is not None

    def resume(self, towers_given: bool, parent_run: ParentRun | None, limits: Limits) -> bool:
        """Go on from the newest checkpoint, unless this trainer has itself gone on from there.

        If there is none, go on from the `parent_run` of a branch, and return True.
        """
        workers, directory = self._workers, self.directory
        is_edited_twice = self._begin_stage(limits)
        if self._level and directory.untouched and not (workers.interrupted or self._state.stale or is_edited_twice):
            if self._edited and not limits.only_load:
                raise CheckpointError(self._edited)
            return False
        self._level = False
        saved = directory.newest()
        foreign = parent_run.find() if parent_run and not saved and not self._state.step else None
        prepare_for(saved or foreign, workers, towers_given)
        self._saver = self._saver or Saver(workers, self.frozen)
        if foreign:
            branch(foreign, workers, self._saver)
        if saved:
            with fitting(saved):
                self._edited = resume(saved, workers, self._saver, limits) or self._edited
            self._state.history, self._state.stale = directory.rewind(saved), None
            logger.info("Resumed from %s.", saved.path)
        else:
            workers.check_whole()
            if self._state.step:
                directory.adopt(self._state.history)
            else:
                self._state.history = directory.rewind(None)
        self._level, directory.untouched, workers.interrupted = True, True, False
        return foreign is not None

    def _begin_stage(self, limits: Limits) -> bool:
        if self._saver is None:
            return False
        if edits := self._saver.stages.new_edits():
            if "edit" not in self._workers.job.allow:
                raise CheckpointError(refusal_of(self.directory.place, edits))
            self._saver.stages.accept_edits()
        return self._saver.stages.begin_fit(limits)

    def end_stage(self, limits: Limits) -> None:
        """Call it when a `fit` is about to return."""
        assert self._saver is not None
        self._saver.stages.end_fit(limits)

    def warn_if_not_resumed(self, method: str) -> None:
        if not self._saver and not self._warned and (step := self.directory.newest_step()):
            self._warned = True
            logger.warning(
                "%s uses the model as it is, not step %d of %s: only fit resumes. For that step, call fit(steps=0) or "
                "turret.load_weights first.",
                *(method, step, self.directory.place),
            )

    def dry_run(self) -> None:
        assert self._saver is not None
        self._saver.dry_run()

    def check_after_first_step(self) -> None:
        assert self._saver is not None
        self._saver.check_after_first_step()

    def save(self, keep: int | None, best: int | None) -> None:
        """Copy the state, or write it at once if it is too large for a copy, and leave the rest to the background."""
        assert self._saver is not None
        self._workers.sync()
        self._workers.check_graphs()
        self._state.check_sound()
        self.directory.await_save()
        with self._saver.captured() as (head, tensors):
            is_large = self._workers.job.strategy_in_use.shards_weights or scratch.folder_of_weights(self._state.model)
            finish = self._write_now(tensors) if is_large else self._copy(tensors)
        saving = next(callback for callback in self._state.callbacks if isinstance(callback, Checkpoint))
        self.directory.save(self._state.history, head, finish, saving.policy(keep, best))

    def _copy(self, tensors: TensorsByFile) -> Callable[[Path], object]:
        copies = copies_of(tensors)
        self._workers.check_intact()
        return partial(write_parts, copies)

    def _write_now(self, tensors: TensorsByFile) -> Callable[[Path], object]:
        """Write the tensors from where they are, and return what is left to do with the folder."""
        with self.directory.drafting(self._state.step) as draft:
            released = write_parts(tensors, draft)
            receipts = self._workers.write_shards(draft, released) if released else []
            self._workers.check_intact()
        return partial(shard_writing.check, receipts)

    def let_go(self) -> None:
        if self._level:
            self.directory.let_go(self._state.history)
