"""Give every tower the same buffers, and keep what the first one wrote."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import is_not
from typing import Any, NamedTuple

import torch
from torch import nn

from turret.state.buffer_blocks import Block, LargeBuffer, noticing_aliases
from turret.tensors import buffers_of, form, is_packed
from turret.torch_internals import BatchNorm, InstanceNorm, buffer_slots

_SMALL = 1 << 14  # bytes. Small buffers of one dtype are copied, compared and sent as one.
_CHANNELS = 1 << 16  # the most that running statistics are taken to have


class Writes(NamedTuple):
    """What the first tower did to the buffers."""

    blocks: list[int]  # that it may have changed
    slots: list[int]  # that it filled with a tensor of another shape or dtype, or with None
    tensors: Sequence[Any]  # the new content of each of those blocks, and then of each of those slots


class Buffers:
    """An update is `save`, `keep` after the first tower, `reset` before each other, and `commit` if all went well."""

    def __init__(self, model: nn.Module, undo: ExitStack | None = None) -> None:
        """With `undo`, large buffers are watched until then, and copied only while something writes to them."""
        self._slots = [(buffer_slots(module), name) for module in model.modules() for name in buffer_slots(module)]
        # Their kernels write running statistics without counting the write.
        self._norms = {id(buffer_slots(m)) for m in model.modules() if isinstance(m, BatchNorm | InstanceNorm)}
        self.only_statistics = all(id(holder) in self._norms for holder, _ in self._slots)
        self._model = model
        self._undo = undo
        self._noticing = False
        self._own: list[torch.Tensor | None] = []
        self._blocks: list[Block | LargeBuffer] = []
        self._replaced: dict[int, torch.Tensor | None] = {}
        self._index()

    def __bool__(self) -> bool:
        return bool(self._slots)

    def _index(self) -> None:
        small: dict[Any, dict[int, torch.Tensor]] = {}
        large = {id(buffer.tensor): buffer for buffer in self._large()}
        watched: dict[int, LargeBuffer] = {}
        for holder, name in self._slots:
            tensor = holder[name]
            if tensor is None or tensor.layout != torch.strided:
                continue
            if not is_packed(tensor) or tensor.is_inference():  # neither kind can be written
                holder[name] = tensor = tensor.clone()
            may_be_statistics = id(holder) in self._norms or (tensor.dim() == 1 and len(tensor) <= _CHANNELS)
            if tensor.nbytes >= _SMALL and self._undo and not may_be_statistics:
                watched[id(tensor)] = watched.get(id(tensor)) or large.get(id(tensor)) or LargeBuffer(tensor)
            else:
                kind = (tensor.dtype, tensor.device) if tensor.nbytes < _SMALL else id(tensor)
                small.setdefault(kind, {})[id(tensor)] = tensor
        if watched and self._undo and not self._noticing:
            self._noticing = self._undo.enter_context(noticing_aliases())
        self._own = self.current()
        self._blocks = [*(Block(list(tensors.values())) for tensors in small.values()), *watched.values()]

    def current(self) -> list[torch.Tensor | None]:
        return [holder.get(name) for holder, name in self._slots]

    def install(self, tensors: list[torch.Tensor | None]) -> None:
        for (holder, name), tensor in zip(self._slots, tensors, strict=True):
            holder[name] = tensor

    def save(self) -> None:
        """Remember the buffers as every tower is to see them."""
        if self._slots and any(map(is_not, self._own, self.current())):
            self._index()
        for block in self._blocks:
            block.save()

    def reset(self) -> None:
        """Undo all writes since `save`, and a `commit` too."""
        self.install(self._own)
        for block in self._blocks:
            block.reset()

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Around towers whose writes are not to last."""
        self.save()
        try:
            yield
        finally:
            self.reset()

    def copies(self) -> list[torch.Tensor | None]:
        """The saved buffers in new memory, for a tower that runs while another's graph is alive."""
        fresh = {key: copy for block in self._blocks for key, copy in block.copies().items()}
        return [fresh.get(id(tensor), tensor) for tensor in self._own]

    def keep(self) -> None:
        """Remember the buffers as the first tower left them."""
        rebound, self._replaced = {}, {}
        for at, (own, now) in enumerate(zip(self._own, self.current(), strict=True)):
            if now is own:
                continue
            # `self.buffer = ...` in a forward pass
            if own is not None and now is not None and form(own) == form(now) and own.layout == torch.strided:
                rebound[id(own)] = now.detach()
            else:
                self._replaced[at] = _clone(now)
        for block in self._blocks:
            block.keep(rebound)

    def writes(self, compare: bool) -> Writes:
        """What `keep` found. On a CPU, `compare` leaves out small buffers that are as they were."""
        kept = {at: new for at, block in enumerate(self._blocks) if (new := block.written(compare)) is not None}
        return Writes(list(kept), list(self._replaced), [*kept.values(), *self._replaced.values()])

    def commit(self, writes: Writes, only_if: torch.Tensor | None = None) -> None:
        """Take on the first tower's writes, whichever worker ran it. The device looks at `only_if` by itself."""
        kept = dict(zip(writes.blocks, writes.tensors, strict=False))
        for at, block in enumerate(self._blocks):
            block.commit(kept[at], only_if) if at in kept else block.reset()
        replaced = dict(zip(writes.slots, writes.tensors[len(kept) :], strict=True))
        self.install([_clone(replaced[at]) if at in replaced else own for at, own in enumerate(self._own)])

    def changing(self) -> dict[str, torch.Tensor | None]:
        """Copies of all buffers but the constant ones, by name."""
        constant = {id(buffer.tensor) for buffer in self._large() if buffer.is_constant()}
        return {name: _clone(b) for name, b in buffers_of(self._model).items() if id(b) not in constant}

    def _large(self) -> list[LargeBuffer]:
        return [block for block in self._blocks if isinstance(block, LargeBuffer)]

    def compare_borrowed(self) -> None:
        """After a callback, which may have written to an array whose memory a buffer has."""
        for buffer in self._large():
            if buffer.is_constant() and not buffer.tensor.untyped_storage().resizable():
                buffer.compare()

    def missed(self) -> list[str]:
        """The buffers that have changed while they were taken for constant."""
        changed = {id(buffer.tensor) for buffer in self._large() if buffer.was_missed()}
        return [name for name, buffer in buffers_of(self._model).items() if id(buffer) in changed]


def _clone(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.detach().clone()
