"""A run at the URL in the first argument. After each save it waits, if it can, until that is uploaded."""

import sys

import turret
from tests.remote.storage import training
from turret.checkpoint import lease

lease.BEAT_SECONDS = 0.3


def await_uploads(run):
    run._run.storage.directory.wait()


announce = turret.on("train_start", lambda run: print(f"starting after step {run.step}", flush=True))
with training(sys.argv[1], announce, turret.every(1, await_uploads), devices=int(sys.argv[2])) as run:
    run.fit(8)
