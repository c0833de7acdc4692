"""One objective's updates on shards."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from turret.distributed.transport.collectives import wait
from turret.gradients.norms import BLOCK, block_squares, count_blocks, quick_norm
from turret.gradients.summation import Gradients, numbers, scale
from turret.gradients.transforms import BuiltIn, Named
from turret.out_of_memory import as_turret_error
from turret.strategies.base import GradientBatch, Reduced, Reducer
from turret.strategies.flat import laid_out_as
from turret.strategies.fully_sharded.model import HOST, ShardedModel
from turret.strategies.fully_sharded.units import ROOT
from turret.strategies.fused import Fused, Sharded, fusable
from turret.strategies.moving import beside, to_host
from turret.strategies.plan import Plan
from turret.strategies.released import point
from turret.strategies.wrappers import loose_state
from turret.wrapped import copy_of


class ShardReducer(Reducer):
    """Steps this worker's pieces, and keeps their state. `optimizer.state` is empty until `gather_state` fills it."""

    applies_built_ins = True

    def __init__(self, model: ShardedModel, plan: Plan, leaves_out: list[bool], undo: ExitStack) -> None:
        """`leaves_out` says whether each optimizer's groups lose other workers' parameters while it steps."""
        super().__init__(model.group, plan, None)
        self.weights = self._model = model
        by_name = {shard.name: shard for shard in model.shards}
        self._shards = [by_name[name] for name in plan.names]
        self._indices = {
            shard.index: index for index, shard in enumerate(self._shards)
        }  # from the model's to the plan's
        self._blocks = list({shard.block.number: shard.block for shard in self._shards}.values())
        self.batches = [
            GradientBatch([self._indices[shard.index] for shard in block.shards], block.unit in (None, ROOT))
            for block in self._blocks
        ]
        plan.like = [shard.like for shard in self._shards]
        fusing = fusable(plan, self.group.device)
        self._keys: list[Any] = [
            shard.own if optimizer in fusing else shard.parameter
            for shard, optimizer in zip(self._shards, plan.optimizer_of, strict=True)
        ]
        of_kernels: dict[Any, Any] = defaultdict(dict)
        self._states = {each: of_kernels if each in fusing else defaultdict(dict) for each in plan.optimizers}
        self._members = list(zip(self._shards, self._keys, plan.optimizer_of, strict=True))
        self._leaves_out = dict(zip(plan.optimizers, leaves_out, strict=True))
        self._scatter_state()
        self.fused = Fused(plan, fusing, shards=Sharded(self._keys, of_kernels)) if fusing else None
        self._stateless = set(range(len(self._shards)))  # as far as all workers know
        self._pieces: Gradients = {}  # of the average. A sparse one is unsharded, on every worker.
        self._reached: list[int] = []
        for part in filter(None, (self, self.fused)):  # they are in cycles, and would wait for the collector
            undo.callback(vars(part).clear)

    def _scatter_state(self) -> None:
        groups = self.plan.groups_by_parameter()
        scattered = [shard.scatter(optimizer.state.get(shard.parameter)) for shard, _, optimizer in self._members]

        def move() -> None:
            with as_turret_error(f"Worker {self.group.index}"):
                for (shard, key, optimizer), own in zip(self._members, scattered, strict=True):
                    if own:  # a copy, as the chief's may be a view of the unsharded tensor
                        copy = {
                            name: copy_of(value) if torch.is_tensor(value) else value for name, value in own.items()
                        }
                        own.clear() if self.group.index else None
                        self._states[optimizer][key] = beside(shard.own, copy, groups[id(shard.parameter)])

        self.group.agree(move)

    def stepped_bytes(self) -> list[int]:
        return [shard.own.nbytes for shard in self._shards]

    def own_state(self, optimizer: Optimizer) -> Any:
        return self._states[optimizer] if optimizer in self.unfused else optimizer.state

    def gather_state(self, but: Collection[Optimizer]) -> None:
        members = self.plan.groups_by_parameter()
        for shard, key, optimizer in self._members:
            whole = optimizer not in but and shard.gather(self._states[optimizer].get(key))
            if whole and id(shard.parameter) in members and not optimizer.state.get(shard.parameter):
                optimizer.state[shard.parameter] = whole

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
        self._pieces = {}

    def average(self, reduced: Reduced, whole: bool) -> Gradients | None:
        dense, me = set(reduced.union()), self.group.index
        sums = self._model.schedule.sums()
        pieces = {self._indices[at]: piece for at, piece in sums.items() if self._indices[at] in dense}
        scale(pieces.values(), self.factor_now(reduced, whole or bool(self.plan.transforms)))
        for index, gradient in reduced.sparse.items():
            shard = self._shards[index]
            if index not in dense and gradient.is_sparse:
                pieces[index] = gradient
            elif shard.is_held:
                piece = shard.piece_of(laid_out_as(shard.like, gradient), me)
                pieces[index] = pieces[index].add_(piece) if index in dense else piece
        self._pieces, self._reached = dict(sorted(pieces.items())), sorted(dense | reduced.sparse.keys())
        self.group.clock.mark("exchange")
        return self._gather_gradients() if whole else None

    def _is_sparse(self, index: int) -> bool:
        return index in self._pieces and self._pieces[index].is_sparse

    def _gather_gradients(self) -> Gradients | None:
        """Gather the average on the chief's host; or on its device, for a user's transform under `exact`."""
        home = self.group.device if self.plan.exact and not self._all_built_in else HOST
        wholes = {}
        for index in self._reached:
            own = {"gradient": self._pieces[index]} if index in self._pieces else None
            if whole := own if self._is_sparse(index) else self._shards[index].gather(own):
                wholes[index] = whole["gradient"].to(HOST, copy=self._is_sparse(index))
        wholes = self.group.agree(lambda: self._moved({} if self.group.index else wholes, home))
        return None if self.group.index else wholes

    def _moved(self, gradients: Gradients, device: torch.device) -> Gradients:
        with as_turret_error(f"Worker {self.group.index}"):
            return {index: gradients.pop(index).to(device) for index in list(gradients)}

    def _scatter_gradients(self, wholes: Gradients) -> None:
        self._reached, self._pieces = self.group.exchange(list(wholes))[0], {}
        for index in self._reached:
            shard = self._shards[index]
            if own := shard.scatter(None if self.group.index else {"gradient": wholes.pop(index)}):
                self._pieces[index] = to_host(own["gradient"])
        self._pieces = self.group.agree(lambda: self._moved(self._pieces, self.group.device))

    @property
    def _all_built_in(self) -> bool:
        return all(isinstance(transform, BuiltIn) for transform in self.plan.transforms)

    def _norm(self, gradients: Named) -> torch.Tensor:
        """Return the norm over all workers' pieces. Under `exact`, each is only added to zeros. Collective."""
        own = {name: g for name, g in gradients.items() if not (g.is_sparse and self.group.index)}
        zeros = torch.zeros((), dtype=torch.float64, device=self.group.device)
        if not self.plan.exact:
            squares = (quick_norm(own).double().square() if own else zeros)[None]
        else:
            blocks, parts, at = block_squares(own.values()) if own else zeros, [], 0
            for shard in (self._shards[index] for index in self._reached):
                piece = gradients.get(shard.name)
                size = piece if piece is not None and piece.is_sparse else shard.like
                total, before = count_blocks(numbers(size).numel()), 0
                count = count_blocks(numbers(own[shard.name]).numel()) if shard.name in own else 0
                if count and size is shard.like:
                    before = shard.holders[self.group.index][0] // BLOCK
                middle = [blocks[at : at + count]] if count else []
                parts += [zeros.expand(before), *middle, zeros.expand(total - before - count)]
                at += count
            squares = torch.cat(parts)
        if len(squares):
            wait(self.group.collectives().start_sum(squares))
        return squares.sum().sqrt()

    def step(self, gradients: Gradients | None, seed: int | None, only_if: torch.Tensor | None = None) -> None:
        self.measured = {}
        if not self._all_built_in:
            self._scatter_gradients(gradients or {})
        elif self.plan.transforms and self._reached:
            named = {self.plan.names[index]: piece for index, piece in self._pieces.items()}
            for transform in self.plan.transforms:
                transform(named, self._norm, self.measured)  # type: ignore[call-arg]
            self._pieces = dict(zip(self._pieces, named.values(), strict=True))
        pieces = {index: piece for index, piece in self._pieces.items() if self._shards[index].is_held}
        self._pieces = {}
        if self.fused and not self._stateless.isdisjoint(self._reached):
            self.group.agree(lambda: self._make_state(pieces))
            self._stateless -= set(self._reached)
        self._model.note_change()
        self.drop_gathered_state()
        if self.fused:
            for index in [index for index, piece in pieces.items() if piece.is_sparse and index in self.fused.indices]:
                shard = self._shards[index]
                pieces[index] = shard.piece_of(laid_out_as(shard.like, pieces[index]), self.group.index)
        super().step(pieces, seed, only_if)
        self._model.share(self._blocks)

    def _make_state(self, pieces: Gradients) -> None:
        assert self.fused is not None
        with as_turret_error(f"Worker {self.group.index}"):
            self.fused.make_state(tuple(index for index in pieces if index in self.fused.indices))

    def step_unfused(self, gradients: Gradients, seed: int | None) -> Gradients:
        """Step the parameters that this worker owns, giving them their values and optimizer state for the call."""
        held = [shard for shard, key, _ in self._members if shard.is_held and key is shard.parameter]
        for shard in held:
            point(shard.parameter, shard.own)
        try:
            with ExitStack() as undo:
                for optimizer in self.unfused:
                    undo.enter_context(self._only_own(optimizer, {id(shard.parameter) for shard in held}))
                return super().step_unfused(gradients, seed)
        finally:
            for shard in held:
                if shard.parameter.data_ptr() != shard.own.data_ptr():  # `p.data = ...`
                    shard.own.copy_(shard.parameter.detach())
            for block in self._blocks:
                block.hide()

    @contextmanager
    def _only_own(self, optimizer: Optimizer, own: set[int]) -> Iterator[None]:
        members, state = [group["params"] for group in optimizer.param_groups], optimizer.state
        for group in optimizer.param_groups if self._leaves_out[optimizer] else ():
            group["params"] = [parameter for parameter in group["params"] if id(parameter) in own]
        optimizer.state = kept = self._states[optimizer]  # type: ignore[assignment]
        kept.update(loose_state(state))
        try:
            yield
        finally:
            optimizer.state = state
            state.update({key: kept.pop(key) for key in loose_state(kept)})
            for group, parameters in zip(optimizer.param_groups, members, strict=True):
                group["params"] = parameters
