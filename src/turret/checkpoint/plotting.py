"""Draw the curves of runs."""

import io
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from turret.errors import TurretError, UnknownMetricError, import_extra, listed
from turret.text import printable

_COLUMNS, _MOST_PANELS = 3, 60
_FEW = 30  # up to this many points, each gets a marker
_AS_TEXT = {"parse_math": False, "usetex": False}  # a name may hold `$`


class Curves(Protocol):
    """What is drawn of a `History`: each metric's values, and the steps at which it has them."""

    def __iter__(self) -> Iterator[str]: ...

    def __getitem__(self, name: str) -> list[float]: ...

    def steps(self, name: str) -> list[int]: ...


def plot(
    histories: Mapping[str, Curves], path: str | os.PathLike[str] | None, metrics: Sequence[str] | str | None
) -> Any:
    """A matplotlib figure with a panel for each metric and a curve for each run, saved if there is a `path`."""
    names = _chosen(histories, metrics)
    columns = 2 if len(names) == 4 else min(len(names), _COLUMNS)
    rows = math.ceil(len(names) / columns)
    figure = _figure(4.4 * columns, 3.0 * rows + 0.25 * len(histories))
    curves: dict[str, Any] = {}
    for at, name in enumerate(names, start=1):
        curves |= _panel(figure.add_subplot(rows, columns, at), name, histories)
    if labels := [label for label in histories if label and label in curves]:
        # Labels are set afterwards, since a legend drops those that begin with an underscore.
        legend = figure.legend(
            [curves[label] for label in labels], ["run"] * len(labels), loc="outside upper left", frameon=False
        )
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=printable(label), **_AS_TEXT)
    if path is not None:
        _save(figure, Path(path).expanduser())
    return figure


def _chosen(histories: Mapping[str, Curves], metrics: Sequence[str] | str | None) -> list[str]:
    known = list(dict.fromkeys(name for history in histories.values() for name in history))
    if not known:
        raise TurretError("There is nothing to plot: no step has been made yet.")
    usual = sorted(
        known, key=lambda name: (name != "loss", not name.endswith("/loss"), name.rpartition("/")[2] == "lr")
    )
    names = [metrics] if isinstance(metrics, str) else list(metrics or usual)
    if unknown := [name for name in names if name not in known]:
        raise UnknownMetricError(f"No metric is called {listed(unknown)}. There are {listed(known, 40)}.")
    if len(names) > _MOST_PANELS:
        raise TurretError(f"{len(names)} metrics are too many for one picture. Name up to {_MOST_PANELS} as `metrics`.")
    return names


def _figure(width: float, height: float) -> Any:
    """Make a figure without pyplot, which would pick a window system and keep every figure alive."""
    figures = import_extra("matplotlib.figure", "Plotting", "plot", "matplotlib")
    figure = figures.Figure(figsize=(width, height), dpi=120, layout="constrained")

    def png() -> bytes:
        picture = io.BytesIO()
        figure.savefig(picture, format="png")
        return picture.getvalue()

    figure._repr_png_ = png  # for a notebook
    return figure


def _panel(axes: Any, name: str, histories: Mapping[str, Curves]) -> dict[str, Any]:
    """Draw one metric. Later runs get thinner lines, so that overlapping curves stay visible."""
    curves, low, high = {}, math.inf, -math.inf
    for at, (label, history) in enumerate(histories.items()):
        if name in history:
            values = history[name]
            width = 1.0 + 1.6 * (len(histories) - 1 - at) / max(len(histories) - 1, 1)
            style = {"color": f"C{at}", "linestyle": ("-", "--", ":")[at // 10 % 3], "linewidth": width}
            marker = {"marker": "o", "markersize": 2 + 1.5 * width} if len(values) <= _FEW else {}
            (curves[label],) = axes.plot(history.steps(name), values, **style, **marker)
            finite = list(filter(math.isfinite, values))
            low, high = min([low, *finite]), max([high, *finite])
    if "loss" in name and 0 < 100 * low < high:
        axes.set_yscale("log")
    axes.set_title(printable(name), **_AS_TEXT)
    axes.set_xlabel("step")
    axes.xaxis.get_major_locator().set_params(integer=True, nbins=6)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return curves


def _save(figure: Any, path: Path) -> None:
    kind = path.suffix[1:].lower() or "png"
    if kind not in figure.canvas.get_supported_filetypes():
        raise TurretError(f"A picture cannot be saved as {path.suffix}. End its name in .png, .svg or .pdf.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, format=kind)
    except OSError as error:
        raise TurretError(f"Could not write {path}: {error.strerror}. Choose another place.") from error
    except (ValueError, OverflowError) as error:  # an axis cannot span values near the largest float
        raise TurretError(f"Could not draw {path}: {error}. Leave out any metric with huge values.") from error
