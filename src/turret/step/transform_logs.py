"""What gradient transforms log in one update."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from turret.errors import TowerError, TurretError
from turret.gradients.transforms import Named
from turret.step.metrics import TowerMetrics, beside, check_reductions, reduce_metrics, take_numbers, with_numbers
from turret.step.readback import Readback
from turret.tower.context import transforming
from turret.tower.results import Log, checked_logs


class TransformLogs:
    def __init__(self, weight: Any = 1.0) -> None:
        """`weight` is the default weight of a mean that a transform logs."""
        self.built_in: Named = {}
        self.users: list[Log] = []
        self._weight = weight
        self._rows: list[Any] = []
        self._readback: Readback | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Collect what a user's transform logs within the block."""
        heard: list[Any] = []
        transforming.logs = heard
        try:
            yield
        finally:
            transforming.logs = None
        self.users += checked_logs(heard, self._weight)
        try:
            check_reductions([TowerMetrics(0, 0.0, 0.0, 0.0, 0, self.users)])
        except TowerError as error:
            raise TurretError(str(error)) from None

    def logs(self) -> list[Log]:
        """Return the user's logs, and those of built-in transforms under names that the user has not taken."""
        taken = {name for name, *_ in self.users}
        own = {name: float(size) if size.is_cpu else size for name, size in self.built_in.items() if name not in taken}
        return self.users + [(name, "mean", size, 1.0) for name, size in own.items()]

    def send_to_host(self, measured: Named) -> "TransformLogs":
        """Add what the strategy has `measured` on shards, and start the copy to the host without waiting for it."""
        self.built_in = measured | self.built_in
        self._rows, numbers = take_numbers([TowerMetrics(0, 1.0, 0.0, 0.0, 0, self.logs())], on_gpu=True)
        self._readback = Readback(torch.stack(numbers)) if numbers else None
        return self

    def again(self) -> "TransformLogs":
        """Return the logs for a replay of CUDA graphs, given these logs from their capture."""
        logs = copy.copy(self)
        logs.read_again()
        return logs

    def read_again(self) -> None:
        self._readback = self._readback and self._readback.again()

    def add_to(self, metrics: dict[str, float], users: set[str], prefix: str) -> dict[str, float]:
        """Add the logged values to `metrics`, and return the built-in ones among them. Call `send_to_host` first.

        A name that the user has logged once stays theirs, and is noted in `users`: they may log it only now and then.
        """
        found = self.metrics()
        users.update(prefix + name for name in self.built_in.keys() & {*metrics, *(name for name, *_ in self.users)})
        own = {name: found.pop(name) for name in self.built_in.keys() & found.keys() - {log[0] for log in self.users}}
        own = {name: value for name, value in own.items() if prefix + name not in users}
        beside(metrics, found | own)
        return own

    def metrics(self) -> dict[str, float]:
        """Return the reduced value of each logged metric. Call `send_to_host` first."""
        metrics = reduce_metrics(with_numbers(self._rows, self._readback.result() if self._readback else ()))
        del metrics["loss"]
        return metrics
