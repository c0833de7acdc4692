"""The metrics of a run, step by step, at eight bytes a value."""

import os
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from turret.checkpoint import plotting
from turret.errors import UnknownMetricError, listed

_BLOCK = 2048  # values


class _Series:
    def __init__(self) -> None:
        self.blocks = [array("d")]  # one growing array would leave holes in the heap each time that it moved
        self.stretches = array("q")  # the first step and the step after the last, of each unbroken stretch


class History(Mapping[str, list[float]]):
    """`history[name]` lists a metric's values over the whole run, and `history.steps(name)` their steps."""

    def __init__(self) -> None:
        self._series: dict[str, _Series] = {}
        self.last_step = 0  # how many steps are finished
        self.known_steps = 0  # fewer than `last_step` if lines of the log were lost
        self.latest: dict[str, Any] = {}  # still open: callbacks may add to it until the next step ends

    def append(self, step: int, metrics: dict[str, Any]) -> None:
        """For Turret: begin the next step."""
        closed = self.last_step
        for name, value in self.latest.items():
            series = self._series.get(name) or self._series.setdefault(name, _Series())
            if len(series.blocks[-1]) == _BLOCK:
                series.blocks.append(array("d"))
            series.blocks[-1].append(value)
            if series.stretches and series.stretches[-1] == closed:
                series.stretches[-1] = closed + 1
            else:
                series.stretches.extend((closed, closed + 1))
        self.last_step, self.latest, self.known_steps = step, metrics, self.known_steps + (step > 0)

    def since(self, first: int) -> dict[int, dict[str, float]]:
        """Return the metrics of each step from `first` on, in order. The cost does not grow with earlier steps."""
        rows = {self.last_step: dict(self.latest)} if self.last_step >= max(first, 1) else {}
        for name, series in self._series.items():
            values = (value for block in reversed(series.blocks) for value in reversed(block))
            edges = reversed(series.stretches)
            for end, start in zip(edges, edges, strict=True):
                if end <= first:
                    break
                for step in reversed(range(max(start, first), end)):
                    rows.setdefault(step, {})[name] = next(values)
        return dict(sorted(rows.items()))

    def _closed(self, name: str) -> _Series:
        if name not in self._series and name not in self.latest:
            raise UnknownMetricError(f"No metric is called {name!r}. The run has {listed(list(self), 40) or 'none'}.")
        return self._series.get(name) or _Series()

    def __getitem__(self, name: str) -> list[float]:
        values = [value for block in self._closed(name).blocks for value in block]
        return values + ([self.latest[name]] if name in self.latest else [])

    def steps(self, name: str) -> list[int]:
        """Return the step of each value in `history[name]`."""
        edges = self._closed(name).stretches
        steps = [step for first, end in zip(edges[::2], edges[1::2], strict=True) for step in range(first, end)]
        return steps + ([self.last_step] if name in self.latest else [])

    def __contains__(self, name: object) -> bool:
        return name in self._series or name in self.latest

    def __iter__(self) -> Iterator[str]:
        return iter(self._series | self.latest)

    def __len__(self) -> int:
        return len(self._series | self.latest)

    def __repr__(self) -> str:
        return f"History({self.last_step} steps of {', '.join(self) or 'nothing'})"

    def plot(self, path: str | os.PathLike[str] | None = None, metrics: Sequence[str] | None = None) -> Any:
        """Draw the curves, save them if there is a `path`, and return the matplotlib figure."""
        return plotting.plot({"": self}, path, metrics)
