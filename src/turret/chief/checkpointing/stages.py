"""A script that calls `fit` several times, and changes things in between.

A rerun finds the run past the limit of its first call, and would make those changes a second time. So checkpoints list
the calls that the run has left behind, and the first call after those loads the checkpoint again.
"""

import math
from typing import Any

from turret.chief.checkpointing.experiment import Values, are_same, hyper_parameters
from turret.chief.limits import Limits
from turret.state import plain_attributes
from turret.state.train_state import TrainState

Edits = dict[str, list[Any]]  # each hyper-parameter's value before and after


class Stages:
    def __init__(self, state: TrainState) -> None:
        self._state = state
        self._edits_after: dict[str, Edits] = {}  # by the limits of a call that another has followed
        self._behind: set[str] = set()  # those that an earlier script has made, until this one has caught up
        self._ended: tuple[str, Values] | None = None  # the latest call, if it has reached its limit

    def _now(self) -> Values:
        return hyper_parameters(self._state, plain_attributes.controls(self._state))

    def saved(self) -> dict[str, Any]:
        return {"stages": self._edits_after}

    def load(self, rest: dict[str, Any], *, is_first: bool) -> None:
        self._edits_after = rest.get("stages", {})
        self._behind = set(self._edits_after) if is_first else set()

    @staticmethod
    def has_left_behind(rest: dict[str, Any], limits: Limits) -> bool:
        """Whether a checkpoint's state comes from a later call than the one with these limits."""
        return _name(limits) in rest.get("stages", {})

    def end_fit(self, limits: Limits) -> None:
        is_stage = not limits.only_load and limits.are_reached(self._state.step, self._state.epochs)
        self._ended = (_name(limits), self._now()) if is_stage else None

    def new_edits(self) -> list[str]:
        """Describe what the script has changed since a call that is left behind, if the run was changed otherwise."""
        if not self._ended or self._ended[0] not in self._behind:
            return []
        call = self._ended[0]
        first, found = self._edits_after[call], []
        for name, edit in self._edits().items():
            if not (name in first and _is_repeat(edit, first[name])):
                was = f"set to {first[name][1]!r:.200}" if name in first else "kept"
                found.append(f"after fit({call}), {name} was {was}, and is now set to {edit[1]!r:.200}")
        return found

    def begin_fit(self, limits: Limits) -> bool:
        """Note what the script has changed since the latest call. Return whether the checkpoint has that already."""
        if self._ended and self._ended[0] in self._behind:
            self._ended = None
            return _name(limits) not in self._behind
        if self._ended:
            self._edits_after[self._ended[0]] = self._edits_after.get(self._ended[0], {}) | self._edits()
        self._ended, self._behind = None, set()
        return False

    def accept_edits(self) -> None:
        """Let the script's changes hold from the checkpoint on."""
        self._behind = set()

    def _edits(self) -> Edits:
        before = self._ended[1] if self._ended else {}
        return {
            name: [before.get(name), now] for name, now in self._now().items() if not are_same(now, before.get(name))
        }


def _name(limits: Limits) -> str:
    return ", ".join(f"{name}={limit}" for name, limit in limits._asdict().items() if limit is not None)


def _is_repeat(edit: list[Any], first: list[Any]) -> bool:
    """Whether two edits set the same value, multiply by the same factor, or add the same amount."""
    if are_same(edit[1], first[1]):
        return True
    if not all(isinstance(each, int | float) for each in (*edit, *first)):
        return False
    return math.isclose(edit[1] * first[0], first[1] * edit[0]) or math.isclose(edit[1] - edit[0], first[1] - first[0])
