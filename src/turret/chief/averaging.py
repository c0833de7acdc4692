"""The chief's side of the moving averages that the workers keep, as they do while the weights are sharded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from turret.state.averages import Averages, dtype_for
from turret.strategies.released import is_released
from turret.tensors import plain_name
from turret.worker.commands import Worker


class ScatteredAverages:
    def __init__(self, worker: Worker, call: Callable[..., Any]) -> None:
        """`call` has all workers carry out a command, and `worker` is the chief's own."""
        self._worker, self._call = worker, call
        self._scattered: dict[int, Averages] = {}  # by `id`, by which the workers know them too
        self._stay = False

    def move(self, averages: Averages, model: nn.Module, share: float) -> None:
        if id(averages) not in self._scattered:
            self._scatter(averages, model)
        if share:
            self._call(Worker.move_average, id(averages), share)

    def _scatter(self, averages: Averages, model: nn.Module) -> None:
        known, named = averages.by_name, averages.covered(model)
        dtypes = {path: dtype_for(known.get(plain_name(path), parameter)) for path, parameter in named.items()}
        self._call(Worker.start_average, id(averages), dtypes)
        order = [*known]
        self._worker.whole_averages = {path: known.pop(plain_name(path)) for path in named if plain_name(path) in known}
        self._scattered[id(averages)], averages.gather = averages, partial(self._gather, averages)
        self._put(averages, self._call(Worker.take_average, id(averages)))
        averages.by_name = {name: known[name] for name in (*order, *known)}

    @staticmethod
    def _put(averages: Averages, tensors: dict[str, torch.Tensor]) -> None:
        averages.by_name.update({plain_name(path): tensor for path, tensor in tensors.items()})

    def _gather(self, averages: Averages) -> None:
        if not self._stay:
            self._put(averages, self._call(Worker.give_back_average, id(averages)))
            self._scattered.pop(id(averages)).gather = None

    def gather(self) -> None:
        for averages in list(self._scattered.values()):
            self._gather(averages)

    @contextmanager
    def staying(self, stay: bool) -> Iterator[None]:
        """If they `stay`, whoever asks for the averages within the block gets the stand-ins."""
        self._stay = stay
        try:
            yield
        finally:
            self._stay = False

    def close(self) -> None:
        """Forget the averages that were lost with a worker."""
        while self._scattered:
            averages = self._scattered.popitem()[1]
            averages.by_name = {name: each for name, each in averages.by_name.items() if not is_released(each)}
            averages.gather = None
