"""Upload what a script puts into a remote run's local copy after `fit`: at `close`, and when the script ends."""

import atexit
import os
import shutil
from contextlib import suppress
from pathlib import Path

from turret.checkpoint import files, lease, lock
from turret.checkpoint.places import Url
from turret.errors import CheckpointError, TurretError, listed, logger
from turret.integrations.object_storage.staging import Staging
from turret.integrations.object_storage.store import Store

# The local copies whose last `fit` in this process has uploaded everything. They outlive their trainers, since a script
# may keep only the path.
_watched: dict[Path, Url] = {}


def watch(run: Path, url: Url) -> None:
    _watched[run] = url


def forget(run: Path) -> None:
    _watched.pop(run, None)


def upload(run: Path) -> None:
    """Upload the files in `run` that are new or changed. If there are none, the storage is not contacted."""
    if run not in _watched or not (unsent := Staging(run).unsent_files()):
        return
    url = _watched[run]
    try:
        # A `fit` that holds the copy uploads them itself.
        with suppress(lease.InUseError), lock.held(run), Store(url) as store, files.writing(run):
            staging = Staging(run)

            def check() -> None:
                if lease.last_token(store) not in staging.tokens:
                    raise lease.LostError("Since `fit`, that run has been deleted, or has gone on elsewhere.")

            store.before_retry = check
            staging.send_files(store.put, check)
            shutil.rmtree(staging.transit, ignore_errors=True)
    except CheckpointError as error:
        raise CheckpointError(
            f"Could not upload {listed(unsent)} to {url}. {error} Nothing is lost yet: copy the files from {run}."
        ) from error


def _upload_all() -> None:
    for run in list(_watched):
        try:
            upload(run)
        except TurretError as error:
            logger.error("%s", error)


atexit.register(_upload_all)
os.register_at_fork(after_in_child=_watched.clear)
