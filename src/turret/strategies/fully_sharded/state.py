"""One objective's optimizer state, in pieces: how it leaves the chief's optimizers, and how it returns to them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from turret.disk.scratch import ScratchError
from turret.distributed import heap
from turret.out_of_memory import as_turret_error
from turret.strategies.fully_sharded.model import ShardedModel
from turret.strategies.fully_sharded.shards import Shard, Values, is_spread
from turret.strategies.moving import beside, map_state
from turret.strategies.plan import Plan
from turret.strategies.released import is_released
from turret.wrapped import copy_of


class _Spread(NamedTuple):
    """Stands for a tensor that is shaped as its parameter, and so is spread over the same workers."""

    dtype: torch.dtype


def _outline(values: Values | None, shape: Sequence[int]) -> Values | None:
    return values and {name: _Spread(v.dtype) if is_spread(name, v, shape) else v for name, v in values.items()}


class Member(NamedTuple):
    shard: Shard
    key: Any  # of its state: the piece, for the fused kernels, and otherwise the parameter
    optimizer: Optimizer


class ShardedState:
    """State is moved tensor by tensor, so it is never in memory twice."""

    def __init__(self, model: ShardedModel, plan: Plan, shards: list[Shard], fused: list[Optimizer]) -> None:
        """Find room for this worker's pieces. The chief's optimizers stay as they are until `take`. Collective."""
        self._model, self._plan, self._group, self._store = model, plan, model.group, model.store
        self.members = [
            Member(shard, shard.own if optimizer in fused else shard.parameter, optimizer)
            for shard, optimizer in zip(shards, plan.optimizer_of, strict=True)
        ]
        self.of_kernels: dict[Any, Any] = defaultdict(dict)
        self.by_optimizer = {each: self.of_kernels if each in fused else defaultdict(dict) for each in plan.optimizers}
        by_shard = {member.shard.index: member for member in self.members}
        self._table = model.add_table(lambda shard: self._of(by_shard[shard.index]))
        self._outlines = [
            shard.scatter(_outline(optimizer.state.get(shard.parameter), shard.like.shape))
            for shard, _, optimizer in self.members
        ]
        self._group.agree(self._make_room)

    def _of(self, member: Member) -> Values:
        return self.by_optimizer[member.optimizer].get(member.key, {})

    def _make_room(self) -> None:
        groups, store = self._plan.groups_by_parameter(), self._store
        with as_turret_error(f"Worker {self._group.index}"):
            for (shard, key, optimizer), outline in zip(self.members, self._outlines, strict=True):
                if not outline:
                    continue
                rest = {
                    n: copy_of(v) if torch.is_tensor(v) else v for n, v in outline.items() if type(v) is not _Spread
                }
                rest = self._at_rest(beside(store.fetch(shard.own), rest, groups[id(shard.parameter)]))
                self.by_optimizer[optimizer][key] = {
                    name: rest[name] if name in rest else self._room_for(shard, value.dtype)
                    for name, value in outline.items()
                }

    def _room_for(self, shard: Shard, dtype: torch.dtype) -> torch.Tensor:
        if shard.own.dim():
            return self._store.empty_like(shard.own, None if shard.block.is_split else dtype)
        return torch.empty((), dtype=dtype, device=self._group.device)

    def _at_rest(self, values: Values) -> Values:
        """Offload all but single numbers, which an optimizer keeps on the host or the device as it sees fit."""
        return map_state(lambda t: self._store.keep(t) if t.dim() else t, values) if self._store.offloads else values

    def take(self) -> None:
        """Move the state out of the chief's optimizers. Only a lost worker can make this fail. Collective."""
        if any(optimizer.state.get(shard.parameter) for shard, _, optimizer in self.members):
            self._model.note_change()  # beside the state, its spare weights would raise the peak of memory
        self._store.wait()
        for member in self.members:
            shard, whole = member.shard, member.optimizer.state.pop(member.shard.parameter, {})
            whole = {name: value for name, value in whole.items() if is_spread(name, value, shard.like.shape)}
            for name, piece in (shard.scatter(whole) or {}).items():
                self._of(member)[name].copy_(piece)
            if whole and shard.like.nbytes >= heap.LARGE:
                heap.trim()
        self._outlines = []

    def gather(self, but: Collection[Optimizer], *, for_good: bool) -> None:
        """Give the chief's optimizers their state. If `for_good`, the workers keep none of it. Collective."""
        in_groups = self._plan.groups_by_parameter()  # a callback may have taken some out
        for member in self.members:
            if member.optimizer not in but:
                whole = member.shard.gather(self._of(member), self._model.folder)
                self._show(member, whole if id(member.shard.parameter) in in_groups else None)
            if for_good:
                self.by_optimizer[member.optimizer].pop(member.key, None)
                if member.shard.like.nbytes >= heap.LARGE:
                    self._store.trim()

    def outline(self) -> None:
        """Like `gather`, but with a stand-in for each tensor that is spread over the workers. Collective."""
        for member in self.members:
            shard = member.shard
            whole = shard.gather(_outline(self._of(member), shard.own.shape), None) or {}
            for name, value in whole.items():
                if type(value) is _Spread:
                    whole[name] = self._model.stand_in(shard, self._table, name, value.dtype)
            self._show(member, whole)

    def drop_outline(self) -> None:
        """Undo `outline`, if a lost worker has cut a save short."""
        for shard, _, optimizer in self.members:
            if any(map(is_released, optimizer.state.get(shard.parameter, {}).values())):
                del optimizer.state[shard.parameter]

    def _show(self, member: Member, whole: Values | None) -> None:
        if whole and not member.optimizer.state.get(member.shard.parameter):
            member.optimizer.state[member.shard.parameter] = whole

    @contextmanager
    def on_device(self, members: list[Member]) -> Iterator[None]:
        """Fetch these parameters' offloaded state, for their optimizers' own `step`, which may also make more."""
        fetch = self._store.fetch
        for member in members if self._store.is_off_device else ():
            self._of(member).update(map_state(lambda t: fetch(t) if t.dim() else t, self._of(member)))
        yield
        for member in members if self._store.offloads else ():
            with suppress(ScratchError):  # it waits where it is, since an error now would leave the step half made
                self._of(member).update(self._at_rest(self._of(member)))
