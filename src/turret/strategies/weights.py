"""How a worker holds the weights: where its towers find them, and how the chief reads and writes them."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from turret.checksums import weighted_bits
from turret.distributed.group import WorkerGroup
from turret.distributed.transport.tree import Tally
from turret.tensors import on_host
from turret.torch_internals import write_stamp

_NOTHING = nullcontext()

Address = tuple[int, int, str]  # tells each worker which sharded tensor is meant


class Run(NamedTuple):
    """Consecutive elements of a tensor, counted row by row."""

    first: int
    values: torch.Tensor


class Weights:
    """The base case: every worker has a replica of all weights. Strategies that share or shard them override it."""

    is_complete = True  # whether this worker's model has all their values now, outside its towers
    is_gathered = False  # whether it has them only for a while, from `gather` until `hide`
    is_lost = False  # whether training has ended without them on this worker
    has_misread = False  # whether a tower has just got NaN for a weight that travelled in 16 bits
    steps_everywhere = True  # whether every worker calls the optimizers and their hooks, and not only the chief
    keeps_writes = True  # whether this worker may write to them. If not, the chief's write stands for its own.

    def __init__(self, group: WorkerGroup) -> None:
        self.group = group

    def resident(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """By name, the parameters whose values stay on this worker from one tower to the next."""
        return dict(model.named_parameters())

    def replicas(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """By name, the parameters of which each worker has a copy of its own, which has to be kept like the chief's."""
        return self.resident(model)

    def is_replica(self, moment: torch.Tensor) -> bool:
        """Whether each worker has its own copy of this optimizer state, and so would miss a write by the chief."""
        return True

    def held_bytes(self, model: nn.Module) -> int:
        """About how much memory the weights take on this worker."""
        return sum(parameter.nbytes for parameter in model.parameters())

    def computing(self, user: object, *, trains: bool = False) -> AbstractContextManager[object]:
        """Return a context for all of a worker's towers on one batch. An `exchange` has to follow it.

        Sharded weights are prefetched in the order in which this `user` last needed them.
        """
        return _NOTHING

    def unsharded(self) -> AbstractContextManager[object]:
        """Return a context in which sharded weights stay whole while towers compute, if they fit. Collective."""
        return _NOTHING

    def stop_unsharding(self) -> bool:
        """After memory has run out within `unsharded`, give that up for good. Return whether to retry."""
        return False

    def stop_casting(self) -> bool:
        """After a non-finite update, stop sending weights in 16 bits if any were, and return whether to retry.

        Their parameters then held NaN, and some code, such as TorchScript, reads a parameter without fetching it.
        """
        return False

    def in_tower(self) -> AbstractContextManager[object]:
        """Return a context for one tower's forward and backward pass, on its thread."""
        return _NOTHING

    def begin_forward(self) -> None:
        """Prepare the weights just before the tower function is called."""

    def exchange(self, message: Any, tally: Tally | None = None) -> list[Any]:
        """The group's `exchange`, for a worker whose peers may still be computing. Collective."""
        return self.group.exchange(message, tally)

    def end_computing(self) -> None:
        """Stand in for the `exchange` after `computing` when there is no message to send. Collective."""

    def writing(self) -> AbstractContextManager[object]:
        """Return a context for code that all workers run alike, and that may write to the weights. Collective."""
        return _NOTHING

    def own_part(self, tensor: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return this worker's target and source for the copy that sets one of the model's tensors to `value`."""
        return tensor, value

    def write(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], only_if: torch.Tensor | None) -> None:
        """Copy each value from `own_part` into its tensor. The device skips that if `only_if` is false. Collective."""
        with torch.no_grad():
            for tensor, value in pairs:
                tensor.copy_(value) if only_if is None else torch.where(only_if, value, tensor, out=tensor)

    def stamps(self, parameters: Iterable[torch.Tensor]) -> list[int]:
        """Numbers that change when a tower writes to a parameter."""
        return list(map(write_stamp, parameters))

    def note_change(self) -> None:
        """The weights are about to be changed."""

    def checksums(self, model: nn.Module, names: list[str]) -> list[int]:
        """Return, on the chief, each named parameter's `weighted_bits`, summed over its shards. Collective."""
        parameters = dict(model.named_parameters())
        return [] if self.group.index else on_host([weighted_bits(parameters[name]) for name in names])

    def address_of(self, tensor: torch.Tensor) -> Address:
        """On the chief: the address of a released parameter, or of a stand-in that `outline_state` has made."""
        raise NotImplementedError

    def own_run(self, address: Address) -> Run | None:
        """Return the part of that tensor which this worker has to save. Collective."""
        raise NotImplementedError

    def gather(self) -> None:
        """Read all shards into the chief's model, until `hide`. Collective."""

    def note_versions(self) -> None:
        """Start afresh the record of writes that `was_written` consults."""

    def was_written(self) -> bool:
        """Whether torch has counted a write to the chief's parameters since `gather` or `note_versions`."""
        return False

    def scatter(self) -> None:
        """Write to every worker's shards what the chief's model has held since `gather`. Collective."""

    def hide(self, *, for_now: bool = False) -> None:
        """On the chief, undo `gather`. If only `for_now`, the next `gather` gives the same memory again."""
