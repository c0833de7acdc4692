"""Train a Llama with float32 AdamW: one that is larger than memory, or one that fits, in turns with FSDP2.

python -m benchmarks.large larger    # 1.6B parameters in 4 GB of memory; it needs 65 GB of disk
python -m benchmarks.large fitting
"""

import argparse
import math
import shutil
import statistics
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.large import runs
from benchmarks.large.machine import disk_speed, memory_limited_to
from benchmarks.large.runs import Leg, Size, Times
from benchmarks.processes import FORKS, Child, family, sampling, unevictable
from benchmarks.tables import progress, show, show_machine

LARGER, FITTING, TINY = Size(2048, 29), Size(640, 16, words=8000), Size(16, 1, words=16)
# In sizes of the weights. A step reads them for each pass, and the gradient for its norm; AdamW reads four and writes
# three; and the gradient is written once.
READS, WRITES = 7, 4
DISK = 40  # bytes a parameter: 12 of state, two checkpoints of 12, and 4 for gradients or whole weights


class Result(NamedTuple):
    times: Times
    peak: int  # bytes of anonymous and shared memory


def _measured(*calls: Sequence[Any]) -> Result:
    """Run each call in a process of its own, all at once. The first one's times count."""
    with ExitStack() as stack:
        children = [stack.enter_context(Child(*call)) for call in calls]
        with sampling(
            lambda: unevictable(each for child in children for each in family(child.handle)), 0.05
        ) as samples:
            times, *_ = (child.receive() for child in children)
    return Result(times, max(samples))


def _spread(values: Sequence[float]) -> str:
    if len(values) < 2:
        return f"{values[0]:.1f}" if values else ""
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def larger(size: Size, folder: Path, memory: float, steps: int) -> None:
    if (free := shutil.disk_usage(folder).free) < DISK * size.parameters:
        raise SystemExit(f"{folder} has {free / 1e9:.0f} GB free, of {DISK * size.parameters / 1e9:.0f}. Use --layers.")
    speed, rows = disk_speed(folder), []
    legs = {
        "Start on two workers": (runs.with_turret, Leg(size, folder, 2, steps), True),
        "Resume on one": (runs.with_turret, Leg(size, folder, 1, steps + 1), True),
        "Export in bfloat16": (runs.export, folder),
    }
    with memory_limited_to(int(memory * 1e9)):
        for name, call in legs.items():
            times, peak = _measured(call)
            progress(f"{name}: {times}, {peak / 1e9:.2f} GB")
            later = times.steps[1:] or times.steps  # the first step of a run has no state to read
            losses = ", ".join(f"{loss:.2f}" for loss in times.losses)
            rows.append(
                [name, f"{peak / 1e9:.2f} GB", f"{times.start:.0f}", _spread(later), f"{times.save:.0f}", losses]
            )
    bound = 4 * size.parameters * (READS / speed.read + WRITES / speed.write)
    show(
        f"{size.parameters:,} parameters, with {16 * size.parameters / 1e9:.1f} GB of state, within {memory:g} GB",
        ["", "Peak memory", "Seconds to start", "A step", "To save and end", "Losses"],
        rows,
        f"The disk reads {speed.read / 1e9:.2f} GB/s and writes {speed.write / 1e9:.2f}, so a step's traffic alone "
        f"takes {bound:.1f} s.",
    )


CONTENDERS: dict[str, Callable[[Leg], list[Sequence[Any]]]] = {
    "`FullySharded`": lambda leg: [(runs.with_turret, leg, False)],
    "The same with `on_disk` and `offload=folder`": lambda leg: [(runs.with_turret, leg, True)],
    "FSDP2, tuned for speed": lambda leg: [(runs.with_fsdp2, leg, rank, True) for rank in range(leg.workers)],
    "FSDP2, tuned for memory": lambda leg: [(runs.with_fsdp2, leg, rank, False) for rank in range(leg.workers)],
}


def start_and_resume(name: str, size: Size, folder: Path, ends: Sequence[int]) -> list[Result]:
    with tempfile.TemporaryDirectory(dir=folder) as own:
        return [_measured(*CONTENDERS[name](Leg(size, Path(own), 2, end))) for end in ends]


def fitting(size: Size, folder: Path, steps: int, rounds: int) -> None:
    results: dict[str, list[list[Result]]] = {name: [] for name in CONTENDERS}
    for _ in range(rounds):
        for name, own in results.items():
            own.append(start_and_resume(name, size, folder, [steps, steps + 1]))
            progress(f"{name}: {own[-1]}")
    rows, expected = [], None
    for name, own in results.items():
        losses = [loss for result in own[0] for loss in result.times.losses]
        expected = expected or losses
        if not all(math.isclose(one, other, rel_tol=1e-3) for one, other in zip(losses, expected, strict=True)):
            raise SystemExit(f"{name} has other losses: {losses} against {expected}.")
        idle = start_and_resume(name, TINY, folder, [1])[0].peak
        columns = [
            [(max(first.peak, second.peak) - idle) / size.parameters for first, second in own],
            [statistics.median(first.times.steps[1:]) for first, _ in own],
            [first.times.save for first, _ in own],
            [first.times.start for first, _ in own],
            [second.times.start for _, second in own],
        ]
        rows.append([name, *map(_spread, columns)])
    show(
        f"{size.parameters:,} parameters on two workers: medians of {rounds} rounds",
        ["", "Bytes a parameter", "Seconds a step", "To save and end", "To start", "To resume"],
        rows,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=["larger", "fitting"])
    parser.add_argument("--folder", default="/var/tmp", help="on the disk to use; default: %(default)s")
    parser.add_argument("--width", type=int, help="of the Llama, instead of the usual")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--memory", type=float, default=4.0, help="GB that the larger model gets")
    parser.add_argument("--rounds", type=int, default=3, help="for the model that fits")
    options = parser.parse_args()
    usual = LARGER if options.model == "larger" else FITTING
    size = Size(options.width or usual.width, options.layers or usual.layers, usual.words)
    FORKS.set_forkserver_preload(["torch._dynamo", "transformers.models.llama.modeling_llama", runs.__name__])
    show_machine()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        if options.model == "larger":
            larger(size, Path(folder), options.memory, options.steps)
        else:
            fitting(size, Path(folder), options.steps, options.rounds)


if __name__ == "__main__":
    main()
