"""Say why a tower gave another result on another worker."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from turret.checks.replay import results
from turret.checks.replay.results import Result, Tolerance
from turret.checksums import checksum
from turret.errors import listed
from turret.objects.fields import SCALARS, is_a, keyed, spelled
from turret.objects.walking import is_writer, walk
from turret.state.job import Job
from turret.state.places import tower_roots
from turret.state.train_state import TrainState

ENTROPY = (
    "{} gives another result each time, as when it makes a generator without a seed. So the run cannot be repeated, "
    "and its devices cannot be compared. Draw from the global generators, or from one that is made before `fit`."
)
OTHER_KIND = " Under `exact` the bits have to agree, which also rules out a device of another kind than the rest."
TRANSFORM = (
    "The result of `{}`, among `tower_grad_transforms`, depends on the gradients that it has had before, which differ "
    "from worker to worker. Put it in `grad_transforms`."
)


class Finding(NamedTuple):
    """The outcome of one worker's replay of another worker's tower."""

    owner: int
    replayer: int
    tower: int
    agrees: bool = False
    how: str = ""  # how the two results differ
    written: Sequence[str] = ()  # what the tower wrote outside the model
    data: str = ""  # why the replayer loaded other examples, if it did
    is_random: bool = False  # whether the replayer cannot repeat its own result either


def describe(first: Result, again: Result | None, within: Tolerance, floor: float, names: Sequence[str]) -> str:
    if again is None:
        return "an error"
    if not results.same_loss(first.loss, again.loss, within.loss):
        return f"the loss {again.loss:.7g} instead of {first.loss:.7g}"
    gap, index = results.gap(first, again, floor)
    return f"the same loss, but a gradient of `{names[index]}` that differs by {gap:.1e} of its size"


def marks(job: Job, state: TrainState) -> dict[str, Any]:
    """Return, by name, the plain values that a tower can read on this worker."""
    found: dict[str, Any] = {}
    for path, value, own, _ in walk(tower_roots(job, state), is_writer):
        if is_a(value, torch.Tensor) and not is_a(value, nn.Parameter):
            found[spelled(path)] = checksum(value)
        if is_a(value, nn.Module):
            found[spelled(path, "training")] = value.training
        found |= {spelled(path, key): repr(each) for key, each in keyed(own or []) if type(each) in SCALARS}
    return found


def of_attributes(names: list[str]) -> str:
    return (
        f"depends on an attribute or a variable that towers leave with different values: {listed(names)}. Keep what "
        "a tower carries from batch to batch in turret.context().state, keep what all share in a buffer, and count "
        "with turret.context().step."
    )


def find(
    failed: Finding, findings: list[Finding], devices: Sequence[str], owners: dict[str, Any], replayers: dict[str, Any]
) -> str:
    """Explain a failed replay, as a sentence without its subject, the tower. The dicts are the workers' `marks`."""

    def worker(index: int) -> str:
        return f"worker {index} ({devices[index]})"

    head = f"ran on {worker(failed.owner)}, and gave {failed.how} when {worker(failed.replayer)} ran it again."
    if failed.data:
        return f"{head} {failed.data}"
    differing = [name for name in owners | replayers if owners.get(name) != replayers.get(name)]
    suspects = {failed.owner, failed.replayer}
    for each in findings:
        suspects = suspects - {each.owner, each.replayer} if each.agrees else suspects & {each.owner, each.replayer}
    device = "one of the two devices computes wrongly"
    if len(suspects) == 1 and len(findings) > 1:
        device = f"the odd one out, {worker(suspects.pop())}, computes wrongly, since the others agree"
    other = f"{device}: leave it out, and go back to a checkpoint from before it began."
    if names := list(dict.fromkeys([*failed.written, *differing])):
        readonly = " A callback that changes one must not be `readonly`." if differing else ""
        return f"{head} It probably {of_attributes(names)}{readonly} If not, {other}"
    return f"{head} Either it depends on something that differs between processes, or {other}"
