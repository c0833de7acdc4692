"""`turret show` on several runs: one table of the settings that differ, and of how each run did."""

import re
import sys
from typing import Any, NamedTuple

from turret.cli.reading import Run
from turret.errors import TurretError, listed
from turret.text import printable, table


class Summary(NamedTuple):
    name: str
    settings: dict[str, Any]
    step: str
    latest: dict[str, float]
    best_step: int | None
    at_best: dict[str, float]


def compare(runs: list[str], metrics: list[str] | None) -> int:
    """Print a table of the runs. Anything else that a pattern such as runs/* matched is reported and skipped."""
    found = []
    for name in runs:
        try:
            found.append(_summary(Run(name)))
        except (TurretError, OSError) as error:
            print("turret:", printable(error), file=sys.stderr)
    if found:
        columns = [("run", [run.name for run in found]), *_differing(found)]
        results = _results(found, metrics)
        rows = zip(*([title, *cells] for title, cells in [*columns, *results]), strict=True)
        print(table(list(rows), "<" * len(columns) + ">" * len(results)))
    return 0 if len(found) == len(runs) else 2


def _summary(run: Run) -> Summary:
    if damage := run.damage():
        print(printable(damage), file=sys.stderr)
    best, step, latest, at_best = run.best_step(), 0, {}, {}
    for step, metrics in run.rows():
        latest.update(metrics)
        if step == best:
            at_best = metrics
    return Summary(run.name, run.settings(), f"{step} (running)" if run.holder else str(step), latest, best, at_best)


def _differing(runs: list[Summary]) -> list[tuple[str, list[str]]]:
    names = dict.fromkeys(name for run in runs for name in run.settings)
    columns = [(name, [str(run.settings.get(name, "-")) for run in runs]) for name in names]
    return [(name, cells) for name, cells in columns if len(set(cells)) > 1]


def _results(runs: list[Summary], chosen: list[str] | None) -> list[tuple[str, list[str]]]:
    def cells(rows: list[dict[str, float]], name: str) -> list[str]:
        return [f"{row[name]:.6g}" if name in row else "-" for row in rows]

    logged = list(dict.fromkeys(name for run in runs for name in run.latest))
    if unknown := [name for name in chosen or () if name not in logged]:
        raise TurretError(f"No run has logged {listed(unknown)}. They have {listed(logged, 30)}.")
    names = chosen or [name for name in logged if not re.fullmatch(r"(.*/)?lr\d*", name)]
    columns = [("step", [run.step for run in runs])]
    columns += [(name, cells([run.latest for run in runs], name)) for name in names]
    if any(run.best_step is not None for run in runs):
        columns.append(("best step", ["-" if run.best_step is None else str(run.best_step) for run in runs]))
        shown = chosen or [name for name in names if "/" in name] or names  # evaluation metrics, if there are any
        columns += [(f"{name} there", cells([run.at_best for run in runs], name)) for name in shown]
    return columns
