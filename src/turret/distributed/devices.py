"""Turn the `devices` argument into one device per worker."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from numbers import Integral
from pathlib import Path

import torch

from turret.errors import TurretError, whole_number
from turret.seeding import CPU

Devices = str | int | torch.device | Sequence[str | torch.device]


def resolve(devices: Devices) -> list[torch.device]:
    """Return one device per worker, the chief's first."""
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


def in_place_of(now: list[torch.device], devices: Devices) -> list[torch.device]:
    """Like `resolve`, for a run on the devices `now`. The chief keeps its own, and a count prefers those in use."""
    chief, is_count = now[0], isinstance(devices, Integral)
    if is_count and chief == CPU:
        return [CPU] * whole_number("devices", devices)
    found = resolve(devices)
    if is_count:
        return list(dict.fromkeys([*now, *found]))[: len(found)]
    if chief not in found:
        raise TurretError(f"This process trains on {chief}, so `devices` has to include that, but it is {devices!r}.")
    found.remove(chief)
    return [chief, *found]


def parse(name: str | torch.device) -> torch.device:
    """Return the device that `name` stands for, or raise if there is no such device."""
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
    """Return the indices of the `count` GPUs with least memory in use, then least utilisation.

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
    return max(1, min([count, *quotas(Path("/"))]))


def free_memory(device: torch.device) -> int:
    """About how many more bytes this process can have on the device. It is 0 where that cannot be told."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    try:
        free = 1024 * int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])
    except (OSError, IndexError):
        return 0
    names = ("memory.limit_in_bytes", "memory.usage_in_bytes"), ("memory.max", "memory.current")
    return min([free, *(limit - used for limit, used in _in_cgroups(Path("/"), "memory", *names))])


def quotas(root: Path) -> Iterator[int]:
    """Yield the CPU quotas, in cores."""
    for quota, period in _in_cgroups(root, "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), ("cpu.max",)):
        yield from [-(-quota // period)] * (quota > 0)


def _in_cgroups(root: Path, controller: str, v1: tuple[str, ...], v2: tuple[str, ...]) -> Iterator[tuple[int, int]]:
    """Yield the two numbers in these files, for this process's cgroups and for their ancestors."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and controller not in controllers.split(","):
            continue
        names = v1 if controllers else v2
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):  # a container may see its own group at the top
            folder = root / "sys/fs/cgroup" / (controller if controllers else "") / group
            with suppress(OSError, ValueError):  # no such group, or no limit ("max")
                first, second = (int(word) for name in names for word in (folder / name).read_text().split())
                yield first, second
