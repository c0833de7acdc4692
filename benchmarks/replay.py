"""Whether replays name a worker that begins to give wrong gradients, raise false alarms, or add much work."""

import argparse
import os
import random
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import turret
from benchmarks.pool import PooledProcesses
from benchmarks.tables import show, show_machine, verdict
from turret.chief import connection

# Each spoils the gradient of a layer's output, and leaves the loss right.
FAULTS: dict[str, Callable[[Tensor], Tensor]] = {
    "1% too large": lambda gradient: 1.01 * gradient,
    "one column's sign": lambda gradient: torch.cat([-gradient[:, :1], gradient[:, 1:]], 1),
    "one example dropped": lambda gradient: torch.cat([0 * gradient[:1], gradient[1:]]),
    "rounded to 8 bits": lambda gradient: gradient.bfloat16().float(),
    "noise that never repeats": lambda gradient: gradient * (1.01 + random.SystemRandom().random() / 50),
}


def worker() -> int:
    return int(os.environ.get("TURRET_WORKER", "0"))


def train(workers: int, steps: int, tower: Callable[..., Tensor], **options: Any) -> turret.History:
    torch.manual_seed(0)
    first = nn.Sequential(nn.Linear(16, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1))
    model, data = nn.Sequential(first, nn.Linear(32, 4)), (torch.randn(4800, 16), torch.randint(4, (4800,)))
    options |= {"batch_size": 48, "devices": ["cpu"] * workers, "strategy": "replicated", "progress": False}
    with turret.Trainer(model, tower, torch.optim.AdamW(model.parameters()), data, **options) as trainer:
        return trainer.fit(steps)


def is_named(seed: int) -> bool:
    """Of three workers the error has to name the faulty one alone; of two, both."""
    chance = random.Random(seed)
    workers, fault, start = chance.choice([2, 3]), chance.choice(list(FAULTS)), chance.randint(3, 390)
    culprit, layer = chance.randrange(workers), chance.randrange(2)

    def tower(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        outputs = [hidden := model[0](x), model[1](hidden)]
        if worker() == culprit and turret.context().step >= start:
            outputs[layer].register_hook(FAULTS[fault])
        return F.cross_entropy(outputs[1], y)

    try:
        train(workers, 600, tower)
    except turret.TowerError as error:
        return error.step >= start and bool(
            re.search(f"{'odd one out, ' * (workers > 2)}worker {culprit} ", str(error))
        )
    return False


def counting(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """The count is in the environment, where a replay does not put it back."""
    os.environ["TOWER_CALLS"] = str(int(os.environ["TOWER_CALLS"]) + 1 if turret.context().step > 1 else 1)
    turret.log("calls", int(os.environ["TOWER_CALLS"]), reduce="sum")
    return F.cross_entropy(model(x), y)


def sound_run(workers: int, steps: int, precision: str | None) -> tuple[str, str]:
    """Whether there was an alarm, and the share of work that replays have added."""
    try:
        calls = train(workers, steps + 1, counting, precision=precision)["calls"][-1]
    except turret.TowerError as error:
        return f"**{error}**", ""
    share = calls / (workers * (steps + 1)) - 1
    return "none", f"{share:.2%} (under 1%: {verdict(0 < share < 0.01)})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--steps", type=int, default=10_000)
    args = parser.parse_args()
    connection.WorkerProcesses = PooledProcesses.hire
    show_machine()
    missed = [seed for seed in range(args.faults) if not is_named(seed)]
    print(f"{args.faults - len(missed)} of {args.faults} faults were named.", *missed, end="\n\n")
    cases = [(2, None), (3, None), (2, "bf16")]
    rows = [
        (workers, precision or "float32", *sound_run(workers, args.steps, precision)) for workers, precision in cases
    ]
    show(f"{args.steps:,} sound steps", ["Workers", "Precision", "False alarm", "Towers run again"], rows)
    return bool(missed) or any(row[2] != "none" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
