"""What goes into a checkpoint, and how a trainer is put back from one."""

import inspect
from collections import Counter
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from turret.chief.workers import Workers
from turret.errors import CheckpointError, listed, logger
from turret.names import plain_name
from turret.runs import codec, weights
from turret.runs.checkpoints import Saved
from turret.runs.tensors import read_part
from turret.state import optimizers, plain_attributes
from turret.state.changes import conform_state
from turret.state.job import Job
from turret.state.loss_scale import LossScale
from turret.state.train_state import TrainState
from turret.strategies.moving import map_state
from turret.strategies.plan import names_in_groups
from turret.strategies.wrappers import is_torchs
from turret.tensors import buffers_of, placed, set_tensors, with_places
from turret.torch_internals import step_hook_count
from turret.tower.carried import Carried
from turret.trees import tensors_in

_RESHAPED = "If a callback changed the model's structure, as pruning does, make the same change before `fit`. "


def identity(job: Job, state: TrainState) -> dict[str, Any]:
    """What may not change on a resume, since the run would silently become another."""
    facts: dict[str, Any] = {"towers": job.towers, "seed": job.seed, "steps_per_epoch": job.steps_per_epoch}
    facts["secondary"] = [objective.name for objective in job.objectives[:-1]]
    for objective in job.objectives:
        prefix = f"{objective.name}/" if objective.name else ""
        facts[f"{prefix}batch_size"] = objective.source.batch_size
        facts[f"{prefix}data length"] = objective.source.length
        facts[f"{prefix}optimizer"] = type(state.optimizers[objective.name]).__name__
    return facts


def stateful_objects(job: Job, state: TrainState) -> dict[str, Any]:
    """Each object with a `state_dict`, by a name that survives adding one of another class."""
    owners = [("scheduler", f"{name}/", scheduler) for name, scheduler in state.schedulers.items()]
    owners += [("transform", f"{each.name}/", t) for each in job.objectives for t in each.grad_transforms]
    owners += [("callback", "", callback) for callback in state.callbacks]
    found, seen = {}, Counter[str]()
    for kind, prefix, owner in owners:
        if hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict"):
            name = f"{kind} {prefix.lstrip('/')}{type(owner).__name__}"
            seen[name] += 1
            found[f"{name} {seen[name]}"] = owner
    return found


