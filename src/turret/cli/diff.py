"""`turret diff`: find where two runs diverge."""

import heapq
import math
import textwrap
from collections.abc import Iterator
from itertools import groupby

from turret.checkpoint import checkpoints
from turret.checkpoint.checkpoints import DamagedError, Saved
from turret.cli.reading import Run
from turret.errors import TurretError
from turret.text import printable, table

_FILES = {"model": checkpoints.MODEL, "optimizer": checkpoints.OPTIMIZER, "state": checkpoints.OTHER}
_MOST = 40  # lines of a table


def diff(runs: list[str]) -> int:
    one, other = map(Run, runs)
    for damage in filter(None, (one.damage(), other.damage())):
        print(printable(damage))
    _compare_settings(one, other)
    same_metrics = _compare_metrics(one, other)
    same_tensors = _compare_checkpoints(one, other)
    if same_metrics and same_tensors is None:
        raise TurretError("The metrics alone cannot show that the runs are identical. Save both at one step.")
    identical = same_metrics and same_tensors
    print("The runs are identical." if identical else "The runs differ.")
    return 0 if identical else 1


def _print(title: str, rows: list[tuple[object, ...]], align: str) -> None:
    print(f"{title}\n{textwrap.indent(table(rows[:_MOST], align), '  ')}")
    if len(rows) > _MOST:
        print(f"  and {len(rows) - _MOST} more")


def _compare_settings(one: Run, other: Run) -> None:
    """Print the settings that differ. They are only a hint: runs on different devices may well be identical."""
    first, second = one.settings(), other.settings()
    rows = [(name, first.get(name), second.get(name)) for name in first | second if first.get(name) != second.get(name)]
    if rows:
        _print("Settings that differ:", [("", one.name, other.name), *rows], "<<<")


def _same(one: float | None, other: float | None) -> bool:
    return one == other or (one is not None and other is not None and math.isnan(one) and math.isnan(other))


def _side_by_side(one: Run, other: Run) -> Iterator[tuple[int, dict[str, float], dict[str, float]]]:
    """Yield each step that either log has, with both runs' metrics, and hold no more than that in memory."""
    firsts = ((step, 0, metrics) for step, metrics in one.rows())
    seconds = ((step, 1, metrics) for step, metrics in other.rows())
    for step, rows in groupby(heapq.merge(firsts, seconds), key=lambda row: row[0]):
        found = {side: metrics for _, side, metrics in rows}
        yield step, found.get(0, {}), found.get(1, {})


def _compare_metrics(one: Run, other: Run) -> bool:
    ends = [max((step for step, _ in run.rows()), default=0) for run in (one, other)]
    if not any(ends):
        raise TurretError("Neither run has made a step yet.")
    unfinished = {end for run, end in zip((one, other), ends, strict=True) if run.holder}  # callbacks may add to it
    for step, first, second in _side_by_side(one, other):
        if step > min(ends):
            break
        names = [name for name in first | second if step not in unfinished or (name in first and name in second)]
        rows = [
            (name, first.get(name, "not logged"), second.get(name, "not logged"))
            for name in names
            if not _same(first.get(name), second.get(name))
        ]
        if rows:
            _print(f"The metrics part at step {step}:", [("", one.name, other.name), *rows], "<<<")
            return False
    longer = (one if ends[0] > ends[1] else other).name
    rest = "." if ends[0] == ends[1] else f", where one run ends; {printable(longer)} goes on to step {max(ends)}."
    print(f"The metrics are the same up to step {min(ends)}{rest}")
    return ends[0] == ends[1]


def _compare_checkpoints(one: Run, other: Run) -> bool | None:
    """Whether the runs' checkpoints agree at each step that both saved. None if the latest cannot be compared."""
    common = sorted(set(one.steps()) & set(other.steps()))
    compared = []
    for step in common:
        folders = one.checkpoint(step), other.checkpoint(step)
        try:
            rows = list(_differences(*map(checkpoints.verify, folders)))
        except (DamagedError, FileNotFoundError) as error:
            if all(folder.exists() for folder in folders):  # otherwise a live run has just pruned it
                print(printable(error))
            continue
        if rows:
            _print(f"The checkpoints part at step {step}:", rows, "<<<")
            return False
        compared.append(step)
    if not compared:
        print("There is no step of which both runs have a whole checkpoint, so no tensors were compared.")
        return None
    print(f"The tensors are the same in {len(compared)} checkpoint(s), up to step {compared[-1]}.")
    return True if compared[-1] == common[-1] else None


def _differences(one: Saved, other: Saved) -> Iterator[tuple[object, ...]]:
    for part, name in _FILES.items():
        if one.state["files"][name] != other.state["files"][name]:
            from turret.cli.tensors import differences

            yield from ((part, *row) for row in differences(one.path / name, other.path / name))
    for part in ("model", "optimizer"):
        if _plain(one.state[part]) != _plain(other.state[part]):
            yield part, "", "values that are not tensors differ"


def _plain(tree: object, path: str = "") -> dict[str, object]:
    """Return the leaves of a checkpoint's tree by path, leaving out tensors."""
    if not isinstance(tree, dict | list):
        return {path: tree}
    if isinstance(tree, dict) and tree.get("$") in ("tensor", "complex", "sparse"):
        return {}
    branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {at: leaf for key, branch in branches for at, leaf in _plain(branch, f"{path}/{key}").items()}
