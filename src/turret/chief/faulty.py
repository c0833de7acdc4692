"""Decide when a device is not worth another worker."""

import time
from collections import defaultdict

import torch

from turret.distributed.processes.supervision import Death
from turret.errors import logger

_STRIKES = 3
_SECONDS = 3600.0


class FaultyDevices:
    """Counts worker deaths by device. CPU workers have no device to blame, so only their failures to start count."""

    def __init__(self) -> None:
        self._deaths: dict[torch.device, list[float]] = defaultdict(list)

    def is_to_be_left_out(self, death: Death) -> bool:
        now, times = time.monotonic(), self._deaths[death.device]
        if death.device.type == "cpu" and death.had_started:
            times.clear()
            return False
        times[:] = [*(each for each in times if now - each < _SECONDS), now]
        if len(times) < _STRIKES:
            return False
        times.clear()
        logger.warning(
            "A worker on %s has died %d times within an hour, so the run goes on without it. trainer.resize takes it "
            "back. The last time: %s",
            *(death.device, _STRIKES, death.obituary),
        )
        return True
