"""Peak host memory of a first `fit` with its save, of a second `fit`, and of a resume in a fresh process.

It is the PSS of all processes, less what they take with a tiny model, in sizes of the weights.
"""

import argparse
import tempfile
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
from torch import Tensor, nn

import turret
from benchmarks.processes import Child, family, pss, sampling
from benchmarks.tables import megabytes, progress, show, show_machine, verdict

STRATEGIES = ["auto", "replicated", "sharded_optimizer", "fully_sharded"]
BLOCKS, WIDTH = 24, 1448
STEPS = 3  # in each fit
LIMIT = 1.25  # times the first fit


class Peaks(NamedTuple):
    first: float
    second: float
    resume: float

    @property
    def growth(self) -> float:
        return max(self.second, self.resume) / self.first


def weight_bytes(width: int) -> int:
    return BLOCKS * (width + 1) * width * 4


def _tower(model: nn.Module, x: Tensor) -> Tensor:
    return model(x).square().mean()


def _train(pipe: Connection, strategy: str, workers: int, width: int, run_dir: str, ends: list[int]) -> None:
    """Fit up to each of `ends`, and stay as it is after each until told to go on."""
    torch.set_num_threads(1)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(BLOCKS)))
    optimizer, data = torch.optim.AdamW(model.parameters()), torch.randn(64, width)
    options = {"devices": ["cpu"] * workers, "strategy": strategy, "run_dir": run_dir, "progress": False}
    with turret.Trainer(model, _tower, optimizer, data, batch_size=8, **options) as trainer:
        for end in ends:
            trainer.fit(steps=end)
            pipe.send(None)
            pipe.recv()


def _peaks(strategy: str, workers: int, width: int, run_dir: str, ends: list[int]) -> list[int]:
    """Bytes in each fit of one new process."""
    peaks = []
    with Child(_train, strategy, workers, width, run_dir, ends) as child:
        for _ in ends:
            with sampling(lambda: pss(family(child.handle)), 0.01) as samples:
                child.receive()
            peaks.append(max(*samples, pss(family(child.handle))))
            child.pipe.send(None)
    return peaks


def idle_bytes(workers: int) -> int:
    with tempfile.TemporaryDirectory() as run_dir:
        return _peaks("auto", workers, 8, run_dir, [STEPS])[0]


def measure(strategy: str, workers: int, width: int, idle: int) -> Peaks:
    with tempfile.TemporaryDirectory() as run_dir:
        peaks = _peaks(strategy, workers, width, run_dir, [STEPS, 2 * STEPS])
        peaks += _peaks(strategy, workers, width, run_dir, [3 * STEPS])
    return Peaks(*((peak - idle) / weight_bytes(width) for peak in peaks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategies", nargs="+", default=STRATEGIES)
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--width", type=int, default=WIDTH, help=f"of each of the {BLOCKS} blocks")
    options = parser.parse_args()
    show_machine()
    rows = []
    for workers in options.workers:
        idle = idle_bytes(workers)
        for strategy in options.strategies:
            peaks = measure(strategy, workers, options.width, idle)
            figures = [f"{each:.1f}" for each in peaks]
            progress(f"{strategy} on {workers}: {', '.join(figures)}")
            rows.append([strategy, str(workers), *figures, f"{peaks.growth:.2f}", verdict(peaks.growth <= LIMIT)])
    show(
        f"Peak memory with AdamW, in sizes of the weights ({megabytes(weight_bytes(options.width))})",
        ["Strategy", "Workers", "First fit", "Second fit", "Resume", "Growth", f"At most {LIMIT}"],
        rows,
    )


if __name__ == "__main__":
    main()
