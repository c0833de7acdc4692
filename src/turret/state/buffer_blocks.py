"""The copies that `Buffers` uses to undo writes: always made for small buffers, for a large one only if needed."""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from turret.objects.aliases import storage_of
from turret.tensors import form, same_bits
from turret.torch_internals import foreach_copy_, has_other_users, noticing_aliases, storage_id, write_stamp

_COMPARED_UPDATES = 2  # the first ones, in which a large buffer's content is checked too


class Block:
    """Some buffers, with flat copies from before the update (`start`) and after the first tower (`kept`)."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._keys = list(map(id, tensors))
        self._tensors = [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]
        sizes = [tensor.numel() for tensor in tensors]
        self.start, self.kept = (tensors[0].new_empty(sum(sizes)) for _ in range(2))
        self._start_views, self._kept_views = (
            [piece.view(tensor.shape) for piece, tensor in zip(flat.split(sizes), tensors, strict=True)]
            for flat in (self.start, self.kept)
        )

    def save(self) -> None:
        foreach_copy_(self._start_views, self._tensors)

    def reset(self) -> None:
        foreach_copy_(self._tensors, self._start_views)

    def copies(self) -> dict[int, torch.Tensor]:
        triples = zip(self._keys, self._tensors, self._start_views, strict=True)
        return {key: torch.empty_like(t if t.shape == saved.shape else saved).copy_(saved) for key, t, saved in triples}

    def keep(self, rebound: dict[int, torch.Tensor]) -> None:
        """Copy the buffers into `kept`. `rebound` maps the `id` of a reassigned buffer to its replacement."""
        foreach_copy_(self._kept_views, list(map(rebound.get, self._keys, self._tensors)) if rebound else self._tensors)

    def written(self, compare: bool) -> torch.Tensor | None:
        return None if compare and self.kept.is_cpu and same_bits(self.start, self.kept) else self.kept

    def commit(self, kept: torch.Tensor, only_if: torch.Tensor | None) -> None:
        if only_if is not None:
            torch.where(only_if.to(kept.device), kept, self.start, out=self.kept)
        elif kept is not self.kept:
            self.kept.copy_(kept)
        foreach_copy_(self._tensors, self._kept_views)


class LargeBuffer:
    """A buffer that has a `Block` only while it is written to. Otherwise a host copy suffices, and steps cost nothing.

    torch counts writes in place, and `noticing_aliases` sees those through `.data` and NumPy. A buffer that changes
    without either, in its first updates, stays a `Block` for good. So does one with an alias, while that lives.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.form = tensor, form(tensor)
        self.aliased = False  # whether `.data` or `.numpy()` has been taken since the last check
        self._block: Block | None = None
        self._kept: Block | None = None  # the block, if it holds what this update's first tower left
        self._updates = self._quiet_updates = 0
        self._patience = 1.0  # quiet updates after which it counts as constant again; more after each mistake
        self._missed = False  # whether it has changed while it was assumed constant
        self._rest()
        if has_other_users(tensor):
            self._wake()

    def _rest(self) -> None:
        self._block, self._original = None, self.tensor.detach().to("cpu", copy=True)
        self._note()

    def _note(self) -> None:
        self._stamp, self.aliased = write_stamp(self.tensor), False
        _by_storage.setdefault(storage_id(self.tensor.untyped_storage()), weakref.WeakSet()).add(self)

    def _wake(self) -> Block:
        self._quiet_updates = 0
        if self._block is None:
            self._block, self._patience = Block([self.tensor]), 2 * self._patience
            self._block.start.view(self.tensor.shape).copy_(self._original)
            self._original = self._block.start
        return self._block

    def is_constant(self) -> bool:
        return self._block is None and not self.aliased and self._stamp == write_stamp(self.tensor)

    def compare(self) -> bool:
        """Whether a constant buffer differs from its copy. If so, it is never assumed constant again."""
        if same_bits(self._original, self.tensor):
            return False
        self._wake()
        self._patience = math.inf
        return True

    def was_missed(self) -> bool:
        """Whether the buffer has changed while it was assumed constant, since the last call of this method."""
        missed, self._missed = self._missed or (self.is_constant() and self.compare()), False
        return missed

    def before_alias(self) -> None:
        """Call this before an alias is made. A write through the alias must be undone to the current content."""
        if self.is_constant() and self._updates > _COMPARED_UPDATES and self.compare():
            self._missed = True
            self._wake().save()
        self.aliased = True

    def _look(self) -> Block | None:
        """Check for writes, and return the block, or None if the buffer is constant."""
        if self.aliased or self._stamp != write_stamp(self.tensor):
            self._wake()
            self._note()
        elif self._block is None and self._updates <= _COMPARED_UPDATES:
            self.compare()
        return self._block

    def pin_copies(self) -> Block | None:
        """Return the block and keep it permanently, or return None if the buffer is constant."""
        if block := self._look():
            self._patience = math.inf
        return block

    def save(self) -> None:
        self._kept = None
        self._updates += 1
        self._quiet_updates += 1
        if block := self._look():
            if self._quiet_updates > self._patience and not has_other_users(self.tensor):
                if same_bits(block.start.view(self.tensor.shape), self.tensor):
                    self._rest()
                    return
                self._patience = math.inf
            block.save()

    def reset(self) -> None:
        if block := self._look():
            block.reset()
            self._note()

    def copies(self) -> dict[int, torch.Tensor]:
        return self._wake().copies()  # interleaved towers would see each other's writes

    def keep(self, rebound: dict[int, torch.Tensor]) -> None:
        block = None
        if form(self.tensor) == self.form and (block := self._wake() if id(self.tensor) in rebound else self._look()):
            block.keep(rebound)
        self._kept = block

    def written(self, compare: bool) -> torch.Tensor | None:
        return self._kept.written(compare) if self._kept else None

    def commit(self, kept: torch.Tensor, only_if: torch.Tensor | None) -> None:
        (self._kept or self._wake()).commit(kept, only_if)  # a write on another worker counts as one here
        self._note()


_by_storage: dict[int, weakref.WeakSet[LargeBuffer]] = {}


def _before_alias(tensor: torch.Tensor, _alias: Any) -> None:
    for buffer in _by_storage.get(storage_of(tensor) or 0, ()):
        buffer.before_alias()


@contextmanager
def watching_aliases() -> Iterator[bool]:
    """Within this context, notify a large buffer whenever its `.data` or `.numpy()` is taken."""
    with noticing_aliases(_before_alias):
        yield True
    for storage in [storage for storage, buffers in _by_storage.items() if not buffers]:
        del _by_storage[storage]
