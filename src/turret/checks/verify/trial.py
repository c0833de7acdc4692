"""Compute one batch's gradient for `verify`, note what the towers wrote, and undo it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from turret import seeding
from turret.checks.verify.fixed_noise import FixedNoise
from turret.data.source import MicroBatch
from turret.distributed.group import WorkerGroup
from turret.errors import TowerError
from turret.gradients.summation import numbers
from turret.objects.fields import is_code
from turret.objects.record import Record
from turret.state.buffers import Buffers
from turret.state.job import CheckedObjective, Job
from turret.state.places import module_roots
from turret.state.train_state import TrainState
from turret.step.accumulation import Accumulator
from turret.step.captured import Captured, CaptureRequest
from turret.step.towers import StepContext, Towers
from turret.strategies.weights import Weights
from turret.tensors import buffers_of, same_bits, set_tensors
from turret.wrapped import copy_of, is_wrapper


class Trial(NamedTuple):
    gradient: torch.Tensor  # the weighted average, flattened
    towers: list[torch.Tensor]  # each tower's own gradient
    buffers: dict[str, torch.Tensor | None]  # as the update would leave them
    written: list[str]  # parameters that the forward passes changed
    attributes: list[str]  # attributes that the towers left with different values
    failure: TowerError | None
    samples: bool


@contextmanager
def _leaving_no_trace(state: TrainState, buffers: Buffers) -> Iterator[None]:
    record = Record(module_roots(state.model), is_code)
    try:
        with buffers.preserved():
            yield
    finally:
        record.undo()


def trial(
    job: Job,
    state: TrainState,
    objective: CheckedObjective,
    micro_batches: list[MicroBatch],
    at: StepContext,
    device: torch.device,
    *,
    leaky: bool = False,
) -> Trial:
    """Run the towers on one batch. If `leaky`, each sees the attributes that the last wrote, as in a plain loop."""
    model, plan, buffers = state.model, job.plan(state, objective, 1), Buffers(state.model)
    weights = {name: copy_of(parameter) for name, parameter in model.named_parameters()}
    homes = {parameter: parameter.data for parameter in model.parameters() if not is_wrapper(parameter)}
    towers = Towers(job, state, WorkerGroup(device), objective.binding, buffers, plan.parameters, isolates=not leaky)
    sums, captured = Accumulator(model, plan, range(job.towers), ()), Captured(CaptureRequest(tower_gradients=True))
    shares: dict[int, float] = {}
    noises: list[FixedNoise] = []

    def run_tower(micro_batch: MicroBatch) -> None:
        noises.append(FixedNoise(micro_batch))
        with noises[-1]:  # in backward too, where checkpointed code draws again
            loss, weight, logs = towers.forward(micro_batch, read_weight=True)
            if micro_batch is micro_batches[0]:
                buffers.keep()
            shares[micro_batch.tower] = sums.backward(micro_batch.tower, loss, weight, logs, towers.gatherers).weight

    with _leaving_no_trace(state, buffers):
        sums.begin(1.0, 1.0, True, captured)
        try:
            with sdpa_kernel(SDPBackend.MATH), torch.enable_grad():
                towers.run(micro_batches, at, run_tower)
            sums.finish()
            if device.type == "cuda":
                torch.cuda.synchronize(device)  # what is captured has then reached the host
            written = [
                name
                for name, p in model.named_parameters()
                if not same_bits(p, weights[name]) or p.data_ptr() != homes.get(p, p).data_ptr()
            ]
            attributes = (
                [name.removeprefix("model.") for name in towers.attributes.unequal()] if towers.attributes else []
            )
            if not written and not (towers.failure and leaky):
                towers.report(None)
                buffers.commit(buffers.writes(compare=False))
            kept = {name: None if b is None else copy_of(b) for name, b in buffers_of(model).items()}
        finally:
            for parameter, home in homes.items():
                parameter.data = home
            changed = {n: weights[n] for n, p in model.named_parameters() if not same_bits(p, weights[n])}
            set_tensors(model, changed, device)

    def flat(named: dict[str, torch.Tensor]) -> torch.Tensor:
        pieces = [named.get(name, torch.zeros(p.shape)) for name, p in zip(plan.names, plan.parameters, strict=True)]
        dense = [piece.to_dense().reshape(-1) for piece in pieces]
        return torch.cat([numbers(piece).reshape(-1).double() for piece in dense])

    own = {tower: flat(named) for tower, named in captured.tower_gradients.items()}
    total = sum((own[tower] * (shares[tower] or 1) for tower in own), flat({}))
    average = total / (sum(shares.values()) or 1)
    samples = any(each.has_sampled for each in noises)
    return Trial(average, list(own.values()), kept, written, attributes, towers.failure, samples)


def losses_alone(
    job: Job, state: TrainState, micro_batches: dict[str, MicroBatch], device: torch.device, weights: Weights
) -> dict[str, float]:
    """Return each objective's loss on a micro-batch, run as the only tower. An objective that fails is left out."""
    found: dict[str, float] = {}
    job, at = replace(job, towers=1), StepContext(1, 1, seeding.base(job.seed, "verify"))
    for objective in job.objectives:
        buffers = Buffers(state.model)
        towers = Towers(job, state, WorkerGroup(device), objective.binding, buffers, weights=weights)

        def measure(micro_batch: MicroBatch, towers: Towers = towers, name: str = objective.name) -> None:
            found[name] = towers.forward(micro_batch, read_weight=True)[0].item()

        with _leaving_no_trace(state, buffers), seeding.preserved(device), torch.enable_grad():
            towers.run([micro_batches[objective.name]._replace(tower=0, offset=0)], at, measure)
    return found
