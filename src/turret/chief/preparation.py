"""Check that a job can run on its workers, and bring its model into the form that they expect."""

from dataclasses import replace
from functools import partial
from itertools import chain

import torch
from torch import nn

from turret import seeding
from turret.data import handles
from turret.data.source import MicroBatch
from turret.distributed.group import WorkerGroup
from turret.distributed.transport import shippable
from turret.errors import TurretError, warn_once
from turret.objects.trees import tensors_in
from turret.quantised import move
from turret.state.buffers import Buffers
from turret.state.job import CheckedObjective, Job
from turret.state.placing import leave_meta, place
from turret.state.train_state import TrainState
from turret.step.towers import StepContext, Towers
from turret.torch_internals import global_step_hook_count
from turret.tower import modes


def check_combination(job: Job, state: TrainState, workers: int) -> None:
    """Refuse options that rule each other out."""
    if workers > 1 and global_step_hook_count():
        raise TurretError(
            "A global optimizer step hook is registered, which only this process would run. "
            "Register it on the `optimizer` itself, with register_step_pre_hook or register_step_post_hook."
        )
    job.strategy.check(job.plans(state, workers), workers)


def check_choice_of_towers(job: Job) -> None:
    """Refuse towers="auto" where more towers would not make each one smaller, or cannot be tried."""
    if any(objective.source.depends_on_towers for objective in job.objectives):
        raise TurretError('With PerTower data, `towers` sets the batch, so it cannot be "auto". Give a number.')
    if job.primary.rollouts:
        raise TurretError('With Rollouts, `towers` sets what is generated, so it cannot be "auto". Give a number.')
    job.strategy.check_auto_towers()


def check_shipping(job: Job, state: TrainState) -> None:
    """Refuse, by name, whatever cannot be sent to other processes."""
    handles.look(objective.source.given for objective in job.objectives if not objective.source.on_chief)
    shippable.check("model", state.model)
    shippable.check("strategy", job.strategy)
    for objective in job.objectives:
        pieces = {
            "tower": objective.binding.function,
            "optimizer": [state.optimizers[key] for key in objective.optimizer_keys],
            "data": objective.source,
            "grad_transforms": objective.grad_transforms,
            "tower_grad_transforms": objective.tower_grad_transforms,
        }
        if objective.rollouts:
            pieces |= {"generate": objective.rollouts.generate.function, **objective.rollouts.batching._asdict()}
        for argument, value in pieces.items():
            shippable.check(f"{objective.name}.{argument}".lstrip("."), value)


def _is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, chain(model.parameters(), model.buffers())))


def first_micro_batch(job: Job, objective: CheckedObjective, device: torch.device) -> MicroBatch:
    """The first tower's slice of a first batch."""
    with seeding.preserved(device):
        micro_batches = objective.source.sample(job.shard(WorkerGroup(device), objective.name))
    if not micro_batches:
        raise TurretError("`data` is empty. If it is a generator, it has been used up already.")
    return micro_batches[0]


def share_of_padding(job: Job, device: torch.device) -> float:
    """Compare the size of a first batch's tensors with what it would be if each example had a tower to itself."""
    objective = job.primary
    if objective.source.depends_on_towers or objective.rollouts:
        return 0.0
    with seeding.preserved(device):
        cut = objective.source.sample(job.shard(WorkerGroup(device), objective.name))
        finest = replace(job, towers=max(sum(micro_batch.size for micro_batch in cut), 1))
        apart = objective.source.sample(finest.shard(WorkerGroup(device), objective.name))
    padded, bare = (sum(t.numel() for t in tensors_in([each.data for each in batch])) for batch in (cut, apart))
    return max(1 - bare / padded, 0.0) if padded and not any(each.failure for each in apart) else 0.0


def prepare(job: Job, state: TrainState, device: torch.device, workers: int, *, for_loading: bool = False) -> None:
    """On the chief: initialise lazy layers, and put model and optimizers where the strategy expects them."""
    if _is_lazy(state.model):
        _initialise(job, state, device)
    plans = job.plans(state, workers)
    strategy = job.strategy_in_use = job.strategy.in_use(plans, workers, partial(warn_once, state.warned, "strategy"))
    strategy.advise(plans, partial(warn_once, state.warned, "advice on the strategy"))
    if job.cuda_graphs and device.type == "cuda" and not strategy.can_be_captured:
        warn_once(
            state.warned,
            "cuda_graphs strategy",
            f"cuda_graphs: Steps run eagerly, because under {type(strategy).__name__} the host decides in the middle "
            "of each what the GPU does next. Use Replicated or ShardedOptimizer, or leave `cuda_graphs` off.",
        )
    place(job, state, strategy.device_for_loading(device) if for_loading else device)


def prepare_to_follow(job: Job, state: TrainState, device: torch.device) -> None:
    """Initialise lazy layers and place the model, on a launched rank other than 0."""
    if _is_lazy(state.model):
        _initialise(job, state, device)
    leave_meta(state.model)
    place(job, state, device, on_chief=False)


def _initialise(job: Job, state: TrainState, device: torch.device) -> None:
    """Run each tower, or its `generate`, once in eval mode, which leaves running statistics alone."""
    move(state.model, device)
    at = StepContext(1, 1, seeding.base(job.seed, "initialise"))
    for objective in job.objectives:
        binding = objective.rollouts.generate if objective.rollouts else objective.binding
        towers = Towers(job, state, WorkerGroup(device), binding, Buffers(nn.Module()))
        with seeding.preserved(device), modes.evaluating(state.model), torch.no_grad():
            towers.run([first_micro_batch(job, objective, device)], at, towers.call)  # type: ignore[arg-type]
        towers.report(None)
    lazy = [name for name, tensor in state.model.state_dict(keep_vars=True).items() if nn.parameter.is_lazy(tensor)]
    if lazy:
        raise TurretError(
            f"The first batch does not reach the lazy parameter `{lazy[0]}`. Run that layer once yourself."
        )
