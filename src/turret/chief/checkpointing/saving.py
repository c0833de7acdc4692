"""What goes into a checkpoint, and how that is loaded. `resuming.py` decides whether it may be."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import torch

from turret import quantised, seeding
from turret.checkpoint import codec, packing, weights
from turret.checkpoint.checkpoints import Saved
from turret.checkpoint.tensors import Encoded, encode_parts, read_part
from turret.chief.checkpointing import migration
from turret.chief.checkpointing.experiment import Experiment
from turret.chief.checkpointing.first_step import check_saving
from turret.chief.checkpointing.frozen import FrozenWeights
from turret.chief.checkpointing.optimizer_saving import check_groups, load_optimizer_state, optimizer_state
from turret.chief.checkpointing.plain_tensors import PlainTensors
from turret.chief.checkpointing.stages import Stages
from turret.chief.preparation import prepare
from turret.chief.workers import Workers
from turret.data.feed import Position
from turret.disk import scratch
from turret.errors import CheckpointError, WorkerError
from turret.exporting import layout
from turret.state import plain_attributes, touched
from turret.state.job import Job
from turret.state.loss_scale import LossScale
from turret.state.schedules import load_state, state_of
from turret.state.train_state import PRIMARY, TrainState
from turret.strategies.wrappers import parameters_of
from turret.tensors import buffers_of, placed, plain_name, set_tensors, with_places
from turret.tower.carried import Carried

_RESHAPED = "If a callback changed the model's structure, as pruning does, make the same change before `fit`. "


def identity(job: Job, state: TrainState) -> dict[str, Any]:
    """What may not change on a resume, since the run would silently become another."""
    facts: dict[str, Any] = {"towers": job.towers, "seed": job.seed, "steps_per_epoch": job.steps_per_epoch}
    facts["secondary"] = [objective.name for objective in job.objectives[:-1]]
    for objective in job.objectives:
        prefix = f"{objective.name}/" if objective.name else ""
        facts[f"{prefix}batch_size"] = objective.examples.batch_size
        facts[f"{prefix}data length"] = objective.source.length
        facts[f"{prefix}lengths"] = objective.examples.lengths and "given"
        facts[f"{prefix}optimizer"] = ", ".join(type(state.optimizers[k]).__name__ for k in objective.optimizer_keys)
    if rollouts := job.primary.rollouts:
        facts |= {"rollouts/size": job.primary.source.batch_size, "rollouts/passes": rollouts.batching.passes}
    return facts


def _with_round(positions: dict[str, Position], change: Callable[[Any], Any]) -> dict[str, Position]:
    """Return the positions with `change` applied to the examples of the current round, if there is one."""
    current = positions.get(PRIMARY, {}).get("round", {})
    if "examples" not in current:
        return positions
    return positions | {PRIMARY: positions[PRIMARY] | {"round": current | {"examples": change(current["examples"])}}}


def is_structural(fact: str) -> bool:
    """Whether a branch, too, has to keep this part of the `identity`."""
    return fact == "secondary" or fact.rpartition("/")[2] == "optimizer"


def stateful_objects(job: Job, state: TrainState) -> dict[str, Any]:
    """Each object with a `state_dict`, by a name that survives adding one of another class."""
    owners = [("scheduler", f"{key}/", each) for key, own in state.schedulers.items() for each in own]
    owners += [("transform", f"{each.name}/", t) for each in job.objectives for t in each.grad_transforms]
    owners += [("callback", "", callback) for callback in state.callbacks]
    found, seen = {}, Counter[str]()
    for kind, prefix, owner in owners:
        if hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict"):
            name = f"{kind} {prefix.lstrip('/')}{type(owner).__name__}"
            seen[name] += 1
            found[f"{name} {seen[name]}"] = owner
    return found


def prepare_for(saved: Saved | None, workers: Workers, towers_given: bool) -> None:
    """Get ready to train, from a checkpoint if there is one."""
    if saved and not towers_given:
        workers.job.towers = saved.state["identity"]["towers"]
    workers.spawn_workers()
    prepare(workers.job, workers.state, workers.devices[0], workers.size, for_loading=saved is not None)


@contextmanager
def fitting(saved: Saved) -> Iterator[None]:
    """Turn an error that the user's objects raise during loading into a CheckpointError."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"{saved.path} does not fit this trainer: {type(error).__name__}: {error}") from error


class Parts(NamedTuple):
    """A checkpoint in memory."""

    optimizers: dict[str, Any]
    model: dict[str, Any]
    rest: dict[str, Any]


