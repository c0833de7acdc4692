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
        """`weight` is that of a mean for which a transform gives none."""
        self.built_in: Named = {}
        self.users: list[Log] = []
        self._weight = weight
        self._rows: list[Any] = []
        self._readback: Readback | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Around a call of a user's transform."""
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
        """The user's, and the built-in transforms' whose names the user has left free."""
        taken = {name for name, *_ in self.users}
        own = {name: float(size) if size.is_cpu else size for name, size in self.built_in.items() if name not in taken}
        return self.users + [(name, "mean", size, 1.0) for name, size in own.items()]

    def send_to_host(self, measured: Named) -> "TransformLogs":
        """At the update's end, with what a strategy has `measured` on shards. The host does not wait for a GPU yet."""
        self.built_in = measured | self.built_in
        self._rows, numbers = take_numbers([TowerMetrics(0, 1.0, 0.0, 0.0, 0, self.logs())], on_gpu=True)
        self._readback = Readback(torch.stack(numbers)) if numbers else None
        return self

    def again(self) -> "TransformLogs":
        """Those of a replay of CUDA graphs, given those of their capture."""
        logs = copy.copy(self)
        logs.read_again()
        return logs

    def read_again(self) -> None:
        self._readback = self._readback and self._readback.again()

    def add_to(self, metrics: dict[str, float], users: set[str], prefix: str) -> dict[str, float]:
        """After `send_to_host`. Returns the built-in ones that it has added.

        A name that the user has logged once stays theirs, and is noted in `users`: they may log it only now and then.
        """
        found = self.metrics()
        users.update(prefix + name for name in self.built_in.keys() & {*metrics, *(name for name, *_ in self.users)})
        own = {name: found.pop(name) for name in self.built_in.keys() & found.keys() - {log[0] for log in self.users}}
        own = {name: value for name, value in own.items() if prefix + name not in users}
        beside(metrics, found | own)
        return own

    def metrics(self) -> dict[str, float]:
        """After `send_to_host`."""
        metrics = reduce_metrics(with_numbers(self._rows, self._readback.result() if self._readback else ()))
        del metrics["loss"]
        return metrics
