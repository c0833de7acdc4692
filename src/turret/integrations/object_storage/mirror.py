"""Keep a run at a URL and its local copy in sync. The URL is authoritative; the copy adds only pending uploads."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from turret.checkpoint import checkpoints, files, lease, log
from turret.checkpoint.checkpoints import FOLDER, STATE, DamagedError
from turret.checkpoint.retention import Record
from turret.errors import CheckpointError, logger
from turret.integrations.object_storage import remote_checkpoints
from turret.integrations.object_storage.remote_checkpoints import RemoteCheckpoints
from turret.integrations.object_storage.staging import Staging, is_plain
from turret.integrations.object_storage.store import Store


def _best_in(state: bytes | None) -> int | None:
    return json.loads(state)["best"] if state else None


class Mirror:
    """Syncs a run's URL and its local copy for one `fit`. One thread at a time may use it."""

    def __init__(self, store: Store, run: Path) -> None:
        self._store = store
        self.lease = lease.Lease(store, Store(store.url, quiet=True))
        self.staging = Staging(run)
        self.remote_checkpoints = RemoteCheckpoints(store, ())
        self.record = Record([], {})  # which checkpoints stay: all, until a save has said otherwise

    def open(self, on_loss: Callable[[Exception], None]) -> None:
        """Take the URL's lease, and make the copy agree with the URL. Checkpoints are fetched when they are needed."""
        store, staging = self._store, self.staging
        if store.is_file(STATE) or store.is_file(""):
            raise CheckpointError(
                f"`run_dir` is {store.url}, which is one checkpoint or a file. To resume, pass the run's own URL; to "
                "start from these weights, use callbacks.Restore."
            )
        last = lease.await_vacancy(store, dead=staging.tokens)  # we hold the local lock, so those writers are dead
        was_used, was_last = bool(staging.tokens), last in staging.tokens
        if last and was_last:  # the ledger comes first, so that it is right wherever this process is killed
            staging.tokens = [last, self.lease.token]
            staging.record()
        self.lease.take(on_loss)
        store.before_retry = self.lease.check
        sizes = store.sizes()
        self.remote_checkpoints = RemoteCheckpoints(store, sizes, self.lease.check)
        head = self._head()
        if not (was_last and head in staging.heads):
            self._start_over(was_used or bool(sizes.keys() & staging.stamps().keys()))
        staging.tokens, staging.heads = [self.lease.token], [head]
        staging.record()
        self._pull(sizes)

    def _head(self) -> str | None:
        return self.remote_checkpoints.mark(max(self.remote_checkpoints.steps(), default=None))

    def _start_over(self, conflicts: bool) -> None:
        """Clear a copy that no longer matches the URL. Files that a script put in a new copy before `fit` may stay."""
        staging = self.staging
        if (conflicts or staging.marks() or (staging.run / log.NAME).exists()) and (aside := staging.clear()):
            logger.warning(
                "%s has been changed or deleted since this machine wrote to it, and the run goes on from what is "
                "there now. What this machine had not uploaded is in %s.",
                *(self._store.url, aside),
            )

    def _pull(self, sizes: dict[str, int]) -> None:
        staging, there = self.staging, set(self.remote_checkpoints.steps())
        for step in staging.marks().keys() - staging.unsent_steps() - there:
            staging.drop_step(step)  # someone has deleted it there
        staging.sent_steps = {step: mark for step, mark in staging.sent_steps.items() if step in there}
        for path in (checkpoints.path_of(staging.run, step) for step in staging.unsent_steps()):
            try:
                checkpoints.verify(path)
            except DamagedError as error:
                logger.warning("%s It is kept as %s.", error, path.rename(files.damaged_name(path)).name)
        stamps, unsent = staging.stamps(), set(staging.unsent_files())
        for name in stamps.keys() - unsent - sizes.keys():
            (staging.run / name).unlink()
        for name, size in sizes.items():
            is_here = name in unsent or (name in stamps and stamps[name][0] == size)
            if is_plain(name) and not name.startswith(f"{FOLDER}/step-") and not is_here:
                download = staging.fresh("file") / "download"
                if self._store.get(name, download):
                    staging.take_file(name, download)
        staging.record()

    def fetch(self, step: int) -> None:
        download = self.staging.fresh("download")
        self.remote_checkpoints.fetch(step, download)
        self.staging.take_step(step, download)

    def remove_after(self, last: int) -> None:
        """Delete the damaged checkpoints that a resume has passed over, once their copies are uploaded."""
        self._push_files()
        for step in reversed([step for step in self.remote_checkpoints.steps() if step > last]):
            self._expect(
                self.remote_checkpoints.mark(
                    max((other for other in self.remote_checkpoints.steps() if other < step), default=None)
                )
            )
            self.remote_checkpoints.remove(step)
            self.staging.sent_steps.pop(step, None)
            self._arrive()

    def _expect(self, head: str | None) -> None:
        self.staging.heads.append(head)
        self.staging.record()

    def _arrive(self) -> None:
        del self.staging.heads[:-1]
        self.staging.record()

    def push(self) -> bool:
        """Upload the plain files and the most urgent checkpoint, and prune. Returns whether any is left to upload."""
        staging = self.staging
        held = self._hold_most_urgent()
        self._push_files()  # a checkpoint needs the log and the events up to its step
        for step, folder in held.items():
            self._push_step(step, folder)
        self._prune()
        shutil.rmtree(staging.transit, ignore_errors=True)
        self.lease.check()
        return bool(staging.unsent_steps())

    def _hold_most_urgent(self) -> dict[int, Path]:
        """Hold the newest unsent checkpoint, after its best if unsent. Return them by step; {} if a save interferes."""
        staging, there = self.staging, self.remote_checkpoints.steps()
        unsent = staging.unsent_steps()
        if not unsent or not (newest := staging.hold_step(step := unsent[-1])):
            return {}
        best = _best_in((newest / STATE).read_bytes())
        if best is None or best == step or step < max(there, default=0) or (best in there and best not in unsent):
            return {step: newest}
        if held := staging.hold_step(best):
            return {best: held, step: newest}
        return {} if max(staging.marks()) > step else {step: newest}

    def _push_files(self) -> None:
        self.staging.send_files(self._store.put, self.lease.check)

    def _push_step(self, step: int, folder: Path) -> None:
        mark = remote_checkpoints.mark((folder / STATE).read_bytes())
        if step >= max(self.remote_checkpoints.steps(), default=0):
            self._expect(mark)
        if self.remote_checkpoints.mark(step) != mark:
            self.remote_checkpoints.add(step, folder)
        self.staging.sent_steps[step] = mark
        self._arrive()

    def _prune(self) -> None:
        self.remote_checkpoints.tidy()
        steps = self.remote_checkpoints.steps()
        if old := self.record.surplus(steps):
            bests = {_best_in(self.remote_checkpoints.state(steps[-1]))}
            for step, path in checkpoints.listing(self.staging.run).items():
                with suppress(FileNotFoundError, ValueError, KeyError):
                    if step > steps[-1]:
                        bests.add(_best_in((path / STATE).read_bytes()))
            for step in set(old) - bests:
                self.remote_checkpoints.remove(step)
