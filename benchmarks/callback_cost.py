"""What a callback that does nothing costs on two workers, for large models and for large datasets.

Each figure is the median time for which it holds up a step or an epoch. Every tensor has AdamW's state.
"""

import argparse
import statistics
import time
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset

import turret
from benchmarks.tables import show, show_machine

LENGTH = 64  # tokens in an example


class Tokenised(Dataset):
    def __init__(self, count: int) -> None:
        words = torch.randint(30_000, (count, LENGTH)).tolist()
        self.rows = [{"input_ids": ids, "attention_mask": [1] * LENGTH, "labels": ids.copy()} for ids in words]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.tensor(self.rows[index]["input_ids"][:2]) / 30_000


def tower(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return torch.cat([parameter.view(-1) for parameter in model.parameters()]).square().mean() * x.mean()


class Stopwatch(turret.Callback):
    """From just before the idle callback until its changes have been looked for and the next update is due."""

    readonly = True

    def __init__(self) -> None:
        self.began, self.seconds = 0.0, list[float]()

    def on_step_end(self, trainer: turret.Trainer) -> None:
        self.began = time.perf_counter()

    def worker_edit(
        self, trainer: turret.Trainer
    ) -> None:  # which is asked for after a callback that may change things
        self.seconds.append(time.perf_counter() - self.began)


def seconds(layers: int, data: Any, event: str, rounds: int) -> float:
    model, stopwatch = nn.ModuleList(nn.Linear(2, 2) for _ in range(layers)), Stopwatch()
    options = {"batch_size": 8, "steps_per_epoch": 1, "devices": ["cpu", "cpu"], "progress": False}
    callbacks = [stopwatch, turret.on(event, lambda trainer: None)]
    optimizer = torch.optim.AdamW(model.parameters())
    with turret.Trainer(
        model, tower, optimizer, data, callbacks=callbacks, strategy="replicated", **options
    ) as trainer:
        trainer.fit(rounds + 3)
    return statistics.median(stopwatch.seconds[3:])  # a callback's first two calls are looked at thoroughly


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tensors", type=int, nargs="*", default=[3_000, 30_000])
    parser.add_argument("--examples", type=int, nargs="*", default=[30_000, 300_000])
    args = parser.parse_args()
    show_machine()
    rows = [
        (f"{n:,} tensors, a step", seconds(n // 2, torch.ones(8, 2), "step_end", args.rounds)) for n in args.tensors
    ]
    rows += [(f"{n:,} examples, an epoch", seconds(1, Tokenised(n), "epoch_end", args.rounds)) for n in args.examples]
    show("A callback that does nothing", ["Size", "Seconds"], [(size, f"{cost:.3f}") for size, cost in rows])


if __name__ == "__main__":
    main()
