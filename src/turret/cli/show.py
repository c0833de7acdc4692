"""`turret show`: where a run stands."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from turret.checkpoint import checkpoints
from turret.checkpoint.settings import NAMES
from turret.cli.compare import compare
from turret.cli.reading import Run, expanded
from turret.errors import CheckpointError
from turret.text import printable, table


def show(runs: list[str], metrics: list[str] | None) -> int:
    runs = expanded(runs)
    return compare(runs, metrics) if len(runs) > 1 or metrics else _show_one(runs[0])


def _show_one(run: str) -> int:
    found = Run(run)
    settings = found.settings()
    step, latest = 0, {}
    for step, metrics in found.rows():
        latest.update({name: (value, step) for name, value in metrics.items()})
    activity = f"running as {found.holder}" if found.holder else "not running"
    print(printable(f"{run}: {_progress(step, settings)}, {activity}"))
    if damage := found.damage():
        print(printable(damage))
    if not settings and (found.path / NAMES[0]).exists():
        print(f"Passed over {NAMES[0]}, which is damaged or not Turret's.")
    _section("Settings", [row for row in settings.items() if row[1] not in (None, [])], "<<")
    _section("Latest metrics", [(name, f"{v:.6g}", f"at step {at}") for name, (v, at) in latest.items()], "<><")
    _section("Checkpoints", list(_uploads(found) if found.remote else _checkpoints(found.path)), "<<")
    return 0


def _section(title: str, rows: list[tuple[Any, ...]], align: str) -> None:
    print(f"\n{title}\n{textwrap.indent(table(rows, align) or 'none', '  ')}")


def _progress(step: int, settings: dict[str, Any]) -> str:
    per_epoch, epochs = settings.get("steps_per_epoch") or settings.get("batches per pass"), settings.get("epochs")
    limits = [
        settings.get("steps"),
        epochs * per_epoch if isinstance(epochs, int) and isinstance(per_epoch, int) else None,
    ]
    last = min((limit for limit in limits if isinstance(limit, int)), default=0)
    return f"step {step}" + (f" of {last} ({100 * step // last}%)" if last and step <= last else "")


def _checkpoints(run: Path) -> Iterator[tuple[str, str]]:
    verdicts, best = {}, None
    for step, path in checkpoints.listing(run).items():
        try:
            best = checkpoints.verify(path).state["best"]
            verdicts[step] = f"whole, {sum(file.stat().st_size for file in path.iterdir()):,} bytes"
        except (CheckpointError, FileNotFoundError) as error:
            if path.exists():  # otherwise a live run has just pruned it
                verdicts[step] = str(error).removeprefix(f"{path} ").removeprefix("is ")
    for step, verdict in verdicts.items():
        yield checkpoints.path_of(run, step).name, verdict + (", the best" if step == best else "")
    for path in sorted((run / checkpoints.FOLDER).glob("step-*.damaged*")):
        yield path.name, "damaged, and set aside by a resume"


def _uploads(run: Run) -> Iterator[tuple[str, str]]:
    """Describe each uploaded checkpoint without verifying it, which would mean downloading it."""
    assert run.remote is not None
    best = run.best_step()
    for step in run.steps():
        folder = checkpoints.path_of(Path(), step)
        size = sum(size for name, size in run.remote.names.items() if Path(name).parent == folder)
        yield folder.name, f"uploaded, {size:,} bytes" + (", the best" if step == best else "")
