"""Start a run from a checkpoint of another: what that has learned carries over, and this script's settings win."""

from typing import Any

from turret import seeding
from turret.checkpoint import log, weights
from turret.checkpoint.checkpoints import Saved
from turret.checkpoint.history import History
from turret.chief.checkpointing.saving import Saver, fitting, identity, is_structural, stateful_objects
from turret.chief.checkpointing.scripted_groups import load_with_scripts_hyper_parameters
from turret.chief.workers import Workers
from turret.credentials import masked
from turret.data.feed import Position
from turret.data.source import Source
from turret.distributed.group import WorkerGroup
from turret.errors import CheckpointError, logger
from turret.objects.fields import WHOLE
from turret.state import hyper
from turret.state.job import CheckedObjective, Job
from turret.state.train_state import PRIMARY, TrainState

_OF_ROUNDS = ("rollouts/size", "rollouts/passes", "batch_size")  # what a position within a round depends on


def branch(saved: Saved, workers: Workers, saver: Saver) -> None:
    """Load `saved` into a trainer that is still as its script has made it."""
    job, state = workers.job, workers.state
    old, new = saved.state["identity"], identity(job, state)
    for fact in filter(is_structural, new):
        if old.get(fact) != new[fact]:
            raise CheckpointError(
                f"{saved.path} was trained with {fact} = {old.get(fact)!r}, but this trainer has {new[fact]!r}, which "
                f"cannot take on that state. {weights.WAY_ON}"
            )
    with fitting(saved):
        parts, history = saver.read(saved), _history(saved)
        rest = parts.rest
        saver.check_fit(saved, parts)
        _move_to_new_data(job, rest, old, new, saved.step)
        _keep_edited_settings(state, rest)
        owners = stateful_objects(job, state)
        goes_on = [name for name in owners if not name.startswith("callback") or owners[name].branches]
        had = list(rest["objects"])
        rest["objects"] = {name: rest["objects"][name] for name in goes_on if name in had}
        rest["owed"] = {event: [name for name in due if name in goes_on] for event, due in rest.get("owed", {}).items()}
        # What the other run's towers have collected in their own lists is that run's record.
        own = rest.get("assignments", ())
        rest["assignments"] = [
            e for e in own if not (e["path"][0][1] == "code" and e["key"] == WHOLE and "by training" in e)
        ]
        rest["callbacks"], rest["callbacks' optimizers"] = [], {}
        rest["unchecked"] = list(state.loss_scales)
        if any("Plateau" in name for name in had) and not saver.experiment.edited_hyper_parameters(rest, saved.step):
            saver.load(saved, parts)  # its cuts depend on past evaluations, so they cannot be made again
        else:
            load_with_scripts_hyper_parameters(saved, parts, workers, saver, had)
    state.history = history
    logger.info("Branched from %s.", saved.path)


def _keep_edited_settings(state: TrainState, rest: dict[str, Any]) -> None:
    """Drop the other run's value of each setting, unless both scripts gave that setting the same value."""
    given = rest.get("given settings", {})
    for name, value in state.settings.items():
        if name not in given or given[name] != masked(hyper.plain(value), name):
            rest["controls"].pop(("setting", name), None)


def _history(saved: Saved) -> History:
    """Return the other run's history, up to the checkpoint."""
    blocks = log.read(saved.path.parent.parent / log.NAME, saved.state["log"]["bytes"])
    history = log.history_of(blocks, before=saved.step)
    if (found := history.known_steps) < saved.step - 1:
        logger.warning("The log beside %s has only %d of its %d earlier steps.", saved.path, found, saved.step - 1)
    history.append(saved.step, log.from_json(saved.state["metrics"]))
    return history


def _move_to_new_data(job: Job, rest: dict[str, Any], old: dict[str, Any], new: dict[str, Any], step: int) -> None:
    """Keep only the parts of the checkpoint that still fit this script's data and towers."""
    carried = rest.get("carried")
    for objective in job.objectives:
        prefix, source = f"{objective.name}/" if objective.name else "", objective.source
        size, is_same_data = old[f"{prefix}batch_size"], old[f"{prefix}data length"] == source.length
        size = old.get("rollouts/size", size) if objective is job.primary else size
        if position := rest["positions"].get(objective.name):
            number = position.get("round", {}).get("number")
            position.pop("origin", None)  # with this script's seed, the stream may begin otherwise
            fits = is_same_data and (old["towers"] == job.towers or not source.depends_on_towers)
            if fits and not _has_same_items(job, objective, position, rest):
                fits = is_same_data = False
                logger.warning("The branch's data has other items or batches, so the current pass starts again.")
            rest["positions"][objective.name] = _position(position, size, source) if fits else _restarted(position)
            if number and not (fits and all(old.get(key) == new.get(key) for key in _OF_ROUNDS)):
                rest["positions"][objective.name]["round"] = {"number": number}  # its prompts make a new round
        if not is_same_data:
            own = [(kind, objective.name) for kind in ("data", "stream")]
            rest["assignments"] = [each for each in rest.get("assignments", ()) if each["path"][0][1:] not in own]
            rest["pass starts"] = [each for each in rest.get("pass starts", ()) if each["path"][0][1:] not in own]
        is_cut_alike = all(old.get(key) == new[key] for key in ("towers", "seed", f"{prefix}lengths"))
        if not (is_same_data and size == source.batch_size and is_cut_alike):
            carried = None  # it belongs to the examples that each tower has just had
    if carried is None:
        rest.pop("carried", None)
    if old["steps_per_epoch"] != job.steps_per_epoch:
        rest["epochs"] = job.epoch_of(step + 1, rest["positions"].get(PRIMARY, {}).get("passes", 0)) - 1


def _has_same_items(job: Job, objective: CheckedObjective, position: Position, rest: dict[str, Any]) -> bool:
    """Whether a stream or a batch sampler gives the same items, which its length and batch size do not tell."""
    source = objective.source
    batches = rest.get("batches per pass", {}).get(objective.name, source.batches)
    if source.batch_size is None and position["batches"] and batches != source.batches:
        return False
    with seeding.preserved():
        return source.is_same_stream(job.shard(WorkerGroup(seeding.CPU), objective.name), position["streams"])


def _restarted(position: Position) -> Position:
    return {"passes": position["passes"], "batches": 0, "streams": {}, "order": "keyed"}


def _position(position: Position, old_size: int | None, source: Source) -> Position:
    """Convert a position to a new batch size, so that it points at the same example of the same pass."""
    if old_size == source.batch_size:
        return position
    if old_size is None or source.batch_size is None:
        return _restarted(position)
    used = position.get("skipped", 0) + position["batches"] * old_size
    if source.length is not None and source.drops_last and source.length - used < source.batch_size:
        return position | {"passes": position["passes"] + 1, "batches": 0, "skipped": 0}
    return position | {"batches": 0, "skipped": used}
