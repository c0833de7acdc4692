"""An exponential moving average of the weights."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from turret.callbacks.base import Callback, PartOfExperiment, start_afresh
from turret.callbacks.view import TrainerView
from turret.disk import scratch
from turret.errors import TurretError, number
from turret.state.averages import Averages


class EMA(Callback, PartOfExperiment):
    """After step t, average = d · average + (1 - d) · weight, with d = min(decay, (1 + t) / (10 + t)).

    It covers the parameters that require grad, in float32 at least. Buffers are not averaged.
    """

    readonly = mirrored = branches = True

    def __init__(self, decay: float = 0.999) -> None:
        self._decay = number("decay", decay, lambda d: 0 <= d < 1, "from 0 to just under 1, such as 0.999")
        self._averages = Averages()
        self._steps = 0
        self._model: torch.nn.Module | None = None
        self._swaps = 0
        self.pauses = type(self).on_step_end is not EMA.on_step_end  # an overriding hook may need the workers

    def on_attach(self, trainer: TrainerView) -> None:
        start_afresh(self)
        self._model = trainer.model
        self._trainer = weakref.ref(trainer)  # a cycle would keep its workers alive

    def due(self, event: str, number: int) -> bool:
        if not self.pauses and (trainer := self._model is not None and self._trainer()):  # a resize may start sharding
            self.pauses = trainer.shards_weights
        return event == "step_end" or not (self._steps or self._averages.by_name)

    def on_train_start(self, trainer: TrainerView) -> None:
        if self._swaps:
            raise TurretError("The model holds the averaged weights. Call fit outside `with ema.swapped()`.")

    def on_step_start(self, trainer: TrainerView) -> None:
        """Start the average here, so that it sees a Restore's weights wherever that stands in the list."""
        trainer.average_weights(self._averages, 0.0)

    def on_step_end(self, trainer: TrainerView) -> None:
        self._steps += 1
        trainer.average_weights(self._averages, 1 - min(self._decay, (1 + self._steps) / (10 + self._steps)))

    @contextmanager
    def swapped(self) -> Iterator[None]:
        """Put the averaged weights in the model for this block: to evaluate, predict or export, in a callback too."""
        if self._model is None:
            raise TurretError("This EMA belongs to no trainer. Add it to `callbacks`.")
        trainer = self._trainer()
        with ExitStack() as stack:
            if trainer:  # switch to an optimizer's eval weights first, or evaluating would switch the averages
                stack.enter_context(trainer.eval_weights())
                stack.enter_context(trainer.whole_model())
            pairs = self._averages.pairs(self._model) if self._steps else []
            trained = [(parameter, scratch.clone(parameter)) for parameter, _ in pairs]
            self._swaps += 1
            try:
                self._set(pairs)
                yield
            finally:
                self._swaps -= 1
                self._set(trained)

    def _set(self, pairs: list[tuple[torch.nn.Parameter, torch.Tensor]]) -> None:
        trainer = self._trainer()
        with trainer.editing() if trainer else nullcontext():  # the caller may be a readonly callback
            for parameter, value in pairs:
                parameter.detach().copy_(value)

    def state_dict(self) -> dict[str, Any]:
        return {"decay": self._decay, "steps": self._steps, "averages": dict(self._averages.whole())}

    def edits_since(self, state: dict[str, Any], step: int, *, is_finished: bool) -> list[str]:
        was = state.get("decay", self._decay)
        return [f"the EMA's decay was {was}, and is now {self._decay}"] * (is_finished and was != self._decay)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
        self._averages.load(state["averages"], self._model)
