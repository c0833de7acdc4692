"""Interleave a worker's towers, so that they can meet in the middle of a forward or backward pass.

Towers normally run one after another, on the caller's thread. When the first asks to meet the others, each
of those gets a thread. Only one thread runs at a time, and the process-wide state is swapped between them.
"""

import threading
from collections.abc import Callable
from typing import Any, Protocol


class Abandoned(BaseException):
    """Unwinds a tower whose meeting cannot take place, because another tower failed or did not come."""


class TowerState(Protocol):
    """Swaps the process-wide state, of which each interleaved tower needs its own copy."""

    def fresh(self) -> Any: ...

    def get(self) -> Any: ...

    def set(self, state: Any) -> None: ...


class _Fiber:
    """A task on a thread, which runs only between `resume` and its next `pause`."""

    def __init__(self, task: Callable[[], None], state: Any) -> None:
        self.state = state
        self.done = False
        self.message: Any = None
        self.escaped: BaseException | None = None
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self._run, args=(task,), name="turret-tower", daemon=True).start()

    def _run(self, task: Callable[[], None]) -> None:
        self._go.acquire()
        try:
            if self.message is not Abandoned:
                task()
        except Abandoned:
            pass
        except BaseException as error:
            self.escaped = error
        self.done = True
        self._paused.release()

    def resume(self, message: Any) -> None:
        self.message = message
        self._go.release()
        self._paused.acquire()

    def pause(self, message: Any) -> Any:
        self.message = message
        self._paused.release()
        self._go.acquire()
        if self.message is Abandoned:
            raise Abandoned
        return self.message


class TowerScheduler:
    """Runs one batch's tasks, one for each of this worker's towers."""

    def __init__(
        self, tasks: list[Callable[[], None]], tower_state: TowerState, convene: Callable[[list[Any]], Any]
    ) -> None:
        """`convene` turns the messages of this worker's tasks into their reply, or raises Abandoned."""
        self._tasks = tasks
        self._tower_state = tower_state
        self._convene = convene
        self._fibers: list[_Fiber] = []
        self._running: _Fiber | None = None
        self._finished = 0
        self._reply: Any = None
        self._interleaved = False

    def run(self) -> None:
        """Run the tasks one after another. If the first has met the others, those end after it, on their threads."""
        for task in self._tasks:
            task()
            self._finished += 1
            if self._interleaved:
                break
        for fiber in self._fibers:
            self._switch(fiber, self._reply)
        if not all(fiber.done for fiber in self._fibers):
            raise Abandoned

    def close(self) -> None:
        """Unwind the tasks that are still waiting."""
        interrupted = self._running  # by a second signal, so it cannot be waited for
        for fiber in self._fibers:
            while not fiber.done and fiber is not interrupted:
                self._switch(fiber, Abandoned)

    def meet(self, message: Any) -> Any:
        """Wait until every task, on every worker, has called this, and return the reply. A task calls it."""
        if self._running:
            return self._running.pause(message)
        if self._finished:  # an earlier tower never came
            raise Abandoned
        if not self._interleaved:
            self._interleaved = True
            self._fibers = [_Fiber(task, self._tower_state.fresh()) for task in self._tasks[1:]]
        for fiber in self._fibers:
            self._switch(fiber, self._reply)
            if fiber.done:
                raise Abandoned
        self._reply = self._convene([message, *(fiber.message for fiber in self._fibers)])
        return self._reply

    def _switch(self, fiber: _Fiber, message: Any) -> None:
        own = self._tower_state.get()
        self._tower_state.set(fiber.state)
        self._running = fiber
        fiber.resume(message)
        self._running = None
        fiber.state = self._tower_state.get()
        self._tower_state.set(own)
        if fiber.escaped and message is not Abandoned:
            raise fiber.escaped