class Saver:
    """Copies a `TrainState` into a checkpoint, and restores it from one."""

    def __init__(self, workers: Workers, frozen: FrozenWeights | None = None) -> None:
        """Create the saver before anything is loaded or trained, since it records the script's values."""
        self._workers = workers
        self._frozen = frozen
        # An adapter's export has to hold the base's weights too, if they are no longer the script's.
        is_adapted = any(map(layout.has_adapters, workers.state.model.modules()))
        self._watched = frozen or (FrozenWeights(workers, keeps_originals=False) if is_adapted else None)
        if self._watched:
            self._watched.note_script()
        self._job, self._state = workers.job, workers.state
        # Only what differs from this is saved, so that a script may be edited between a stop and a resume.
        self._baseline = plain_attributes.controls(self._state)
        self.experiment = Experiment(workers)
        self.stages = Stages(self._state)
        self._plain_tensors = PlainTensors(workers)
        self._orphans: dict[str, Any] = {}  # the saved state of objects that this trainer lacks, to be saved again

    def dry_run(self) -> None:
        """Refuse now whatever the first save would refuse."""
        for name, owner in stateful_objects(self._job, self._state).items():
            codec.check(state_of(owner), name)

    def check_after_first_step(self) -> None:
        """Like `dry_run`, for the state that exists only once training has begun."""
        check_saving(self._workers)

    @contextmanager
    def captured(self) -> Iterator[Encoded]:
        """Give what a checkpoint holds of the state. Its tensors are the live ones, so use them within the block."""
        workers, state = self._workers, self._state
        with workers.eval_weights():
            switches = state.switched.weights if state.switched else ()
            scored = {id(each.parameter): scratch.clone(each.parameter, seeding.CPU) for each in switches}
        unchanged = self._watched.unchanged() if self._watched else {}
        left_out = unchanged if self._frozen else {}
        if self._job.strategy_in_use.shards_weights:
            with workers.saving(in_place=True):
                if encoded := self._encoded_in_place(scored, left_out):
                    yield encoded
                    return
        with workers.saving(in_place=False):
            yield self._encoded(scored, left_out)

    def _encoded_in_place(self, scored: dict[int, torch.Tensor], left_out: dict[str, str]) -> Encoded | None:
        """Return None if some `state_dict` needs the values of a sharded tensor. Another error will come again."""
        try:
            return self._encoded(scored, left_out)
        except Exception as error:
            if isinstance(error, WorkerError) or not self._workers.is_training:
                raise
            return None

    def _encoded(self, scored: dict[int, torch.Tensor], left_out: dict[str, str]) -> Encoded:
        head = {"identity": identity(self._job, self._state), "precision": self._job.precision}
        head |= {"frozen": left_out} if left_out else {}
        trees, tensors = encode_parts(self._capture(scored, left_out))
        return Encoded(head | trees | {"export": layout.record(self._state.model, self._trained())}, tensors)

    def _trained(self) -> set[int]:
        """Return the `id` of each parameter that this run may have changed."""
        optimizers = self._state.optimizers.values()
        stepped = (p for each in optimizers for p in parameters_of(each) if p.requires_grad or each.state.get(p))
        return {*map(id, stepped), *touched.ids_in(self._state.model)}

    def _capture(self, scored: dict[int, torch.Tensor], left_out: Collection[str]) -> dict[str, Any]:
        """Return the three parts, with live tensors. `scored` has the weights that differ in eval mode, by `id`."""
        self._workers.gather_progress()
        state, now, device = self._state, plain_attributes.controls(self._state), self._workers.devices[0]
        model = quantised.entries(state.model)
        named = state.model.named_parameters(remove_duplicate=False)
        scored_by_name = {plain_name(n): scored[id(p)] for n, p in named if id(p) in scored and plain_name(n) in model}
        groups = {key: value for key, value in now.items() if key[0] == "groups"}
        objects = stateful_objects(self._job, state)
        names = {id(owner): name for name, owner in objects.items()}
        return {
            "model": {name: scored_by_name.get(name, value) for name, value in model.items() if name not in left_out},
            "optimizer": {name: optimizer_state(state.model, each) for name, each in state.optimizers.items()},
            "state": {
                "training weights": {name: model[name] for name in scored_by_name},
                "epochs": state.epochs,
                "examples": state.examples,
                "positions": _with_round(state.positions, partial(packing.pack, name="examples")),
                "finished_updates": state.finished_updates,
                "started": state.started,
                "owed": {event: [names[id(each)] for each in due] for event, due in state.pending.items() if due},
                "carried": with_places(_in_order(state.carried), device),
                "unchecked": sorted(state.unchecked),
                **self._workers.script_saver.save(list(objects.values()), device),
                "scalings": {name: asdict(loss_scale) for name, loss_scale in state.loss_scales.items()},
                "controls": plain_attributes.without_credentials(plain_attributes.changed(self._baseline, now))
                | groups,
                "buffers": {plain_name(n): b for n, b in buffers_of(state.model).items() if plain_name(n) not in model},
                "unreached": sorted(map(plain_name, state.unreached or ())) if state.step else None,
                **self.experiment.saved(),
                **self.stages.saved(),
                "plain tensors": self._plain_tensors.saved(),
                "unscheduled": sorted(state.unscheduled),
                "given": state.given.groups(state.optimizers),
                "given settings": state.given.settings(state.settings),
                "batches per pass": {each.name: each.source.batches for each in self._job.objectives},
                "users' metrics": sorted(state.users_metrics),
                "warned_unreached": state.warned_unreached,
                "objects": self._orphans
                | {name: saved for name, owner in objects.items() if (saved := state_of(owner))},
            },
        }

    def read(self, saved: Saved) -> Parts:
        """Read a checkpoint. Large tensors that will be copied elsewhere, or sent in pieces, stay in their files."""
        scatters = self._job.strategy_in_use.shards_weights
        moments = tuple(f"{key}/state/".removeprefix("/") for key in self._state.optimizers if scatters)
        optimizer_states = read_part(saved, "optimizer", lambda name: name.startswith(moments))
        model = weights.read(saved, self._state.model, self._frozen.originals if self._frozen else None)
        rest = read_part(saved, "state", weights.is_like_a_weight)
        with fitting(saved):
            rest["positions"] = _with_round(rest["positions"], packing.unpack)
        return Parts(optimizer_states, model | rest.get("training weights", {}), rest)

    def check_fit(self, saved: Saved, parts: Parts) -> None:
        weights.check_fit(self._state.model, parts.model, saved.path, optional=parts.rest["buffers"], advice=_RESHAPED)

    def load(self, saved: Saved, parts: Parts) -> None:
        """Load `parts`, which have passed `check_fit`."""
        job, state, workers = self._job, self._state, self._workers
        optimizer_states, model, rest = parts
        for key, optimizer in state.optimizers.items():
            check_groups(state.model, optimizer, rest["controls"]["groups", key], saved)
        for objective in job.objectives:
            objective.source.check_rewind()

        workers.script_saver.go_back_to_script(rest)
        while workers.worker.feeds:
            workers.worker.feeds.popitem()[1].close()
        if self._frozen:
            self._frozen.note_checkpoint(weights.left_out(saved))
        controls = plain_attributes.changed(plain_attributes.controls(state), self._baseline)
        controls |= plain_attributes.with_credentials(rest["controls"], self._baseline)
        if "generators" in rest:
            plain_attributes.write(state, controls)
        else:
            migration.load_attributes(workers, controls, rest.get("assignments", []))
        drawn = self._plain_tensors.differing(rest.get("plain tensors", []))
        workers.script_saver.restore(rest | {"assignments": drawn + rest.get("assignments", [])}, workers.devices[0])
        names = [name for name in buffers_of(state.model) if plain_name(name) in rest["buffers"]]
        set_tensors(state.model, {name: rest["buffers"][plain_name(name)] for name in names}, workers.devices[0])
        weights.assign(state.model, model)
        for name, optimizer in state.optimizers.items():
            load_optimizer_state(state.model, optimizer, optimizer_states[name], model)
        owners = stateful_objects(job, state)
        for name, owner in owners.items():
            if name in rest["objects"]:
                load_state(owner, rest["objects"][name])
        self._orphans = {name: own for name, own in rest["objects"].items() if name not in owners}
        state.unscheduled = set(rest.get("unscheduled", ()))
        state.positions, state.finished_updates = rest["positions"], rest.get("finished_updates", [])
        state.users_metrics, state.built_in_metrics = set(rest.get("users' metrics", ())), {}
        state.started, pending = rest.get("started", []), rest.get("owed", {})
        state.pending = {event: [owners[name] for name in due if name in owners] for event, due in pending.items()}
        state.carried = placed(rest["carried"], workers.devices[0]) if "carried" in rest else {}
        state.unchecked = dict.fromkeys(rest.get("unchecked", ()), 1)
        if workers.size > 1:
            state.schedule_replays()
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
    """Return the towers' carried state in an order that does not depend on which workers held it."""
    return {name: {tower: own for tower, own in sorted(each.items()) if own} for name, each in sorted(carried.items())}
