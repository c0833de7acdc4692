"""Check that a job can run on its workers, and bring its model into the form that they expect."""

from itertools import chain

import torch
from torch import nn

from turret import seeding
from turret.cluster.group import WorkerGroup
from turret.cluster.transport import shipping
from turret.data.source import Part
from turret.errors import TurretError
from turret.state.buffers import Buffers
from turret.state.changes import conform_state
from turret.state.job import Job, Task
from turret.step.towers import Runner, StepContext
from turret.strategies.choice import Async
from turret.strategies.flat import ALIGNMENT, is_packed
from turret.strategies.hooks import global_hook_count, hook_count
from turret.strategies.sharded import ShardedOptimizer
from turret.tower import modes


def check_combination(job: Job, workers: int) -> None:
    """Refuse options that rule each other out."""
    if job.exact and job.compile:
        raise TurretError(
            "`exact` and `compile` rule each other out: the compiler picks kernels by the shapes that each worker "
            "has seen, so the bits would depend on the devices. Turn one of them off."
        )
    if workers > 1 and global_hook_count():
        raise TurretError(
            "A global optimizer step hook is registered, which only this process would run. "
            "Register it on the `optimizer` itself, with register_step_pre_hook or register_step_post_hook."
        )
    if isinstance(job.strategy, Async):
        problems = {
            "`exact`, since its result depends on timing": job.exact,
            "`secondary` objectives, since it has no order of updates": len(job.tasks) > 1,
            "hooks on the optimizer's step, since it steps a copy of the weights": hook_count(job.primary.optimizer),
        }
        for problem, present in problems.items():
            if present:
                raise TurretError(f"The Async `strategy` does not take {problem}. Use a synchronous strategy.")
    if isinstance(job.strategy, ShardedOptimizer):
        job.strategy._place([job.plan(task, workers) for task in job.tasks if not is_lazy(job.model)], workers)


def check_shipping(job: Job) -> None:
    """Refuse, by name, whatever cannot be sent to other processes."""
    shipping.check("model", job.model)
    shipping.check("strategy", job.strategy)
    for task in job.tasks:
        parts = {
            "tower": task.binding.function,
            "optimizer": task.optimizer,
            "data": task.source,
            "grad_transforms": task.grad_transforms,
            "tower_grad_transforms": task.tower_grad_transforms,
        }
        for argument, value in parts.items():
            shipping.check(f"{task.name}.{argument}".lstrip("."), value)


def is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, chain(model.parameters(), model.buffers())))


def first_part(job: Job, task: Task, device: torch.device) -> Part:
    """The first tower's slice of a first batch."""
    with seeding.preserved(device):
        parts = task.source.sample(job.place(WorkerGroup(device), task.name))
    if not parts:
        raise TurretError("`data` is empty. If it is a generator, it has been used up already.")
    return parts[0]


def prepare(job: Job, device: torch.device) -> None:
    """Move the model and the optimizers' state to the chief's device, and initialise lazy layers."""
    model = job.model
    model.to(device)
    if is_lazy(model):
        _initialise(job, device)
    for parameter in model.parameters():
        if not is_packed(parameter) or (job.exact and parameter.is_cpu and parameter.data_ptr() % ALIGNMENT):
            parameter.data = parameter.data.clone()
    for task in job.tasks:
        conform_state(task.optimizer)


def _initialise(job: Job, device: torch.device) -> None:
    """Run each tower once, in eval mode, which leaves running statistics alone."""
    moment = StepContext(1, 1, seeding.base(job.seed, "initialise"))
    for task in job.tasks:
        runner = Runner(job, WorkerGroup(device), task.binding, Buffers(nn.Module()))
        with seeding.preserved(device), modes.evaluating(job.model), torch.no_grad():
            runner.run([first_part(job, task, device)], moment, runner.forward)  # type: ignore[arg-type]
        runner.report(None)
    lazy = [name for name, tensor in job.model.state_dict(keep_vars=True).items() if nn.parameter.is_lazy(tensor)]
    if lazy:
        raise TurretError(
            f"The first batch does not reach the lazy parameter `{lazy[0]}`. Run that layer once yourself."
        )
