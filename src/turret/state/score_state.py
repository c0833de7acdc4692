"""The state of the `score` of `Rollouts`, such as a replay buffer or a critic, and a way back to an earlier one."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from turret.objects.fields import is_a
from turret.objects.record import Record, redo, undo
from turret.objects.walking import is_writer, walk
from turret.state.job import Job
from turret.state.train_state import TrainState
from turret.strategies.wrappers import parameters_of


def optimizers(job: Job, state: TrainState) -> dict[str, Optimizer]:
    """Return the optimizers that `score` steps itself, by their place in it."""
    score = job.primary.rollouts and job.primary.rollouts.score
    others = {id(each) for each in (state.model, *state.optimizers.values())}
    nodes = walk({"score": score}, lambda value: id(value) in others or is_writer(value)) if score is not None else ()
    return {repr(node.path): node.value for node in nodes if is_a(node.value, Optimizer)}


class Bookmark:
    """The state that `score` and the settings have now. An iterator has no way back."""

    def __init__(self, job: Job, state: TrainState) -> None:
        assert job.primary.rollouts
        self._optimizers = list(optimizers(job, state).values())
        model = set(state.model.parameters()) if self._optimizers else ()
        self._weights = [p for each in self._optimizers for p in parameters_of(each) if p not in model]
        own = {("score",): [job.primary.rollouts.score], ("settings",): state.settings}
        self._record = Record(own, is_writer, known=[*state.model.modules(), *self._weights])
        self._learned = self._copy_learned()

    def _copy_learned(self) -> tuple[list[torch.Tensor], list[dict[str, Any]]]:
        return [p.detach().clone() for p in self._weights], [copy.deepcopy(o.state_dict()) for o in self._optimizers]

    @torch.no_grad()
    def _load_learned(self, weights: list[torch.Tensor], states: list[dict[str, Any]]) -> None:
        for parameter, values in zip(self._weights, weights, strict=True):
            parameter.copy_(values)
        for optimizer, own in zip(self._optimizers, states, strict=True):
            optimizer.load_state_dict(own)

    def is_in_reach(self) -> bool:
        """Whether no tensor or array has been written that is too large to have been copied."""
        changes = self._record.differences()
        return all(each.can_be_undone or not is_a(each.owner, (torch.Tensor, np.ndarray)) for each in changes)

    def go_back(self) -> None:
        self._record.undo()
        self._load_learned(*self._learned)

    @contextmanager
    def visited(self) -> Iterator[None]:
        """Go back for the block only."""
        changes, learned = [e.kept() for e in self._record.differences() if e.can_be_undone], self._copy_learned()
        undo(changes)
        self._load_learned(*self._learned)
        try:
            yield
        finally:
            redo(changes)
            self._load_learned(*learned)
