"""One objective's updates on shards."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from turret.errors import TurretError, torn
from turret.gradients.summation import Gradients, scale
from turret.gradients.transforms import BuiltIn, are_built_in
from turret.out_of_memory import as_turret_error
from turret.strategies.base import GradientBatch, Reduced, Reducer
from turret.strategies.flat import laid_out_as
from turret.strategies.fully_sharded.average import Average
from turret.strategies.fully_sharded.model import HOST, ShardedModel
from turret.strategies.fully_sharded.state import ShardedState
from turret.strategies.fully_sharded.units import ROOT
from turret.strategies.fused import Fused, Sharded, fusable
from turret.strategies.moving import to_host
from turret.strategies.plan import Plan
from turret.strategies.released import point
from turret.strategies.wrappers import loose_state


class Stepping(NamedTuple):
    """How an objective's optimizers may be called, as the chief has found out. It travels as a plain tuple."""

    leaves_out: list[bool]  # by optimizer: whether its groups may lose the parameters that are not being stepped
    in_parts: bool  # whether a call of `step` for each block gives the result of one call


class ShardReducer(Reducer):
    """Steps this worker's pieces, and keeps their state. `optimizer.state` is empty until `gather_state` fills it."""

    applies_built_ins = True

    def __init__(self, model: ShardedModel, plan: Plan, stepping: Stepping, undo: ExitStack) -> None:
        super().__init__(model.group, plan, None)
        self.weights = self._model = model
        self._store = model.store
        by_name = {shard.name: shard for shard in model.shards}
        self._shards = [by_name[name] for name in plan.names]
        self._indices = {shard.index: at for at, shard in enumerate(self._shards)}  # from the model's to the plan's
        self._blocks = list({shard.block.number: shard.block for shard in self._shards}.values())
        self.batches = [
            GradientBatch([self._indices[shard.index] for shard in block.shards], block.unit in (None, ROOT))
            for block in self._blocks
        ]
        plan.like = [shard.like for shard in self._shards]
        every = list(range(len(self._shards)))
        self._parts = [batch.indices for batch in self.batches] if self._store.offloads else [every]
        self._unfused_parts = self._parts if stepping.in_parts else [every]
        self._leaves_out = dict(zip(plan.optimizers, stepping.leaves_out, strict=True))
        fusing = fusable(plan, self.group.device)
        self._state = ShardedState(model, plan, self._shards, fusing)
        sharded = Sharded([member.key for member in self._state.members], self._state.of_kernels, self.group.device)
        self.fused = Fused(plan, fusing, self._allocate, sharded) if fusing else None
        self._stateless = set(every)  # as far as all workers know
        self._average = Average(self.group, self._store, self._shards, self._parts)
        for part in filter(None, (self, self.fused, self._state)):  # they are in cycles, and would await the collector
            undo.callback(vars(part).clear)
        undo.callback(self._state.drop_outline)

    def _allocate(self, index: int, _moment: int, old: torch.Tensor | None) -> torch.Tensor:
        own = self._shards[index].own
        if old is None:
            return self._store.zeros_like(own)
        return old if old.dtype is own.dtype else self._store.empty_like(own)  # `take_state` fills it

    def take_state(self) -> None:
        self._state.take()

    def stepped_bytes(self) -> list[int]:
        return [0 if self._store.offloads else shard.own.nbytes for shard in self._shards]

    def own_state(self, optimizer: Optimizer) -> Any:
        return self._state.by_optimizer[optimizer] if optimizer in self.unfused else optimizer.state

    def gather_state(self, but: Collection[Optimizer], *, for_good: bool = False) -> None:
        if for_good and self.fused:
            vars(self.fused).clear()  # its kernels hold the moments
        self._state.gather(but, for_good=for_good)

    def outline_state(self) -> None:
        self._state.outline()

    def drop_gathered_state(self) -> None:
        for state in filter(None, (optimizer.state for optimizer in self.plan.optimizers)):
            for parameter in self.plan.parameters:
                state.pop(parameter, None)

    def take(self, tower: int, gradients: Gradients, last: bool) -> None:
        schedule = self._model.schedule
        if gradients:
            block = self._shards[next(iter(gradients))].block
            self._model.make_room(block.unit)
            schedule.queue(block, tower, {self._shards[i].index: gradients.pop(i) for i in list(gradients)})
        if schedule.queued_bytes > (0 if last else self._model.largest_unit):  # otherwise it goes with the next fetch
            schedule.request()

    def discard(self) -> None:
        self._model.schedule.discard()
        self._average.clear()

    def average(self, reduced: Reduced, whole: bool) -> Gradients | None:
        self._average.clear()
        average, dense = self._average, set(reduced.union())
        sums = self._model.schedule.sums()
        average.pieces = {self._indices[at]: piece for at, piece in sums.items() if self._indices[at] in dense}
        factor = self.factor_now(reduced, whole or bool(self.plan.transforms))
        if isinstance(factor, torch.Tensor) or factor != 1:
            average.change(lambda gradients: scale(gradients.values(), factor))
        if whole or reduced.sparse:
            average.settle()
        for index, gradient in reduced.sparse.items():
            if index not in dense and gradient.is_sparse:
                average.pieces[index] = gradient
            elif self._shards[index].is_held:
                piece = {index: self._piece_of(index, gradient)}
                average.pieces |= self._store.add({index: average.pieces[index]}, piece) if index in dense else piece
        average.reached = sorted(dense | reduced.sparse.keys())
        self.group.clock.mark("exchange")
        return self._gather_gradients() if whole else None

    def _piece_of(self, index: int, gradient: torch.Tensor) -> torch.Tensor:
        shard = self._shards[index]
        return shard.piece_of(laid_out_as(shard.like, gradient), self.group.index)

    def _gather_gradients(self) -> Gradients | None:
        """Gather the average on the chief's host; or on its device, for a user's transform under `exact`."""
        home = self.group.device if self.plan.exact and not are_built_in(self.plan.transforms) else HOST
        wholes, pieces = {}, self._average.pieces
        for index in self._average.reached:
            own = {"gradient": pieces[index]} if index in pieces else None
            is_sparse = index in pieces and pieces[index].is_sparse
            if whole := own if is_sparse else self._shards[index].gather(own, self._model.folder):
                wholes[index] = whole["gradient"].to(HOST, copy=is_sparse)
        wholes = self.group.agree(lambda: self._moved({} if self.group.index else wholes, lambda each: each.to(home)))
        return None if self.group.index else wholes

    def _moved(self, gradients: Gradients, move: Callable[[torch.Tensor], torch.Tensor]) -> Gradients:
        with as_turret_error(f"Worker {self.group.index}"):
            return {index: move(gradients.pop(index)) for index in list(gradients)}

    def _scatter_gradients(self, wholes: Gradients) -> None:
        self._average.clear()
        self._average.reached, pieces = self.group.exchange(list(wholes))[0], {}
        for index in self._average.reached:
            if own := self._shards[index].scatter(None if self.group.index else {"gradient": wholes.pop(index)}):
                pieces[index] = to_host(own["gradient"])
        self._average.pieces = self.group.agree(lambda: self._moved(pieces, self._store.keep))

    def _transform(self, transform: BuiltIn) -> None:
        norm = cache(partial(self._average.norm, exact=self.plan.exact))
        names, measured = self.plan.names, self.measured

        def change(gradients: Gradients) -> None:
            named = {names[index]: piece for index, piece in gradients.items()}
            transform(named, lambda _: norm(), measured)
            gradients.update(zip(list(gradients), named.values(), strict=True))

        self._average.change(change)

    def step(self, gradients: Gradients | None, seed: int | None, only_if: torch.Tensor | None = None) -> None:
        self.measured = {}
        if not are_built_in(self.plan.transforms):
            self._scatter_gradients(gradients or {})
        elif self._average.reached:
            for transform in self.plan.transforms:
                self._transform(transform)  # type: ignore[arg-type]
        self._model.note_change()
        self.drop_gathered_state()
        if self.fused and not self._stateless.isdisjoint(self._average.reached):
            self._make_state()
            self._stateless -= set(self._average.reached)
        if not self.all_fused:
            self.group.agree(partial(self._step_unfused, seed))
        for part in self._parts if self.fused else ():
            self._step_fused(part, only_if)
        self._average.clear()
        self.group.clock.mark("optimizer")
        self._model.share(self._blocks)

    def _held(self, indices: Collection[int], *, fused: bool) -> list[int]:
        """Return those of these parameters that this worker steps, with the fused kernels or without."""
        of_kernels = self.fused.indices if self.fused else ()
        return [index for index in indices if self._shards[index].is_held and (index in of_kernels) == fused]

    def _make_state(self) -> None:
        """Make the kernels' missing state on all workers, or on none, since half of a moment could not be gathered."""
        fused, states, known = self.fused, self._state.of_kernels, set(self._state.of_kernels)

        def make() -> None:
            assert fused is not None
            with as_turret_error(f"Worker {self.group.index}"):
                fused.make_state(tuple(self._held(sorted(self._average.pieces), fused=True)))

        try:
            self.group.agree(make)
        except TurretError:
            for key in states.keys() - known:
                del states[key]
            raise

    def _step_fused(self, part: list[int], only_if: torch.Tensor | None) -> None:
        assert self.fused is not None
        pieces = self._average.fetch(self._held(part, fused=True))
        pieces = {index: self._piece_of(index, each) if each.is_sparse else each for index, each in pieces.items()}
        with self._store.changing() as fetch:
            self.fused.step(pieces, self.divisor, only_if, fetch if self._store.offloads else None)

    def _step_unfused(self, seed: int | None) -> None:
        try:
            for part in self._unfused_parts:
                self._call_optimizers(part, seed)
        except TurretError as error:  # some parameters may have been stepped, here or elsewhere
            torn(error)
            raise

    def _call_optimizers(self, part: list[int], seed: int | None) -> None:
        """Step the parameters that this worker owns, giving them their values and optimizer state for the call."""
        indices = self._held(part, fused=False)
        members = [self._state.members[index] for index in indices]
        with ExitStack() as undo:
            undo.enter_context(as_turret_error(f"Worker {self.group.index}"))
            fetch = undo.enter_context(self._store.changing())
            undo.enter_context(self._state.on_device(members))
            for block in {member.shard.block.number: member.shard.block for member in members}.values():
                undo.callback(block.hide)
            for shard, _, _ in members:
                point(shard.parameter, values := fetch(shard.own))
                undo.callback(_take_back, shard.parameter, values)
            for optimizer in self.unfused:
                undo.enter_context(self._only_own(optimizer, {id(member.key) for member in members}))
            self.step_unfused(self._average.fetch(indices), seed)

    @contextmanager
    def _only_own(self, optimizer: Optimizer, own: set[int]) -> Iterator[None]:
        members, state = [group["params"] for group in optimizer.param_groups], optimizer.state
        for group in optimizer.param_groups if self._leaves_out[optimizer] else ():
            group["params"] = [parameter for parameter in group["params"] if id(parameter) in own]
        optimizer.state = kept = self._state.by_optimizer[optimizer]  # type: ignore[assignment]
        kept.update(loose_state(state))
        try:
            yield
        finally:
            optimizer.state = state
            state.update({key: kept.pop(key) for key in loose_state(kept)})
            for group, parameters in zip(optimizer.param_groups, members, strict=True):
                group["params"] = parameters


def _take_back(parameter: torch.Tensor, values: torch.Tensor) -> None:
    if parameter.data_ptr() != values.data_ptr():  # `p.data = ...`
        values.copy_(parameter.detach())
