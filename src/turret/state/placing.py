"""Put the model and the optimizers' state where a strategy expects them, and where the user does afterwards."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from turret.errors import TurretError, listed, warn_once
from turret.out_of_memory import is_out_of_memory
from turret.seeding import CPU
from turret.state import weight_views
from turret.state.job import Job
from turret.state.train_state import TrainState
from turret.strategies.flat import ALIGNMENT
from turret.strategies.moving import beside, conform_state
from turret.strategies.released import placeholder, point
from turret.tensors import form, is_packed, move, same_bits, with_attributes_of
from turret.torch_internals import buffer_slots, forget_jit_optimizations


def place(job: Job, state: TrainState, device: torch.device, *, on_chief: bool = True) -> None:
    """Move to `device` what the strategy does not deal out itself."""
    model, strategy, found = state.model, job.strategy_in_use, weight_views.find(job, state)
    if found and strategy.shards_weights and on_chief:
        raise TurretError(
            f"{listed([view.name for view in found])} shares a parameter's memory, which FullySharded gives up. "
            "Use the parameter itself there, or a clone()."
        )
    move(model, CPU if strategy.shards_weights else device)
    for parameter in model.parameters() if on_chief or not strategy.shards_weights else ():
        if not is_packed(parameter) or (job.exact and parameter.is_cpu and parameter.data_ptr() % ALIGNMENT):
            parameter.data = parameter.data.clone()
    weight_views.follow(found)
    for module in model.modules() if job.exact else ():
        if isinstance(module, torch.jit.ScriptModule):
            forget_jit_optimizations(module)
    for optimizer in () if strategy.shards_state else state.optimizers.values():
        conform_state(optimizer)


def restore_placement(job: Job, state: TrainState) -> None:
    """After training: the optimizers' state beside the weights, and those on the host if they may not fit elsewhere."""
    if job.strategy.shards_weights:
        found = weight_views.find(job, state)
        move(state.model, CPU)
        weight_views.follow(found)
    if job.strategy_in_use.shards_state:
        move_state(state)
    elif job.strategy.shards_weights:
        for optimizer in state.optimizers.values():
            conform_state(optimizer)


def move_state(state: TrainState, *, but_counts: bool = False) -> None:
    """Put the optimizers' state beside the weights, if there is room for all of it.

    While training, step counts have to stay where they are, since the fused kernels hold those very tensors.
    """
    try:
        moved = [
            (own, beside(parameter, own, group))
            for optimizer in state.optimizers.values()
            for group in optimizer.param_groups
            for parameter in group["params"]
            if (own := optimizer.state.get(parameter))
        ]
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        problem = "The optimizer's whole state does not fit on one device, so some of it stays on the host."
        warn_once(state.warned, "state on host", f"{problem} `fit` can go on from there; optimizer.step() cannot.")
        return
    for own, new in moved:
        own.update({name: value for name, value in new.items() if not (but_counts and name == "step")})


@contextmanager
def withheld(job: Job, state: TrainState) -> Iterator[None]:
    """For a while, hide what the strategy deals out itself, so that it is not shipped to every worker."""
    strategy = job.strategy_in_use
    with ExitStack() as undo:
        for plan in job.plans(state, 1) if strategy.shards_state else ():
            for optimizer in plan.optimizers:
                whole, trained = optimizer.state, set(map(id, plan.parameters))
                undo.callback(setattr, optimizer, "state", whole)
                optimizer.state = defaultdict(dict, {p: own for p, own in whole.items() if id(p) not in trained})
        for parameter in state.model.parameters() if strategy.shards_weights else ():
            undo.callback(point, parameter, parameter.data)
            point(parameter, placeholder(parameter, CPU))
        yield


def leave_meta(model: nn.Module) -> None:
    """Turn a model that was built on `meta` into one on the host, which has yet to get the chief's values."""
    for parameter in model.parameters():
        if parameter.is_meta:
            real = nn.Parameter(placeholder(parameter, CPU), parameter.requires_grad)
            vars(real).update(vars(parameter))
            torch.utils.swap_tensors(parameter, real)
    buffers = {b: with_attributes_of(b, torch.zeros_like(b, device=CPU)) for b in model.buffers() if b.is_meta}
    for slots in map(buffer_slots, model.modules()) if buffers else ():
        slots.update({name: buffers[buffer] for name, buffer in slots.items() if buffer in buffers})


@contextmanager
def buffers_on_host(model: nn.Module) -> Iterator[None]:
    """For a while the model has copies of its buffers. What is written to those is kept."""
    copies = {buffer: with_attributes_of(buffer, buffer.cpu()) for buffer in model.buffers() if not buffer.is_cpu}
    places = [
        (slots, name, b) for slots in map(buffer_slots, model.modules()) for name, b in slots.items() if b in copies
    ]
    for slots, name, buffer in places:
        slots[name] = copies[buffer]
    try:
        yield
    finally:
        for slots, name, buffer in places:
            if slots.get(name) is copies[buffer] and form(buffer) == form(copies[buffer]):
                slots[name] = buffer if same_bits(copies[buffer], buffer) else buffer.copy_(copies[buffer])
