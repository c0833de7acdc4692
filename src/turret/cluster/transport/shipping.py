"""Pickle a job for other workers, keeping what torch's own pickling refuses or drops."""

import io
import pickle
import sys
from collections.abc import Collection, Sequence
from types import CellType
from typing import IO, Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from turret.cluster.transport.arena import LARGE, Arena, bytes_at
from turret.errors import TurretError
from turret.torch_internals import gradient_hooks, is_compiled_in_place, storage_id


class _Storage:
    """Stands for one storage, so that tensors which share it still do after unpickling."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage


class Shipment(NamedTuple):
    """A pickle, and the memory of its large tensors and of those on a GPU, which travels apart, one by one."""

    message: bytes
    storages: Sequence[torch.Tensor] = ()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self,
        file: IO[bytes],
        device: torch.device | None = None,
        arena: Arena | None = None,
        private: Collection[int] = (),
    ) -> None:
        super().__init__(file, protocol=5)
        # In a process that multiprocessing spawned, the script has this name, under which no worker can import it.
        if getattr(script := sys.modules.get("__mp_main__"), "__name__", None) == "__mp_main__":
            cloudpickle.register_pickle_by_value(script)
        self.apart: list[torch.Tensor] = []
        self._device = device
        self._arena = arena
        self._private = private
        self._storages: dict[int, _Storage] = {}

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in (torch.Tensor, nn.Parameter) and _is_plain(value):
            return self._tensor(value)
        if kind is _Storage:
            return self._storage(value.storage)
        if kind in (np.ndarray, np.memmap):
            return self._array(value)
        if isinstance(value, torch.optim.Optimizer) and kind.__getstate__ is torch.optim.Optimizer.__getstate__:
            # torch would drop hooks and attributes. A scheduler's wrapper of `step` cannot travel.
            return object.__new__, (kind,), {k: v for k, v in vars(value).items() if k != "step"}
        if isinstance(value, nn.Module) and (parametrize.is_parametrized(value) or is_compiled_in_place(value)):
            state = {**vars(value), "_compiled_call_impl": is_compiled_in_place(value)}
            return object.__new__, (kind,), state, None, None, _set_module_state
        return super().reducer_override(value)

    def _tensor(self, tensor: torch.Tensor) -> Any:
        storage = tensor.untyped_storage()
        stand_in = self._storages.setdefault(storage_id(storage), _Storage(storage))
        view = (tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
        arguments = (stand_in, *view, isinstance(tensor, nn.Parameter), tensor.requires_grad and tensor.is_leaf)
        state = (vars(tensor), *gradient_hooks(tensor))
        if not any(state):
            return _build_tensor, arguments
        return _build_tensor, arguments, state, None, None, _set_tensor_state

    def _storage(self, storage: torch.UntypedStorage) -> Any:
        size, on_gpu = storage.nbytes(), storage.device.type == "cuda"
        if not on_gpu and storage_id(storage) not in self._private:
            place = self._place(storage.data_ptr(), size, storage)
            if place:
                return _map_storage, (*place, size)
        if self._device and self._device.type == storage.device.type and size >= (1 if on_gpu else LARGE):
            self.apart.append(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
            return _sent_apart, (len(self.apart) - 1,)
        host = storage.cpu()
        return _build_storage, (bytes_at(host.data_ptr(), size).tobytes() if size else b"", on_gpu)

    def _array(self, array: np.ndarray) -> Any:
        if array.nbytes < LARGE or array.dtype.hasobject or min(array.strides) < 0:
            return NotImplemented
        span = array.itemsize + sum((n - 1) * step for n, step in zip(array.shape, array.strides, strict=True))
        place = self._place(array.ctypes.data, span)
        return (np.ndarray, (array.shape, array.dtype, *place, array.strides)) if place else NotImplemented

    def _place(self, address: int, size: int, storage: torch.UntypedStorage | None = None) -> Any:
        if self._arena is None or size < LARGE:
            return None
        try:
            return self._arena.place(address, size, storage)
        except OSError:  # no room to share it, so it travels in the message
            return None


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and (tensor.is_cpu or tensor.is_cuda) and not special


def _build_storage(data: bytes, on_gpu: bool) -> torch.Tensor:
    tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
    if data:
        bytes_at(tensor.data_ptr(), len(data))[:] = np.frombuffer(data, np.uint8)
    return tensor.cuda() if on_gpu else tensor  # the receiver's own GPU, not the sender's


def _sent_apart(index: int) -> torch.Tensor:
    raise TurretError("This pickle is part of a Shipment, and needs its storages.")


def _map_storage(mapped: Any, offset: int, size: int) -> torch.Tensor:
    return torch.frombuffer(mapped, dtype=torch.uint8, count=size, offset=offset)


def _build_tensor(
    memory: torch.Tensor,
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    parameter: bool,
    requires_grad: bool,
) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device=memory.device)
    tensor.set_(memory.untyped_storage(), offset, shape, strides)
    return nn.Parameter(tensor, requires_grad) if parameter else tensor.requires_grad_(requires_grad)


def _set_tensor_state(tensor: torch.Tensor, state: tuple[dict[str, Any], list[Any], list[Any]]) -> None:
    attributes, before, after = state
    vars(tensor).update(attributes)
    requires_grad = tensor.requires_grad
    tensor.requires_grad_(requires_grad or bool(before or after))  # a frozen tensor takes no hooks
    for hook in before:
        tensor.register_hook(hook)
    for hook in after:
        tensor.register_post_accumulate_grad_hook(hook)
    tensor.requires_grad_(requires_grad)


def _set_module_state(module: nn.Module, state: dict[str, Any]) -> None:
    compiled = state.pop("_compiled_call_impl")
    vars(module).update(state)
    if compiled:
        module.compile()


def pack(
    value: Any,
    device: torch.device | None,
    known: Sequence[Any] = (),
    arena: Arena | None = None,
    private: Collection[int] = (),
) -> Shipment:
    """Pickle `value` for workers on devices of this kind; with no `device`, all into the message.

    Objects in `known` go by their index, for a receiver that passes its own such list to `unpack`. Large arrays
    go into `arena`, but for the storages whose `storage_id` is in `private`.
    """
    file = io.BytesIO()
    pickler = _Referring(known, file, device, arena, private) if known else _Pickler(file, device, arena, private)
    pickler.dump(value)
    return Shipment(file.getvalue(), pickler.apart)


class _Referring(_Pickler):
    def __init__(self, known: Sequence[Any], *arguments: Any) -> None:
        self._known = {id(value): index for index, value in enumerate(known)}
        super().__init__(*arguments)

    def persistent_id(self, value: Any) -> int | None:
        return self._known.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, shipment: Shipment, known: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(shipment.message))
        self._storages = shipment.storages
        self._known = known

    def persistent_load(self, index: int) -> Any:
        return self._known[index]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._storages.__getitem__ if found is _sent_apart else found


def unpack(shipment: Shipment, known: Sequence[Any] = ()) -> Any:
    return _Unpickler(shipment, known).load()


def dumps(value: Any) -> bytes:
    """One message, which `pickle.loads` reads."""
    return pack(value, None).message


class _Rehearsal(_Pickler):
    """Pickles all but the contents of arrays, and notes whether weights or GPU memory were among them."""

    live = False

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            self.live = self.live or isinstance(value, nn.Parameter) or not value.is_cpu
            return list, (), None, iter([vars(value), *gradient_hooks(value)])
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return list, ()
        if isinstance(value, io.TextIOWrapper):  # cloudpickle takes it, as a copy of its text
            self.live = True
        return super().reducer_override(value)


def check(name: str, value: Any) -> None:
    """Refuse `value`, by `name`, if it cannot be shipped."""
    try:
        _Rehearsal(io.BytesIO()).dump(value)
    except Exception as error:
        raise TurretError(
            f"`{name}` cannot be shipped to the other workers: {error}{_culprit(value)}. "
            "Create such objects (locks, open files, connections, generators) where they are used, "
            "or keep them in a callback, which stays in this process."
        ) from error


def _culprit(value: Any) -> str:
    """The path of attributes, items and variables that leads to what cannot be pickled."""
    path: list[str] = []
    seen = {id(value)}
    while len(path) < 12:
        for name, child in _children(value):
            if id(child) in seen:
                continue
            seen.add(id(child))
            try:
                _Rehearsal(io.BytesIO()).dump(child)
            except Exception:
                path.append(str(name))
                value = child
                break
        else:
            break
    return f" (at `{'.'.join(name for name in path if name != '_modules')}`)" if path else ""


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value[:100]))
    if hasattr(value, "__code__") and hasattr(value, "__globals__"):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        used = [(name, value.__globals__[name]) for name in value.__code__.co_names if name in value.__globals__]
        return [(name, cell.cell_contents) for name, cell in cells if _is_filled(cell)] + used
    return list(getattr(value, "__dict__", {}).items())


def _is_filled(cell: CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def is_self_contained(value: Any) -> bool:
    """Whether `value` holds no open handle, no weights and no GPU memory, so that a fork may use it."""
    rehearsal = _Rehearsal(io.BytesIO())
    try:
        rehearsal.dump(value)
    except Exception:
        return False
    return not rehearsal.live
