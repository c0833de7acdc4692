"""Join workers that someone else started: an initialised process group, torchrun, or SLURM's srun."""

import os
import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist

from turret import torch_internals
from turret.distributed import devices
from turret.distributed.group import WorkerGroup
from turret.distributed.store import open_store
from turret.distributed.transport.collectives import CONNECTING
from turret.distributed.transport.messages import GlooTransport
from turret.errors import TurretError, WorkerError
from turret.seeding import CPU


@dataclass(frozen=True)
class Launch:
    """This process's place in a launched job."""

    launcher: str
    rank: int
    size: int
    local_rank: int | None
    address: tuple[str, int] | None = None  # of the store, unless the environment gives it
    has_device: bool = field(default=False, compare=False)  # whether the script has named each rank's device

    def device(self, asked: devices.Devices) -> torch.device:
        """This rank's device."""
        if isinstance(asked, list | tuple) and len(asked) == self.size:
            return devices.parse(asked[self.rank])
        if asked not in ("auto", self.size):
            raise TurretError(
                f"`devices` is {asked!r}, but {self.launcher} started {self.size} process(es). "
                f'Pass "auto" or {self.size}.'
            )
        gpus = torch.cuda.device_count()
        if gpus == 0:
            return CPU
        chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        return torch.device("cuda", chosen or (self.rank if self.local_rank is None else self.local_rank) % gpus)

    def _agreed(self, group: WorkerGroup) -> torch.device:
        """Pick this rank's device. `set_device(0)` looks like no choice, unless all ranks' current GPUs differ."""
        may_have_chosen = group.device.type == "cuda" and not self.has_device and torch.cuda.is_initialized()
        current = torch.device("cuda", torch.cuda.current_device()) if may_have_chosen else None
        told = group.exchange(current and devices.identity(current))
        return current if current and None not in told and len(set(told)) == self.size else group.device

    def join(self, device: torch.device) -> WorkerGroup:
        """Meet the other ranks, which call this too."""
        if self.size == 1:
            return WorkerGroup(device)
        try:
            store = _fresh_corner(self._store(), self.rank, self.size)
            group = WorkerGroup(device, self.rank, self.size, GlooTransport(store, self.rank, self.size))
        except (RuntimeError, ValueError) as error:
            raise WorkerError(
                f"Rank {self.rank} could not meet the other ranks of {self.launcher}: {error}\n"
                "Every rank must call the same Trainer methods. Across hosts, give all the same MASTER_ADDR, and set "
                "GLOO_SOCKET_IFNAME to the interface that joins them."
            ) from error
        group.device = self._agreed(group)
        group.connect()
        return group

    def _store(self) -> dist.Store:
        if self.launcher == "the process group":
            return torch_internals.default_store()
        return _own_store(self)


def detect(variables: Mapping[str, str] = os.environ) -> Launch | None:
    """The launch that this process belongs to, if any."""

    def number(name: str, default: int | None = None) -> int:
        text = variables.get(name) or str(default)
        if not text.isdecimal():
            raise TurretError(
                f"The launcher's variable {name} must be a whole number, but it is {variables.get(name)!r}."
            )
        return int(text)

    # SLURM's local rank is stale in a process that another launcher has started within a task.
    is_task = variables.get("SLURM_PROCID") == variables.get("RANK", variables.get("SLURM_PROCID"))
    is_task &= variables.get("SLURM_STEP_NUM_TASKS", "1") != "1"
    known = ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", *["SLURM_LOCALID"] * is_task]
    local_rank = next((number(name) for name in known if variables.get(name, "").isdecimal()), None)  # not -1
    if dist.is_available() and dist.is_initialized():
        return Launch("the process group", dist.get_rank(), dist.get_world_size(), local_rank)
    if all(name in variables for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        rank, size = number("RANK"), number("WORLD_SIZE")
        if rank >= size:
            raise TurretError(f"RANK is {rank}, but it must be below WORLD_SIZE, which is {size}.")
        return Launch("torchrun", rank, size, local_rank)
    # sbatch alone sets SLURM_NTASKS for its one process. Only srun sets the step's variables.
    tasks = number("SLURM_STEP_NUM_TASKS", 1)
    if tasks > 1 and not _is_typed_at_a_prompt(variables):
        host = variables.get("MASTER_ADDR") or first_host(variables["SLURM_STEP_NODELIST"])
        step = number("SLURM_JOB_ID") * 31 + number("SLURM_STEP_ID", 0)
        port = number("MASTER_PORT", 15000 + step % 15000)  # below the ephemeral ports
        return Launch("srun", number("SLURM_PROCID"), tasks, number("SLURM_LOCALID"), (host, port))
    return None


def _is_typed_at_a_prompt(variables: Mapping[str, str]) -> bool:
    """Whether the task is a shell, as after `srun -n4 --pty bash`, where the other tasks do not run this script."""
    try:
        command = Path(f"/proc/{variables['SLURM_TASK_PID']}/cmdline").read_bytes()
    except (KeyError, OSError):
        return False
    program, *arguments = command.rstrip(b"\0").split(b"\0")
    is_shell = re.fullmatch(rb"(.*/)?-?(ba|da|z|k|t?c|fi)?sh", program) is not None
    return "SLURM_PTY_PORT" in variables and is_shell and all(re.fullmatch(rb"-[il]+|--[\w-]+", a) for a in arguments)


def first_host(hosts: str) -> str:
    """The first name of a SLURM host list such as "rack[1-2]-gpu[07-09,12],login"."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).split(",")[0]


@cache
def _own_store(launch: Launch) -> dist.Store:
    if launch.address is None and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun has started it
        return next(dist.rendezvous("env://", timeout=CONNECTING))[0]
    host, port = launch.address or (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    return open_store(host, port, launch.rank, launch.size)


def _fresh_corner(store: dist.Store, rank: int, size: int) -> dist.Store:
    """Return a view of the store under a prefix that nobody has used.

    The store may hold the addresses of an earlier trainer, or of the job before an elastic restart. So
    each rank posts a new token, and trusts only the prefix that rank 0 writes under that token.
    """
    token = secrets.token_hex(8)
    if rank:
        store.set(f"turret/hello/{rank}", token)
        store.wait([f"turret/answer/{token}"], CONNECTING)
        token = store.get(f"turret/answer/{token}").decode()
        store.set(f"turret/{token}/here/{rank}", "")
    else:
        missing, deadline = set(range(1, size)), time.monotonic() + CONNECTING.total_seconds()
        while missing := {other for other in missing if not store.check([f"turret/{token}/here/{other}"])}:
            if time.monotonic() > deadline:
                raise RuntimeError(f"ranks {sorted(missing)} never came")
            for other in missing:
                if store.check([f"turret/hello/{other}"]):
                    store.set(f"turret/answer/{store.get(f'turret/hello/{other}').decode()}", token)
            time.sleep(0.02)
    return dist.PrefixStore(f"turret/{token}", store)
