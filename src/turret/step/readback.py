"""Bring numbers from a GPU to the host, without stopping the work that is queued after them."""

import torch

from turret.cuda_graphs import graph_capture


class Readback:
    """The copy starts at once. `result` waits for that copy alone."""

    def __init__(self, numbers: torch.Tensor) -> None:
        self._source = numbers
        if graph_capture.current is None:
            self._numbers = numbers.to("cpu", non_blocking=True)
            self._copied = torch.cuda.current_stream(numbers.device).record_event() if numbers.is_cuda else None

    def again(self) -> "Readback":
        """One that is made during a graph capture reads nothing. The new one reads what a replay has left."""
        return Readback(self._source)

    def result(self) -> list[float]:
        if self._copied:
            self._copied.synchronize()
        return self._numbers.tolist()
