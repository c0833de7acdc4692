"""Two ranks that set each other's GPUs, as Ray may. Rank 1 dies while rank 0 is held up, as if by NCCL."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import turret
from tests.distributed import jobs
from tests.helpers import classify
from turret.distributed import launchers

RANK = int(sys.argv[1])
os.environ.update(RANK=str(RANK), WORLD_SIZE="2", MASTER_ADDR="unused", MASTER_PORT="0")
launchers._own_store = lambda _: dist.FileStore("store", 2)  # which needs no port
torch.cuda.set_device(1 - RANK)


def tower(model, x, y):
    context = turret.context()
    print(f"on {context.device}", flush=True)
    if context.step == 5:
        while not Path("held").exists():
            Path("held").touch() if RANK == 0 else time.sleep(0.05)
        if RANK:
            os.kill(os.getpid(), signal.SIGKILL)
        while not run._workers.group.collectives().has_aborted:
            time.sleep(0.05)
        print("aborted")
    return classify(model, x, y)


run = jobs.exact(tower, devices="auto", run_dir="run")
try:
    run.fit(jobs.STEPS)
except turret.WorkerError:
    print("WorkerError")
