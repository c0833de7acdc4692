"""What goes into a checkpoint, and how a trainer is put back from one."""

import inspect
from collections import Counter, deque
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from turret.callbacks.base import Callback
from turret.chief.state import RunState
from turret.chief.workers import Workers
from turret.errors import CheckpointError, listed, logger
from turret.names import plain_name
from turret.runs import codec, weights
from turret.runs.checkpoints import Saved
from turret.runs.tensors import read_part
from turret.state import plain_attributes
from turret.state.changes import buffers_of, conform_state
from turret.state.job import Job, Task
from turret.state.loss_scale import LossScale
from turret.strategies.flat import is_packed
from turret.strategies.plan import names_in_groups
from turret.trees import map_tensors


def identity(job: Job) -> dict[str, Any]:
    """What may not change on a resume, since the run would silently become another."""
    facts = {"towers": job.towers, "seed": job.seed, "steps_per_epoch": job.steps_per_epoch}
    facts["secondary"] = [task.name for task in job.tasks[:-1]]  # type: ignore[assignment]
    for task in job.tasks:
        prefix = f"{task.name}/" if task.name else ""
        facts[f"{prefix}batch_size"] = task.source.batch_size
        facts[f"{prefix}data length"] = task.source.length
        facts[f"{prefix}optimizer"] = type(task.optimizer).__name__  # type: ignore[assignment]
    return facts


class Saver:
    """Copies a trainer's state out and in."""

    def __init__(
        self, workers: Workers, state: RunState, schedulers: dict[str, Any], callbacks: list[Callback]
    ) -> None:
        self._workers = workers
        self._job = workers.job
        self._state = state
        self._schedulers = schedulers
        self._callbacks = callbacks
        # Only what differs from this is saved, so that a script may be edited between a stop and a resume.
        self._baseline = plain_attributes.read(workers.job)
        self._scripted = self._numbers()

    def _numbers(self) -> dict[str, Any]:
        """The optimizers' and schedulers' numbers, by names for a message."""
        owners = {
            f"{task.name} optimizer group {at}".strip(): group
            for task in self._job.tasks
            for at, group in enumerate(task.optimizer.param_groups)
        }
        owners |= {f"{name} scheduler".strip(): each.state_dict() for name, each in self._schedulers.items()}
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

    def _stateful(self) -> dict[str, Any]:
        """Each object with a `state_dict`, by a name that survives adding one of another class."""
        owners = [("scheduler", f"{name}/", scheduler) for name, scheduler in self._schedulers.items()]
        owners += [("transform", f"{task.name}/", t) for task in self._job.tasks for t in task.grad_transforms]
        owners += [("callback", "", callback) for callback in self._callbacks]
        found, seen = {}, Counter[str]()
        for kind, prefix, owner in owners:
            if hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict"):
                name = f"{kind} {prefix.lstrip('/')}{type(owner).__name__}"
                seen[name] += 1
                found[f"{name} {seen[name]}"] = owner
        return found

    def rehearse(self) -> None:
        """Refuse now whatever the first save would refuse."""
        for name, owner in self._stateful().items():
            codec.encode(_state_of(owner), name, {})

    def capture(self) -> dict[str, Any]:
        """The three parts of a checkpoint. They hold the live tensors."""
        job, workers, state = self._job, self._workers, self._state
        positions = workers.current_positions()
        model = {plain_name(name): value for name, value in job.model.state_dict().items()}
        now = plain_attributes.read(job)
        return {
            "model": model,
            "optimizer": {task.name: _optimizer_state(job.model, task.optimizer) for task in job.tasks},
            "state": {
                "epochs": state.epochs,
                "examples": state.examples,
                "positions": positions,
                "scalings": {name: asdict(scaling) for name, scaling in workers.scalings.items()},
                "controls": plain_attributes.changed(self._baseline, now)
                | {k: v for k, v in now.items() if k[0] == "groups"},
                "buffers": {plain_name(n): b for n, b in buffers_of(job.model).items() if plain_name(n) not in model},
                "unreached": sorted(map(plain_name, workers.find_unreached())) if state.step else None,
                "scripted": self._scripted,
                "warned_unreached": state.warned_unreached,
                "objects": {name: saved for name, owner in self._stateful().items() if (saved := _state_of(owner))},
            },
        }

    def restore(self, saved: Saved) -> None:
        """Become the trainer that wrote `saved`. Nothing is changed unless the checkpoint fits."""
        job, workers = self._job, self._workers
        model, optimizers, state = (read_part(saved, part) for part in ("model", "optimizer", "state"))
        for name, now in identity(job).items():
            if saved.state["identity"].get(name) != now:
                raise CheckpointError(
                    f"{saved.path} was trained with {name} = {saved.state['identity'].get(name)!r}, but this trainer "
                    f"has {now!r}. Set it back to resume. {weights.WAY_ON}"
                )
        weights.check_fit(job.model, model, saved.path, optional=state["buffers"])
        for task in job.tasks:
            _check_groups(job.model, task, state["controls"]["groups", task.name], saved)
            task.source.check_rewind()

        self._warn_of_edits(saved, state.get("scripted", {}))
        plain_attributes.write(
            job, plain_attributes.changed(plain_attributes.read(job), self._baseline) | state["controls"]
        )
        _load_buffers(job.model, state["buffers"], workers.devices[0])
        weights.assign(job.model, model)
        for task in job.tasks:
            _load_optimizer_state(job.model, task.optimizer, optimizers[task.name], model)
        owners = self._stateful()
        for name, owner in owners.items():
            if name in state["objects"]:
                owner.load_state_dict(state["objects"][name])
        if orphans := [name for name in state["objects"] if name not in owners]:
            logger.warning("%s has state for %s, which this trainer lacks.", saved.path, listed(orphans))
        for feed in workers.worker.feeds.values():
            feed.close()
        workers.worker.feeds.clear()
        workers.positions = state["positions"]
        workers.scalings = {name: LossScale(**values) for name, values in state["scalings"].items()}
        if job.precision != saved.state["precision"]:
            workers.scalings = {name: LossScale.initial(job.precision) for name in workers.scalings}
        names = [name for name, _ in job.model.named_parameters()]
        unreached = state["unreached"]
        workers.unreached = None if unreached is None else {name for name in names if plain_name(name) in unreached}
        self._state.epochs, self._state.examples = state["epochs"], state["examples"]
        self._state.warned_unreached = state["warned_unreached"]


