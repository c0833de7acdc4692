"""Move the model and the optimizers' state to where the strategy needs them, and back after training."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from turret.checkpoint.tensor_files import is_mapped
from turret.disk import scratch
from turret.errors import warn_once
from turret.objects.trees import tensors_in
from turret.quantised import move
from turret.seeding import CPU
from turret.state import weight_views
from turret.state.job import Job
from turret.state.train_state import TrainState
from turret.strategies.moving import map_state
from turret.strategies.released import placeholder
from turret.tensors import form, same_bits, with_attributes_of
from turret.torch_internals import buffer_slots, forget_jit_optimizations


def place(job: Job, state: TrainState, device: torch.device, *, on_chief: bool = True) -> None:
    """Have the strategy move the model and the optimizers' state. The user's views of the weights follow them."""
    model, strategy, views = state.model, job.strategy_in_use, weight_views.find(job, state)
    if on_chief:
        strategy.check_views([view.name for view in views])
    strategy.place_model(model, device, exact=job.exact, on_chief=on_chief)
    weight_views.follow(views)
    for module in model.modules() if job.exact else ():
        if isinstance(module, torch.jit.ScriptModule):
            forget_jit_optimizations(module)
    if job.strategy.shards_weights and not strategy.shards_weights:
        _leave_checkpoint(job, state)
    strategy.place_state(state.optimizers.values())


def _leave_checkpoint(job: Job, state: TrainState) -> None:
    """Copy any optimizer state that is still in a checkpoint's file, from which it was meant to be scattered."""
    folder = job.strategy.folder_for(state.model)

    def own(tensor: torch.Tensor) -> torch.Tensor:
        return scratch.room_for(tensor, folder).copy_(tensor) if is_mapped(tensor) else tensor

    for optimizer in state.optimizers.values():
        for values in optimizer.state.values():
            if type(values) is dict and any(map(is_mapped, tensors_in(values))):
                values.update(map_state(own, values))


def restore_placement(job: Job, state: TrainState) -> None:
    """After training: put the model in its strategy's `home`, and the optimizers' state beside the weights."""
    if home := job.strategy.home:
        views = weight_views.find(job, state)
        move(state.model, home)
        weight_views.follow(views)
        _leave_checkpoint(job, state)
        job.strategy_in_use.place_state(state.optimizers.values())
    job.strategy_in_use.return_state(state.optimizers.values(), partial(warn_once, state.warned, "state on host"))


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
    """Within this context, the model has host copies of its buffers. Writes to the copies are kept."""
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
