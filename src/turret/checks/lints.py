"""Point out set-ups, by a script or a callback, that would not train what the user meant."""

import copy
import warnings
from types import SimpleNamespace
from typing import Any

from torch import nn

from turret import seeding
from turret.errors import TurretError, listed, logger, warn_once
from turret.state import hyper
from turret.state.job import Job
from turret.state.train_state import TrainState
from turret.step.schedulers import stepped_schedulers
from turret.strategies.wrappers import parameters_of
from turret.torch_internals import BatchNorm, module_fields
from turret.tower.batch_norm import SyncedBatchNorm

Groups = list[dict[str, Any]]


def _drops_out(module: nn.Module) -> bool:
    rates = {name: value for name, value in module_fields(module).items() if isinstance(value, float) and value > 0}
    return any("dropout" in name or (name == "p" and "Drop" in type(module).__name__) for name in rates)


def warn_of_eval_mode(state: TrainState) -> None:
    """Warn of dropout that is off in trained modules. `from_pretrained` sets eval mode, and a wrapper hides that."""
    trained = {id(p) for optimizer in state.optimizers.values() for p in parameters_of(optimizer) if p.requires_grad}
    names: list[str] = []
    for name, part in state.model.named_modules():
        if part.training or not name or any(name.startswith(f"{outer}.") for outer in names):
            continue
        asleep = [module for module in part.modules() if not module.training]
        if any(map(_drops_out, asleep)) and any(id(parameter) in trained for parameter in part.parameters()):
            names.append(name)
    if names:
        warn_once(
            state.warned,
            "eval mode",
            f"{listed(names)} is trained in eval mode, so its dropout is off; `from_pretrained` leaves a model so. "
            "Call model.train() before `fit`. To train without dropout, set its rate to 0.",
        )


def warn_of_lengths(job: Job, state: TrainState) -> None:
    """Warn if `lengths` saves nothing, or makes batch norm's statistics those of one length."""
    if all(objective.examples.lengths is None for objective in job.objectives):
        return
    norms = [
        name
        for name, module in state.model.named_modules()
        if isinstance(module, BatchNorm) and module.training and not isinstance(module, SyncedBatchNorm)
    ]
    if job.towers == 1:
        warn_once(state.warned, "lengths", "`lengths` saves nothing with one tower. Pass `towers`, such as 4.")
    elif norms:
        warn_once(
            state.warned,
            "lengths",
            f"With `lengths`, {listed(norms)} normalise(s) examples of about the same length, and the running "
            "statistics follow one tower. For those of the whole batch, use turret.sync_batch_norm(model).",
        )


def scheduled_groups(state: TrainState) -> dict[str, Groups]:
    """The hyper-parameters of each optimizer whose schedulers set them at every step."""
    names = [name for name in state.schedulers if stepped_schedulers(state, name)]
    return {name: list(map(hyper.of_group, state.optimizers[name].param_groups)) for name in names}


def refuse_overwriting(state: TrainState, before: dict[str, Groups]) -> None:
    """Undo and refuse a callback's setting that a scheduler would overwrite. `before` is from `scheduled_groups`."""
    for name, now in scheduled_groups(state).items():
        old, schedulers = before[name], stepped_schedulers(state, name)
        if now == old or len(now) != len(old):
            continue
        kind = type(schedulers[-1]).__name__
        for was, given, unedited, edited in zip(old, now, _next(schedulers, old), _next(schedulers, now), strict=False):
            for key in (key for key in given if isinstance(given[key], int | float) and key in was):
                forgotten = given[key] != was[key] and edited[key] == unedited[key]
                if forgotten and abs(edited[key] - was[key]) < abs(edited[key] - given[key]):
                    for group, values in zip(state.optimizers[name].param_groups, old, strict=True):
                        hyper.assign(group, values)
                    raise TurretError(
                        f"A callback set `{key}` to {given[key]:.6g}, but the scheduler, a {kind}, would put it back "
                        f"to {edited[key]:.6g} after one step. Change the scheduler too, such as its `base_lrs`."
                    )


def _next(schedulers: list[Any], groups: Groups) -> Groups:
    """Step copies of the schedulers on a copy of `groups`, and return the result; an empty list if that fails."""
    optimizer = SimpleNamespace(param_groups=copy.deepcopy(groups), step=lambda: None)
    try:
        with warnings.catch_warnings(action="ignore"), seeding.preserved():
            for scheduler in schedulers:
                optimizer.defaults = scheduler.optimizer.defaults
                copy.deepcopy(scheduler, {id(scheduler.optimizer): optimizer}).step()
    except Exception:
        return []
    return optimizer.param_groups


def warn_of_unreached(state: TrainState) -> None:
    if state.unreached and not state.warned_unreached:
        state.warned_unreached = True
        logger.warning(
            "By step %d, no tower has given a gradient to %s. Unless that is meant, look for a detach() or an "
            "unused layer; if it is, set requires_grad=False.",
            state.step,
            listed(sorted(state.unreached)),
        )
