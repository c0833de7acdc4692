"""Bring numbers from a GPU to the host, without stopping the work that is queued after them."""

import torch

from turret.cuda_graphs import graph_capture


class Readback:
    """A copy to the host that starts at once. `result` waits for that copy alone."""

    def __init__(self, numbers: torch.Tensor) -> None:
        self._source = numbers
        if graph_capture.current is None:
            self._numbers = numbers.to("cpu", non_blocking=True)
            self._copied = torch.cuda.current_stream(numbers.device).record_event() if numbers.is_cuda else None

    def again(self) -> "Readback":
        """Start a new readback of the same tensor, after a replay. One made during a graph capture reads nothing."""
        return Readback(self._source)

    def result(self) -> list[float]:
        if self._copied:
            self._copied.synchronize()
        return self._numbers.tolist()
