"""A run directory at a URL, as a trainer uses it: a local copy, which is uploaded in the background."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

from turret.checkpoint import checkpoints, files
from turret.checkpoint.checkpoints import FOLDER, DamagedError, Saved
from turret.checkpoint.directory import RunDirectory
from turret.checkpoint.history import History
from turret.checkpoint.lease import LostError
from turret.checkpoint.places import Url
from turret.errors import CheckpointError, logger
from turret.integrations.object_storage import cache, exports, operations
from turret.integrations.object_storage.downloads import RemoteRun
from turret.integrations.object_storage.mirror import Mirror
from turret.integrations.object_storage.store import StorageError, Store
from turret.integrations.object_storage.uploader import Uploader


def _is_urgent(error: BaseException | None) -> bool:
    """Whether a repeated signal has asked to stop at once."""
    return isinstance(error, KeyboardInterrupt) or (
        isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM
    )


class MirroredDirectory(RunDirectory):
    """A run directory at a URL. Of the uploaded checkpoints, the local copy keeps only the newest and the best."""

    def __init__(self, url: Url) -> None:
        operations.check(url)
        super().__init__(cache.copy_of(url))
        self.place = self._url = url
        self._is_open = False

    @contextmanager
    def held(self) -> Iterator[None]:
        with files.writing(self.path, "Set TURRET_CACHE to a directory that you can write to"):
            (self.path / FOLDER).mkdir(parents=True, exist_ok=True)
        with super().held():
            yield

    @contextmanager
    def _kept_in_step(self) -> Iterator[None]:
        exports.forget(self.path)
        with Store(self._url) as store:
            mirror = self._mirror = Mirror(store, self.path)
            try:
                with files.writing(self.path):
                    mirror.open(self._fail)
                with self._uploading(store):
                    yield
            finally:
                mirror.lease.fall_silent()

    @contextmanager
    def _uploading(self, store: Store) -> Iterator[None]:
        self._uploader, self._is_open, store.persists = Uploader(self._mirror, self._fail), True, True
        raised: BaseException | None = None
        is_uploaded = False
        try:
            yield
        except BaseException as error:
            raised = error
            if isinstance(error, Exception) and not self.failed and self._mirror.staging.unsent_steps():
                logger.warning("Finishing the uploads to %s, after %s: %s", self._url, type(error).__name__, error)
            raise
        finally:
            self._is_open = False
            try:
                is_uploaded = not _is_urgent(raised) and self._uploader.catch_up(self._url)
            finally:
                self._uploader.stop()
                if not is_uploaded:
                    store.close()
                    if not isinstance(raised, StorageError | LostError):
                        logger.warning("Not all of this run has reached %s. The rest is in %s.", self._url, self.path)
                self._uploader.join()
            if is_uploaded:
                exports.watch(self.path, self._url)
                store.hurry()
                with suppress(CheckpointError):  # at worst the next writer waits a little
                    self._mirror.lease.release()
                    self._evict(self._best)

    def _fail(self, error: Exception) -> None:
        if isinstance(error, StorageError):
            error = StorageError(
                f"{error} Nothing that was saved is lost: what has not been uploaded is in {self.path}. Call fit or "
                "start the script again on this machine to upload it."
            )
        elif isinstance(error, LostError):
            error = LostError(f"{error} What it has not uploaded is in {self.path}.")
        self._error = self._error or error

    def _steps(self) -> list[int]:
        return sorted({*super()._steps(), *self._mirror.remote_checkpoints.steps()})

    def _contents(self) -> object:
        staging, step = self._mirror.staging, self.newest_step()
        return step, staging.marks().get(step or 0) or staging.heads[-1], self._log.size()

    def newest_step(self) -> int | None:
        return super().newest_step() if self._is_open else self._step_before_fit

    @cached_property
    def _step_before_fit(self) -> int | None:
        with suppress(StorageError), RemoteRun(self._url) as run:
            return max(run.steps(), default=None)
        return None

    def newest(self) -> Saved | None:
        super().wait()
        saved = checkpoints.first_intact(self._url, reversed(self._steps()), self._verified)
        if saved and saved.state["best"] in set(self._mirror.remote_checkpoints.steps()) - set(super()._steps()):
            self._fetch(saved.state["best"])
        return saved

    def _verified(self, step: int) -> Saved:
        """Verify a checkpoint, downloading it up to twice: only a second download shows that the URL's is damaged."""
        path = checkpoints.path_of(self.path, step)
        for _ in range(2 if step in self._mirror.remote_checkpoints.steps() else 0):
            with suppress(DamagedError):
                return checkpoints.verify(path)
            self._fetch(step)
        return checkpoints.verify(path, shown_as=f"{self._url}/{FOLDER}/{path.name}")

    def _fetch(self, step: int) -> None:
        with self._uploader.turn, files.writing(self.path):
            self._mirror.fetch(step)

    def rewind(self, saved: Saved | None) -> History:
        history, last = super().rewind(saved), saved.step if saved else 0
        if max(self._mirror.remote_checkpoints.steps(), default=0) > last:
            with self._uploader.turn, files.writing(self.path):
                self._mirror.remove_after(last)
        return history

    def write_settings(self, values: dict[str, object]) -> None:
        super().write_settings(values)
        self._uploader.wake()

    def _prune(self) -> None:
        for step in self._record.surplus(self._steps()):
            with files.writing(self.path):
                self._mirror.staging.drop_step(step)
        self._evict(self._best)
        self._mirror.record = self._record
        self._uploader.wake()

    def _evict(self, best: int | None) -> None:
        staging = self._mirror.staging
        with files.writing(self.path):
            for step in set(list(staging.marks())[:-1]) - {best, *staging.unsent_steps()}:
                staging.drop_step(step)

    def wait(self) -> None:
        super().wait()
        self._uploader.catch_up(self._url)
        self.raise_failure()

    def close(self) -> None:
        exports.upload(self.path)