class Saver:
    """Copies a `TrainState` out and in."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._job, self._state = workers.job, workers.state
        # Only what differs from this is saved, so that a script may be edited between a stop and a resume.
        self._baseline = plain_attributes.read(self._state)
        self._scripted = self._numbers()

    def _numbers(self) -> dict[str, Any]:
        """The optimizers' and schedulers' numbers, by names for a message."""
        owners = {
            f"{name} optimizer group {at}".strip(): group
            for name, optimizer in self._state.optimizers.items()
            for at, group in enumerate(optimizer.param_groups)
        }
        owners |= {f"{name} scheduler".strip(): each.state_dict() for name, each in self._state.schedulers.items()}
        return {
            f"{key} of the {owner}": value
            for owner, values in owners.items()
            for key, value in values.items()
            if type(value) in (int, float) and not key.startswith("_")
        }

    def _warn_of_edits(self, saved: Saved, first: dict[str, Any]) -> None:
        """A resume keeps the checkpoint's hyper-parameters, so an edit of them in the script has no effect."""
        now, self._scripted = self._scripted, first or self._scripted
        if edits := [f"{key} from {old} to {now[key]}" for key, old in first.items() if now.get(key, old) != old]:
            logger.warning(
                "The script has changed %s, but the run goes on with the values in %s. Set new ones in a callback, "
                "or use callbacks.Restore with another `run_dir`.",
                *("; ".join(edits), saved.path),
            )

    def rehearse(self) -> None:
        """Refuse now whatever the first save would refuse."""
        for name, owner in stateful_objects(self._job, self._state).items():
            codec.encode(_state_of(owner), name, {})

    def capture(self) -> dict[str, Any]:
        """The three parts of a checkpoint. They hold the live tensors."""
        self._workers.gather_progress()
        state, now, device = self._state, plain_attributes.read(self._state), self._workers.devices[0]
        model = {plain_name(name): value for name, value in state.model.state_dict().items()}
        groups = {key: value for key, value in now.items() if key[0] == "groups"}
        objects = stateful_objects(self._job, state)
        return {
            "model": model,
            "optimizer": {name: _optimizer_state(state.model, each) for name, each in state.optimizers.items()},
            "state": {
                "epochs": state.epochs,
                "examples": state.examples,
                "positions": state.positions,
                "finished_updates": state.finished_updates,
                "started": state.started,
                "carried": with_places(_in_order(state.carried), device),
                "unchecked": sorted(state.unchecked),
                "assignments": self._workers.assignments.saved(device),
                "replaced modules": self._workers.assignments.replaced_modules(),
                "scalings": {name: asdict(loss_scale) for name, loss_scale in state.loss_scales.items()},
                "controls": plain_attributes.changed(self._baseline, now) | groups,
                "buffers": {plain_name(n): b for n, b in buffers_of(state.model).items() if plain_name(n) not in model},
                "unreached": sorted(map(plain_name, state.unreached or ())) if state.step else None,
                "scripted": self._scripted,
                "warned_unreached": state.warned_unreached,
                "objects": {name: saved for name, owner in objects.items() if (saved := _state_of(owner))},
            },
        }

    def restore(self, saved: Saved) -> None:
        """Take on the state that `saved` holds. Nothing is changed unless the checkpoint fits."""
        job, state, workers = self._job, self._state, self._workers
        # The largest part goes first, since each is both mapped and copied while it is read.
        optimizer_states, model, rest = (read_part(saved, part) for part in ("optimizer", "model", "state"))
        for name, now in identity(job, state).items():
            if saved.state["identity"].get(name) != now:
                raise CheckpointError(
                    f"{saved.path} was trained with {name} = {saved.state['identity'].get(name)!r}, but this trainer "
                    f"has {now!r}. Set it back to resume. {weights.WAY_ON}"
                )
        weights.check_fit(state.model, model, saved.path, optional=rest["buffers"], advice=_RESHAPED)
        for objective in job.objectives:
            _check_groups(
                state.model, state.optimizers[objective.name], rest["controls"]["groups", objective.name], saved
            )
            objective.source.check_rewind()

        self._warn_of_edits(saved, rest.get("scripted", {}))
        workers.assignments.undo()
        back_to_script = plain_attributes.changed(plain_attributes.read(state), self._baseline)
        plain_attributes.write(state, back_to_script | rest["controls"])
        workers.assignments.restore(rest.get("assignments", []), rest.get("replaced modules", {}), workers.devices[0])
        names = [name for name in buffers_of(state.model) if plain_name(name) in rest["buffers"]]
        set_tensors(state.model, {name: rest["buffers"][plain_name(name)] for name in names}, workers.devices[0])
        weights.assign(state.model, model)
        for name, optimizer in state.optimizers.items():
            _load_optimizer_state(state.model, optimizer, optimizer_states[name], model)
        owners = stateful_objects(job, state)
        for name, owner in owners.items():
            if name in rest["objects"]:
                owner.load_state_dict(rest["objects"][name])
        if orphans := [name for name in rest["objects"] if name not in owners]:
            logger.warning("%s has state for %s, which this trainer lacks.", saved.path, listed(orphans))
        while workers.worker.feeds:
            workers.worker.feeds.popitem()[1].close()
        state.positions, state.finished_updates = rest["positions"], rest.get("finished_updates", [])
        state.started, state.owed = rest.get("started", []), {}
        state.carried = placed(rest["carried"], workers.devices[0]) if "carried" in rest else {}
        # Other workers than before may see other globals.
        state.unchecked = set(state.optimizers if workers.size > 1 else rest.get("unchecked", ()))
        state.loss_scales = {
            name: LossScale(**values) if job.precision == saved.state["precision"] else LossScale.initial(job.precision)
            for name, values in rest["scalings"].items()
        }
        names, unreached = [name for name, _ in state.model.named_parameters()], rest["unreached"]
        state.unreached = None if unreached is None else {name for name in names if plain_name(name) in unreached}
        state.epochs, state.examples, state.warned_unreached = (
            rest["epochs"],
            rest["examples"],
            rest["warned_unreached"],
        )


