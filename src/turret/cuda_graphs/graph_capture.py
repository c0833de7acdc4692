"""Record a GPU's work as CUDA graphs, with the host's calls that have to come between them.

While a capture is `current`, nothing runs: kernels are recorded, and collectives are queued for the replay.
"""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from turret.torch_internals import Observer, launches_nothing, never_compiled, stop_allocating_to

Action = Callable[[], object]

current: "GraphCapture | None" = None


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one capture stream. The default stream cannot capture, and each other costs a cuBLAS workspace."""
    return torch.cuda.Stream(device)


class GraphCapture(Observer):
    def __init__(self, device: torch.device, pool: Any) -> None:
        """Captures may share a memory `pool` if no capture's results have to survive the replay of another."""
        super().__init__()
        self.pool = pool
        self.has_kernels = False  # whether the open graph has any
        self.error: RuntimeError | None = None  # the first error from ending a graph, which makes the capture useless
        self._device = device
        self._actions: list[Action] = []
        self._after: list[Action] = []  # actions to run after the open graph
        self._graphs: list[torch.cuda.CUDAGraph] = []  # the last is the open one

    def play(self) -> None:
        for action in self._actions:
            action()

    def erase(self) -> None:
        """Free the graphs now. Left to the collector, one could free cuBLAS's workspace while a new one uses it."""
        self._actions = []
        while self._graphs:
            self._graphs.pop().reset()

    @contextmanager
    def recording(self) -> Iterator[None]:
        global current
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # the pool cannot use what eager steps have left
        collects = gc.isenabled()
        gc.disable()  # freeing another graph would spoil the capture
        try:
            with torch.cuda.stream(_stream(self._device)), self:
                self._open()
                current = self
                try:
                    yield
                finally:
                    self._close()
        finally:
            current = None
            if collects:
                gc.enable()

    def later(self, action: Action) -> None:
        """Do this after the kernels so far, and at the latest before the next `now`."""
        self._after.append(action)

    def now(self, action: Action) -> None:
        """Do this between the kernels so far and those to come."""
        if self.has_kernels:
            self._close()
            self._open()
        self._actions += [*self._after, action]
        self._after = []

    def first(self, action: Action) -> None:
        """Do this before everything else."""
        self._actions.insert(0, action)

    def recover(self) -> None:
        """Open a new graph after an error, which may have left the open one unable to take more kernels."""
        self._close()
        self._open()

    def _open(self) -> None:
        self._graphs.append(torch.cuda.CUDAGraph())
        # Other threads load data and save checkpoints meanwhile.
        self._graphs[-1].capture_begin(pool=self.pool, capture_error_mode="thread_local")
        self.has_kernels = False

    def _close(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            try:
                self._graphs[-1].capture_end()
            except RuntimeError as error:  # the stream and the generator then need a capture that ends well
                stop_allocating_to(self.pool, self._device)
                self.error, self.pool = self.error or error, torch.cuda.graph_pool_handle()
                self._open()
                self._graphs[-1].capture_end()
        self._actions += [self._graphs[-1].replay] * self.has_kernels + self._after
        self._after = []

    @never_compiled
    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_kernels = self.has_kernels or not launches_nothing(operator)
        return operator(*args, **(kwargs or {}))


def run(action: Action) -> None:
    """Call the host's `action` at this point of the GPU's work: at once, or whenever the current capture is played."""
    current.now(action) if current else action()
