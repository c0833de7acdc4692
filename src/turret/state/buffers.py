"""Give every tower the same buffers, and keep what the first one wrote."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from operator import is_, is_not
from typing import Any, NamedTuple

import torch
from torch import nn

from turret.objects.fields import SCALARS, Absent
from turret.state.buffer_blocks import Block, LargeBuffer, watching_aliases
from turret.tensors import buffers_of, form, is_packed, with_attributes_of
from turret.torch_internals import BatchNorm, InstanceNorm, buffer_slots, version
from turret.wrapped import copy_of, map_parts, parts

_SMALL = 1 << 14  # bytes. Small buffers of one dtype are copied, compared and sent as one.
_CHANNELS = 1 << 16  # the longest 1-D buffer that is treated as running statistics


class Writes(NamedTuple):
    """What the first tower did to the buffers."""

    blocks: list[int]  # indices of the blocks that it may have changed
    slots: list[int]  # indices of the slots that it set to None, or to a tensor of another shape or dtype
    # Attributes that it changed along with buffers: the module's index, the name, and the value or `...` for a tensor.
    attributes: list[tuple[int, str, Any]]
    tensors: Sequence[Any]  # the new content of each of those blocks, slots and attributes


class _Owner:
    """A module with buffers. Attributes that change along with them, such as a cache's length, are tracked too."""

    def __init__(self, module: nn.Module, slots: Mapping[str, torch.Tensor | None]) -> None:
        self.module, self.attributes = module, vars(module)
        self._slots = slots
        self.note()

    def _stamps(self) -> list[Any]:
        return [each is None or each.is_inference() or (id(each), version(each)) for each in self._slots.values()]

    def note(self) -> None:
        self._before, self._stamps_before = self.attributes.copy(), self._stamps()

    def changed(self) -> dict[str, Any]:
        now, before = self.attributes, self._before
        if len(now) == len(before) and all(map(is_, now.values(), before.values())):
            return {}
        # A flag set to True may indicate a write through `.data`, as when a layer initialises itself.
        raised = any(
            value is True and before.get(name) is not value for name, value in now.items() if name != "training"
        )
        if not raised and self._stamps() == self._stamps_before:
            return {}
        return {
            name: value
            for name, value in now.items()
            if value is not before.get(name, Absent) and name != "training"
            if type(value) in SCALARS or (type(value) is torch.Tensor and not value.requires_grad)
        }

    def undo(self) -> None:
        for name in self.changed():
            if name in self._before:
                self.attributes[name] = self._before[name]
            else:
                del self.attributes[name]


