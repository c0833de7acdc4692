"""Write metrics, images and the run's settings for TensorBoard."""

import os
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from turret.callbacks.arguments import location, strings
from turret.callbacks.base import Callback
from turret.callbacks.view import TrainerView
from turret.checkpoint.events import EventFile, require
from turret.checkpoint.history import History
from turret.credentials import masked
from turret.errors import CheckpointError, TurretError, whole_number
from turret.text import table

_IMAGES = 8  # examples in a picture


class EventWriter(Callback):
    """What TensorBoard and Histograms share: when to write, and where."""

    readonly = True
    _subfolder = ""  # a reader follows one file of a folder at a time, so each writer has a folder of its own

    def __init__(self, every: int, folder: str | os.PathLike[str] | None) -> None:
        if isinstance(every, str | os.PathLike):
            raise TurretError(
                f"The first argument is `every`, a number of steps. Pass the place as `folder={every!r}`."
            )
        self._every = whole_number("every", every)
        self._folder = None if folder is None else location("folder", folder)
        self._file: EventFile | None = None
        require("tensorboard")

    def due(self, event: str, number: int) -> bool:
        return number % self._every == 0

    def place(self, trainer: TrainerView) -> Path:
        folder = self._folder or (trainer.run_dir and trainer.run_dir / "tensorboard")
        if folder is None:
            raise TurretError(
                f"{type(self).__name__} needs somewhere to write: give it a `folder`, or the trainer a `run_dir`."
            )
        return folder / self._subfolder

    def _open(self, trainer: TrainerView, first_step: int) -> EventFile:
        place, earlier = self.place(trainer), trainer.callbacks[: trainer.callbacks.index(self)]
        rivals = sum(isinstance(other, EventWriter) and other.place(trainer) == place for other in earlier)
        return EventFile(place / str(rivals + 1) if rivals else place, first_step)


class TensorBoard(EventWriter):
    """Write every step's metrics and the run's settings into `folder`, by default `run_dir`/tensorboard.

    Every `every` steps it brings the files up to date, and adds the throughput and the exposed `images`.
    """

    def __init__(
        self, every: int = 100, *, images: Sequence[str] | str = (), folder: str | os.PathLike[str] | None = None
    ) -> None:
        super().__init__(every, folder)
        self.wants = strings("images", images)
        if self.wants:
            require("PIL.Image")
        self._history = History()
        self._step = 0  # the last step written, though a later callback may still add to it
        self._names: set[str] | None = None  # the metrics of that step that have been written; None for all
        self._written_at = 0.0
        self._lap = (0.0, 0)  # the time and the count of examples at the last measure of throughput

    def on_train_start(self, trainer: TrainerView) -> None:
        step = trainer.history.last_step
        self._history, self._step, self._names = trainer.history, min(self._step, step), None
        self._file = self._open(trainer, self._step + 1)
        settings = {name: value for name, value in trainer.description.items() if not name.startswith("settings/")}
        settings |= {f"settings[{name!r}]": value for name, value in masked(trainer.settings).items()}  # as of now
        self._file.text(step + 1, "settings", table(list(settings.items()), "<<"))
        self._written_at, self._lap = time.time(), (time.perf_counter(), trainer.examples)
        self._catch_up()

    def on_step_end(self, trainer: TrainerView) -> None:
        assert self._file is not None
        (then, before), self._lap = self._lap, (time.perf_counter(), trainer.examples)
        self._catch_up()
        self._file.scalars(
            trainer.step, {"examples_per_second": (self._lap[1] - before) / (self._lap[0] - then)}, time.time()
        )
        for name in self.wants:
            if slices := [part for part in trainer.exposed.get(name, ()) if part is not None]:
                self._file.image(trainer.step, name, _picture(name, slices))
        self._file.flush()

    def _catch_up(self) -> None:
        """Write what the history has gained. Steps between two pauses are given evenly spaced times."""
        if self._file is None:
            return
        rows, now = self._history.since(self._step), time.time()
        for at, (step, metrics) in enumerate(rows.items(), start=1):
            if step == self._step:
                metrics = {
                    name: v for name, v in metrics.items() if self._names is not None and name not in self._names
                }
            if metrics:
                self._file.scalars(step, metrics, self._written_at + (now - self._written_at) * at / len(rows))
        self._file.flush()  # first, so that the next `fit` writes again what a full disk has refused
        if self._names is not None or self._history.last_step > self._step:
            self._step, self._names = self._history.last_step, set(self._history.latest)
        self._written_at = now

    def on_train_end(self, trainer: TrainerView) -> None:
        try:
            self._catch_up()
        finally:
            self._file = None

    def on_exception(self, trainer: TrainerView, error: BaseException) -> None:
        with suppress(CheckpointError) if isinstance(error, CheckpointError) else nullcontext():
            self.on_train_end(trainer)

    def state_dict(self) -> dict[str, Any]:
        self._catch_up()  # so that a crash after this checkpoint leaves no gap before it
        return {"step": self._step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step = state["step"]


def _picture(name: str, slices: list[Any]) -> np.ndarray:
    """Lay the first examples side by side. Values from 0 to 1, or bytes, are kept; others are stretched to fit."""
    first = slices[0]
    if not isinstance(first, torch.Tensor) or not (
        first.ndim == 3 or (first.ndim == 4 and first.shape[1] in (1, 3, 4))
    ):
        found = f"has shape {tuple(first.shape)}" if isinstance(first, torch.Tensor) else f"is a {type(first).__name__}"
        raise TurretError(
            f"The image `{name}` {found}. Expose a tensor of (examples, height, width), or of "
            "(examples, channels, height, width) with 1, 3 or 4 channels."
        )
    images = torch.cat([part[:_IMAGES] for part in slices if part.shape[1:] == first.shape[1:]])[:_IMAGES].detach()
    if images.dtype != torch.uint8:
        images = images.float().nan_to_num(0.0, 0.0, 0.0)
        if images.min() < 0 or images.max() > 1:
            images = (images - images.min()) / (images.max() - images.min()).clamp(min=1e-30)
        images = (images * 255).round().byte()
    row = torch.cat(list(images if images.ndim == 4 else images[:, None]), dim=2)
    return row.permute(1, 2, 0).contiguous().numpy()
