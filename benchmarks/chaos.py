"""Kills a run again and again, resumes it on a different number of workers, and compares it with a calm one.

Each SIGKILL hits the chief or a worker: while they start, while they train or while a checkpoint is being
written. The seed fixes the plan; where exactly a kill lands is up to the machine. The exit status is 1 unless
weights, optimizer state and metrics.jsonl all equal the uninterrupted run's, bit for bit.
"""

import argparse
import ctypes
import json
import math
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch

import turret
from benchmarks import digits
from benchmarks.processes import FORKS, Child, alive, family, kill
from benchmarks.tables import progress, show, show_machine

TOWERS = 4
BATCH_SIZE = 64  # leaves a last batch of 5
SAVE_EVERY = 7  # steps; an epoch has 29, so checkpoints fall on every position in it
PATIENCE = 120  # seconds, after which a run counts as hung
START_UP, TRAINING, SAVE = MOMENTS = ("start-up", "training", "save")


class Kill(NamedTuple):
    workers: int
    victim: str  # "chief" or "worker"
    moment: str
    step: int  # the last that the run had reported


@dataclass
class Outcome:
    kills: list[Kill]
    equal: dict[str, bool]
    calm_losses: list[float]
    chaos_losses: list[float]


def train(
    pipe: Connection, data: digits.Digits, run_dir: Path, workers: int, steps: int | None, step: ctypes.c_long
) -> None:
    """The chief. It reports its progress in `step`, and sends the bytes of its final state."""
    model = digits.network(channels=8)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    report = turret.every(SAVE_EVERY, lambda trainer: setattr(step, "value", trainer.step), readonly=True)
    try:
        with turret.Trainer(
            model,
            digits.tower,
            optimizer,
            data,
            batch_size=BATCH_SIZE,
            scheduler=torch.optim.lr_scheduler.StepLR(optimizer, step_size=10, gamma=0.99),
            devices=["cpu"] * workers,
            towers=TOWERS,
            exact=True,
            callbacks=[report, turret.callbacks.Checkpoint(every=SAVE_EVERY)],
            run_dir=run_dir,
            progress=False,
        ) as trainer:
            trainer.fit(steps=steps)
    except turret.WorkerError as error:
        pipe.send(str(error))
        return

    def bits(tensors: dict[str, torch.Tensor]) -> dict[str, bytes]:
        return {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}

    saved = optimizer.state_dict()
    state = {index: bits(tensors) for index, tensors in saved["state"].items()}
    pipe.send(
        {
            "Weights and buffers": bits(model.state_dict()),
            "Optimizer state": (state, saved["param_groups"]),
            "metrics.jsonl": (run_dir / "metrics.jsonl").read_bytes(),
        }
    )


def unfinished_saves(run_dir: Path) -> set[tuple[str, int]]:
    """With their times, which tell a save in progress from the remains of an earlier one."""
    try:
        return {(path.name, path.stat().st_ctime_ns) for path in run_dir.glob("checkpoints/*.tmp")}
    except FileNotFoundError:
        return set()


def newest_checkpoint(run_dir: Path) -> int:
    return max((int(path.name.removeprefix("step-")) for path in run_dir.glob("checkpoints/step-*[0-9]")), default=0)


def wait_until(condition: Callable[[], object], what: str, chief: Child | None = None, poll: float = 0.01) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if chief and chief.pipe.poll():
            raise RuntimeError(f"The run ended before it was killed: {chief.receive()}")
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {PATIENCE} s for {what}.")
        time.sleep(poll)