class Buffers:
    """Per update: `save`, `keep` after the first tower, `reset` before each later one, and `commit` on success."""

    def __init__(self, model: nn.Module, undo: ExitStack | None = None, *, with_attributes: bool = True) -> None:
        """With `undo`, large buffers are watched until it closes, and copied only while something writes to them."""
        holders = [(module, slots) for module in model.modules() if (slots := buffer_slots(module))]
        self._slots = [(holder, name) for _, holder in holders for name in holder]
        # These modules' kernels write running statistics without raising the tensor's version counter.
        norms = BatchNorm | InstanceNorm | torch.jit.ScriptModule
        self._norms = {id(holder) for module, holder in holders if isinstance(module, norms)}
        self._others = [
            _Owner(module, holder) for module, holder in holders if with_attributes and not isinstance(module, norms)
        ]
        self._resizable = [at for at, (holder, _) in enumerate(self._slots) if id(holder) not in self._norms]
        self.only_statistics = not self._resizable
        self._attributes: list[tuple[int, str, Any]] = []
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
        large = {(id(buffer.tensor), buffer.form): buffer for buffer in self._large()}
        watched: dict[int, LargeBuffer] = {}
        for holder, name in self._slots:
            tensor = holder[name]
            if tensor is None or tensor.layout != torch.strided:
                continue
            if not is_packed(tensor) or tensor.is_inference():  # neither kind can be written
                holder[name] = tensor = with_attributes_of(tensor, tensor.clone())
            for part in parts(tensor).values():
                may_be_statistics = id(holder) in self._norms or (part.dim() == 1 and len(part) <= _CHANNELS)
                if part.nbytes >= _SMALL and self._undo and not may_be_statistics:
                    watched[id(part)] = watched.get(id(part)) or large.get((id(part), form(part))) or LargeBuffer(part)
                else:
                    kind = (part.dtype, part.device) if part.nbytes < _SMALL else id(part)
                    small.setdefault(kind, {})[id(part)] = part
        if watched and self._undo and not self._noticing:
            self._noticing = self._undo.enter_context(watching_aliases())
        self._own = self.current()
        self._forms: list[Any] = [None if tensor is None else form(tensor) for tensor in self._own]
        self._blocks = [*(Block(list(tensors.values())) for tensors in small.values()), *watched.values()]

    def current(self) -> list[torch.Tensor | None]:
        return [holder.get(name) for holder, name in self._slots]

    def install(self, tensors: list[torch.Tensor | None]) -> None:
        for (holder, name), tensor in zip(self._slots, tensors, strict=True):
            holder[name] = tensor

    def save(self) -> None:
        """Remember the buffers as every tower is to see them."""
        self._follow()
        for block in self._blocks:
            block.save()
        for owner in self._others:
            owner.note()

    def pin_copies(self) -> list[object]:
        """Between updates, return the copies that `save` writes to. They last while the buffers' use stays the same."""
        self._follow()
        return [block.pin_copies() if isinstance(block, LargeBuffer) else block for block in self._blocks]

    def _follow(self) -> None:
        if self._slots and (any(map(is_not, self._own, self.current())) or self._resized()):
            self._index()

    def _resized(self) -> dict[int, torch.Tensor]:
        """Return, by slot, the buffers that were resized in place, as a quantization observer's are."""
        own, forms = self._own, self._forms
        return {at: each for at in self._resizable if (each := own[at]) is not None and form(each) != forms[at]}

    def _put_back_forms(self) -> None:
        for owner in self._others:
            owner.undo()
        for at, tensor in self._resized().items():
            tensor.data = tensor.new_empty(self._forms[at][0], dtype=self._forms[at][1])

    def reset(self) -> None:
        """Undo all writes since `save`, and a `commit` too."""
        self._put_back_forms()
        self.install(self._own)
        for block in self._blocks:
            block.reset()
        for owner in self._others:
            owner.note()

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo, on exit, whatever is written to the buffers within this context."""
        self.save()
        try:
            yield
        finally:
            self.reset()

    def copies(self) -> list[torch.Tensor | None]:
        """Return new copies of the saved buffers, for a tower that runs while another's graph is alive."""
        fresh = {key: copy for block in self._blocks for key, copy in block.copies().items()}
        return [None if own is None else map_parts(lambda part: fresh.get(id(part), part), own) for own in self._own]

    def attributes_along(self) -> set[tuple[int, str]]:
        """Return (module's `id`, name) for each attribute that the running tower changed along with buffers."""
        return {(id(owner.module), name) for owner in self._others for name in owner.changed()}

    def keep(self) -> None:
        """Remember the buffers as the first tower left them."""
        rebound, self._replaced, resized = {}, {}, self._resized()
        self._attributes = [(at, *item) for at, owner in enumerate(self._others) for item in owner.changed().items()]
        for at, (own, now) in enumerate(zip(self._own, self.current(), strict=True)):
            if at in resized:
                rebound[id(own)] = resized[at].new_zeros(self._forms[at][0])  # its block's place for it is not used
            elif now is own:
                continue
            # `self.buffer = ...` in a forward pass
            if now is not None and at not in resized and self._forms[at] == form(now) and now.layout == torch.strided:
                assert own is not None
                pairs = zip(parts(own).values(), parts(now).values(), strict=True)
                rebound |= {id(old): new.detach() for old, new in pairs}
            else:
                self._replaced[at] = _clone(now)
        for block in self._blocks:
            block.keep(rebound)

    def writes(self, compare: bool) -> Writes:
        """Return the writes that `keep` recorded. On a CPU, `compare` leaves out unchanged small buffers."""
        kept = {at: new for at, block in enumerate(self._blocks) if (new := block.written(compare)) is not None}
        attributes = [(at, name, ... if torch.is_tensor(value) else value) for at, name, value in self._attributes]
        tensors = [*kept.values(), *self._replaced.values(), *(v for *_, v in self._attributes if torch.is_tensor(v))]
        return Writes(list(kept), list(self._replaced), attributes, tensors)

    def commit(self, writes: Writes, only_if: torch.Tensor | None = None) -> None:
        """Apply the first tower's writes, whichever worker ran it. `only_if` is read on the device, without a sync."""
        tensors = iter(writes.tensors)
        kept, replaced = (dict(zip(places, tensors, strict=False)) for places in (writes.blocks, writes.slots))
        self._put_back_forms()
        for at, name, value in writes.attributes:
            self._others[at].attributes[name] = _clone(next(tensors)) if value is ... else value
        for at, block in enumerate(self._blocks):
            block.commit(kept[at], only_if) if at in kept else block.reset()
        self.install([_clone(replaced[at]) if at in replaced else own for at, own in enumerate(self._own)])

    def by_name(self) -> dict[str, Any]:
        """Return the buffers that are kept equal on all workers. One that a tower added stays local to its worker."""
        known = set(map(id, self.current()))
        return {name: buffer for name, buffer in buffers_of(self._model).items() if id(buffer) in known}

    def changing(self) -> dict[str, torch.Tensor | None]:
        """Copies of all buffers but the constant ones, by name."""
        return {name: _clone(buffer) for name, buffer in self.not_constant(buffers_of(self._model)).items()}

    def not_constant(self, buffers: dict[str, torch.Tensor | None]) -> dict[str, torch.Tensor | None]:
        constant = {id(buffer.tensor) for buffer in self._large() if buffer.is_constant()}
        return {name: buffer for name, buffer in buffers.items() if id(buffer) not in constant}

    def _large(self) -> list[LargeBuffer]:
        return [block for block in self._blocks if isinstance(block, LargeBuffer)]

    def compare_borrowed(self) -> None:
        """Check the buffers that borrow an array's memory. Call this after a callback, which may have written there."""
        for buffer in self._large():
            if buffer.is_constant() and not buffer.tensor.untyped_storage().resizable():
                buffer.compare()

    def missed(self) -> list[str]:
        """Return the names of the buffers that have changed while they were assumed constant."""
        changed = {id(buffer.tensor) for buffer in self._large() if buffer.was_missed()}
        return [name for name, buffer in buffers_of(self._model).items() if id(buffer) in changed]


def _clone(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else copy_of(tensor)
