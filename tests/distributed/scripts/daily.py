"""Scorers, two optimizers, small checkpoints at a URL, a branch and a time limit, under any launcher or none."""

import os

import torch
from torchmetrics.classification import BinaryAUROC

import turret
from tests.distributed import jobs
from tests.helpers import classify, examples, noisy_mlp, trainer
from turret.callbacks import Branch, Checkpoint, Evaluate


def judge(model, x, y):
    turret.expose("auroc", (model(x).softmax(1)[:, 0], y == 0))


def build(run_dir, *callbacks, **options):
    model = noisy_mlp()
    model[1].requires_grad_(False)
    optimizers = [torch.optim.Muon([model[0].weight], 0.02), torch.optim.AdamW(model[4].parameters(), 0.01)]
    validation = Evaluate(examples(101), every=2, tower=judge, metrics={"auroc": BinaryAUROC()}, final=True)
    callbacks = [*callbacks, validation, *[Checkpoint(2, keep=None, best="val/auroc", frozen=False)] * bool(run_dir)]
    options |= {"scheduler": [torch.optim.lr_scheduler.StepLR(each, 2, 0.8) for each in optimizers], "exact": True}
    options |= {"grad_transforms": [turret.clip_norm(0.5)], "run_dir": run_dir, "callbacks": callbacks}
    return trainer(model, classify, optimizers, **options)


def train(folder, **options):
    for steps in (3, 6):
        with build(f"{folder}/first", towers=2, **options) as run:
            run.fit(steps)
    with build(f"{folder}/branch", Branch(f"{folder}/first", 4), towers=4, **options) as run:
        history = run.fit(7)
        seen = {
            "history": {name: list(history[name]) for name in ("loss", "lr2", "grad_norm", "val/auroc")},
            "weights": {name: value.clone() for name, value in run.model.state_dict().items()},
            "state": [each.state_dict()["state"] for each in run.optimizer],
            "auroc": run.evaluate(examples(101), tower=judge, metrics={"auroc": BinaryAUROC()}),
        }
    with build(None, towers=2, **options) as run:
        return seen, run.fit(minutes=0.002).last_step


if __name__ == "__main__":
    found = {each: train(f"memory://{each}", strategy=each) for each in jobs.SYNCHRONOUS}
    torch.save(found, f"rank-{os.environ['RANK']}.pt")
