"""Time and memory at ten times the parameters, the parameter tensors, the towers and the examples.

A plain PyTorch loop does the same work beside Turret. Its own growth, which can exceed tenfold when a model
outgrows the caches, is the measure of the work.

The cases `gather` and `sync_batch_norm` put ten times the towers on one worker. Such towers wait for each other,
so the work requires the activations of all of them at once, as in a plain loop that takes the batch in one piece.
"""

import argparse
import resource
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import turret
from benchmarks.processes import Child, call, family, pss, sampling
from benchmarks.tables import megabytes, progress, show, show_machine, verdict
from benchmarks.workloads import Residual, cross_entropy

FEATURES, TOWER_SIZE, WARM_UP, LAPS = 256, 32, 3, 7
NOISE = 1.15  # a factor this much above its limit is not yet a miss
TOWER_MEMORY = 1.5  # a further tower that waits for the others may take this many times the plain loop's memory


@dataclass(frozen=True)
class Size:
    layers: int = 10
    width: int = 320
    towers: int = 2
    examples: int = 20_480


class Case(NamedTuple):
    size: Size
    work: int  # in a step, against the base


BASE = Size()
EMPTY = Size(layers=1, width=1, examples=64)  # what the processes take anyway
CASES = {
    "parameters": Case(replace(BASE, width=1046), 10),
    "tensors": Case(replace(BASE, layers=118, width=96), 10),  # of as many parameters as the base
    "towers": Case(replace(BASE, towers=20), 10),  # of the same size each
    "examples": Case(replace(BASE, examples=204_800), 1),
}


Data = tuple[Tensor, Tensor]
Loop = Callable[[nn.Module, Data, Size, list[int], Callable[[], None]], None]


def plain_loop(model: nn.Module, data: Data, size: Size, stops: list[int], lap: Callable[[], None]) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step in range(1, stops[-1] + 1):
        optimizer.zero_grad()
        for index in torch.randint(size.examples, (size.towers, TOWER_SIZE)):
            (cross_entropy(model, *(field[index] for field in data)) / size.towers).backward()
        optimizer.step()
        if step in stops:
            lap()


def turret_loop(model: nn.Module, data: Data, size: Size, stops: list[int], lap: Callable[[], None]) -> None:
    with turret.Trainer(
        model,
        cross_entropy,
        torch.optim.AdamW(model.parameters()),
        data,
        batch_size=size.towers * TOWER_SIZE,
        devices=["cpu", "cpu"],
        towers=size.towers,
        callbacks=[turret.at(stops, lambda _: lap(), readonly=True)],
        progress=False,
    ) as trainer:
        trainer.fit(steps=stops[-1])


def _train(pipe: Connection, loop: Loop, size: Size, lap_steps: int) -> None:
    torch.set_num_threads(2)
    torch.manual_seed(0)
    model, data = (
        Residual(FEATURES, size.width, size.layers),
        (torch.randn(size.examples, FEATURES), torch.randint(10, (size.examples,))),
    )
    stops, times = [WARM_UP + lap * lap_steps for lap in range(LAPS + 1)], []

    def lap() -> None:
        if not times:  # the parent has been sampling memory, and stops before the clock starts
            pipe.send(None)
            pipe.recv()
        times.append(time.perf_counter())

    loop(model, data, size, stops, lap)
    seconds = statistics.median(b - a for a, b in pairwise(times)) / lap_steps
    pipe.send((seconds, [p.numel() for p in model.parameters()]))


class Cost(NamedTuple):
    warm_up: float  # seconds
    step: float  # seconds
    memory: int  # peak bytes, up to the end of the warm-up
    parameters: list[int]


def measure(loop: Loop, size: Size, lap_steps: int) -> Cost:
    with Child(_train, loop, size, lap_steps, name=loop.__name__) as child:
        started = time.perf_counter()
        with sampling(lambda: pss(family(child.handle))) as samples:
            child.receive()
        warm_up = time.perf_counter() - started
        memory = max(*samples, pss(family(child.handle)))
        child.pipe.send(None)
        step, parameters = child.receive()
    return Cost(warm_up, step, memory, parameters)


def contrastive(model: nn.Module, inputs: Tensor, others: Tensor) -> Tensor:
    """Each input must pick its partner among the `others` of the whole batch."""
    queries, keys = model(inputs), model(others)
    return ((queries @ turret.gather(keys).T).logsumexp(1) - (queries * keys).sum(1)).mean()


def regression(model: nn.Module, inputs: Tensor, others: Tensor) -> Tensor:
    outputs = model(inputs)
    return F.mse_loss(outputs, others[:, : outputs.shape[1]])


COUPLED = {"gather": contrastive, "sync_batch_norm": regression}  # cases in which towers wait for each other


class CoupledCost(NamedTuple):
    step: float  # seconds
    memory: int  # peak bytes
    loss: float  # after training


