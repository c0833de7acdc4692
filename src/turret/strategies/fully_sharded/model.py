"""A model whose weights are scattered among the workers, and can be gathered again on the chief's host."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

from turret.disk import scratch
from turret.distributed import heap
from turret.distributed.group import WorkerGroup
from turret.distributed.transport.collectives import wait_for_all
from turret.out_of_memory import as_turret_error
from turret.quantised import is_quantised, move
from turret.strategies.flat import CUT, FINE_CUT, Layout
from turret.strategies.fully_sharded.shards import Block, Shard, Values
from turret.strategies.fully_sharded.store import Store
from turret.strategies.fully_sharded.units import Division, divide, without_small_parts
from turret.strategies.fully_sharded.unsharding import Unsharder
from turret.strategies.fused import fusable
from turret.strategies.placement import place
from turret.strategies.plan import Plan
from turret.strategies.released import is_released, placeholder, point
from turret.strategies.weights import Address, Run
from turret.tensors import on_host

HOST = torch.device("cpu")
_MOST_PADDED = 1.05


class ShardedModel(Unsharder):
    """Until the first update, each worker also keeps the weights that it came with, so a failure loses nothing."""

    def __init__(
        self,
        group: WorkerGroup,
        model: nn.Module,
        classes: Sequence[type] | None,
        store: Store,
        plans: list[Plan],
        undo: ExitStack,
    ) -> None:
        """Scatter the chief's model, which must be unsharded and on the host. Collective."""
        divided = partial(divide, model, classes, with_layers=store.offloads)
        own = None if group.index else (tuple(divided()), [p.stride() for p in model.parameters()])
        told, strides = group.exchange(own)[0]  # type: ignore[misc]
        division = Division._make(told)
        self.blocks = group.agree(partial(_blocks, group, store, model, division, strides, plans))
        exact, towers = any(plan.exact for plan in plans), plans[0].towers if plans else 1
        super().__init__(group, store, self.blocks, exact, towers)
        self._built_in = scratch.folder_of_weights(model)
        self.folder = self._built_in or store.folder  # for gathered tensors other than the weights
        self._tables: list[Callable[[Shard], Values]] = [lambda shard: {"": shard.own}]
        self._model = model
        self.shards = sorted((shard for block in self.blocks for shard in block.shards), key=lambda s: s.index)
        self._by_index = {shard.index: shard for shard in self.shards}
        self.is_complete = False  # on the chief
        self._spare: list[torch.Tensor] | None = [shard.parameter.data for shard in self.shards]  # unsharded, on host
        self._has_changed = False
        self._scatter(self._spare)
        undo.callback(self._close)
        for shard in self.shards:
            point(shard.parameter, shard.placeholder)
        move(model, group.device)
        self.hide()
        self.note_versions()
        self.attach(dict(enumerate(model.modules())), division.modules, undo)

    def _scatter(self, wholes: list[torch.Tensor]) -> None:
        self.store.wait()
        for shard, whole in zip(self.shards, wholes, strict=True):
            if own := shard.scatter({"weights": whole}):
                shard.own.copy_(own["weights"])
        self.share(self.blocks)

    def share(self, blocks: Sequence[Block]) -> None:
        """Bring the blocks that are never released up to date on every worker. Collective."""
        for block in blocks:
            if block.lasting is not None:
                wait_for_all(self.group.collectives().start_sharing(block.lasting, block.layout.sizes))

    def note_change(self) -> None:
        had_spare, self._spare, self._has_changed = self._spare is not None, None, True
        if had_spare:
            heap.trim()

    @property
    def is_gathered(self) -> bool:  # type: ignore[override]
        return self.is_complete

    def resident(self, model: nn.Module) -> dict[str, nn.Parameter]:
        return {}

    def replicas(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """Return the parameters that are never released. While gathered, `scatter` sends all but quantised ones."""
        named = model.named_parameters()
        return {name: p for name, p in named if is_quantised(p) or not (self.is_gathered or is_released(p))}

    def held_bytes(self, model: nn.Module) -> int:
        return 2 * self.largest_unit if self.store.offloads else super().held_bytes(model) // self.group.size

    def checksums(self, model: nn.Module, names: list[str]) -> list[int]:
        if self.group.exchange(self.is_gathered)[0]:
            return super().checksums(model, names)
        by_name = {shard.name: shard for shard in self.shards}
        by_worker = self.group.gather(on_host([by_name[name].bits() for name in names]))
        return [sum(parts) for parts in zip(*by_worker, strict=True)]

    def add_table(self, values_of: Callable[[Shard], Values]) -> int:
        """Register more tensors that are spread as the weights are. All workers get the same number for them."""
        self._tables.append(values_of)
        return len(self._tables) - 1

    def stand_in(self, shard: Shard, table: int, name: str, dtype: torch.dtype) -> torch.Tensor:
        """Return a tensor with no values, which a save can write like a released parameter. Any other use raises."""
        stand_in = nn.Parameter(placeholder(shard.like.to(dtype), HOST), requires_grad=False)
        vars(stand_in)["address"] = shard.index, table, name
        point(stand_in, stand_in.detach(), guarded=True)
        return stand_in

    def address_of(self, tensor: torch.Tensor) -> Address:
        shard = self._shards.get(id(tensor))
        return (shard.index, 0, "") if shard else vars(tensor)["address"]

    def own_run(self, address: Address) -> Run | None:
        index, table, name = address
        return self._by_index[index].in_row_order(self._tables[table](self._by_index[index]).get(name))

    def gather(self) -> None:
        if self.group.exchange(self._spare is None)[0]:
            collected = []
            for shard in self.shards:
                collected.append(shard.gather({"weights": shard.own}, self._built_in))
                self._trimmer.note(shard.like.nbytes)  # glibc does not always reuse the pieces that were received
            self._spare = None if self.group.index else [each["weights"] for each in collected if each]
        if self.group.index == 0:
            self._show(self._spare or [])

    def _show(self, wholes: list[torch.Tensor]) -> None:
        for shard, whole in zip(self.shards, wholes, strict=True):
            point(shard.parameter, whole)
        self.is_complete = True
        self.note_versions()

    def note_versions(self) -> None:
        self._versions = self.stamps(shard.parameter for shard in self.shards)

    def was_written(self) -> bool:
        return self._versions != self.stamps(shard.parameter for shard in self.shards)

    def scatter(self) -> None:
        self._scatter([shard.like if self.group.index else shard.parameter.detach() for shard in self.shards])
        self.note_versions()

    def hide(self, *, for_now: bool = False) -> None:
        self.is_complete = False
        if self._has_changed and not for_now:
            self._spare = None
        for block in self.blocks:
            block.hide()

    def _lost(self, like: torch.Tensor) -> torch.Tensor:
        """Return NaN for a lost weight. The chief's keeps its memory order, on which the kernels' bits depend."""
        nan = placeholder(like, HOST)
        return nan if self.group.index else scratch.room_for(like, self._built_in).copy_(nan)

    def _close(self) -> None:
        """Make the model ordinary again. A worker without the weights gets NaN, which the chief can overwrite."""
        if not self.is_complete:
            self._show(self._spare or [self._lost(shard.like) for shard in self.shards])
            self.is_lost = self._spare is None
        move(self._model, HOST)
        self._spare, self._tables = None, []
        vars(self.schedule).clear()
        for block in self.blocks:  # they are in cycles with their shards, and would wait for the collector
            for shard in block.shards:
                vars(shard).clear()
            vars(block).clear()
        self.store.trim()


def _blocks(
    group: WorkerGroup,
    store: Store,
    model: nn.Module,
    division: Division,
    strides: list[tuple[int, ...]],
    plans: list[Plan],
) -> list[Block]:
    """Group parameters into blocks. Only fused kernels can step a piece, so any other parameter gets one owner."""
    named, trained = list(model.named_parameters()), [set(plan.names) for plan in plans]
    whole: set[str] = set()
    for plan in plans:
        fused = fusable(plan, group.device)
        whole.update(name for name, each in zip(plan.names, plan.optimizer_of, strict=True) if each not in fused)
    owners = place({name: p for name, p in named if name in whole}, group.size, "greedy").owners
    kinds = [(p.dtype, tuple(name in names for names in (*trained, whole))) for name, p in named]
    # Autocast leaves a norm's weights in float32, and they should not keep the matrices from travelling in 16 bits.
    autocasts = any(plan.autocasts for plan in plans)
    finer = [(kind, autocasts and p.dim() < 2) for kind, (_, p) in zip(kinds, named, strict=True)]
    units = without_small_parts(division.parameters, finer, [p.nbytes for _, p in named], group.size)
    by_block: dict[tuple[int | None, tuple[torch.dtype, object]], dict[int, tuple[str, nn.Parameter]]] = {}
    for index, key in enumerate(zip(units, kinds, strict=True)):
        if not is_quantised(named[index][1]):
            by_block.setdefault(key, {})[index] = named[index]
    blocks: list[Block] = []
    with as_turret_error(f"Worker {group.index}"):
        for (unit, (dtype, _)), members in by_block.items():
            like = {
                i: torch.empty_strided(p.shape, strides[i], dtype=dtype, device="meta") for i, (_, p) in members.items()
            }
            own = {index: owners[name] for index, (name, _) in members.items() if name in owners}
            layout = _layout(like, group, own, any(plan.exact for plan in plans))
            blocks.append(Block(len(blocks), unit, members, layout, not own, group, store))
    return blocks


def _layout(like: dict[int, torch.Tensor], group: WorkerGroup, owners: dict[int, int], exact: bool) -> Layout:
    """Lay out a block in equal stretches, unless parameters have owners or `exact` would need much padding."""
    uneven = Layout(like, group.device, group.size, owners)
    if owners:
        return uneven
    equal = Layout(like, group.device, group.size, equal_at=CUT if exact else FINE_CUT)
    return uneven if exact and equal.length > _MOST_PADDED * uneven.length else equal
