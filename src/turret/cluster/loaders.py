"""Load data ahead of the towers, in forked processes."""

import os
import signal
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from turret.cluster.lifeline import die_with


def prefetch(tasks: Iterable[Any], table: Any, like: DataLoader[Any] | None) -> Iterator[Any]:
    """Yield `table[task]` for each task, in order, with the settings of the loader `like`, or one process."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")  # the user's loader has said so
        loader = DataLoader(
            table,
            batch_size=None,
            sampler=tasks,
            collate_fn=_unchanged,
            num_workers=like.num_workers if like is not None else 1,
            prefetch_factor=like.prefetch_factor if like is not None else 2,
            timeout=like.timeout if like is not None else 0,
            worker_init_fn=partial(_start, os.getpid(), like.worker_init_fn if like is not None else None),
            multiprocessing_context="fork",  # any other way would run the user's script again
        )
        return iter(loader)


def _unchanged(item: Any) -> Any:
    return item


def _start(parent: int, then: Callable[[int], None] | None, index: int) -> None:
    die_with(parent)
    # A terminal or a scheduler signals every process, but the step in hand still needs its data.
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if then:
        then(index)