def train_coupled(case: str, towers: int, lap_steps: int, plain: bool) -> CoupledCost:
    """Trains on one worker. The peak is that of the process, so call this in a new one."""
    torch.set_num_threads(2)
    torch.manual_seed(0)
    model, tower = Residual(FEATURES, BASE.width, BASE.layers), COUPLED[case]
    if case == "sync_batch_norm":
        model.layers = nn.ModuleList(nn.Sequential(layer, nn.BatchNorm1d(BASE.width)) for layer in model.layers)
    batch = tuple(torch.randn(2, towers * TOWER_SIZE, FEATURES))
    stops, times = [WARM_UP + lap * lap_steps for lap in range(LAPS + 1)], []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=plain or None)
    if plain:
        for step in range(1, stops[-1] + 1):
            optimizer.zero_grad()
            tower(model, *batch).backward()
            optimizer.step()
            if step in stops:
                times.append(time.perf_counter())
    else:
        with turret.Trainer(
            turret.sync_batch_norm(model) if case == "sync_batch_norm" else model,
            tower,
            optimizer,
            batch,
            batch_size=towers * TOWER_SIZE,
            devices=["cpu"],
            towers=towers,
            callbacks=[turret.at(stops, lambda _: times.append(time.perf_counter()), readonly=True)],
            progress=False,
        ) as trainer:
            trainer.fit(steps=stops[-1])
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    seconds = statistics.median(b - a for a, b in pairwise(times)) / lap_steps
    return CoupledCost(seconds, memory, tower(model.train(), *batch).item())


def show_coupled(cases: list[str], towers: int, steps: int) -> None:
    times, memories = [], []
    for case in cases:
        progress(case)
        ours, plain = (
            [call(train_coupled, case, work * towers, max(1, steps // work), plain) for work in (1, 10)]
            for plain in (False, True)
        )
        time_row, memory_row, factors, added = [f"`{case}`"], [f"`{case}`"], [], []
        for few, many in (ours, plain):
            factors.append(many.step / few.step)
            added.append((many.memory - few.memory) / (9 * towers))
            time_row.append(f"{1e3 * few.step:.1f} to {1e3 * many.step:.1f} ms ({factors[-1]:.1f}x)")
            memory_row.append(f"{megabytes(few.memory)} to {megabytes(many.memory)} ({added[-1] / 1e6:.2f} MB a tower)")
        times.append([*time_row, verdict(factors[0] <= NOISE * max(10, factors[1]))])
        memories.append([*memory_row, verdict(added[0] <= TOWER_MEMORY * added[1])])
    header = ["Case", "Turret, one worker", "Plain loop, the batch in one piece", "Grows as the work"]
    show(
        f"Time a step, from {towers} to {10 * towers} towers",
        header,
        times,
        f"The limit is 10x or the plain loop's factor, plus {NOISE - 1:.0%} for noise.",
    )
    show(
        f"Peak RSS, from {towers} to {10 * towers} towers",
        header,
        memories,
        f"A further tower may take {TOWER_MEMORY} times what its examples take in the plain loop.",
    )


def show_sizes(names: list[str], steps: int) -> None:
    cases = {"empty": Case(EMPTY, 1), "base": Case(BASE, 1), **{name: CASES[name] for name in names}}
    ours, plain = {}, {}
    for name, (size, work) in cases.items():
        progress(name)
        ours[name], plain[name] = (measure(loop, size, max(1, steps // work)) for loop in (turret_loop, plain_loop))

    sizes, times, memories = [], [], []
    for name, (size, work) in list(cases.items())[1:]:
        title, numbers = name if name == "base" else f"10x {name}", ours[name].parameters
        sizes.append([title, f"{sum(numbers):,}", len(numbers), size.towers, f"{size.examples:,}"])
        factor, plain_factor = (costs[name].step / costs["base"].step for costs in (ours, plain))
        times.append(
            [
                title,
                f"{ours[name].warm_up:.1f} s",
                f"{1e3 * ours[name].step:.1f} ms ({factor:.1f}x)",
                f"{1e3 * plain[name].step:.1f} ms ({plain_factor:.1f}x)",
                "" if name == "base" else verdict(factor <= NOISE * max(work, plain_factor)),
            ]
        )
        held, plain_held = (costs[name].memory - costs["empty"].memory for costs in (ours, plain))
        factor = held / (ours["base"].memory - ours["empty"].memory)
        plain_factor = plain_held / (plain["base"].memory - plain["empty"].memory)
        memories.append(
            [
                title,
                f"{megabytes(held)} ({factor:.1f}x)",
                f"{megabytes(plain_held)} ({plain_factor:.1f}x)",
                "" if name == "base" else verdict(factor <= 10),
            ]
        )
    show("Sizes", ["Case", "Parameters", "Tensors", "Towers", "Examples"], sizes)
    show(
        "Time",
        [
            "Case",
            f"First {WARM_UP} steps",
            "Turret's step, two workers",
            "Plain loop's step",
            "Grows as the work",
        ],
        times,
        f"The limit is 10x (1x for examples) or the plain loop's factor, plus {NOISE - 1:.0%} for noise.",
    )
    show(
        "Peak PSS, above that of a run with next to no model or data",
        ["Case", "Turret, two workers", "Plain loop", "At most 10x"],
        memories,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, *COUPLED], default=[*CASES, *COUPLED])
    parser.add_argument("--steps", type=int, default=30, help="in a timed lap of the base (30)")
    parser.add_argument("--towers", type=int, default=4, help="in the base of gather and sync_batch_norm (4)")
    args = parser.parse_args()
    if args.towers < 2:
        parser.error("--towers must be at least 2, since a single tower waits for no other")
    show_machine()

    if names := [name for name in args.cases if name in CASES]:
        show_sizes(names, args.steps)
    show_coupled([name for name in args.cases if name in COUPLED], args.towers, args.steps)


if __name__ == "__main__":
    main()
