"""python -m tests.architectures.train FOLDER PHASE NAMES, where the phase is `first`, and then `resume`."""

import logging
import sys
from pathlib import Path

import torch

import turret
from benchmarks.pool import PooledProcesses
from tests import oracle
from tests.architectures.models import build
from turret.chief import connection

STEPS, STOP, BATCH = 4, 2, 4


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)


def fit(name, steps, devices, **options):
    model, tower, data = build(name)
    options |= {"batch_size": BATCH, "towers": 2, "exact": True, "progress": False, "devices": ["cpu"] * devices}
    with turret.Trainer(model, tower, sgd(model), data, **options) as trainer:
        trainer.fit(steps)
    return model.state_dict()


def by_hand(name):
    model, tower, data = build(name)
    oracle.train(model.train(), tower, sgd(model), data, batch_size=BATCH, towers=2, steps=STEPS)
    return model.state_dict()


class Warnings(logging.Handler):
    def emit(self, record):
        if "no tower has given a gradient" not in record.getMessage():  # as to a pooler, or a layer that was dropped
            print("WARNING", record.getMessage())


if __name__ == "__main__":
    folder, phase, *names = Path(sys.argv[1]), *sys.argv[2:]
    connection.WorkerProcesses = PooledProcesses.hire
    logging.getLogger("turret").addHandler(Warnings(logging.WARNING))
    torch.set_num_threads(1)
    for name in names:
        print(name, flush=True)
        if phase == "first":
            results = {"two workers": fit(name, STEPS, 2), "one worker": fit(name, STEPS, 1), "by hand": by_hand(name)}
            results["fully sharded"] = fit(name, STEPS, 2, strategy="fully_sharded")
            fit(name, STOP, 1, run_dir=folder / name)
        else:
            results = {"resumed": fit(name, STEPS, 2, run_dir=folder / name)}
        torch.save(results, folder / f"{name}.{phase}")
