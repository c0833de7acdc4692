"""One process's part in a run of a Llama: a start or a resume, some steps with clipping, and a save."""

import os
import time
from contextlib import nullcontext
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import turret
from benchmarks.contenders.pytorch import keep_freed_memory, map_large_blocks

WORDS, TOKENS, TOWERS, RATE = 32_000, 64, 2, 1e-4  # each tower has one text of so many tokens


class Size(NamedTuple):
    width: int
    layers: int
    words: int = WORDS

    @property
    def inner(self) -> int:
        return self.width * 11 // 4

    @property
    def parameters(self) -> int:
        layer = self.width * (4 * self.width + 3 * self.inner + 2)
        return self.layers * layer + self.width * (2 * self.words + 1)


class Leg(NamedTuple):
    size: Size
    folder: Path
    workers: int
    last_step: int


class Times(NamedTuple):
    """In seconds. `start` lasts from the built model to the first step, and `save` until the checkpoint is synced."""

    start: float
    steps: list[float]
    save: float
    losses: list[float]


def llama(size: Size) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": size.width, "intermediate_size": size.inner, "num_hidden_layers": size.layers}
    heads = max(size.width // 128, 1)
    return LlamaForCausalLM(LlamaConfig(vocab_size=size.words, num_attention_heads=heads, use_cache=False, **shape))


def texts(size: Size) -> Tensor:
    """The one batch, which every step repeats."""
    return torch.randint(size.words, (TOWERS, TOKENS), generator=torch.Generator().manual_seed(0))


def tower(model: nn.Module, text: Tensor) -> Tensor:
    return model(text, labels=text).loss


def _times(marks: list[float], losses: list[float]) -> Times:
    start, *steps, save = (later - earlier for earlier, later in pairwise(marks))
    return Times(start, steps, save, losses[-len(steps) :])


class _Clock(turret.Callback):
    readonly = True

    def __init__(self) -> None:
        self.marks = [time.perf_counter()]

    def on_step_start(self, trainer: Any) -> None:
        self.marks += [time.perf_counter()] * (len(self.marks) == 1)

    def on_step_end(self, trainer: Any) -> None:
        self.marks.append(time.perf_counter())

    def state_dict(self) -> dict[str, Any]:
        """A resume is not to bring the earlier marks back."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def with_turret(pipe: Connection, leg: Leg, on_disk: bool) -> None:
    with turret.on_disk(leg.folder) if on_disk else nullcontext():
        model = llama(leg.size)
    clock = _Clock()
    with turret.Trainer(
        model,
        tower,
        torch.optim.AdamW(model.parameters(), RATE),
        texts(leg.size),
        batch_size=TOWERS,
        towers=TOWERS,
        devices=["cpu"] * leg.workers,
        strategy=turret.FullySharded(offload=leg.folder if on_disk else False),
        grad_transforms=[turret.clip_norm(1.0)],
        callbacks=[clock, turret.callbacks.Checkpoint(minutes=None, keep=1)],
        run_dir=leg.folder / "run",
        progress=False,
    ) as trainer:
        losses = trainer.fit(leg.last_step)["loss"]
        pipe.send(_times([*clock.marks, time.perf_counter()], losses))


def export(pipe: Connection, folder: Path) -> None:
    began = time.perf_counter()
    turret.export(folder / "run", folder / "export", dtype=torch.bfloat16)
    pipe.send(Times(0.0, [], time.perf_counter() - began, []))


def with_fsdp2(pipe: Connection, leg: Leg, rank: int, keeps_memory: bool) -> None:
    """Either glibc keeps freed memory, which is faster, or it maps large blocks, which is leaner."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    keep_freed_memory() if keeps_memory else map_large_blocks()
    torch.set_num_threads(max(torch.get_num_threads() // leg.workers, 1))
    model, saved = llama(leg.size), leg.folder / "checkpoint"
    marks, losses = [time.perf_counter()], []
    store = dist.FileStore(str(leg.folder / f"store-{leg.last_step}"), leg.workers)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=store, rank=rank, world_size=leg.workers)
    mesh, layers = init_device_mesh("cpu", (leg.workers,)), list(model.model.layers)
    for layer in layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=layer is not layers[-1])
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    model._set_unshard_async_op(True)
    for unit, following in pairwise([model, *layers]):
        unit.set_modules_to_forward_prefetch([following])
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)

    def state(step: int) -> dict[str, Any]:
        return dict(zip(("model", "optimizer", "step"), (*get_state_dict(model, optimizer), step), strict=True))

    first = 0
    if saved.exists():
        dcp.load(loaded := state(0), checkpoint_id=saved)
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
        first = loaded["step"]
        del loaded
    marks.append(time.perf_counter())
    for _ in range(first, leg.last_step):
        (loss := tower(model, texts(leg.size)[rank : rank + 1])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        losses.append(total.item() / leg.workers)
        marks.append(time.perf_counter())
    dcp.save(state(leg.last_step), checkpoint_id=saved.with_name("later") if first else saved)
    pipe.send(_times([*marks, time.perf_counter()], losses))
    dist.destroy_process_group()