class Saboteur:
    """Starts a run and kills it, over and over."""

    def __init__(self, data: digits.Digits, run_dir: Path, seed: int) -> None:
        self.data, self.run_dir, self.random = data, run_dir, random.Random(seed)
        self.start_up_seconds = {1: 0.1}  # as last seen, by the number of workers
        self.kills: list[Kill] = []

    def strike(self, victim: str, moment: str, most_workers: int) -> Kill:
        workers = self.random.randint(1 if victim == "chief" else 2, most_workers)
        fraction, which = self.random.random(), self.random.randrange(max(1, workers - 1))
        saves = self.random.randint(1, 3)
        saved = newest_checkpoint(self.run_dir)
        remains, step, started = unfinished_saves(self.run_dir), FORKS.RawValue("l", 0), time.monotonic()
        with Child(train, self.data, self.run_dir, workers, None, step, name="the chief") as chief:
            if victim == "worker":
                wait_until(lambda: len(family(chief.handle)) >= workers, "the workers", chief)
            if moment == START_UP:
                deadline = started + fraction * self.start_up_seconds.get(workers, 2.0)
                wait_until(lambda: time.monotonic() > deadline or step.value, "the moment", chief)
                processes = family(chief.handle)
            else:
                wait_until(lambda: step.value, "the first steps", chief)
                first, since = step.value, time.monotonic()
                if first <= saved:  # starting afresh would end at the same bits, and prove nothing
                    raise RuntimeError(f"The run was at step {first}, before its checkpoint of step {saved}.")
                self.start_up_seconds[workers] = since - started
                processes = family(chief.handle)  # now, since listing them can take longer than a save
                wait_until(lambda: step.value >= first + saves * SAVE_EVERY, "more steps", chief)
                if moment == SAVE:
                    wait_until(lambda: unfinished_saves(self.run_dir) - remains, "a save", chief, poll=0.0003)
                    time.sleep(fraction * 0.001)
                else:
                    time.sleep(fraction * (time.monotonic() - since) / saves)

            try:
                processes[0 if victim == "chief" else 1 + which].send_signal(signal.SIGKILL)
                saving = unfinished_saves(self.run_dir) - remains
                if victim == "worker":
                    # One that dies before it has been given the job is replaced, and then the run gets under way.
                    goes_on = (max(step.value, saved) + 3 * SAVE_EVERY) if moment == START_UP else math.inf
                    wait_until(lambda: chief.pipe.poll() or step.value >= goes_on, "the chief to notice the death")
                    if chief.pipe.poll():
                        chief.receive()  # raises, unless the chief met a WorkerError
                    elif sum(map(alive, replaced := family(chief.handle))) >= workers:
                        kill(processes := replaced)
                    else:
                        raise RuntimeError(f"The run went on with fewer than its {workers} workers.")
                wait_until(lambda: not any(map(alive, processes)), "the other processes to end")
            finally:
                kill(processes)
        landed = SAVE if saving else TRAINING if step.value else START_UP
        self.kills.append(Kill(workers, victim, landed, step.value or self.step))
        return self.kills[-1]

    @property
    def step(self) -> int:
        return max((each.step for each in self.kills), default=0)


def finish(data: digits.Digits, run_dir: Path, workers: int, steps: int) -> dict[str, object]:
    with Child(train, data, run_dir, workers, steps, FORKS.RawValue("l", 0), name="the chief") as chief:
        result = chief.receive()
    if isinstance(result, str):
        raise RuntimeError(f"A worker died by itself: {result}")
    return result


def losses(run_dir: Path) -> list[float]:
    return [json.loads(line)["loss"] for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def run(directory: Path, kills: int, seed: int, most_workers: int = TOWERS) -> Outcome:
    data, chaos_dir, calm_dir = digits.load(), directory / "chaos", directory / "calm"
    saboteur = Saboteur(data, chaos_dir, seed)
    plan: list[tuple[str, str]] = []
    while len(plan) < kills:  # every six kills cover every victim at every moment
        plan += saboteur.random.sample([(v, m) for v in ("chief", "worker") for m in MOMENTS], k=6)
    for number, (victim, moment) in enumerate(plan[:kills], 1):
        done = saboteur.strike(victim, moment, most_workers)
        progress(f"kill {number}: {victim} of {done.workers}, during {done.moment}, after step {done.step}")
    steps = saboteur.step + 4 * SAVE_EVERY
    chaos = finish(data, chaos_dir, saboteur.random.randint(2, most_workers), steps)
    calm = finish(data, calm_dir, 1, steps)
    equal = {name: chaos[name] == calm[name] for name in calm}
    return Outcome(saboteur.kills, equal, losses(calm_dir), losses(chaos_dir))


def show_outcome(outcome: Outcome) -> None:
    landed = Counter((each.victim, each.moment) for each in outcome.kills)
    counts = {victim: [landed[victim, moment] for moment in MOMENTS] for victim in ("chief", "worker")}
    counts["either"] = [sum(column) for column in zip(*counts.values(), strict=True)]
    sizes = sorted(Counter(each.workers for each in outcome.kills).items())
    show(
        f"{len(outcome.kills)} kills in {len(outcome.calm_losses):,} steps",
        ["Killed", *(f"During {moment}" for moment in MOMENTS), "In all"],
        [[victim, *row, sum(row)] for victim, row in counts.items()],
        "Runs by their number of workers: " + ", ".join(f"{runs} on {n}" for n, runs in sizes) + ".",
    )
    rows = [[name, "equal" if equal else "**different**"] for name, equal in outcome.equal.items()]
    show("Against the uninterrupted run on one worker", ["What", "Bit for bit"], rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=TOWERS, choices=range(2, TOWERS + 1), help="at most (4)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw both loss curves; needs matplotlib")
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="a new directory to leave both runs in")
    args = parser.parse_args()
    if args.keep and args.keep.exists():
        parser.error(f"{args.keep} exists already")
    if args.plot:  # before the run, so that its minutes are not lost to a missing library or directory
        from benchmarks.chaos_plot import draw

        args.plot.parent.mkdir(parents=True, exist_ok=True)
    show_machine()
    with tempfile.TemporaryDirectory() as scratch:
        outcome = run(args.keep or Path(scratch), args.kills, args.seed, args.workers)
    show_outcome(outcome)
    if args.plot:
        draw(args.plot, outcome.calm_losses, outcome.chaos_losses, [(k.step, k.workers) for k in outcome.kills])
    return 0 if all(outcome.equal.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
