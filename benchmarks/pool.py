"""Keep worker processes from one trainer for the next, which spares each the seconds that importing torch takes."""

from collections.abc import Callable
from typing import ClassVar

import torch

from turret.distributed.group import WorkerGroup
from turret.distributed.processes.supervision import WorkerProcesses


class PooledProcesses(WorkerProcesses):
    """Put `hire` in place of `turret.chief.connection.WorkerProcesses`. Every `fit` ships its whole job anyway."""

    _idle: ClassVar[dict[tuple[torch.device, ...], "PooledProcesses"]] = {}

    @classmethod
    def hire(cls, devices: list[torch.device], entry: Callable[[WorkerGroup], None]) -> "PooledProcesses":
        processes = cls._idle.pop(tuple(devices), None)
        if processes and not processes.is_complete:
            WorkerProcesses.close(processes)
        return processes if processes and processes.is_complete else cls(devices, entry)

    def close(self) -> None:
        if not self.is_complete or self.group.busy or tuple(self.devices) in self._idle:
            super().close()
        else:
            self._idle[tuple(self.devices)] = self
