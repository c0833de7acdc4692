"""Peak host memory of a first `fit` with its saves, of a second, of a resume in a fresh process, and of an export.

It is the anonymous and shared memory of all processes, less what they take with a tiny model, in bytes a parameter.
AdamW in float32 needs 16. Each step has four towers, and clips the gradient. The run is resumed on one more worker, and
then on the first number again. The goals are for two workers.
"""

import argparse
import tempfile
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import turret
from benchmarks.processes import Child, family, sampling, unevictable
from benchmarks.tables import progress, show, show_machine, verdict

BLOCKS, WIDTH = 48, 1448
STEPS = 2  # in each fit


class Way(NamedTuple):
    options: dict[str, Any]
    goal: float | None = None  # on two workers


WAYS = {
    "auto": Way({}),
    "replicated": Way({"strategy": "replicated"}),
    "sharded_optimizer": Way({"strategy": "sharded_optimizer"}),
    "fully_sharded": Way({"strategy": "fully_sharded"}, 18),
    "fully_sharded, exact": Way({"strategy": "fully_sharded", "exact": True}, 26),
}


class Peaks(NamedTuple):
    first: float
    second: float
    on_one_more: float
    resume: float
    export: float

    @property
    def largest(self) -> float:
        return max(self.first, self.second, self.resume, self.export)


def parameters(width: int) -> int:
    return BLOCKS * (width + 1) * width


def _tower(model: nn.Sequential, x: Tensor) -> Tensor:
    for block in model:
        x = x + block(x) / BLOCKS
    return x.square().mean()


def _train(pipe: Connection, way: str, workers: int, width: int, folder: str, ends: list[int]) -> None:
    """Fit up to each of `ends`, and stay as it is after each until told to go on."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(BLOCKS)))
    optimizer, data = torch.optim.AdamW(model.parameters()), torch.randn(64, width)
    options = WAYS[way].options | {"devices": ["cpu"] * workers, "towers": 4, "run_dir": f"{folder}/run"}
    options |= {"grad_transforms": [turret.clip_norm(1.0)], "callbacks": [turret.callbacks.Checkpoint(3, keep=1)]}
    with turret.Trainer(model, _tower, optimizer, data, batch_size=8, progress=False, **options) as trainer:
        for end in ends:
            trainer.fit(steps=end)
            pipe.send(None)
            pipe.recv()


def _export(pipe: Connection, folder: str) -> None:
    turret.export(f"{folder}/run", f"{folder}/export", dtype=torch.bfloat16)
    pipe.send(None)
    pipe.recv()


def _peaks(child: Child, phases: int) -> list[int]:
    """Bytes in each phase of one new process."""

    def memory() -> int:
        return unevictable(family(child.handle))

    peaks = []
    with child:
        for _ in range(phases):
            with sampling(memory, 0.01) as samples:
                child.receive()
            peaks.append(max(*samples, memory()))
            child.pipe.send(None)
    return peaks


def peak_bytes(way: str, workers: int, width: int) -> Peaks:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # which is on a disk
        peaks = _peaks(Child(_train, way, workers, width, folder, [STEPS, 2 * STEPS]), 2)
        peaks += _peaks(Child(_train, way, workers + 1, width, folder, [3 * STEPS]), 1)
        peaks += _peaks(Child(_train, way, workers, width, folder, [4 * STEPS]), 1)
        return Peaks(*peaks, *_peaks(Child(_export, folder), 1))


def idle_bytes(workers: int) -> Peaks:
    return peak_bytes("fully_sharded", workers, 8)


def measure(way: str, workers: int, width: int, idle: Peaks) -> Peaks:
    pairs = zip(peak_bytes(way, workers, width), idle, strict=True)
    return Peaks(*((peak - tiny) / parameters(width) for peak, tiny in pairs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategies", nargs="+", default=list(WAYS), choices=list(WAYS))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--width", type=int, default=WIDTH, help=f"of each of the {BLOCKS} blocks")
    options = parser.parse_args()
    show_machine()
    rows, idle = [], idle_bytes(options.workers)
    for way in options.strategies:
        peaks, goal = measure(way, options.workers, options.width, idle), WAYS[way].goal
        figures = [f"{each:.1f}" for each in peaks]
        progress(f"{way}: {', '.join(figures)}")
        rows.append(
            [way, *figures, f"{goal}: {verdict(peaks.largest <= goal)}" if goal and options.workers == 2 else ""]
        )
    show(
        f"Peak memory on {options.workers} workers, in bytes for each of {parameters(options.width):,} parameters",
        ["Strategy", "First fit", "Second fit", "Resume on one more", "Resume", "Export", "Goal"],
        rows,
    )


if __name__ == "__main__":
    main()
