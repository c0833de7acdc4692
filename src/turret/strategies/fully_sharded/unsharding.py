"""Unshard a unit's weights while they are in use, and prefetch the next ones meanwhile.

Nothing here frees memory by force. A view of a weight that outlives its unit's turn stays valid, and only costs room.
"""

import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import nn

from turret import torch_internals
from turret.disk import scratch
from turret.distributed import devices, heap
from turret.distributed.group import WorkerGroup
from turret.distributed.transport.tree import Tally
from turret.errors import TurretError
from turret.objects.trees import map_tensors
from turret.strategies.fully_sharded import saved
from turret.strategies.fully_sharded.casts import Uses, as_cast_of, autocast_dtype
from turret.strategies.fully_sharded.schedule import CollectiveSchedule, Fetch
from turret.strategies.fully_sharded.shards import Block, Shard
from turret.strategies.fully_sharded.store import Store
from turret.strategies.fully_sharded.units import ROOT
from turret.strategies.released import Guarded, is_released, keepers, noticing_reads
from turret.strategies.weights import Weights
from turret.tensors import same_bits
from turret.torch_internals import as_plain_tensors

_WORTH_TRIMMING = 128 << 20  # bytes of trained weights
_COMPARED_RUNS = 2  # on a CPU, the first runs compare the weights, since NumPy writes to them unnoticed


