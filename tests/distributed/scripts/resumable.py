"""The same script for every launcher. Each rank saves its outcome. While the file `hold` exists, step 6 waits."""

import os
import sys
import time
from pathlib import Path

import torch

import turret
from tests.distributed import jobs
from turret.callbacks import Checkpoint


def hold(trainer):
    while Path("hold").exists() and not trainer._workers.group.signal:
        print("holding", flush=True)
        time.sleep(0.2)


for strategy in sys.argv[1:]:
    announce = turret.on("train_start", lambda trainer: print(f"starting after step {trainer.step}", flush=True))
    callbacks = [announce, Checkpoint(minutes=60), turret.at([6], hold)]
    with jobs.exact(strategy=strategy, run_dir=strategy, callbacks=callbacks) as run:
        run.fit(jobs.STEPS)
        torch.save(jobs.outcome(run), f"{strategy}-{os.environ.get('RANK') or os.environ['SLURM_PROCID']}.pt")
