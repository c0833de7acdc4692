"""Keep worker processes from one trainer for the next, which spares each the seconds that importing torch takes."""

from collections.abc import Callable
from typing import ClassVar

import torch

from turret.cluster.group import WorkerGroup
from turret.cluster.processes.supervision import WorkerProcesses


class PooledProcesses(WorkerProcesses):
    """Put `hire` in place of `turret.chief.connection.WorkerProcesses`. Every `fit` ships its whole job anyway."""

    _idle: ClassVar[dict[tuple[torch.device, ...], "PooledProcesses"]] = {}

    @classmethod
    def hire(cls, devices: list[torch.device], entry: Callable[[WorkerGroup], None]) -> "PooledProcesses":
        processes = cls._idle.pop(tuple(devices), None)
        if processes is None or processes.group.lost:
            processes = cls(devices, entry)
            processes.devices = tuple(devices)
        return processes

    def close(self) -> None:
        if self.group.lost or self.group.busy or self.devices in self._idle:
            super().close()
        else:
            self._idle[self.devices] = self