def _compilable(call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Give the compiler a frame to compile, since it skips the frames of torch's own modules."""
    return call(*args, **kwargs)


@cache
def _compilable_for(kind: str) -> Callable[..., Any]:
    """Return a copy of `_compilable` for one kind of unit, since the compiler keeps few variants of a function."""
    return FunctionType(_compilable.__code__.replace(co_name=f"unit_{zlib.crc32(kind.encode())}"), globals())


class _Forecast:
    """Predicts the order in which units will be needed, from their order last time."""

    def __init__(self, expected: list[int]) -> None:
        self.seen: list[int] = []
        self._expected, self._at = expected, 0

    def after(self, unit: int) -> Iterator[int]:
        """Note that `unit` is needed now, and return the units that are expected to follow."""
        self.seen.append(unit)
        with suppress(ValueError):
            self._at = self._expected.index(unit, self._at) + 1
        return (self._expected[at] for at in range(self._at, len(self._expected)))

    def next_two(self) -> list[int]:
        return self._expected[self._at : self._at + 2]


class Unsharder(Weights):
    def __init__(self, group: WorkerGroup, store: Store, blocks: list[Block], exact: bool, towers: int) -> None:
        super().__init__(group)
        self.store, self._exact = store, exact
        # Otherwise the worker does the copying itself.
        self._prefetches = store.is_off_device or not group.collectives().are_immediate
        self._units: dict[int, list[Block]] = {}
        for block in blocks:
            if block.unit is not None:
                self._units.setdefault(block.unit, []).append(block)
        self._shards = {id(s.parameter): s for block in blocks if block.unit is not None for s in block.shards}
        self._bytes = {unit: sum(block.layout.nbytes for block in own) for unit, own in self._units.items()}
        self.largest_unit = max(self._bytes.values(), default=0)
        # Beside a large root, whose gradient needs its own room, one more unit's may be under way.
        largest_inner = max((size for unit, size in self._bytes.items() if unit != ROOT), default=0)
        self.schedule = CollectiveSchedule(
            group, store, blocks, exact, towers, room=min(2 * self.largest_unit, 3 * largest_inner)
        )
        self._saved = saved.SavedWeights(self._shards, self._flat)
        self._here: dict[int, dict[int, Fetch]] = {}  # by unit and block: fetched, or on its way
        self._shown: dict[int, bool] = {}  # the units whose parameters point at what is here: whether under autocast
        self._open = Counter[int]()  # how many calls are using each unit
        self._orders: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()  # by user
        self._uses_by_user: weakref.WeakKeyDictionary[Any, Uses] = weakref.WeakKeyDictionary()
        self._forecast: _Forecast | None = None  # while computing
        self._uses = Uses(may_cast=False)  # of the latest user
        self._may_cast = True  # whether weights may travel in 16 bits. Only training can make up for a NaN from that.
        self._compiled: set[int] = set()  # the units that have a compiled module
        self._is_writing = False
        self._keeps_all, self._may_keep_all = False, True  # within `unsharded`
        self._runs = 0
        # glibc seldom reuses a freed gradient's memory for the next, so the heap would grow by half of the model.
        trained = sum(shard.like.nbytes for shard in self._shards.values() if shard.parameter.requires_grad)
        self._trims, self._trimmer = trained >= _WORTH_TRIMMING and group.device.type == "cpu", heap.Trimmer()

    def attach(self, modules: dict[int, nn.Module], units: dict[int, int], undo: ExitStack) -> None:
        """Intercept calls of these modules, and any other use of a weight. Both dicts are keyed by module position."""
        self._compiled = {unit for at, unit in units.items() if torch_internals.has_compiled_parts(modules[at])}
        for at, unit in units.items():
            frame = _compilable_for(ascii([type(modules[at]), *(p.shape for p in modules[at].parameters())]))
            undo.callback(torch_internals.wrap_call(modules[at], partial(self._wrapped, unit, frame)))
        for key in self._shards:
            keepers[key] = self
            undo.callback(keepers.pop, key)
        undo.callback(torch_internals.wrap_saved_tensor_hooks(self._saved.around))
        undo.enter_context(torch_internals.noticing_aliases(torch_internals.note_use_of_data, assignments=True))
        undo.enter_context(noticing_reads([(s.placeholder, partial(self._on_read, s)) for s in self._shards.values()]))

    def _on_read(self, shard: Shard) -> None:
        """Handle a read of a weight that is not here. It comes too late to fetch that, as it may be of any view."""
        if shard.block.unit not in self._shown:
            raise TurretError(
                f"`{shard.name}` is sharded among the workers, and was read in a way that cannot fetch it, as by "
                "torch.tensor(weight), torch.as_tensor(weight, dtype), TorchScript or C++. Pass weight.view_as(weight) "
                "there instead. In a callback, use it inside `with trainer.whole_model():`."
            )
        self.has_misread = True

    def _wrapped(self, unit: int, frame: Callable[..., Any], call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if self._forecast is None:
                return call(*args, **kwargs)
            self._enter(unit, torch_internals.is_compiler_on())
            try:
                return frame(call, args, kwargs)
            finally:
                self._leave(unit)

        return torch_internals.never_compiled(wrapped, calls_too=False)

    def call_with(self, weights: list[torch.Tensor], function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        shards = [self._shards[id(weight)] for weight in weights]
        if self._forecast is None:
            raise TurretError(
                f"`{shards[0].name}` is sharded among the workers, so its values are not here. In a callback, use it "
                "inside `with trainer.whole_model():`."
            )
        with ExitStack() as stack:
            for unit in dict.fromkeys(shard.block.unit for shard in shards):
                assert unit is not None
                self._enter(unit)
                stack.callback(self._leave, unit)
            if dtype := autocast_dtype(function, kwargs, self.group.device):
                args, kwargs = map_tensors(partial(self._cast, dtype), (args, kwargs))
            else:
                for shard in shards:
                    self._keep_own_dtype(shard.block)
            if any(map(is_released, weights)):
                stack.enter_context(as_plain_tensors())
            return function(*args, **kwargs)

    def _cast(self, dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
        """Make the cast that autocast is about to make of a guarded weight, unless that has travelled in `dtype`."""
        if not is_released(tensor) or tensor.dtype is not torch.float32:
            return tensor
        self._uses.note_cast(shard := self._shards[id(tensor)], dtype)
        return as_cast_of(tensor, self._values(shard, dtype))

    @torch_internals.outside_modes
    def _values(self, shard: Shard, dtype: torch.dtype) -> torch.Tensor:
        values = self._fetched(shard.block, dtype).as_strided(*shard.place)
        if values.dtype is not dtype:
            saved.mark(values := values.to(dtype), shard.block, shard)
        return values

    @contextmanager
    def computing(self, user: object, *, trains: bool = False) -> Iterator[None]:
        torch_internals.hide_from_compiler(Guarded)
        self.has_misread = False
        units = sorted(self._units.keys() - {ROOT})
        self._forecast = _Forecast(self._orders.get(user, units + units[-2::-1]))
        self._uses = self._uses_by_user.setdefault(user, Uses(may_cast=trains and self._may_cast))
        try:
            yield
        finally:
            self._orders[user] = self._forecast.seen or self._orders.get(user, [])
            self._forecast, self._open = None, Counter()
            self._release(list(self._here))
            self._runs += 1

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        sharers = self.group.size if self.group.device.type == "cpu" else 1
        fits = 2 * sharers * sum(self._bytes.values()) <= devices.free_memory(self.group.device)
        self._keeps_all = all(self.group.exchange(fits and self._may_keep_all))
        try:
            yield
        finally:
            self._keeps_all = False

    def stop_unsharding(self) -> bool:
        kept_all, self._keeps_all = self._keeps_all, False
        self._may_keep_all &= not kept_all
        return kept_all

    def stop_casting(self) -> bool:
        if not (self._may_cast and self.schedule.has_cast):
            return False
        self._may_cast = False
        self._uses_by_user.clear()
        return True

    @contextmanager
    def in_tower(self) -> Iterator[None]:
        with torch.autograd.graph.saved_tensors_hooks(self._saved.pack, self._saved.unpack):
            yield

    def begin_forward(self) -> None:
        if ROOT in self._units:
            self._enter(ROOT)

    def exchange(self, message: Any, tally: Tally | None = None) -> list[Any]:
        return self.schedule.exchange(message, tally)

    def end_computing(self) -> None:
        self.exchange(None)

    @contextmanager
    def writing(self) -> Iterator[None]:
        self._is_writing = True
        try:
            with self.computing(Unsharder):
                yield
        finally:
            self._is_writing = False
        self.exchange(None)

    def own_part(self, tensor: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        shard = self._shards.get(id(tensor))
        if shard is None and (block := saved.block_under(tensor)):
            place = tensor.shape, tensor.stride(), tensor.storage_offset()
            shard = next((each for each in block.shards if each.place == place), None)
            if shard is None:
                raise TurretError("under FullySharded, it must give whole parameters, not parts of them")
        if shard is None:
            return tensor, value.detach()
        whole = value.detach().to(shard.own).expand(shard.place.shape)
        return shard.own, shard.piece_of(whole, self.group.index).clone() if shard.is_held else shard.own

    def write(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], only_if: torch.Tensor | None) -> None:
        if not self.store.is_off_device:
            super().write(pairs, only_if)
            return
        for piece, value in pairs:
            with self.store.changing() as fetch:
                super().write([(fetch(piece), value.to(self.group.device))], only_if)

    def stamps(self, parameters: Iterable[torch.Tensor]) -> list[int]:
        with as_plain_tensors():
            return list(map(torch_internals.version, parameters))

    @torch_internals.outside_modes
    def _enter(self, unit: int, is_compiled: bool = False) -> None:
        self._need(unit)
        self._open[unit] += 1
        if unit in self._shown:
            return
        autocasts = torch.is_autocast_enabled(self.group.device.type) and unit != ROOT
        if not autocasts or is_compiled or unit in self._compiled:  # a guarded weight would break the compiler's graph
            for block in self._units[unit]:
                self._keep_own_dtype(block)
        self._shown[unit] = autocasts and torch.is_grad_enabled()
        for block in self._units[unit]:
            self._show_block(block)

    def _show_block(self, block: Block) -> None:
        """Point a block's parameters at the fetched values.

        They stay guarded while their uses are to be noted. Frozen ones do so that `saved` knows their casts.
        """
        assert block.unit is not None
        flat = self._here[block.unit][block.number].result()
        if flat.dtype is block.layout.dtype:
            block.show(flat, guarding_all=self._uses.are_all_casts(block), guarding_frozen=self._shown[block.unit])

    @torch_internals.outside_modes
    def _keep_own_dtype(self, block: Block) -> None:
        """Have a block of a fetched unit in its own dtype: now, and whenever it is fetched again."""
        assert block.unit is not None
        if not self._uses.are_all_casts(block):
            return
        self._uses.note_other_use(block)
        if (fetch := self._here[block.unit][block.number]).flat.dtype is not block.layout.dtype:
            fetch.result()
            self._fetch([block])
        if block.unit in self._shown:
            self._show_block(block)

    @torch_internals.never_compiled
    def _leave(self, unit: int) -> None:
        self._open[unit] -= 1

    def _flat(self, block: Block, dtype: torch.dtype) -> torch.Tensor:
        if self._forecast is None:
            raise TurretError("Under FullySharded, a backward pass through a tower's result has to run in that tower.")
        assert block.unit is not None
        self._need(block.unit)
        return self._fetched(block, dtype)

    def _fetched(self, block: Block, dtype: torch.dtype) -> torch.Tensor:
        """Return the block's fetched flat tensor, in `dtype` or else in the block's own dtype."""
        assert block.unit is not None
        fetches = self._here[block.unit]
        if dtype is block.layout.dtype or fetches[block.number].flat.dtype not in (dtype, block.layout.dtype):
            self._keep_own_dtype(block)
        return fetches[block.number].result()

    def _need(self, unit: int) -> None:
        """Start fetching this unit and the next, and further ones up to twice the size of the largest unit."""
        forecast = self._forecast
        assert forecast is not None
        if self._keeps_all:
            if unit not in self._here:
                self._fetch([block for each, own in self._units.items() if each not in self._here for block in own])
            return
        if unit in self._here and (unit == ROOT or forecast.seen[-1:] == [unit]):
            return
        coming = forecast.after(unit)
        held = 1 if self.store.folder and not self._prefetches else 2  # a CPU's next unit waits in the cache of files
        wanted = dict.fromkeys((unit, next(coming, unit)) if held == 2 else (unit,))
        is_urgent = not wanted.keys() <= self._here.keys() if self._prefetches else unit not in self._here
        wanted |= dict.fromkeys(each for each in self._here if self._open[each] or each == ROOT)
        room = held * self.largest_unit - sum(self._bytes[each] for each in wanted)
        for each in coming:
            if (room := room - self._bytes[each] * (each not in wanted)) < 0:
                break
            wanted[each] = None
        self._release([each for each in self._here if each not in wanted])
        if not is_urgent:  # small units are fetched many at a time
            return
        self._fetch([block for each in wanted if each not in self._here for block in self._units[each]])
        for each in forecast.next_two() if self.store.folder else ():
            for block in () if each in self._here else self._units[each]:
                scratch.read_ahead(block.own)

    def _fetch(self, blocks: list[Block]) -> None:
        if self._trims and torch_internals.is_in_backward():
            self._trimmer.note(sum(block.layout.nbytes for block in blocks))
        fetches = self.schedule.request([(block, self._uses.travel_dtype(block)) for block in blocks])
        for block, fetch in zip(blocks, fetches, strict=True):
            assert block.unit is not None
            saved.mark(fetch.flat, block)
            self._here.setdefault(block.unit, {})[block.number] = fetch

    def make_room(self, unit: int | None) -> None:
        """Release a unit after its backward pass, before its gradients are copied. A small unit may stay."""
        assert self._forecast is not None
        is_idle = unit in self._here and not self._open[unit] and unit not in self._forecast.next_two()
        if unit is not None and is_idle and 2 * self._bytes[unit] > self.largest_unit:
            self._release([unit])

    def _release(self, units: list[int]) -> None:
        for unit in units:
            fetches, was_shown = self._here.pop(unit), self._shown.pop(unit, None) is not None
            for block in self._units[unit]:
                flat = fetches[block.number].result()
                if was_shown and flat.dtype is block.layout.dtype:  # otherwise its parameters have stayed hidden
                    with as_plain_tensors():
                        for shard in block.shards:
                            self._look_for_write(shard, flat)
                    block.hide()
        if units and not self._exact:  # autocast would cache every weight. Under `exact`, its cache is off.
            torch.clear_autocast_cache()

    def _look_for_write(self, shard: Shard, flat: torch.Tensor) -> None:
        """Within `writing`, copy the parameter to its shard. Otherwise make any write to it show in `stamps`."""
        parameter, me = shard.parameter, self.group.index
        if self._is_writing:
            if shard.is_held:
                shard.own.copy_(shard.piece_of(parameter.detach(), me))
            return
        written = parameter.numel() and parameter.data_ptr() != flat.data_ptr() + shard.place.start * flat.itemsize
        if not written and self._runs < _COMPARED_RUNS and flat.is_cpu and shard.is_held:
            written = not same_bits(shard.own, shard.piece_of(parameter.detach(), me))
        if written:
            torch.autograd.graph.increment_version(parameter)
