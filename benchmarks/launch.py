"""Fresh launches, as from a shell, for the time to the first step and for peak memory.

This module is also the script that is launched: python -m benchmarks.launch CONTENDER WORKLOAD DEVICE STEPS VARIANT
"""

import os
import re
import socket
import subprocess
import sys
import time
from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from torch import nn

from benchmarks.contenders import CONTENDERS
from benchmarks.job import Job, Whole
from benchmarks.workloads import WORKLOADS

FIRST_STEP = "step 1 done"
MEMORY_STEPS = 20


class Memory(NamedTuple):
    workers: int  # bytes
    with_launcher: int


class TrainingMemory(NamedTuple):
    """Peak PSS in bytes."""

    total: int  # over the workers, from the end of the first step to the end of the last
    largest: int  # of one worker, in the same stretch
    whole_run: int  # over the workers, from the launch to the exit


@contextmanager
def launched(
    name: str, workload: str, device_type: str, steps: int, variant: int = -1
) -> Iterator[subprocess.Popen[str]]:
    """Starts a contender, under torchrun if it needs a launcher, and lets it finish."""
    command = ["-m", "benchmarks.launch", name, workload, device_type, str(steps), str(variant)]
    environment = dict(os.environ)
    if (processes := CONTENDERS[name].processes) > 1:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        command = [*torchrun, "--master-addr=127.0.0.1", f"--master-port={port}", *command]
        environment["OMP_NUM_THREADS"] = "1"  # torchrun's own default, without its notice
    with subprocess.Popen(
        [sys.executable, *command],
        cwd=Path(__file__).parents[1],
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
            process.communicate()
        finally:
            process.terminate()
    if process.returncode:
        raise RuntimeError(f"{name} ended with status {process.returncode}")


def seconds_to_first_step(name: str, workload: str, device_type: str) -> float:
    started = time.perf_counter()
    with launched(name, workload, device_type, 1) as process:
        for line in process.stdout:
            if FIRST_STEP in line:
                break
        return time.perf_counter() - started


def peak_memory(name: str, workload: str, device_type: str) -> Memory:
    """The highest PSS over all processes, from the launch to the exit."""
    import psutil  # here, so that the launched script does not pay for it

    from benchmarks.processes import family, pss, sampling

    with launched(name, workload, device_type, MEMORY_STEPS) as process:
        root = psutil.Process(process.pid)

        def measure() -> Memory:
            launchers = int(CONTENDERS[name].processes > 1)
            everyone = family(root)
            workers = pss(everyone[launchers:])
            return Memory(workers, workers + pss(everyone[:launchers]))

        with sampling(measure) as samples:
            process.stdout.read()
    return Memory(*map(max, zip(*samples, strict=True)))


def training_memory(name: str, workload: str, device_type: str, variant: int) -> TrainingMemory:
    """The peaks of one variant of a contender, without its launcher. A spike between two samples is missed."""
    import psutil

    from benchmarks.processes import family, pss, sampling

    with launched(name, workload, device_type, MEMORY_STEPS, variant) as process:
        root = psutil.Process(process.pid)

        def measure() -> tuple[int, int, float]:
            workers = family(root)[int(CONTENDERS[name].processes > 1) :]
            return pss(workers), max((pss([worker]) for worker in workers), default=0), time.time()

        with sampling(measure, interval=0.02) as samples:
            output = process.stdout.read()
    first, last = (map(float, re.findall(rf"step {step} done at ([\d.]+)", output)) for step in (1, MEMORY_STEPS))
    totals, largest, times = zip(*samples, strict=True)
    start = min(bisect(times, max(first)), len(times) - 1)
    training = slice(start, max(start + 1, bisect(times, min(last))))
    return TrainingMemory(max(totals[training]), max(largest[training]), max(totals))


def main(name: str, workload: str, device_type: str, steps: str, variant: str) -> None:
    contender, worker = CONTENDERS[name], int(os.environ.get("LOCAL_RANK", 0))
    job = Job(WORKLOADS[workload], device_type, sorted({1, int(steps)}), worker=worker, workers=contender.workers)
    stops = iter(job.stops)

    def pause(model: nn.Module, whole: Whole = nullcontext) -> None:
        job.wait_for_device()
        print(f"step {next(stops)} done at {time.time()}", flush=True)

    contender.train(job, pause, contender.variants[int(variant)])


if __name__ == "__main__":
    main(*sys.argv[1:])