def _state_of(owner: Any) -> Any:
    """A scheduler's `state_dict` is all its attributes. Its functions are code, which the script brings again."""
    state = owner.state_dict()
    return _without_functions(state) if isinstance(owner, LRScheduler) else state


def _without_functions(state: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in state.items() if not inspect.isroutine(value) and type(value) is not partial}
    if "_schedulers" in kept:  # of a SequentialLR or a ChainedScheduler
        kept["_schedulers"] = [_without_functions(inner) for inner in kept["_schedulers"]]
    return kept


def _load_buffers(model: nn.Module, saved: dict[str, torch.Tensor | None], device: torch.device) -> None:
    """Load the buffers that `state_dict` leaves out; in place where they fit, which keeps ties and memory order."""
    for prefix, module in model.named_modules():
        for name, old in module._buffers.items():
            if (key := plain_name(f"{prefix}.{name}".lstrip("."))) not in saved:
                continue
            new = saved[key]
            if old is None or new is None:
                module._buffers[name] = None if new is None else new.to(device)
            elif (old.shape, old.dtype, old.layout) == (new.shape, new.dtype, torch.strided) and is_packed(old):
                old.detach().copy_(new)
            else:
                module._buffers[name] = new.to(device)


def _names(model: nn.Module, optimizer: Optimizer) -> list[str]:
    return [plain_name(name) for group in names_in_groups(model, optimizer) for name in group]


def _check_groups(model: nn.Module, task: Task, groups: list[dict[str, Any]], saved: Saved) -> None:
    known = {name for group in groups for name in group["params"]}
    if new := [name for name in _names(model, task.optimizer) if name not in known]:
        raise CheckpointError(
            f"The optimizer trains {listed(new)}, which the one in {saved.path} did not. {weights.WAY_ON}"
        )


def _optimizer_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """Its `state_dict`, with state by parameter name. Plain hyper-parameters are among the controls."""
    whole, names = dict(optimizer.state_dict()), _names(model, optimizer)
    state = dict(whole.pop("state"))
    by_name = {name: found for index, name in enumerate(names) if (found := state.pop(index, None))}
    groups = [{k: v for k, v in group.items() if isinstance(v, torch.Tensor)} for group in whole.pop("param_groups")]
    return {"state": by_name, "other state": state, "group tensors": groups, "extra": whole}


def _load_optimizer_state(
    model: nn.Module, optimizer: Optimizer, saved: dict[str, Any], saved_weights: dict[str, Any]
) -> None:
    names = _names(model, optimizer)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    found = {index: saved["state"][name] for index, name in enumerate(names) if name in saved["state"]}
    # torch's loading garbles strings and arrays, and casts each tensor to its parameter's dtype, which may lose bits.
    simple = {
        index: {key: value for key, value in state.items() if isinstance(value, torch.Tensor | int | float)}
        for index, state in found.items()
    }
    optimizer.load_state_dict(optimizer.state_dict() | saved["extra"] | {"state": simple | saved["other state"]})
    for index, state in found.items():
        parameter = parameters[index]
        loaded = optimizer.state[parameter]
        recast = getattr(saved_weights.get(names[index]), "dtype", parameter.dtype) != parameter.dtype
        for key, value in state.items():
            if key not in simple[index]:
                loaded[key] = _moved(value, parameter.device)
            elif isinstance(value, torch.Tensor) and key in loaded and loaded[key].dtype != value.dtype and not recast:
                loaded[key] = value
    for group, tensors in zip(optimizer.param_groups, saved["group tensors"], strict=True):
        group.update(
            {k: v.to(group[k].device) if isinstance(group.get(k), torch.Tensor) else v for k, v in tensors.items()}
        )
    conform_state(optimizer)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, deque):
        return deque(_moved(list(value), device), value.maxlen)
    return map_tensors(lambda tensor: tensor.to(device), value)
