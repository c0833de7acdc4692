"""List the operators that towers run on a GPU, with every argument that a CUDA graph would freeze."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from turret import torch_internals
from turret.cuda_graphs import hazards
from turret.cuda_graphs.hazards import Hazard
from turret.objects.trees import tensors_in
from turret.tensors import is_dense
from turret.torch_internals import Observer, never_compiled, outside_modes
from turret.tower.lines import Line, users_line

_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = ("aten.index.", "aten.index_put", "aten._index_put_impl")
_COPIES = ("aten.clone.", "aten.detach.")  # whether autograd makes one depends on who else holds the tensor
# Their backward passes wait for the GPU. Under a dispatch mode they take another path, which rounds differently.
_PRODUCTS = ("aten.prod.", "aten.cumprod.")


class Shape(NamedTuple):
    """Describes a tensor on the GPU: its sizes, and its address if it existed before the update."""

    sizes: torch.Size
    address: int | None


class Call(NamedTuple):
    name: str
    arguments: list[Any]  # each a `Shape`, or the text of a value
    line: Line | None


class UncapturableError(RuntimeError):
    """Stops an operator that would spoil a capture."""


class Trace(Observer):
    """Records an update's operator calls and its first hazard. Enter `listening` around each tower."""

    def __init__(self, device: torch.device, *, capturing: bool, exact: bool) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.hazard: Hazard | None = None  # the first that was found
        self.memory: dict[int, torch.UntypedStorage] = {}  # from before the update; held so that no address is reused
        self._own: set[int] = set()  # the addresses of what the update has made
        # Attention keeps its seed on the host in an eager step, and on the GPU in a capture.
        self._own_on_host: dict[int, torch.UntypedStorage] = {}
        self._capturing = capturing
        self._exact = exact
        self._generator = torch.cuda.default_generators[device.index]

    def note(self, hazard: Hazard, line: Line | None = None) -> None:
        self.hazard = self.hazard or hazard._replace(line=line, advice=hazards.advice_here() or hazard.advice)

    def own(self, tree: Any) -> None:
        """Treat these tensors as made by the update, so that their addresses may differ from step to step."""
        self._own.update(each.untyped_storage().data_ptr() for each in tensors_in(tree) if is_dense(each))

    @contextmanager
    def listening(self, *, for_waits: bool) -> Iterator[None]:
        """Trace operators in this block. With `for_waits`, CUDA also reports synchronizations inside operators."""
        self._drawn = None if self._capturing else self._generator.get_state()
        with ExitStack() as stack:
            if for_waits and torch_internals.can_report_waits():
                stack.enter_context(self._hearing_waits())
            stack.callback(torch_internals.wrap_compiled_graphs(self._call_compiled))
            stack.enter_context(self)
            yield

    @contextmanager
    def _hearing_waits(self) -> Iterator[None]:
        show, thread, before = warnings.showwarning, threading.get_ident(), torch.cuda.get_sync_debug_mode()

        def hear(message: Warning | str, *rest: Any, **options: Any) -> None:
            if "synchronizing" not in str(message):
                show(message, *rest, **options)
            elif "called a" in str(message) and (threading.get_ident() == thread or torch_internals.is_in_backward()):
                self.note(hazards.waits("one of torch's functions"), users_line())

        with warnings.catch_warnings():
            warnings.filterwarnings("always", ".*synchronizing")
            warnings.showwarning = hear
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(before)

    @never_compiled
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # the subclass comes back with plain tensors
        kwargs, name = kwargs or {}, str(operator)
        arguments = list(_flattened([args, kwargs]))
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        target = kwargs.get("device")
        if not (any(tensor.is_cuda for tensor in tensors) or getattr(target, "type", "") == "cuda"):
            if torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ()):
                self.note(hazards.draws("torch's CPU generator"), users_line())
            return operator(*args, **kwargs)  # its result can reach the GPU only as another operator's argument
        if hazard := self._hazard_of(operator, name, args, tensors, target):
            self.note(hazard, users_line())
            if self._capturing:
                raise UncapturableError(hazard.what)
            return operator(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            return self._call(name, arguments, lambda: operator(*args, **kwargs))
        if any(isinstance(each, torch.Generator) for each in arguments):
            self.note(hazards.draws("a generator of its own"), users_line())
        return self._draw(name, arguments, lambda: operator(*args, **kwargs))

    @never_compiled
    def _call_compiled(self, call: Callable[..., Any], graph: Any, inputs: list[Any]) -> Any:
        """A compiled graph counts as one operator, since its kernels bypass the dispatcher."""
        return outside_modes(self._draw)(f"compiled graph {id(graph)}", inputs, lambda: call(graph, inputs))

    def _hazard_of(
        self, operator: Any, name: str, args: Any, tensors: list[torch.Tensor], target: Any
    ) -> Hazard | None:
        title = f"`{name.split('.')[1].strip('_')}`" if "." in name else f"`{name}`"
        if not hasattr(operator, "tags") or name.startswith(("c10d", "_c10d")):
            return hazards.uses(title)
        if not all(map(is_dense, tensors)):
            return hazards.uses("a sparse or nested tensor")
        on_host = [tensor for tensor in tensors if tensor.is_cpu]
        if name.startswith(("aten._to_copy", "aten.copy_")) and (on_host or getattr(target, "type", "") == "cpu"):
            return hazards.crosses("a copy")
        if name.startswith("aten.lift_fresh"):
            return hazards.crosses("torch.tensor")
        if any(tensor.dim() for tensor in on_host):
            return hazards.crosses(title)
        if name.startswith(_INDEXING):
            masks = [index for index in args[1] if index is not None and index.dtype in (torch.bool, torch.uint8)]
            is_fill = len(args) > 2 and args[2].is_cpu and len(tensors) == 3 and not any(args[3:4])
            return hazards.waits("indexing with a mask") if masks and not is_fill else None
        if name.startswith(_PRODUCTS) and self._exact and args[0].requires_grad:
            return hazards.waits(f"the backward pass of {title}")
        if not _WAITING.isdisjoint(operator.tags):
            return hazards.waits("reading a tensor's value" if "local_scalar" in name else title)
        return None

    def _draw(self, name: str, arguments: list[Any], run: Callable[[], Any]) -> Any:
        """Run a random operator. Reseeding is a hazard, since a replay draws in sequence from the tower's seed."""
        if self._drawn is None:
            return self._call(name, arguments, run)
        if not torch.equal(self._drawn, self._generator.get_state()):
            self.note(hazards.RESEEDS, users_line())
        result = self._call(name, arguments, run)
        self._drawn = self._generator.get_state()
        return result

    def _call(self, name: str, arguments: list[Any], run: Callable[[], Any]) -> Any:
        described = list(map(self._described, arguments))
        if not (name.startswith(_COPIES) and described[0].address is None):
            self.calls.append(Call(name, described, users_line()))
        result = run()
        for tensor in tensors_in(result):
            if not is_dense(tensor):
                self.note(hazards.uses("a sparse or nested tensor"), users_line())
            elif tensor.is_cpu:
                self._own_on_host[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            elif (address := tensor.untyped_storage().data_ptr()) not in self.memory:
                self._own.add(address)
        return result

    def _described(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return repr(value) if isinstance(value, int | float | complex | str | torch.dtype) else type(value).__name__
        storage = value.untyped_storage()
        if value.is_cpu:
            return Shape(value.shape, None) if storage.data_ptr() in self._own_on_host else repr(value.tolist())
        if storage.data_ptr() in self._own or not value.numel():
            return Shape(value.shape, None)
        self.memory[storage.data_ptr()] = storage
        return Shape(value.shape, value.data_ptr())

    def difference(self, earlier: "Trace") -> Hazard | None:
        """Return the first difference between this trace and an `earlier` one as a hazard, or None."""
        for before, now in zip_longest(earlier.calls, self.calls):
            if not before or not now or (before.name, len(before.arguments)) != (now.name, len(now.arguments)):
                return hazards.BRANCHES._replace(line=(now and now.line) or (before and before.line))
            for old, new in zip(before.arguments, now.arguments, strict=True):
                if old == new:
                    continue
                if isinstance(old, Shape) and isinstance(new, Shape):
                    shapes = hazards.varies("a tensor's shape", tuple(old.sizes), tuple(new.sizes))
                    return (hazards.MOVES if old.sizes == new.sizes else shapes)._replace(line=now.line)
                what = "a Python number" if now.name.startswith(("aten.", "compiled")) else now.name
                return hazards.varies(what, old, new)._replace(line=now.line)
        return None


def _flattened(values: Any) -> Iterator[Any]:
    for value in values.values() if isinstance(values, dict) else values:
        if isinstance(value, list | tuple | dict):
            yield from _flattened(value)
        else:
            yield value
