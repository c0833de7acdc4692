"""Trains on two workers, each with a loader process, until something ends it. It has no `__main__` guard."""

import sys
import time
from pathlib import Path

from torch.utils.data import DataLoader, TensorDataset

import turret
from tests.helpers import classify, examples, trainer

print("the script runs", flush=True)


class Events(turret.Callback):
    def on_step_end(self, trainer):
        print(f"step {trainer.step}.", flush=True)

    def on_exception(self, trainer, error):
        print(f"on_exception {type(error).__name__}", flush=True)

    def on_train_end(self, trainer):
        print(f"on_train_end {trainer.step}.", flush=True)


def tower(model, x, y):
    while turret.context().tower == 1 and Path("hold").exists():
        print("holding", flush=True)
        time.sleep(0.1)
    return classify(model, x, y)


loader = DataLoader(TensorDataset(*examples(100_000)), batch_size=8, num_workers=1)
trainer(tower=tower, data=loader, devices=2, strategy=sys.argv[1], run_dir="run", callbacks=[Events()]).fit()
