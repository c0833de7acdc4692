"""Where a worker's towers find the weights."""

from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from turret.distributed.group import WorkerGroup
from turret.distributed.transport.tree import Tally
from turret.torch_internals import write_stamp

_NOTHING = nullcontext()


class Weights:
    """Here every worker has them all. `FullySharded` overrides each method."""

    sharded = False
    is_complete = True  # whether this worker's model holds them, outside its towers
    is_lost = False  # whether training has ended without them on this worker

    def __init__(self, group: WorkerGroup) -> None:
        self.group = group

    def computing(self, user: object, *, trains: bool = False) -> AbstractContextManager[object]:
        """Around all of a worker's towers on one batch. An `exchange` has to follow.

        Sharded weights are prefetched in the order in which this `user` last needed them.
        """
        return _NOTHING

    def stop_casting(self) -> bool:
        """After an update that was not finite: whether to take it again, since weights had travelled in 16 bits.

        Their parameters then held NaN, and some code, such as TorchScript, reads a parameter without telling anyone.
        """
        return False

    def in_tower(self) -> AbstractContextManager[object]:
        """Around one tower's forward and backward pass, on its thread."""
        return _NOTHING

    def begin_forward(self) -> None:
        """Just before the tower function."""

    def exchange(self, message: Any, tally: Tally | None = None) -> list[Any]:
        """The group's `exchange`, for a worker whose peers may still be computing. Collective."""
        return self.group.exchange(message, tally)

    def writing(self) -> AbstractContextManager[object]:
        """Around code that all workers run alike, and that may write to the weights. Collective."""
        return _NOTHING

    def own_part(self, tensor: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """What this worker has to copy, and where to, so that one of the model's tensors takes on `value`."""
        return tensor, value

    def stamps(self, parameters: Iterable[torch.Tensor]) -> list[int]:
        """Numbers that change when a tower writes to a parameter."""
        return list(map(write_stamp, parameters))

    def note_change(self) -> None:
        """The weights are about to be changed."""

    def bits_of_pieces(self, names: list[str]) -> list[int]:
        """The `weighted_bits` of what this worker holds of each of these parameters, if they are sharded."""
        raise NotImplementedError

    def gather(self, but: Collection[str] = ()) -> None:
        """Make them whole on the chief, `but` for these, which may hold NaN until `hide`. Collective."""

    def note_versions(self) -> None:
        """Take the parameters as they are now for unwritten."""

    def was_written(self) -> bool:
        """On the chief, since `gather` or `note_versions`, as far as torch has counted."""
        return False

    def scatter(self) -> None:
        """Give the others what the chief has made of them since `gather`. Collective."""

    def hide(self, *, for_now: bool = False) -> None:
        """On the chief, undo `gather`. If only `for_now`, the next one gives the same memory."""
