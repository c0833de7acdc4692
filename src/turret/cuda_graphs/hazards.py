"""The reasons why a tower cannot be replayed, each with what to write instead."""

import re
import traceback
from typing import NamedTuple

from turret.gradients.transforms import are_built_in
from turret.step.objective import ActiveObjective
from turret.tower.lines import Line, quoted

_IN_A_BUFFER = "Keep the number in a buffer of the model, and change that in place, in the tower or in a callback."
_ON_THE_GPU = "Draw on the GPU, as in torch.rand((), device=x.device), and choose with torch.where."
_WITHOUT = "Replace that, or leave `cuda_graphs` off."
# By the name of a library's file or function, where the line is not the user's to change.
_FOR_LIBRARIES = {
    "masking_utils.py": 'Load the model with attn_implementation="eager", which builds its mask without looking at it.',
    "_ignore_bidirectional_mask_sdpa": "Pass a four-dimensional `attention_mask`: 0 to attend, very negative not to.",
    "find_packed_sequence_indices": "Pass an `attention_mask`, even if it is all ones.",
    "cache_utils.py": "Call the model with use_cache=False.",
    "_detect_is_causal_mask": "Pass `is_causal` along with the mask.",
}
_FOR_TORCHMETRICS = "Log the metric's functional form, with validate_args=False, or leave the metric to `Evaluate`."


class Hazard(NamedTuple):
    what: str  # follows "because"
    advice: str
    line: Line | None = None

    def __str__(self) -> str:
        advice = _FOR_TORCHMETRICS if self.line and "/torchmetrics/" in self.line[0] else self.advice
        return f"{self.what}{f', at {quoted(self.line)}' if self.line else ''}. {advice}"


def advice_here() -> str | None:
    """Return advice for a well-known library, if one is on the call stack."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    names = (name for code in codes for name in (code.co_name, code.co_filename.rpartition("/")[2]))
    return next(filter(None, map(_FOR_LIBRARIES.get, names)), None)


def waits(operator: str) -> Hazard:
    return Hazard(
        f"it waits for the GPU in {operator}",
        "Give turret.log the tensor itself, and use torch.where in place of a branch or a mask.",
    )


def crosses(operator: str) -> Hazard:
    return Hazard(
        f"{operator} takes a tensor between the host and the GPU",
        "Make the tensor on the GPU, as with torch.full, or keep it in a buffer of the model.",
    )


def reads(name: str) -> Hazard:
    return Hazard(f"it reads turret.context().{name}, which a graph would freeze", _IN_A_BUFFER)


def draws(generator: str) -> Hazard:
    return Hazard(f"it draws from {generator}, and a graph would repeat one draw", _ON_THE_GPU)


def writes(place: str) -> Hazard:
    advice = "Return the value, pass it to turret.log or turret.expose, or write it to a buffer in place."
    if place.endswith(".weight"):
        advice = "For a weight or spectral norm, use the one in torch.nn.utils.parametrizations."
    return Hazard(f"it sets `{place}`, which a graph would not do", advice)


def varies(what: str, before: object, now: object) -> Hazard:
    return Hazard(f"{what} changes from step to step ({before}, then {now})", _IN_A_BUFFER)


def uses(what: str) -> Hazard:
    return Hazard(f"it uses {what}", _WITHOUT)


def fails(error: BaseException) -> Hazard:
    cause = re.search(r"\w+Error: .*", str(error)) or re.search(".*", str(error))
    return Hazard(f"capturing it failed: {cause and cause[0].rstrip('.')}", _WITHOUT)


BRANCHES = Hazard("it runs other operators from step to step", "Compute both branches, and choose with torch.where.")
MOVES = Hazard("it reads another tensor in each step", "Keep one tensor, and copy the new values into it.")
RESEEDS = Hazard(
    "it sets the GPU's generator between draws",
    "Leave the seeds to Turret, and keep dropout out of what torch.utils.checkpoint recomputes.",
)
RESHAPES = Hazard("it gives a buffer another shape", "Make the buffer as large as it will get.")
SEES_TRAINER = Hazard("it uses the Trainer, whose step and metrics a graph would freeze", _IN_A_BUFFER)
CARRIES = Hazard("it uses turret.context().state", _WITHOUT)
GATHERS = Hazard("it uses turret.gather or sync_batch_norm, which wait for other towers", _WITHOUT)
ODD_BATCH = Hazard(
    "its batch holds more than numbers, strings and dense tensors, or has a `to` method",
    "Have `collate_fn` return only those.",
)
OUT_OF_MEMORY = Hazard(
    "the GPU has no room for an eager step beside the graphs", "Raise `towers`, or leave `cuda_graphs` off."
)


def of_options(objective: ActiveObjective) -> Hazard | None:
    """Return a hazard that the objective's options reveal before any tower has run, if there is one."""
    if objective.plan.sparse:
        return uses("a sparse embedding, whose gradient has another size in each step")
    if objective.has_fp16_weights:
        return uses("float16 weights, whose range the host checks in each step")
    if not are_built_in(objective.checked.tower_grad_transforms):
        return uses("`tower_grad_transforms` of your own")
    return None
