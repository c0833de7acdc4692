"""Keep a worker process on each device, and form groups of the processes that are available."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from turret.distributed.environment import MARKER
from turret.distributed.group import WorkerGroup
from turret.distributed.processes import child
from turret.distributed.processes.process import WorkerProcess
from turret.distributed.transport.messages import SocketTransport
from turret.errors import TurretError, WorkerError

_ANSWER_SECONDS = 3.0  # for a worker to print its stack
_DYING_SECONDS = 2.0  # from a broken link until its process can be seen to have died
_LEAVING_SECONDS = 5.0  # for a worker to leave a group, which a long tower or a stall may keep it from


class Death(NamedTuple):
    device: torch.device
    had_started: bool
    obituary: str


def _wait(condition: Callable[[], object], seconds: float, pause: float = 0.002) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(pause)


class WorkerProcesses:
    """The processes of workers 1 and up. When a member of `group` dies, the group is abandoned and the rest wait."""

    def __init__(self, devices: list[torch.device], entry: Callable[[WorkerGroup], None]) -> None:
        """Start the processes, each to run `entry`, and return without waiting for them."""
        if MARKER in os.environ:
            raise TurretError(
                "A worker tried to start workers of its own: it imported a module that trains when imported. "
                'Move that module\'s training under `if __name__ == "__main__":`.'
            )
        self.group = WorkerGroup(devices[0])
        self.modules: list[str] = []  # for a new process to import before it reports that it is ready
        self.has_news = False  # whether a process outside the group has become ready, or has died
        self._entry = entry
        self._processes: list[WorkerProcess] = []
        self._members: list[WorkerProcess] = []
        self._cause: str | None = None
        self._connected = True
        try:
            self.fill_devices(devices)
            self.regroup(everyone=True)
        except BaseException:
            self._end(self._processes)
            raise

    def _on_news(self, process: WorkerProcess) -> None:
        group, members = self.group, self._members
        if process not in members:
            self.has_news = True
        elif process.is_dead:
            group.abandon()

    @property
    def devices(self) -> list[torch.device]:
        return [self.group.device, *(process.device for process in self._processes)]

    def take_dead(self) -> list[Death]:
        """Forget the processes outside the group that have died, and say which did so by themselves."""
        self.has_news = False
        dead = [process for process in self._processes if process.is_dead and process not in self._members]
        deaths = [Death(each.device, each.has_started, each.obituary()) for each in dead if not each.is_dismissed]
        self._end(dead)
        return deaths

    def _end(self, processes: list[WorkerProcess]) -> None:
        self._processes = [process for process in self._processes if process not in processes]
        for process in processes:
            process.dismiss()
        for process in processes:
            process.close()

    def fill_devices(self, devices: list[torch.device]) -> None:
        """Start and end processes until there is one for each of these devices but the first. Nobody waits."""
        missing, surplus = devices[1:], []
        for process in self._processes:
            missing.remove(process.device) if process.device in missing else surplus.append(process)
        if any(process in self._members for process in surplus):
            self.destroy_group()
        self._end(surplus)
        try:
            for device in missing:
                index = len(self._processes) + 1
                self._processes.append(WorkerProcess(index, device, self._entry, self.modules, self._on_news))
        except OSError as error:
            raise WorkerError(f"Could not start {len(missing)} worker(s): {error}.") from error

    @property
    def has_newcomers(self) -> bool:
        return any(process.is_ready for process in self._processes if process not in self._members)

    @property
    def is_complete(self) -> bool:
        return self._members == self._processes and not self.group.lost

    def destroy_group(self) -> None:
        """Break up the group. A member that does not report back in time is killed."""
        members, self._members, group = self._members, [], self.group
        group.abandon()
        group.close()
        self.group, self._cause = WorkerGroup(group.device), None
        started = [process for process in members if process.has_started]
        _wait(lambda: all(process.is_ready or process.is_dead for process in started), _LEAVING_SECONDS)
        self._end([process for process in started if not (process.is_ready or process.is_dead)])

    def regroup(self, *, everyone: bool) -> None:
        """After `destroy_group`: form a group of those that are ready, or of `everyone`, whom `connect` waits for."""
        members = [process for process in self._processes if everyone or process.is_ready]
        links = {index: process.give_place(index, len(members) + 1) for index, process in enumerate(members, 1)}
        self.group = WorkerGroup(self.group.device, 0, len(members) + 1, SocketTransport(0, links))
        self._members, self._connected = members, not members
        if any(process.is_dead for process in members):
            self.group.abandon()

    def connect(self) -> None:
        """Wait until the members are up."""
        if not self._connected:
            self.group.connect()
            self._connected = True

    def cause_of_loss(self) -> str | None:
        """Return a description of why the group was lost, or None if that is unknown."""
        _wait(lambda: self._cause or any(process.is_dead for process in self._members), _DYING_SECONDS)
        if self._cause:
            return self._cause
        if dead := next((process for process in self._members if process.is_dead), None):
            return dead.obituary()
        told = [f"Worker {each.index} has left:\n{notes}" for each in self._members if (notes := each.new_notes())]
        return "\n".join(told).rstrip() or None

    def stacks(self) -> dict[int, list[str]]:
        """The stack of each thread of each worker, the main one last; none for a worker that does not answer."""
        members = self._members
        dumps = {process.index: "" for process in members}

        def have_answered() -> bool:
            for process in members:
                dumps[process.index] += process.new_notes()
            return all("in <module>\n" in dump[-12:] for dump in dumps.values())

        try:
            for process in members:
                process.new_notes()
                process.popen.send_signal(child.STACK_SIGNAL)
            _wait(have_answered, _ANSWER_SECONDS, pause=0.1)
        except (OSError, ValueError):  # closed meanwhile
            return {}
        return {
            index: [block.partition("\n")[2] for block in dump.strip().split("\n\n") if block]
            for index, dump in dumps.items()
        }

    def give_up(self, cause: str) -> None:
        """Kill the members, and abandon the group. Safe on any thread."""
        self._cause, members = cause, self._members
        for process in members:
            process.dismiss()
        _wait(lambda: all(process.is_dead for process in members), _DYING_SECONDS)
        self.group.abandon()

    def close(self) -> None:
        """Kill the workers and wait for them."""
        self._members = []
        self._end(self._processes)
        self.group.abandon()
        self.group.close()
