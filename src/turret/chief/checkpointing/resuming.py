"""Go on from a checkpoint of this run, unless the script has become another experiment."""

from typing import Any

from turret.callbacks.base import PartOfExperiment
from turret.checkpoint import weights
from turret.checkpoint.checkpoints import Saved
from turret.chief.checkpointing.experiment import group_title
from turret.chief.checkpointing.saving import Saver, identity, is_structural, stateful_objects
from turret.chief.checkpointing.scripted_groups import load_with_scripts_hyper_parameters
from turret.chief.limits import Limits
from turret.chief.workers import Workers
from turret.errors import CheckpointError, refusal
from turret.objects.trees import tensors_in
from turret.state import given
from turret.state.train_state import TrainState


def resume(saved: Saved, workers: Workers, saver: Saver, limits: Limits) -> str | None:
    """Take on the state that `saved` holds. Nothing is changed unless the checkpoint fits.

    A `fit` with a limit of 0 only loads, so it accepts an edited script. Returns why that must not go on training.
    """
    job, state = workers.job, workers.state
    for name, now in (dict.fromkeys(saved.state["identity"]) | identity(job, state)).items():
        if saved.state["identity"].get(name) != now:
            raise CheckpointError(
                f"{saved.path} was trained with {name} = {saved.state['identity'].get(name)!r}, but this trainer "
                f"has {now!r}. Set it back to resume. {weights.WAY_ON if is_structural(name) else weights.BRANCH}"
            )
    parts = saver.read(saved)
    saver.check_fit(saved, parts)
    rest, experiment = parts.rest, saver.experiment
    is_first, is_behind = not state.step, saver.stages.has_left_behind(rest, limits)
    hyper_parameters = experiment.edited_hyper_parameters(rest, saved.step)
    owners = stateful_objects(job, state)
    dropped = [name for name, own in rest["objects"].items() if name not in owners and tensors_in(own)]
    if "edit" in job.allow:
        for name in dropped:
            del rest["objects"][name]
        if hyper_parameters:
            load_with_scripts_hyper_parameters(saved, parts, workers, saver)
            saver.stages.load(rest, is_first=is_first)
            return None
        edits = []
    else:
        is_finished = not (limits.only_load or is_behind) and limits.are_reached(saved.step, rest["epochs"])
        edits = hyper_parameters + experiment.other_edits(rest, is_finished=is_finished)
        edits += [
            f"it had a {name.rpartition(' ')[0]}, whose state would be lost" for name in dropped * (not is_behind)
        ]
        for name, owner in owners.items():
            if isinstance(owner, PartOfExperiment) and name in rest["objects"]:
                edits += owner.edits_since(rest["objects"][name], saved.step, is_finished=is_finished)
    problem = refusal_of(saved.path, edits) if edits else None
    if problem and not limits.only_load:
        raise CheckpointError(problem)
    saver.load(saved, parts)
    saver.stages.load(rest, is_first=is_first)
    experiment.go_on_as(rest, keeps_script="edit" in job.allow)
    state.given.resume(rest.get("given") or _first_groups(state, experiment.scripted))
    return problem


def refusal_of(place: object, edits: list[str]) -> str:
    more = f"; and {len(edits) - 4} more" if len(edits) > 4 else ""
    return refusal(
        "edit",
        f"{place} is of another experiment: {'; '.join(edits[:4])}{more}. Set that back to resume, or give a new "
        f"experiment its own `run_dir`. {weights.BRANCH}",
    )


def _first_groups(state: TrainState, scripted: dict[str, Any]) -> given.Groups:
    """Rebuild the groups that the first script gave, for a checkpoint that has recorded only their numbers."""
    return {
        key: {
            at: given.of_group({n: scripted.get(f"{n} of the {group_title(key, at)}", v) for n, v in group.items()})
            for at, group in enumerate(optimizer.param_groups)
        }
        for key, optimizer in state.optimizers.items()
    }
