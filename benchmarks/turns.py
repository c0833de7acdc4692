"""Timing contenders in turns: all are started at once, and one trains while the others sleep on a pipe."""

import os
import statistics
import tempfile
import time
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn

from benchmarks.contenders import Contender
from benchmarks.job import Job, Whole, latest
from benchmarks.processes import Child, family
from benchmarks.same_work import Evidence, weights_of

SETTLE = 0.03  # seconds between turns, in which the last contender's threads stop spinning


@dataclass
class Result:
    """What one variant of a contender did."""

    name: str
    options: dict[str, Any]
    rates: list[float] = field(default_factory=list)  # steps per second, one per round
    evidence: Evidence = field(default_factory=Evidence)
    idle_load: float = 0.0  # cores that it kept busy while it was not its turn

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


def _play(pipe: Connection, contender: Contender, options: dict[str, Any], job: Job, store: str) -> None:
    if contender.processes > 1:  # as torchrun would; the address is never used, since they meet in a file
        os.environ.update(
            RANK=str(job.worker),
            LOCAL_RANK=str(job.worker),
            WORLD_SIZE=str(job.workers),
            LOCAL_WORLD_SIZE=str(job.workers),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT="29500",
            OMP_NUM_THREADS="1",
        )
    started = time.perf_counter()

    def pause(model: nn.Module, whole: Whole = nullcontext) -> None:
        nonlocal started
        job.wait_for_device()
        seconds = time.perf_counter() - started
        pipe.send((seconds, latest.get("labels", torch.zeros(0)).cpu().numpy(), int(latest.pop("tokens", 0))))
        while pipe.recv() == "weights":
            with whole():
                weights = weights_of(model)
            pipe.send(weights if job.worker == 0 else None)
            del weights
        started = time.perf_counter()

    contender.train(job, pause, options, f"file://{store}")


class Player:
    """The processes of one variant of a contender."""

    def __init__(self, contender: Contender, result: Result, job: Job, stack: ExitStack) -> None:
        store = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "store")
        jobs = (replace(job, worker=i, workers=contender.workers) for i in range(contender.processes))
        self.result = result
        self.children = [
            stack.enter_context(Child(_play, contender, result.options, each, store, name=result.name)) for each in jobs
        ]

    def go(self) -> None:
        for child in self.children:
            child.pipe.send("go")

    def wait(self) -> float:
        """Waits for the next stop, and returns the seconds that the slowest process took to reach it."""
        seconds, labels, tokens = zip(*(child.receive() for child in self.children), strict=True)
        self.result.evidence.labels.append(np.concatenate(labels))
        self.result.evidence.tokens.append(sum(tokens))
        return max(seconds)

    def weights(self) -> np.ndarray:
        """The first process's weights. All are asked, since each may hold only a shard."""
        for child in self.children:
            child.pipe.send("weights")
        weights, *_ = [child.receive() for child in self.children]
        return weights

    def cpu_seconds(self) -> float:
        return sum(sum(p.cpu_times()[:2]) for child in self.children for p in family(child.handle))


def outside_cpu_seconds(players: list[Player]) -> float:
    """A clock that runs while any other program on the machine computes."""
    machine = psutil.cpu_times()
    return machine.user + machine.nice + machine.system - sum(player.cpu_seconds() for player in players)


def take_turns(contenders: dict[str, Contender], job: Job) -> tuple[list[Result], float]:
    """Runs to the first of `job.stops` as a warm-up, and from each stop to the next as a timed turn.

    Returns the results, and how many cores other programs kept busy meanwhile.
    """
    results = [Result(name, options) for name, each in contenders.items() for options in each.variants]
    with ExitStack() as stack:
        players = [Player(contenders[result.name], result, job, stack) for result in results]
        for player in players:
            player.wait()
            player.result.evidence.warm_weights = player.weights()
        outside, started = outside_cpu_seconds(players), time.perf_counter()
        for turn, (start, stop) in enumerate(pairwise(job.stops)):
            for player in players[:: -1 if turn % 2 else 1]:  # back and forth, so that a drift favours nobody
                time.sleep(SETTLE)
                player.go()
                player.result.rates.append((stop - start) / player.wait())
        outside_load = (outside_cpu_seconds(players) - outside) / (time.perf_counter() - started)
        time.sleep(SETTLE)
        before = [player.cpu_seconds() for player in players]
        time.sleep(0.5)
        for player, seconds in zip(players, before, strict=True):
            player.result.idle_load = (player.cpu_seconds() - seconds) / 0.5
            player.result.evidence.final_weights = player.weights()
        for player in players:
            player.go()
    return results, outside_load
