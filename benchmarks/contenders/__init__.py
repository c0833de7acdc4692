"""Who is compared. Each module here has a `train(job, pause, **options)` that runs in every process."""

import importlib
import os
import sys
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.job import CORES, Job, Pause


@dataclass(frozen=True)
class Contender:
    title: str
    module: str
    workers: int = 2
    variants: tuple[dict[str, Any], ...] = ({},)  # options for `train`; the fastest counts
    environment: dict[str, str] = field(default_factory=dict)
    exchanges: bool = True

    @property
    def processes(self) -> int:
        """How many the benchmark starts. Turret starts its other workers itself."""
        return 1 if self.module.endswith("turret") else self.workers

    def describe(self, options: dict[str, Any]) -> str:
        """The title, with what sets this variant apart from the others."""
        varied = {key: value for key, value in options.items() if any(v.get(key) != value for v in self.variants)}
        labels = {"prefetch": "prefetch", "malloc": "Turret's allocator", "mmap": "mmap from 1 MB"}
        details = [f"{varied['ddp']['bucket_cap_mb']} MB buckets"] if "ddp" in varied else []
        details += [label for key, label in labels.items() if varied.get(key)]
        return self.title + (f" ({', '.join(details)})" if details else "")

    def train(self, job: Job, pause: Pause, options: dict[str, Any], rendezvous: str = "env://") -> None:
        os.environ.update(self.environment)
        module = importlib.import_module(f"{__name__}.{self.module}")
        if job.device_type == "cuda":
            torch.cuda.set_device(job.device)
        else:
            torch.set_num_threads(CORES // self.processes)
        if self.processes > 1 and self.exchanges:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
            backend = "nccl" if job.device_type == "cuda" else "gloo"
            dist.init_process_group(backend, rendezvous, rank=job.worker, world_size=job.workers)
        module.train(job, pause, **options)
        if dist.is_initialized():
            dist.destroy_process_group()


def tuned_ddp(**options: bool) -> tuple[dict[str, Any], ...]:
    return tuple(
        {"ddp": {"gradient_as_bucket_view": True, "static_graph": True, "bucket_cap_mb": size}, **options}
        for size in (5, 25)
    )


CONTENDERS = {
    "plain": Contender("Plain loop", "pytorch", workers=1),
    "no-exchange": Contender("No exchange (a limit)", "pytorch", exchanges=False),
    "ddp": Contender("DDP, defaults", "pytorch", variants=({"ddp": {}, "fused": None},)),
    "tuned-ddp": Contender("Tuned DDP", "pytorch", variants=tuned_ddp()),
    "tuned-ddp-malloc": Contender("Tuned DDP, Turret's allocator", "pytorch", variants=tuned_ddp(malloc=True)),
    "lightning": Contender("Lightning", "lightning"),
    "accelerate": Contender("Accelerate", "accelerate"),
    "turret": Contender("Turret", "turret"),
    "turret-no-malloc": Contender("Turret, `TURRET_MALLOC=0`", "turret", environment={"TURRET_MALLOC": "0"}),
    "turret-one": Contender("Turret, one device", "turret", workers=1),
    "turret-exact": Contender("Turret, `exact=True`", "turret", variants=({"exact": True},)),
    "turret-replicated": Contender("Turret, replicated", "turret", variants=({"strategy": "replicated"},)),
    "turret-sharded": Contender("Turret, sharded optimizer", "turret", variants=({"strategy": "sharded_optimizer"},)),
    "zero": Contender("ZeRO", "zero", variants=(*tuned_ddp(), *tuned_ddp(malloc=True), tuned_ddp(mmap=True)[0])),
    "turret-fully-sharded": Contender("Turret, fully sharded", "turret", variants=({"strategy": "fully_sharded"},)),
    "turret-fully-sharded-sockets": Contender(
        "Turret, fully sharded, no shared memory",
        "turret",
        variants=({"strategy": "fully_sharded", "shared_memory": False},),
    ),
    "fsdp2": Contender(
        "FSDP2",
        "fsdp2",
        variants=(
            *({"prefetch": prefetch, "malloc": malloc} for malloc in (False, True) for prefetch in (False, True)),
            {"prefetch": False, "mmap": True},
        ),
    ),
}
