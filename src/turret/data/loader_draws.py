"""A loader's `state_dict` leaves out its processes' generators, which start afresh when it is loaded."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader

from turret import seeding
from turret.checksums import checksum
from turret.distributed.processes import loaders


class LoaderDraws:
    """Notices when a DataLoader's processes draw a random number. From then on, only replaying gives the same items."""

    def __init__(self, iterable: Any) -> None:
        has_processes = isinstance(iterable, DataLoader) and iterable.num_workers > 0
        forks = has_processes and loaders.forks(iterable)
        self.key = 0  # seeds the processes, since the loader's own seed depends on how often it has started them
        self._loader = iterable if forks else None
        self._flag = mmap.mmap(-1, 1) if forks else bytearray([has_processes])  # unless forked, assume that they draw

    @property
    def have_begun(self) -> bool:
        return bool(self._flag[0])

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Seed and watch the loader processes that start within this context."""
        if (loader := self._loader) is None:
            yield
            return
        start: Callable[[int], None] | None = loader.worker_init_fn
        collate, at_first = loader.collate_fn, []

        def start_noting(worker: int) -> None:
            seeding.seed_all(seeding.base(self.key, "loader", worker))
            if start:
                start(worker)
            at_first.append(checksum(seeding.get_state(seeding.CPU)))

        def collate_comparing(examples: Any) -> Any:
            batch = collate(examples)
            if at_first and not self._flag[0] and checksum(seeding.get_state(seeding.CPU)) != at_first[0]:
                self._flag[0] = 1
            return batch

        loader.worker_init_fn, loader.collate_fn = start_noting, collate_comparing
        try:
            yield
        finally:
            loader.worker_init_fn, loader.collate_fn = start, collate