def _in_order(carried: dict[str, Carried]) -> dict[str, Carried]:
    """The same, whichever workers held them."""
    return {name: {tower: own for tower, own in sorted(each.items()) if own} for name, each in sorted(carried.items())}


def _state_of(owner: Any) -> Any:
    """A scheduler's `state_dict` is all its attributes. Its functions are code, which the script brings again."""
    state = owner.state_dict()
    return _without_functions(state) if isinstance(owner, LRScheduler) else state


def _without_functions(state: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in state.items() if not inspect.isroutine(value) and type(value) is not partial}
    if "_schedulers" in kept:  # of a SequentialLR or a ChainedScheduler
        kept["_schedulers"] = [_without_functions(inner) for inner in kept["_schedulers"]]
    return kept


def _names(model: nn.Module, optimizer: Optimizer) -> list[str]:
    return [plain_name(name) for group in names_in_groups(model, optimizer) for name in group]


def _check_groups(model: nn.Module, optimizer: Optimizer, groups: list[dict[str, Any]], saved: Saved) -> None:
    known = {name for group in groups for name in group["params"]}
    if new := [name for name in _names(model, optimizer) if name not in known]:
        raise CheckpointError(
            f"The optimizer trains {listed(new)}, which the one in {saved.path} did not. {weights.WAY_ON}"
        )


def _optimizer_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """Its `state_dict`, with state by parameter name. Plain hyper-parameters are among the controls."""
    whole, names, exported = optimizer.state_dict(), _names(model, optimizer), optimizers.export(optimizer)
    is_usual = isinstance(whole, dict) and {"state", "param_groups"} <= whole.keys()
    if not is_usual or (len(exported) > 1 and type(optimizer).state_dict is not Optimizer.state_dict):
        covered = set(map(id, tensors_in(whole)))
        for each in exported:  # a wrapper's `state_dict` may give only the inner one's
            each["state"] = None if covered.issuperset(map(id, tensors_in(each["state"]))) else each["state"]
        return {"own": whole, "within": exported}
    whole, exported[0]["state"] = dict(whole), None
    state = dict(whole.pop("state"))
    by_name = {name: found for index, name in enumerate(names) if (found := state.pop(index, None))}
    groups = [{k: v for k, v in group.items() if isinstance(v, torch.Tensor)} for group in whole.pop("param_groups")]
    saved = {"state": by_name, "other state": state, "group tensors": groups, "extra": whole}
    is_torchs_alone = is_torchs(optimizer) and not step_hook_count(optimizer)
    return saved if is_torchs_alone else saved | {"within": exported}


def _load_optimizer_state(
    model: nn.Module, optimizer: Optimizer, saved: dict[str, Any], saved_weights: dict[str, Any]
) -> None:
    if "own" in saved:
        with optimizers.keeping_identity(optimizer):
            optimizer.load_state_dict(saved["own"])
        optimizers.adopt(optimizer, saved["within"])
        conform_state(optimizer)
        return
    names = _names(model, optimizer)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    found = {index: saved["state"][name] for index, name in enumerate(names) if name in saved["state"]}
    # torch's loading garbles strings and arrays, and casts each tensor to its parameter's dtype, which may lose bits.
    simple = {
        index: {key: value for key, value in state.items() if isinstance(value, torch.Tensor | int | float)}
        for index, state in found.items()
    }
    with optimizers.keeping_identity(optimizer):
        optimizer.load_state_dict(optimizer.state_dict() | saved["extra"] | {"state": simple | saved["other state"]})
    if "within" in saved:
        optimizers.adopt(optimizer, saved["within"])
    for index, state in found.items():
        parameter = parameters[index]
        loaded = optimizer.state[parameter]
        recast = getattr(saved_weights.get(names[index]), "dtype", parameter.dtype) != parameter.dtype
        for key, value in state.items():
            if key not in simple[index]:
                loaded[key] = map_state(partial(torch.Tensor.to, device=parameter.device), value)
            elif isinstance(value, torch.Tensor) and key in loaded and loaded[key].dtype != value.dtype and not recast:
                loaded[key] = value
    for group, tensors in zip(optimizer.param_groups, saved["group tensors"], strict=True):
        group.update(
            {k: v.to(group[k].device) if isinstance(group.get(k), torch.Tensor) else v for k, v in tensors.items()}
        )
    conform_state(optimizer)
