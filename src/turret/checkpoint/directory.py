"""A run directory as a trainer uses it: locked, and written by a background thread."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from turret.checkpoint import checkpoints, files, lock, log, retention, settings
from turret.checkpoint.checkpoints import Saved
from turret.checkpoint.history import History
from turret.errors import CheckpointError, logger

_FLUSH_SECONDS = 1.0


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.place: Path | str = path  # the path or URL that the user gave
        self._log = log.Log(path / log.NAME)
        self._left: object = None  # what the directory held when this trainer last let go of it
        self._saving: Future[None] | None = None
        self._error: Exception | None = None
        self._best: int | None = None  # the best checkpoint that has reached the disk
        self._record = retention.Record([], {})
        self._flushed = 0.0
        self.untouched = False  # whether nobody else has written here since `let_go`

    @contextmanager
    def held(self) -> Iterator[None]:
        """Lock the directory. On leaving, wait for all writes."""
        if checkpoints.is_checkpoint(self.path):
            raise CheckpointError(
                f"`run_dir` is {self.path}, which is one checkpoint. To resume, pass the run's own directory; to start "
                "from these weights, use callbacks.Restore."
            )
        with files.writing(self.path):
            (self.path / checkpoints.FOLDER).mkdir(parents=True, exist_ok=True)
        with lock.held(self.path) as self._check_held:
            with files.writing(self.path):
                checkpoints.tidy(self.path)
            checkpoints.dry_run(self.path)
            self._error = None
            with self._kept_in_step(), ThreadPoolExecutor(1, "turret-writer") as self._writer:
                self.untouched = self._left == self._contents() and self._log.path.exists()
                yield

    def _kept_in_step(self) -> AbstractContextManager[None]:
        """Keep this directory in sync with the remote run that it is a copy of. A local run has none."""
        return nullcontext()

    def _steps(self) -> list[int]:
        return list(checkpoints.listing(self.path))

    def _contents(self) -> object:
        return self._steps(), self._log.size()

    def newest(self) -> Saved | None:
        self.wait()
        return checkpoints.newest_intact(self.path)

    def rewind(self, saved: Saved | None) -> History:
        """Make the directory end at `saved`, or at the start, and return the history up to there."""
        step = saved.step if saved else 0
        self._check_held()
        with files.writing(self.path):
            checkpoints.set_aside(self.path, step)
            if not saved and self._log.size() > 0:
                spare = self._log.path.rename(files.damaged_name(self._log.path))
                logger.warning(
                    "%s has no checkpoint, so the run starts afresh. Its old log is now %s.", self.path, spare
                )
        self._best = saved.state["best"] if saved else None
        self._record = retention.recorded(saved.state) if saved else retention.Record([], {})
        history = self._log.rewind(step, saved.state["log"] if saved else None)
        if saved:
            history.append(step, log.from_json(saved.state["metrics"]))
        self.flush(history)
        return history

    def adopt(self, history: History) -> None:
        """Write the whole log afresh, for a trainer that has more than the directory does."""
        self._log.rewind(0, None)
        rows: dict[int, dict[str, float]] = {}
        for name in history:
            for step, value in zip(history.steps(name), history[name], strict=True):
                rows.setdefault(step, {})[name] = value
        for step in sorted(rows.keys() - {history.last_step}):
            self._log.close_step(step, rows[step])

    def newest_step(self) -> int | None:
        return max(self._steps(), default=None)

    def write_settings(self, values: dict[str, Any]) -> None:
        self._check_held()
        settings.write(self.path, values)

    def close_step(self, history: History) -> None:
        """Call just before the next step joins `history`."""
        if history.last_step:
            self._log.close_step(history.last_step, history.latest)

    def keep_up(self, history: History) -> None:
        """Flush the log if the last flush was more than `_FLUSH_SECONDS` ago."""
        if not self.failed and time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush(history)

    def flush(self, history: History) -> None:
        self._flushed = time.monotonic()
        self._submit(self._log.flush(history.last_step, history.latest)[0])

    def await_save(self) -> None:
        """Wait for the current save, so that only one copy of the model is ever waiting to be written."""
        if self._saving:
            self._saving.result()
        self.raise_failure()

    def drafting(self, step: int) -> AbstractContextManager[Path]:
        """Give the folder of the coming `save`, for tensors that are written at once. Call `await_save` first."""
        self._check_held()
        return checkpoints.drafting(self.path, step)

    def save(
        self,
        history: History,
        state: dict[str, Any],
        write_tensors: Callable[[Path], object],
        policy: retention.Policy,
    ) -> None:
        """Write a checkpoint of the latest step in the background, and then prune."""
        step, metrics = history.last_step, log.as_json(history.latest)
        write_log, mark = self._log.flush(step, history.latest)

        def write() -> None:
            write_log()
            with files.writing(self._log.path):
                files.sync(self._log.path)
            # If the save of the best step failed, the best one before it has to stay.
            best = policy.best if policy.best in {step, *self._steps()} else None
            record = self._record.after(step, policy._replace(best=best))
            if best is None and self._best in self._steps():
                best = self._best
            head = {"step": step, "best": best, "retention": record.as_json(), "metrics": metrics, "log": mark}
            checkpoints.publish(self.path, head | state, write_tensors)
            self._best, self._record = best, record
            self._check_held()
            self._prune()

        self._saving = self._submit(write)

    def _prune(self) -> None:
        checkpoints.prune(self.path, self._record)

    def _submit(self, write: Callable[[], None]) -> Future[None]:
        def guarded() -> None:
            try:
                self._check_held()
                write()
            except Exception as error:
                self._error = self._error or error

        return self._writer.submit(guarded)

    @property
    def failed(self) -> bool:
        return self._error is not None

    def raise_failure(self) -> None:
        """Raise if a write in the background has failed."""
        if self._error:
            raise self._error

    def wait(self) -> None:
        """Wait for all writes, and raise if one has failed."""
        self._writer.submit(lambda: None).result()
        self.raise_failure()

    def let_go(self, history: History) -> None:
        """Write what is left, and remember what the directory holds."""
        self.flush(history)
        self._writer.submit(lambda: None).result()
        self._left = self._contents()

    def close(self) -> None:
        """Upload what the script has written here since `fit`. A local run has nothing to upload."""
