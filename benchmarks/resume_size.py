"""Measures how a resume's time grows with the number of tensors, and its time and memory with the number of steps.

Each resume runs in a new process. Memory is the rise of that process's peak resident size, so this needs Linux.
"""

import argparse
import json
import re
import tempfile
import time
import zlib
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch import Tensor, nn

import turret
from benchmarks.processes import Child
from benchmarks.tables import megabytes, show, show_machine
from turret.checkpoint import checkpoints, log


def tower(model: nn.Module, x: Tensor) -> Tensor:
    return torch.cat(list(model.parameters())).sum() * x.mean()


def trainer(run_dir: Path, tensors: int) -> turret.Trainer:
    """Half of the checkpoint's tensors are weights, and half are their momentum."""
    layers = [nn.ParameterList(torch.zeros(4) for _ in range(5)) for _ in range(tensors // 10)]
    model = nn.ModuleList(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    options = {"batch_size": 4, "devices": ["cpu"], "progress": False, "self_check": False}
    return turret.Trainer(model, tower, optimizer, torch.ones(8), run_dir=run_dir, **options)


def lengthen(run_dir: Path, steps: int) -> None:
    """Make a run of one step look as if it had made `steps`."""
    saved = checkpoints.newest_intact(run_dir)
    content = b"".join(log.line(step, {"loss": 1 / step, "lr": step / 7e9}) for step in range(1, steps))
    (run_dir / log.NAME).write_bytes(content)
    state = json.loads((saved.path / checkpoints.STATE).read_text())
    state |= {"step": steps, "log": {"bytes": len(content), "crc32": zlib.crc32(content)}}
    checkpoints.publish(run_dir, state, lambda to: [(saved.path / n).rename(to / n) for n in checkpoints.TENSORS])
    checkpoints.delete(saved.path)


def _status(name: str) -> int:
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def resume(pipe: Connection, run_dir: Path, tensors: int) -> None:
    with tempfile.TemporaryDirectory() as folder:  # so that imports and first calls are not counted
        for _ in range(2):
            trainer(Path(folder), 10).fit(1)
    run = trainer(run_dir, tensors)
    before, began = _status("VmRSS"), time.process_time()
    run.fit(0)
    pipe.send((time.process_time() - began, _status("VmHWM") - before, run.step))


def measure(tensors: int, steps: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        run_dir = Path(folder)
        trainer(run_dir, tensors).fit(1)
        if steps > 1:
            lengthen(run_dir, steps)
        with Child(resume, run_dir, tensors) as child:
            seconds, memory, step = child.receive()
        assert step == steps
        size = (run_dir / log.NAME).stat().st_size
    return [f"{tensors:,}", f"{steps:,}", megabytes(size), f"{seconds:.2f} s", megabytes(memory)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, nargs="*", default=[3_000, 30_000])
    parser.add_argument("--steps", type=int, nargs="*", default=[100_000, 1_000_000])
    args = parser.parse_args()
    show_machine()
    rows = [*(measure(tensors, 1) for tensors in args.tensors), *(measure(10, steps) for steps in args.steps)]
    show("A resume", ["Tensors", "Steps", "Log", "CPU time", "More memory at the peak"], rows)


if __name__ == "__main__":
    main()
