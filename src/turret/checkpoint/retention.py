"""Which checkpoints may be deleted: only those that no run which has kept them would still keep."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

ALL = sys.maxsize  # as a number of checkpoints to keep


class Policy(NamedTuple):
    """What a run asks for at one save."""

    keep: int
    best: int | None  # a step
    criterion: str  # what has chosen `best`, such as "min val/loss"; empty for a callback's own choice
    waits: bool  # whether nothing may be deleted yet, since the metric for `best` has not appeared


class Record(NamedTuple):
    """The policies that a run has been under. Each checkpoint holds the record up to its step."""

    keeps: list[tuple[int, int]]  # (step, keep): a checkpoint up to that step stays while it is among the last `keep`
    bests: dict[str, int]  # the best step by each criterion
    waits: bool = False

    def after(self, step: int, policy: Policy) -> "Record":
        """Return the record for a checkpoint of `step` that is saved under `policy`."""
        stricter = [(last, keep) for last, keep in self.keeps if keep > policy.keep]
        bests = self.bests if policy.best is None else self.bests | {policy.criterion: policy.best}
        return Record([*stricter, (step, policy.keep)], bests, policy.waits)

    def surplus(self, steps: Sequence[int]) -> list[int]:
        """Return those of `steps`, which are in rising order, whose checkpoints are to be deleted."""
        return [
            step
            for place, step in zip(range(len(steps), 0, -1), steps, strict=True)
            if place > max((keep for last, keep in self.keeps if step <= last), default=ALL)
            and step not in self.bests.values()
            and not self.waits
        ]

    def as_json(self) -> dict[str, Any]:
        return {"keep": [[last, None if keep == ALL else keep] for last, keep in self.keeps], "best": self.bests}


def recorded(state: dict[str, Any]) -> Record:
    """Return the record in a state.json. If it has none, every checkpoint up to its step may be wanted, and stays."""
    found = state.get("retention", {"keep": [[state["step"], None]], "best": {}})
    keeps = [(last, ALL if keep is None else keep) for last, keep in found["keep"]]
    numbers = [*found["best"].values(), *(last for last, _ in keeps), *(keep - 1 for _, keep in keeps)]
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError("`retention` must hold steps and counts")
    return Record(keeps, found["best"])
