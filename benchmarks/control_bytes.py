"""Counts what each worker reads in a step besides gradients, and in how many rounds, as the workers grow in number.

The ranks are real processes on this machine. For "a host each", they are told that they share no memory.
"""

import argparse
import os
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import turret
from benchmarks.processes import Child
from benchmarks.tables import show
from turret.distributed.transport import mailbox, memory
from turret.distributed.transport.messages import GlooTransport

FIRST, LAST = 5, 15  # the steps between whose towers it counts


class Reading(NamedTuple):
    bytes: float
    rounds: float


def _count(counts: Counter[str]) -> None:
    """Wrap every way in which a worker reads a message, or another's counter."""

    def wrap(owner: type, name: str, size: Callable[[Any, Any], int], rounds: int = 0) -> None:
        def counted(self: Any, *arguments: Any) -> Any:
            result = original(self, *arguments)
            counts.update(bytes=size(arguments, result), rounds=rounds)
            return result

        original = getattr(owner, name)
        setattr(owner, name, counted)

    wrap(mailbox._Counters, "_await", lambda arguments, _: 8 * len(arguments[0]))
    wrap(mailbox._Counters, "_enter", lambda *_: 0, rounds=1)
    wrap(mailbox.TreeMailbox, "_read", lambda _, message: 8 + len(message))
    wrap(mailbox.Mailbox, "exchange", lambda own, all_: sum(8 + len(each) for each in all_) - 8 - len(own[0]))
    wrap(GlooTransport, "exchange", lambda own, all_: sum(8 + len(each) for each in all_) - 8 - len(own[0]), rounds=1)
    wrap(GlooTransport, "_collect", lambda _, messages: sum(8 + len(each) for each in messages))
    wrap(GlooTransport, "fold", lambda *_: 0, rounds=1)
    for name in ("broadcast", "receive"):
        wrap(GlooTransport, name, lambda _, message: 8 + len(message), rounds=1)


def rank(pipe: Connection, index: int, size: int, folder: str, one_host: bool) -> None:
    def tower(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        seen[turret.context().step] = counts.copy()
        logits = model(x)
        turret.log("accuracy", (logits.argmax(1) == y).float().mean())
        return F.cross_entropy(logits, y)

    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=index, world_size=size)
    if not one_host:
        memory.host = lambda: str(index)
    counts, seen = Counter[str](), dict[int, Counter[str]]()
    _count(counts)
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(10) for layer in (nn.Linear(10, 10), nn.ReLU())))
    data = torch.randn(2000, 10), torch.randint(10, (2000,))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    options: dict[str, Any] = {"batch_size": 100, "scheduler": scheduler, "exact": True, "progress": False}
    turret.Trainer(model, tower, optimizer, data, **options).fit(LAST)
    pipe.send(Reading(*((seen[LAST][name] - seen[FIRST][name]) / (LAST - FIRST) for name in Reading._fields)))


def measure(size: int, one_host: bool) -> list[Reading]:
    """Each worker's, per step."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        ranks = [stack.enter_context(Child(rank, index, size, folder, one_host)) for index in range(size)]
        return [each.receive() for each in ranks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 4, 8, 16])
    sizes = parser.parse_args().workers
    for title, one_host in {"One host": True, "A host each": False}.items():
        rows = []
        for size in sizes:
            chief, *others = measure(size, one_host)
            most, least = max(others), min(others)
            rows.append([size, f"{least.bytes:.0f} to {most.bytes:.0f}", f"{chief.bytes:.0f}", f"{most.rounds:g}"])
        show(title, ["Workers", "Bytes read by another worker", "By the chief", "Rounds"], rows)


if __name__ == "__main__":
    main()
