"""What callbacks ask to see of a step, and what they get."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


class CaptureRequest(NamedTuple):
    exposed: tuple[str, ...] = ()
    gradients: bool = False
    tower_gradients: bool = False


@dataclass
class Captured:
    request: CaptureRequest
    exposed: dict[int, dict[str, Any]] = field(default_factory=dict)  # by tower, on the host
    tower_gradients: dict[int, dict[str, torch.Tensor]] = field(default_factory=dict)  # likewise
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)  # averaged, on the chief's device
    names: set[str] = field(default_factory=set)  # all that the towers exposed

    def include(self, other: "Captured") -> None:
        """Add what another worker or a later update has captured. If names clash, `other` wins."""
        for mine, theirs in ((self.exposed, other.exposed), (self.tower_gradients, other.tower_gradients)):
            for tower, named in theirs.items():
                mine.setdefault(tower, {}).update(named)
        self.gradients |= other.gradients
        self.names |= other.names


def toward_host(tensor: torch.Tensor) -> torch.Tensor:
    """Start a copy to the host. It is safe to read once the update's numbers, which are queued later, have arrived."""
    return tensor.to("cpu", non_blocking=tensor.layout == torch.strided)
