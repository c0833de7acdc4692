"""For torchrun: callbacks change the data and the model, towers carry state, and a wrapped optimizer is resumed."""

import os
from functools import partial

import torch

import turret
from benchmarks.fuzz import parts


def train(steps, **options):
    torch.manual_seed(0)
    model, (data, _) = parts.Network(["recurrent", "memory"]), parts.DATA["loader"](parts.EXAMPLES)
    edits = [
        turret.every(3, partial(parts.EDITS[name], data=data)) for name in ("data", "a list", "a tensor", "moments")
    ]
    edits.append(turret.on("train_start", lambda run: run.step or data.dataset.x.mul_(2)))
    options |= {"towers": 3, "exact": True, "callbacks": edits, "progress": False}
    with turret.Trainer(model, parts.plain, parts.Lookahead(model.parameters()), data, **options) as trainer:
        trainer.fit(steps)
    return model.state_dict()


if __name__ == "__main__":
    train(5, run_dir="run")
    torch.save(train(10, run_dir="run"), f"rank-{os.environ['RANK']}.pt")
