"""One of two ranks that have initialised a process group themselves, and that nothing supervises."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist

import turret
from tests.distributed import jobs
from tests.helpers import classify

rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
seen = {}


def leaving(model, x, y):
    if rank == 1 and turret.context().step >= 3:
        raise SystemExit
    return classify(model, x, y)


def lost(run):
    try:
        run.fit()
    except turret.WorkerError:
        return "lost"
    except SystemExit:
        return "left"


for strategy in jobs.SYNCHRONOUS:
    run = jobs.exact(strategy=strategy)
    run.fit(jobs.STEPS)
    seen[strategy] = jobs.outcome(run)
    seen[f"{strategy}, left"] = lost(jobs.exact(leaving, strategy=strategy))
    dist.barrier()  # rank 1 lives on, so rank 0 had to notice that it left
seen["async, left"] = lost(jobs.exact(leaving, strategy="async", exact=False))

total = torch.tensor(rank + 1)
dist.all_reduce(total)
seen["sum"] = int(total)
torch.save(seen, f"rank-{rank}.pt")

times = []
tower = jobs.signalling(signal.SIGKILL, 3, None if rank else os.getpid())
print(lost(jobs.exact(tower, callbacks=[turret.at([2], lambda _: times.append(time.monotonic()))])))
assert time.monotonic() - times[0] < 20
