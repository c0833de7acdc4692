"""Check Turret on the GPUs of this machine, within eight minutes, and write one report: `make gpu-check`.

It trains the demo's model on two workers, runs the most telling CUDA tests, and races Turret against a loop.
The exit status is 1 unless all of that passes. A missed goal for speed is only reported.
"""

import argparse
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[2]
SECONDS = 440  # for all parts, which leaves time to start and to build the stand-in
LEAST_ACCURACY = 97.0  # percent, as on CPUs
NEEDED = {  # packages, by the module that each brings
    **{name: name for name in ("cloudpickle", "hypothesis", "numpy", "psutil", "pytest", "safetensors", "tqdm")},
    "pytest_timeout": "pytest-timeout",
    "sklearn": "scikit-learn",
    "xdist": "pytest-xdist",
}
TESTS = [
    *(f"tests/step/test_{name}.py" for name in ("cuda", "collective_order", "stale_replays")),
    "tests/step/test_cuda_graphs.py::test_the_bits_are_those_of_an_eager_run",
    "tests/step/test_running_ahead.py::test_each_fault_gives_the_same_bits",
    "tests/strategies/test_sharded_traffic.py",
    "tests/gradients/test_half.py",
    "tests/data/test_staging.py",
]


class Part(NamedTuple):
    title: str
    arguments: list[str]  # of Python
    seconds: float  # at most
    summary: Callable[[str], str | None]  # from the output of a run that ended well; None if it has failed all the same


class Outcome(NamedTuple):
    part: Part
    has_passed: bool
    summary: str
    seconds: float
    output: str


def _accuracy(output: str) -> str | None:
    found = re.search(r"test accuracy: ([\d.]+)%", output)
    return found[0] if found and float(found[1]) >= LEAST_ACCURACY and "eagerly" not in output else None


def _test_counts(output: str) -> str | None:
    return next(iter(re.findall(r"\d+ passed[^\n]*?(?= in )", output)), None)


def parts(gpus: int, is_real: bool) -> list[Part]:
    demo = ["examples/classify.py", "--precision", "bf16", "--devices", f"cuda:0,cuda:{min(gpus, 2) - 1}"]
    pytest = ["-m", "pytest", "-q", "-n", "2", "--tb=short", "-m", "cuda and not slow", *TESTS]
    race = ["-m", "benchmarks.gpu", "--contenders", "one-graph", "turret", "turret-graphs", "--workloads", "tiny"]
    race += ["gpt11m", "--seconds", "0.5"] if is_real else ["--rounds", "1", "--seconds", "0.1"]
    return [
        Part("The demo in bf16", demo, 120, _accuracy),
        Part("The same with `cuda_graphs=True`", [*demo, "--cuda-graphs"], 120, _accuracy),
        Part("The same with `FullySharded`", [*demo, "--strategy", "fully_sharded"], 120, _accuracy),
        Part("The race", race, 90, lambda _: "all did the same work"),
        Part("The CUDA tests", pytest, SECONDS, _test_counts),
    ]


def run(part: Part, seconds: float) -> Outcome:
    began, status = time.monotonic(), None
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", *part.arguments], cwd=ROOT, stdout=log, stderr=log, start_new_session=True
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(seconds)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        output = log.read()
    summary = part.summary(output) if status == 0 else None
    failure = f"cut off after {seconds:.0f} s" if status is None else "see its output below"
    return Outcome(part, summary is not None, summary or failure, time.monotonic() - began, output)


def setting(gpus: int, is_real: bool) -> str:
    if not is_real:
        hardware = "**There is no GPU, so this ran on the stand-in. Its pass and its speeds say nothing of a GPU.**"
    else:
        workers = "Two workers shared it, over Gloo, so NCCL did not run" if gpus == 1 else "Two workers used NCCL"
        hardware = f"{gpus} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}. {workers}."
    return f"{hardware}\n\ntorch {torch.__version__}, Python {platform.python_version()}."


def report(heading: str, outcomes: list[Outcome]) -> str:
    lines = ["# Turret's GPU check", "", heading, "", "| Part | Result | Seconds |", "|---|---|---|"]
    for part, has_passed, summary, seconds, _ in outcomes:
        lines.append(f"| {part.title} | {'Passed' if has_passed else '**Failed**'}: {summary} | {seconds:.0f} |")
    for part, has_passed, _, _, output in outcomes:
        if not has_passed:
            lines += ["", f"## {part.title}", "", f"    python {' '.join(part.arguments)}", ""]
            lines += [f"    {line}" for line in output.splitlines()[-200:]]
        elif tables := re.findall(r"^###.*\n\n(?:\|.*\n)+", output, re.MULTILINE):
            lines += ["", f"## {part.title}", "", *tables]
    return "\n".join(lines).rstrip() + "\n"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, prog="python -m benchmarks.gpu.check")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"), help="where to write it (gpu-check.md)")
    path, deadline = parser.parse_args(arguments).report, time.monotonic() + SECONDS
    if torch.__version__ < "2.11":
        parser.error(f"it needs torch 2.11 or later, but {sys.executable} has {torch.__version__}")
    if missing := [package for module, package in NEEDED.items() if not find_spec(module)]:
        parser.error(f"some packages are missing. Install them: {sys.executable} -m pip install {' '.join(missing)}")
    if not torch.cuda.is_available():
        parser.error("there is no GPU, and no stand-in for one. That needs g++ and the CPU build of torch 2.13.0")
    gpus, is_real, outcomes = torch.cuda.device_count(), "tests.standin.cuda" not in sys.modules, []
    for part in parts(gpus, is_real):
        print(f"{part.title}...", file=sys.stderr, flush=True)
        outcomes.append(run(part, min(part.seconds, max(deadline - time.monotonic(), 0))))
        path.write_text(text := report(setting(gpus, is_real), outcomes), encoding="utf-8")
    print(f"{text}\nThis report is in {path}.")
    return 0 if all(outcome.has_passed for outcome in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
