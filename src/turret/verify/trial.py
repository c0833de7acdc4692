"""Compute one batch's gradient for `verify`, note what the towers wrote, and undo it."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from turret.cluster.group import WorkerGroup
from turret.data.source import Part
from turret.gradients.summation import numbers
from turret.state.buffers import Buffers
from turret.state.job import CheckedObjective, Job
from turret.state.train_state import TrainState
from turret.step.accumulation import Accumulator
from turret.step.captured import Captured, CaptureRequest
from turret.step.towers import StepContext, Towers
from turret.tensors import buffers_of, same_bits, set_tensors
from turret.torch_internals import has_forward_pre_hooks
from turret.verify.fixed_noise import FixedNoise


class Trial(NamedTuple):
    gradient: torch.Tensor  # the weighted average, flattened
    towers: list[torch.Tensor]  # each tower's own
    buffers: dict[str, torch.Tensor | None]  # as the update would leave them
    written: list[str]  # parameters and attributes that the forward passes changed


def trial(
    job: Job, state: TrainState, objective: CheckedObjective, parts: list[Part], at: StepContext, device: torch.device
) -> Trial:
    model, plan, buffers = state.model, job.plan(state, objective, 1), Buffers(state.model)
    weights = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    attributes = {name: _attributes(module) for name, module in model.named_modules()}
    homes = {parameter: parameter.data for parameter in model.parameters()}
    towers = Towers(job, state, WorkerGroup(device), objective.binding, buffers, plan.parameters)
    sums, captured = Accumulator(model, plan, range(job.towers), ()), Captured(CaptureRequest(tower_gradients=True))
    shares: dict[int, float] = {}

    def run_tower(part: Part) -> None:
        with FixedNoise(part):  # in backward too, where checkpointed code draws again
            output = towers.call(part)
            if part is parts[0]:
                buffers.keep()
            shares[part.tower] = sums.backward(output, towers.gatherers.get(part.tower)).weight

    buffers.save()
    sums.begin(1.0, 1.0, True, captured)
    try:
        with sdpa_kernel(SDPBackend.MATH), torch.enable_grad():
            towers.run(parts, at, run_tower)
        sums.finish()
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # what is captured has then reached the host
        written = [
            name
            for name, p in model.named_parameters()
            if not same_bits(p, weights[name]) or p.data_ptr() != homes[p].data_ptr()
        ]
        for name, module in model.named_modules():
            now = _attributes(module)
            written += [f"{name}.{key}".lstrip(".") for key in now if not _same(now[key], attributes[name].get(key))]
        if not written:
            towers.report(None)
            buffers.commit(buffers.writes(compare=False))
        kept = {name: None if b is None else b.clone() for name, b in buffers_of(model).items()}
    finally:
        buffers.reset()
        for parameter, home in homes.items():
            parameter.data = home
        set_tensors(model, {n: weights[n] for n, p in model.named_parameters() if not same_bits(p, weights[n])}, device)
        for name, module in model.named_modules():
            _restore(module, attributes[name])

    def flat(named: dict[str, torch.Tensor]) -> torch.Tensor:
        pieces = [named.get(name, torch.zeros(p.shape)) for name, p in zip(plan.names, plan.parameters, strict=True)]
        dense = [piece.to_dense().reshape(-1) for piece in pieces]
        return torch.cat([numbers(piece).reshape(-1).double() for piece in dense])

    own = {tower: flat(named) for tower, named in captured.tower_gradients.items()}
    total = sum((own[tower] * (shares[tower] or 1) for tower in own), flat({}))
    return Trial(total / (sum(shares.values()) or 1), list(own.values()), kept, written)


def _attributes(module: nn.Module) -> dict[str, Any]:
    """A module's own plain state, each item with a copy. Hooks such as weight norm's rewrite tensors."""
    kinds = (bool, int, float, str, list, type(None)) + (() if has_forward_pre_hooks(module) else (torch.Tensor,))
    found = {key: value for key, value in vars(module).items() if isinstance(value, kinds)}
    return {
        key: (
            value,
            value.detach().clone()
            if isinstance(value, torch.Tensor)
            else value[:]
            if isinstance(value, list)
            else value,
        )
        for key, value in found.items()
        if not key.startswith("_flat_weight")
    }


def _same(now: tuple[Any, Any], before: tuple[Any, Any] | None) -> bool:
    if before is None or type(now[1]) is not type(before[1]):
        return False
    if isinstance(now[1], torch.Tensor):
        return bool(same_bits(now[1], before[1]))
    return len(now[1]) == len(before[1]) if isinstance(now[1], list) else now[1] is before[1] or now[1] == before[1]


def _restore(module: nn.Module, before: dict[str, Any]) -> None:
    for key in _attributes(module).keys() - before.keys():
        del vars(module)[key]
    for key, (value, copy) in before.items():
        vars(module)[key] = value
        if isinstance(value, list):
            value[:] = copy
        elif isinstance(value, torch.Tensor) and not same_bits(value, copy):
            value.detach().copy_(copy)
