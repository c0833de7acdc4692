"""Under torchrun: train from disk with a folder for each rank, and resume."""

import os
import sys
from pathlib import Path

import torch

import turret
from tests.disk.large import exact, is_in_a_file, net, outcome
from turret.checkpoint import tensor_files

rank = int(os.environ["RANK"])
folder, writes, write = Path(sys.argv[1], f"rank-{rank}"), [], tensor_files.write
tensor_files.write = lambda *arguments: writes.append(write(*arguments))
for steps in (2, 4):
    with turret.on_disk(folder):
        model = net()
    run = exact(model, devices="auto", strategy=turret.FullySharded(offload=folder), run_dir="run")
    run.fit(steps)
weight = model.blocks[0][0].weight
assert is_in_a_file(weight, folder) and is_in_a_file(run.optimizer.state[weight]["exp_avg"], folder)
print(f"rank {rank} wrote: {bool(writes)}")
torch.save(outcome(run), f"rank-{rank}.pt")
