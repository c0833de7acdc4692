"""Pickle a job for other workers, keeping what torch's own pickling refuses or drops."""

import importlib
import io
import linecache
import marshal
import os
import pickle
import sys
import warnings
import weakref
from collections.abc import Collection, Sequence
from operator import attrgetter
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from turret.distributed.transport.shared_pool import LARGE, SharedPool, bytes_at
from turret.errors import TurretError
from turret.objects.fields import is_library, names_in
from turret.torch_internals import gradient_hooks, is_compiled_in_place, make_subclass, operator_path, storage_id
from turret.wrapped import is_wrapper

_APART = 1 << 16  # bytes from which a tensor travels apart from the pickle

# By an object's id: the attributes that it had before it opened a handle. One that it lacked has an empty tuple.
_unopened: dict[int, dict[str, tuple[Any, ...]]] = {}


def ship_with(owner: Any, name: str, *value: Any) -> None:
    """Ship `owner` with this attribute in place of its own; with no value, without it."""
    if id(owner) not in _unopened:
        weakref.finalize(owner, _unopened.pop, id(owner))
    _unopened.setdefault(id(owner), {}).setdefault(name, value)


def replaced_attributes(owner: Any) -> dict[str, tuple[Any, ...]]:
    """Return the replacements that `ship_with` has recorded. Clear the result to ship `owner` as it is."""
    return _unopened.get(id(owner), {})


class _Storage:
    """Stands for one storage, so that tensors which share it still do after unpickling."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage


class _ScriptGlobals(dict[str, Any]):
    """The script's globals. They unpickle as those of a new `__main__`, where the compiler looks for them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_script, (dict(self),)


def _new_script(names: dict[str, Any]) -> dict[str, Any]:
    sys.modules["__main__"] = script = ModuleType("__main__")
    vars(script).update(names)
    return vars(script)


class _GlobalsOf(NamedTuple):
    """A module's globals. They unpickle as those of the receiver's own import of that module."""

    module: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _globals_of, (self.module,)


