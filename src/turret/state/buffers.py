"""Give every tower the same buffers, and keep what the first one wrote.

Nothing reveals a write to a buffer (batch norm raises no version counter), so all are copied and compared.
"""

from operator import is_not
from typing import Any

import torch
from torch import nn

from turret.cluster.transport import serialization
from turret.strategies.flat import is_packed

_SMALL = 1 << 14  # bytes. Small buffers of one dtype are copied, compared and sent as one.


class _Block:
    """Some buffers, with flat copies from before the update (`start`) and after the first tower (`kept`)."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.tensors = tensors
        sizes = [tensor.numel() for tensor in tensors]
        self.start, self.kept = (tensors[0].new_empty(sum(sizes)) for _ in range(2))
        self.start_views, self.kept_views = (
            [piece.view(tensor.shape) for piece, tensor in zip(flat.split(sizes), tensors, strict=True)]
            for flat in (self.start, self.kept)
        )

    def changed(self) -> bool:
        return not torch.equal(self.start.view(torch.uint8), self.kept.view(torch.uint8))


class Buffers:
    """An update is `save`; `keep` after the first tower; `reset` before each other; `commit`; `settle`."""

    def __init__(self, model: nn.Module) -> None:
        self._slots = [(module._buffers, name) for module in model.modules() for name in module._buffers]
        self._index()

    def __bool__(self) -> bool:
        return bool(self._slots)

    def _index(self) -> None:
        for holder, name in self._slots:
            tensor = holder[name]
            if tensor is not None and tensor.layout == torch.strided and not is_packed(tensor):
                holder[name] = tensor.contiguous()  # an expanded tensor cannot be written
        self._own = self.current()
        groups: dict[Any, dict[int, torch.Tensor]] = {}
        for tensor in self._own:
            if tensor is not None and tensor.layout == torch.strided:
                group = (tensor.dtype, tensor.device) if tensor.nbytes < _SMALL else id(tensor)
                groups.setdefault(group, {})[id(tensor)] = tensor
        self._blocks = [
            _Block([t.detach() if t.requires_grad else t for t in group.values()]) for group in groups.values()
        ]
        self._views = {
            key: (block.start_views[at], block.kept_views[at])
            for block, group in zip(self._blocks, groups.values(), strict=True)
            for at, key in enumerate(group)
        }
        self._replaced: dict[int, torch.Tensor | None] = {}

    def current(self) -> list[torch.Tensor | None]:
        return [holder.get(name) for holder, name in self._slots]

    def install(self, tensors: list[torch.Tensor | None]) -> None:
        for (holder, name), tensor in zip(self._slots, tensors, strict=True):
            holder[name] = tensor

    def save(self) -> None:
        """Remember the buffers as every tower is to see them."""
        for block in self._blocks:
            torch._foreach_copy_(block.start_views, block.tensors)

    def reset(self) -> None:
        """Undo all writes since `save`."""
        self.install(self._own)
        for block in self._blocks:
            torch._foreach_copy_(block.tensors, block.start_views)

    def copies(self) -> list[torch.Tensor | None]:
        """The saved buffers in new memory, for a tower that runs while another's graph is alive."""
        fresh = {
            id(t): torch.empty_like(t).copy_(self._views[id(t)][0])
            for t in self._own
            if id(t) in self._views and t is not None
        }
        return [fresh.get(id(tensor), tensor) for tensor in self._own]

    def keep(self) -> None:
        """Remember the buffers as the first tower left them."""
        for block in self._blocks:
            torch._foreach_copy_(block.kept_views, block.tensors)
        self._replaced = {}
        for at, (own, now) in enumerate(zip(self._own, self.current(), strict=True)):
            if now is not own:  # `self.buffer = ...` in a forward pass
                kept = self._views[id(own)][1] if id(own) in self._views else None
                if kept is not None and now is not None and (now.shape, now.dtype) == (kept.shape, kept.dtype):
                    kept.copy_(now.detach())
                else:
                    self._replaced[at] = None if now is None else now.detach().clone()

    def export(self, everything: bool = False) -> tuple[Any, Any]:
        """What `keep` found changed, as plain values."""
        blocks = {at: serialization.pack(b.kept) for at, b in enumerate(self._blocks) if everything or b.changed()}
        return blocks, {at: None if new is None else serialization.pack(new) for at, new in self._replaced.items()}

    def commit(self, exported: tuple[Any, Any] | None, device: torch.device) -> None:
        """Take on another worker's `export`, or with None this worker's own `keep`."""
        self.install(self._own)
        for at, block in enumerate(self._blocks):
            if exported and at in exported[0]:
                block.kept.copy_(serialization.unpack(exported[0][at], block.kept.device))
            written = exported is None or at in exported[0]
            torch._foreach_copy_(block.tensors, block.kept_views if written else block.start_views)
        if exported:
            self._replaced = {at: new and serialization.unpack(new, device) for at, new in exported[1].items()}
        if self._replaced:
            self.install([self._replaced.get(at, own) for at, own in enumerate(self._own)])

    def settle(self) -> None:
        """Give up the chance to `reset`, and adopt any buffer that has been replaced by another tensor."""
        if any(map(is_not, self._own, self.current())):
            self._index()
