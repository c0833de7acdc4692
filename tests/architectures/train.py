"""python -m tests.architectures.train FOLDER DISK PHASE NAMES, where the phase is `first`, and then `resume`."""

import logging
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

import turret
from benchmarks.pool import PooledProcesses
from tests import oracle
from tests.architectures.models import TRANSFORMERS, build
from tests.disk.large import assert_same, is_in_a_file
from turret.chief import connection
from turret.disk import building, scratch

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


def built_on_disk(name, folder):
    """The shrunk models have no weight of 1 MB, so here all go into files."""
    expected = build(name)[0]
    with turret.on_disk(folder):
        model = build(name)[0]
    assert all(is_in_a_file(weight, folder) for weight in model.parameters()), name
    assert_same(every_tensor(model), every_tensor(expected))


def every_tensor(model):
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers()])


def exported(name, run_dir, folder):
    """The weights that `from_pretrained` finds in an export, loading on disk and in another dtype."""
    turret.export(run_dir, run_dir / "export")
    with turret.on_disk(folder):
        model, report = type(build(name)[0]).from_pretrained(
            run_dir / "export", dtype=torch.float64, output_loading_info=True
        )
    assert not any(report.values()) and all(is_in_a_file(weight, folder) for weight in model.parameters()), report
    original = build(name)[0]
    turret.load_weights(run_dir, original)
    original.save_pretrained(run_dir / "saved")
    ours, theirs = (load_file(run_dir / each / "model.safetensors") for each in ("export", "saved"))
    assert_same({key: ours[key] for key in theirs}, theirs)  # it leaves out what a model can compute
    return model.float().state_dict()


class Warnings(logging.Handler):
    def emit(self, record):
        if "no tower has given a gradient" not in record.getMessage():  # as to a pooler, or a layer that was dropped
            print("WARNING", record.getMessage())


if __name__ == "__main__":
    folder, disk, phase, *names = *map(Path, sys.argv[1:3]), *sys.argv[3:]
    building.LARGE = scratch.SMALLEST = 1
    connection.WorkerProcesses = PooledProcesses.hire
    logging.getLogger("turret").addHandler(Warnings(logging.WARNING))
    torch.set_num_threads(1)
    for name in names:
        print(name, flush=True)
        if phase == "first":
            results = {"two workers": fit(name, STEPS, 2), "one worker": fit(name, STEPS, 1), "by hand": by_hand(name)}
            results["fully sharded"] = fit(name, STEPS, 2, strategy="fully_sharded")
            fit(name, STOP, 1, run_dir=folder / name)
            built_on_disk(name, disk)
        else:
            results = {"resumed": fit(name, STEPS, 2, run_dir=folder / name)}
            if name in TRANSFORMERS:
                results["exported"] = exported(name, folder / name, disk)
        torch.save(results, folder / f"{name}.{phase}")
