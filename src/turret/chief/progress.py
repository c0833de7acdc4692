"""Show how a run is going: a bar on a terminal or in a notebook, and plain lines elsewhere."""

import math
import sys
from collections import deque
from contextlib import suppress
from time import perf_counter

from tqdm.auto import tqdm

_BAR_SECONDS, _LINE_SECONDS = 0.2, 10.0
_RECENT = 100  # steps in the mean loss


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class Progress:
    def __init__(self, step: int, last_step: int | None) -> None:
        """A display for the steps after `step`."""
        self._last_step = last_step
        self._first_step = self._step = self._shown_step = step
        self._epoch = 1
        self._losses: deque[float] = deque(maxlen=_RECENT)
        self._examples = 0
        self._began = self._shown_at = perf_counter()
        self._bar = None
        if _is_interactive():
            layout = "{percentage:3.0f}%|{bar}| {desc}" if last_step else "{desc}"
            self._bar = tqdm(total=last_step, initial=step, bar_format=layout, dynamic_ncols=True)
        self._interval = _LINE_SECONDS if self._bar is None else _BAR_SECONDS

    def update(self, step: int, epoch: int, loss: float, examples: int) -> None:
        self._step, self._epoch = step, epoch
        self._losses.append(loss)
        self._examples += examples
        if perf_counter() - self._shown_at >= self._interval:
            self._show()

    def _show(self) -> None:
        self._shown_at, self._shown_step = perf_counter(), self._step
        elapsed = max(self._shown_at - self._began, 1e-9)
        losses = [loss for loss in self._losses if math.isfinite(loss)] or [math.nan]
        text = f"epoch {self._epoch}  step {self._step}" + (f"/{self._last_step}" if self._last_step else "")
        text += f"  loss {sum(losses) / len(losses):.4g}  {self._examples / elapsed:,.0f} examples/s"
        if self._last_step:
            left = max(self._last_step - self._step, 0) * elapsed / (self._step - self._first_step)
            text += f"  {tqdm.format_interval(left)} left"
        if self._bar is None:
            with suppress(OSError):  # the terminal, or the reader of a pipe, has gone
                print(text, file=sys.stderr, flush=True)
        else:
            self._bar.n = self._step
            self._bar.set_description_str(text)

    def close(self) -> None:
        if self._step != self._shown_step:
            self._show()
        if self._bar is not None:
            self._bar.close()
