"""Turn the `devices` argument into one device per worker."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import torch

from turret.errors import TurretError, whole_number
from turret.seeding import CPU

Devices = str | int | torch.device | Sequence[str | torch.device]


def resolve(devices: Devices) -> list[torch.device]:
    """One device per worker, the chief's first."""
    gpus = torch.cuda.device_count()
    if isinstance(devices, str) and devices == "auto":
        return [torch.device("cuda", index) for index in range(gpus)] or [CPU]
    if isinstance(devices, str | torch.device):
        return [parse(devices)]
    if isinstance(devices, Sequence):
        found = [parse(device) for device in devices]
        if len({device.type for device in found}) != 1:
            raise TurretError(f"`devices` must list CPUs or GPUs, one kind only, but it is {devices!r}.")
        return found
    count = whole_number("devices", devices)
    if gpus == 0:
        return [CPU] * count
    if count > gpus:
        raise TurretError(
            f"`devices` is {count}, but only {gpus} GPU(s) are visible. Lower it and pass towers={count} "
            'for the same result, or list the devices, as in ["cuda:0", "cuda:0"] or ["cpu", "cpu"].'
        )
    chosen = range(gpus) if count == gpus else least_busy(count, _gpu_uuids(gpus), _gpu_loads())
    return [torch.device("cuda", index) for index in chosen]


def parse(name: str | torch.device) -> torch.device:
    """One device that exists."""
    try:
        device = torch.device(name) if isinstance(name, str | torch.device) else None
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise TurretError(f'`devices` takes "auto", a count, or names like "cpu" and "cuda:0", not {name!r}.')
    if device.type == "cpu":
        return CPU
    index, gpus = device.index or 0, torch.cuda.device_count()
    if index >= gpus:
        raise TurretError(
            f"`devices` names {name!r}, but {gpus} GPU(s) are visible. "
            "Check CUDA_VISIBLE_DEVICES and that torch is a CUDA build, or pass a count."
        )
    return torch.device("cuda", index)


def least_busy(count: int, uuids: list[str], loads: str) -> list[int]:
    """The indices of the `count` GPUs with least memory in use, then least utilisation.

    `loads` has a line "GPU-<uuid>, <MiB used>, <percent>" for each GPU. Unlisted GPUs count as free.
    """
    busy = {}
    for line in loads.splitlines():
        uuid, *numbers = (field.strip() for field in line.split(","))
        busy[uuid.removeprefix("GPU-")] = [int(number) if number.isdigit() else 0 for number in numbers]
    return sorted(sorted(range(len(uuids)), key=lambda index: busy.get(uuids[index], [0, 0]))[:count])


def _gpu_uuids(gpus: int) -> list[str]:
    return [identity(torch.device("cuda", index)) for index in range(gpus)]


def _gpu_loads() -> str:
    # Asking torch instead would open a context, and so take memory, on every GPU.
    if shutil.which("nvidia-smi") is None:
        return ""
    query = ["nvidia-smi", "--query-gpu=uuid,memory.used,utilization.gpu", "--format=csv,noheader,nounits"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=10, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def identity(device: torch.device) -> str:
    """A name that is the same for two workers exactly when they share a GPU, or both use CPUs."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"


def cores() -> int:
    """How many cores this process may keep busy, a container's quota included."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(count, -(-int(quota) // int(period))))
    except (OSError, ValueError):  # no cgroup, or no quota ("max")
        return count
