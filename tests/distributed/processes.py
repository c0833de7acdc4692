"""Start real scripts, watch them, and leave nothing behind."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
SCRIPTS = Path(__file__).parent / "scripts"
PATIENCE = 400  # seconds: enough for several imports of torch on a crowded machine
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]

# Killing the first process of a PID namespace kills all in it, as switching off a host does.
_UNSHARE = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
_THEN = ["sh", "-c", 'ip link set lo up && hostname localhost && "$@"', "-"]


@cache
def _refusal(*command):
    try:
        done = subprocess.run([*_UNSHARE, *_THEN, *command], capture_output=True, text=True, timeout=60)
    except OSError as error:
        return str(error)
    return done.returncode and (done.stderr.strip() or f"exit status {done.returncode}")


def on_own_host(*command, needs=("true",)):
    """The command in namespaces of its own, where loopback is the only network. Skips unless `needs` works there."""
    if refusal := _refusal(*needs):
        pytest.skip(f"needs iproute2 and the right to make namespaces: {refusal}")
    return [*_UNSHARE, *_THEN, *command]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting after {seconds} s"
        time.sleep(0.05)
    return result


class Script:
    """A command in a process group of its own, with its output in a file."""

    def __init__(self, command, log, variables):
        self.log = log
        self._seen = set()
        path = f"{ROOT}:{ROOT}/src:{os.environ.get('PYTHONPATH', '')}".rstrip(":")  # which may load the stand-in
        environment = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **variables}
        with log.open("w") as file:
            self.popen = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                cwd=log.parent,
                env={name: str(value) for name, value in environment.items()},
                start_new_session=True,
            )

    @property
    def output(self):
        return self.log.read_text()

    def descendants(self):
        found = []
        if self.popen.poll() is None:
            with suppress(psutil.NoSuchProcess):
                found = psutil.Process(self.popen.pid).children(recursive=True)
        self._seen.update(found)
        return found

    def await_line(self, text):
        wait_until(lambda: text in self.output or self.popen.poll() is not None)
        assert text in self.output, self.output

    def finish(self, status=0):
        """Wait for the exit status, and return the output."""
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(PATIENCE)
        assert self.popen.returncode == status, self.output
        return self.output

    def kill(self):
        self.descendants()
        self.popen.kill()
        for process in self._seen:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.popen.wait()


@contextmanager
def started(command, log, **variables):
    script = Script(command, log, variables)
    try:
        yield script
    finally:
        script.kill()


def run(command, folder, **variables):
    """Run a command that must succeed, and return its output."""
    with started(command, folder / "output.log", **variables) as script:
        return script.finish()


def workers_of(trainer):
    return [psutil.Process(process.popen.pid) for process in trainer._workers._processes._processes]