def _globals_of(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


class Serialized(NamedTuple):
    """A pickle, and the memory of its large tensors and of those on a GPU, which travels apart, one by one.

    The `storages` are the tensors' own memory, not copies. Each arrives on the kind of device that it left.
    """

    message: bytes
    storages: Sequence[torch.Tensor] = ()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    closes_handles = True
    by_value: Collection[int] = ()  # functions whose name would lead a worker to the one that they have replaced

    def __init__(
        self,
        file: IO[bytes],
        device: torch.device | None = None,
        shared_pool: SharedPool | None = None,
        private: Collection[int] = (),
    ) -> None:
        super().__init__(file, protocol=5)
        # In a process that multiprocessing spawned, the script has this name, under which no worker can import it.
        if getattr(script := sys.modules.get("__mp_main__"), "__name__", None) == "__mp_main__":
            cloudpickle.register_pickle_by_value(script)
        self.apart: list[torch.Tensor] = []
        self._device = device
        self._shared_pool = shared_pool
        self._private = private
        self._storages: dict[int, _Storage] = {}

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if (kind in (torch.Tensor, nn.Parameter) or _would_lose_its_class(value)) and _is_plain(value):
            return self._tensor(value)
        if kind is CodeType:  # cloudpickle would drop the file's name. A notebook's cell has no file, only lines.
            name = value.co_filename
            return _load_code, (marshal.dumps(value), None if os.path.isfile(name) else linecache.getlines(name))
        if kind is FunctionType:
            return self._function(value)
        if kind is _Storage:
            return self._storage(value.storage)
        if kind in (np.ndarray, np.memmap):
            return self._array(value)
        if _unopened.get(id(value)) and self.closes_handles:
            return _as_unopened(value)
        if path := operator_path(value):
            return attrgetter(path), (torch,)
        if isinstance(value, ModuleType) and kind is not ModuleType and (name := _imported_as(value)):
            return importlib.import_module, (name,)  # cloudpickle takes any along that shares a name with an attribute
        if isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            return _scripted(value)
        if isinstance(value, torch.optim.Optimizer) and kind.__getstate__ is torch.optim.Optimizer.__getstate__:
            # torch would drop hooks and attributes. A scheduler's wrapper of `step` cannot travel.
            state = {k: v for k, v in vars(value).items() if k != "step"}
            return object.__new__, (kind,), state, None, None, _set_optimizer_state
        if isinstance(value, nn.Module) and (parametrize.is_parametrized(value) or is_compiled_in_place(value)):
            state = {**vars(value), "_compiled_call_impl": is_compiled_in_place(value)}
            return object.__new__, (kind,), state, None, None, _set_module_state
        return super().reducer_override(value)

    def _function(self, function: FunctionType) -> Any:
        """Reduce a function. One pickled by value takes copies of its globals, unless its module has to keep them."""
        reduced = (
            self._dynamic_function_reduce(function)
            if id(function) in self.by_value
            else super().reducer_override(function)
        )
        namespace = function.__globals__
        home = namespace.get("__name__", "__main__")
        if reduced is NotImplemented or home in ("__main__", "__mp_main__") or not namespace.get("__spec__"):
            return reduced
        make, (code, _, *arguments), (state, slots), *rest = reduced
        if vars(sys.modules.get(home, self)) is not namespace or not (is_library(home) or self._has_handles(function)):
            return reduced
        return make, (code, _GlobalsOf(home), *arguments), (state, slots | {"__globals__": {}}), *rest

    def _has_handles(self, function: FunctionType) -> bool:
        """Whether `function` uses a global that cannot be pickled, such as a lock or a context variable."""
        try:
            _Trial(io.BytesIO()).dump([function.__globals__.get(name) for name in names_in(function.__code__)])
        except Exception:
            return True
        return False

    def _tensor(self, tensor: torch.Tensor) -> Any:
        storage = tensor.untyped_storage()
        stand_in = self._storages.setdefault(storage_id(storage), _Storage(storage))
        view = (tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
        arguments = (stand_in, *view, type(tensor), tensor.requires_grad and tensor.is_leaf)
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
        if self._device and size >= (1 if on_gpu and self._device.type == "cuda" else _APART):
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
        if self._shared_pool is None or size < LARGE:
            return None
        try:
            return self._shared_pool.place(address, size, storage)
        except OSError:  # no room to share it, so it travels as a copy
            return None


class _Trial(Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_taken_on_trust = type(value) is FunctionType or issubclass(type(value), torch.Tensor | np.ndarray | type)
        return (list, ()) if is_taken_on_trust and value is not list else super().reducer_override(value)


def _load_code(marshalled: bytes, lines: list[str] | None) -> CodeType:
    code = marshal.loads(marshalled)
    if lines:
        linecache.cache[code.co_filename] = (sum(map(len, lines)), None, lines, code.co_filename)
    return code


def _imported_as(module: ModuleType) -> str | None:
    return next((name for name, each in list(sys.modules.items()) if each is module), None)


def _as_unopened(value: Any) -> Any:
    twin, before = object.__new__(type(value)), _unopened[id(value)]
    vars(twin).update({name: each for name, each in vars(value).items() if name not in before})
    vars(twin).update({name: each[0] for name, each in before.items() if each})
    return twin.__reduce_ex__(5)


def _scripted(value: Any) -> Any:
    """Reduce a TorchScript object. Its tensors are pickled separately, so that an optimizer still shares them."""
    modules = dict(value.named_modules()) if isinstance(value, nn.Module) else {}
    tensors = {
        name: dict((*each.named_parameters(recurse=False), *each.named_buffers(recurse=False)))
        for name, each in modules.items()
    }
    return _load_scripted, (value.save_to_buffer(), tensors)


def _load_scripted(code: bytes, tensors: dict[str, dict[str, torch.Tensor]]) -> Any:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        loaded = torch.jit.load(io.BytesIO(code), map_location=_device_of(tensors))
    for name, module in loaded.named_modules():
        for attribute, tensor in tensors.get(name, {}).items():
            setattr(module, attribute, tensor)
    return loaded


def _device_of(tensors: dict[str, dict[str, torch.Tensor]]) -> torch.device | None:
    return next((tensor.device for own in tensors.values() for tensor in own.values()), None)


def _set_optimizer_state(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    if {"defaults", "state", "param_groups"} <= state.keys():
        optimizer.__setstate__(state)
    else:  # a wrapper that has not called `Optimizer.__init__`
        vars(optimizer).update(state)


def _would_lose_its_class(value: Any) -> bool:
    """Whether this is of a subclass of `Parameter` that torch would pickle as a plain one, as bitsandbytes' are."""
    kind = type(value)
    if not issubclass(kind, nn.Parameter) or kind.__reduce_ex__ is not nn.Parameter.__reduce_ex__:
        return False
    return not (is_wrapper(value) or hasattr(kind, "is_plain_parameter"))


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and (tensor.is_cpu or tensor.is_cuda) and not special


def _build_storage(data: bytes, on_gpu: bool) -> torch.Tensor:
    tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
    if data:
        bytes_at(tensor.data_ptr(), len(data))[:] = np.frombuffer(data, np.uint8)
    return tensor.cuda() if on_gpu else tensor  # the receiver's own GPU, not the sender's


def _sent_apart(index: int) -> torch.Tensor:
    raise TurretError("This pickle is part of a `Serialized`, and needs its storages.")


def _map_storage(mapped: Any, offset: int, size: int) -> torch.Tensor:
    return torch.frombuffer(mapped, dtype=torch.uint8, count=size, offset=offset)


def _build_tensor(
    memory: torch.Tensor,
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    kind: type,
    requires_grad: bool,
) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device=memory.device)
    tensor.set_(memory.untyped_storage(), offset, shape, strides)
    return tensor.requires_grad_(requires_grad) if kind is torch.Tensor else make_subclass(kind, tensor, requires_grad)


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
    shared_pool: SharedPool | None = None,
    private: Collection[int] = (),
    *,
    is_job: bool = False,
    by_value: Collection[int] = (),
) -> Serialized:
    """Pickle `value` for workers on devices of this kind; with no `device`, all into the message.

    Objects in `known` go by their index, for a receiver that passes its own such list to `unpack`. Large arrays
    go into the `shared_pool`, but for the storages whose `storage_id` is in `private`. A job brings the receiver its
    script.
    """
    file = io.BytesIO()
    pickler = (
        _Referring(known, file, device, shared_pool, private) if known else Pickler(file, device, shared_pool, private)
    )
    pickler.by_value = by_value
    if is_job:
        pickler.globals_ref[id(vars(sys.modules["__main__"]))] = _ScriptGlobals()
    pickler.dump(value)
    return Serialized(file.getvalue(), pickler.apart)


class _Referring(Pickler):
    def __init__(self, known: Sequence[Any], *arguments: Any) -> None:
        self._known = {id(value): index for index, value in enumerate(known)}
        super().__init__(*arguments)

    def persistent_id(self, value: Any) -> int | None:
        return self._known.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, serialized: Serialized, known: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(serialized.message))
        self._storages = serialized.storages
        self._known = known

    def persistent_load(self, index: int) -> Any:
        return self._known[index]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._storages.__getitem__ if found is _sent_apart else found


def unpack(serialized: Serialized, known: Sequence[Any] = ()) -> Any:
    return _Unpickler(serialized, known).load()


def dumps(value: Any) -> bytes:
    """Pickle `value` into a single message, which `pickle.loads` can read."""
    return pack(value, None).message
