"""Every use of a private part of torch, each with its reason. Check a new release of torch against this file."""

import inspect
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import wraps
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import _engine_run_backward
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.checkpoint import _recomputation_hook
from torch.utils.data._utils import signal_handling

Function = TypeVar("Function", bound=Callable[..., Any])

# Base classes that torch does not export.
BatchNorm = _BatchNorm
InstanceNorm = _InstanceNorm
DispatchMode = TorchDispatchMode

# One kernel for a list of tensors, and the optimizers' kernels, which can step pieces and skip on the device.
foreach_add_, foreach_copy_, foreach_mul_ = torch._foreach_add_, torch._foreach_copy_, torch._foreach_mul_
foreach_lerp_, foreach_norm = torch._foreach_lerp_, torch._foreach_norm
fused_adam_, fused_adamw_, fused_sgd_ = torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_

# These make a tensor of a given class without calling that class's code.
make_subclass, make_wrapper_subclass = torch.Tensor._make_subclass, torch.Tensor._make_wrapper_subclass

# The levels that `torch.compile` and `checkpoint_wrapper` add to the names of a module's parts.
WRAPPER_LEVELS = ("_orig_mod", "_checkpoint_wrapped_module")

# These rebuild a quantized tensor from its exact integers.
make_per_tensor_quantized = torch._make_per_tensor_quantized_tensor
make_per_channel_quantized = torch._make_per_channel_quantized_tensor

# The public versions of these spend seconds importing the compiler.
disable_compiler, set_deterministic = torch._disable_dynamo, torch._C._set_deterministic_algorithms

# TorchScript rewrites a function after its first calls, which changes its bits. The switch belongs to the thread.
is_jit_optimizing, set_jit_optimizing = torch._C._get_graph_executor_optimize, torch._C._set_graph_executor_optimize

# By backend and operation. The public properties differ between releases.
get_fp32_precision, set_fp32_precision = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter


def backward(loss: torch.Tensor, seed: torch.Tensor) -> None:
    """Run `loss.backward(seed)` without its argument checks, whose cost shows with a tiny model."""
    _engine_run_backward((loss,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True)


def version(tensor: torch.Tensor) -> int:
    """Return how often the tensor has been written in place, other than through `.data`."""
    return tensor._version


def write_stamp(tensor: torch.Tensor) -> int:
    """Return a number that changes with a dense tensor's `version`, and with `tensor.data = ...`."""
    return tensor._version + tensor.data_ptr()


def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def owns_its_memory(tensor: torch.Tensor) -> bool:
    """Whether no other tensor can see this one's memory. The storage's Python object counts as a user too."""
    return not tensor.storage_offset() and torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2


def has_other_users(tensor: torch.Tensor) -> bool:
    """Whether any tensor but this one and its base can see its memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2 + is_view(tensor)


def data_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor.data`, bypassing any patch of that property. The result counts its writes from 0."""
    return torch._C.TensorBase.data.__get__(tensor)  # type: ignore[attr-defined]


def set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    torch._C.TensorBase.data.__set__(tensor, data)  # type: ignore[attr-defined]


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def swap_memory(storage: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    """Point every tensor of `storage` at the other's memory. torch 2.11 cannot, and then nothing happens."""
    if hasattr(storage, "_swap_data_ptr_"):
        storage._swap_data_ptr_(other)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the stored indices and values. The public methods need them coalesced, which means waiting for a GPU."""
    return tensor._indices(), tensor._values()


def gradient_hooks(tensor: torch.Tensor) -> tuple[list[Any], list[Any]]:
    """Return the hooks that run before and after a leaf's gradient is accumulated. Pickling drops them."""
    before, after = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if tensor.is_leaf else (None, None)
    return list((before or {}).values()), list((after or {}).values())


class _ScriptedSlots(MutableMapping[str, Any]):
    """A complete mapping over a scripted module's buffers, whose C++ container has only some of a dict's methods."""

    def __init__(self, slots: Any) -> None:
        self._slots = slots

    def __getitem__(self, name: str) -> Any:
        if name not in self._slots:
            raise KeyError(name)
        return self._slots[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._slots[name] = value

    def __delitem__(self, name: str) -> None:
        raise TypeError("a scripted module keeps its buffers")

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots.keys())

    def __len__(self) -> int:
        return len(self._slots)


def load_state_dict(model: nn.Module, state: dict[str, Any]) -> Any:
    """Do `model.load_state_dict(state, strict=False)` in linear time. torch's searches all keys anew for each child."""
    if getattr(model.load_state_dict, "__func__", None) is not nn.Module.load_state_dict:
        return model.load_state_dict(state, strict=False)
    keys, errors, metadata = nn.modules.module._IncompatibleKeys([], []), list[str](), getattr(state, "_metadata", {})

    def load(module: nn.Module, own: dict[str, Any], prefix: str) -> None:
        module._load_from_state_dict(own, prefix, metadata.get(prefix[:-1], {}), True, *keys, errors)
        by_child: dict[str, dict[str, Any]] = {}
        for name, value in own.items():  # only now, since a hook may have renamed some
            child, dot, _ = name[len(prefix) :].partition(".")
            if dot and name.startswith(prefix):
                by_child.setdefault(child, {})[name] = value
        for child, inner in module._modules.items():
            if inner is not None:
                load(inner, by_child.get(child, {}), f"{prefix}{child}.")
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, keys)

    load(model, dict(state), "")
    if errors:
        raise RuntimeError(" ".join([f"Could not load the state_dict of {type(model).__name__}:", *errors]))
    return keys


def buffer_slots(module: nn.Module) -> MutableMapping[str, torch.Tensor | None]:
    """A module's own buffers, to read or to set. `named_buffers` leaves out those that are None or tied."""
    return module._buffers if isinstance(module._buffers, dict) else _ScriptedSlots(module._buffers)


def own_tensors(module: nn.Module) -> list[Any]:
    return [*module._parameters.values(), *module._buffers.values()]


def module_parts(module: nn.Module) -> dict[str, Any]:
    """Return the module's own parameters, buffers and children, by name."""
    return dict((*module._parameters.items(), *module._buffers.items(), *module._modules.items()))


def module_layout(modules: list[nn.Module]) -> tuple[list[Any], list[int]]:
    """Return the modules' children and parameters, and each module's counts of children, parameters and buffers."""
    parts = [each for module in modules for own in (module._modules, module._parameters) for each in own.values()]
    ordinary = [each for each in parts if each is None or isinstance(each, nn.Module | nn.Parameter)]
    return ordinary, [len(own) for module in modules for own in (module._modules, module._parameters, module._buffers)]


MODULE_HOOKS = tuple(name for name in vars(nn.Module()) if name.startswith(("_forward_", "_backward_")))
_NO_FIELDS = {*vars(nn.Module()), "_compiled_call_impl", "_flat_weights", "_flat_weight_refs"}


def module_fields(module: nn.Module) -> dict[str, Any]:
    """The attributes that a module was given, and each kind of hook that it has, as a tuple of numbered hooks."""
    if isinstance(module, torch.jit.ScriptModule):
        module = vars(module).get("_actual_script_module", module)
        kinds: dict[str, Any] = getattr(vars(module).get("_concrete_type"), "get_attributes", dict)()
        names = sorted(kinds.keys() - {"training", "_is_full_backward_hook"} - module_parts(module).keys())
        return {name: value for name in names if isinstance(value := getattr(module, name), int | float | str)}
    own = vars(module)
    found = {name: value for name, value in own.items() if name not in _NO_FIELDS}
    return found | {name: tuple(own[name].items()) for name in MODULE_HOOKS if own.get(name)}


def set_module_field(module: nn.Module, name: str, *value: Any) -> None:
    """Set one of the `module_fields`, or delete it if no value is given."""
    if name in MODULE_HOOKS:
        vars(module)[name].clear()
        vars(module)[name].update(*value)
    elif isinstance(module, torch.jit.ScriptModule):
        setattr(module, name, *value)
    elif value:
        vars(module)[name] = value[0]
    else:
        vars(module).pop(name, None)


def optimizer_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Return the optimizer's attributes, except those that torch itself sets."""
    torchs = ("state", "param_groups", "defaults", "step", "_opt_called", "_zero_grad_profile_name")
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in torchs and not name.startswith(("_optimizer_", "_warned_", "_step_supports_"))
    }


def without_hooks(optimizer: Optimizer) -> dict[str, Any]:
    """Return empty versions of the optimizer's hook attributes, for a copy that should have no hooks."""
    return {name: type(hooks)() for name, hooks in vars(optimizer).items() if name.startswith("_optimizer_")}


def without_state_dict_pre_hooks(optimizer: Optimizer) -> Optimizer:
    """Return a shallow copy of the optimizer, whose `state_dict` calls no hook first."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), _optimizer_state_dict_pre_hooks={})
    return twin


def forget_jit_optimizations(module: torch.jit.ScriptModule) -> None:
    for name in module._c._method_names():
        with suppress(RuntimeError):  # it has not run yet
            module._c._get_method(name)._debug_flush_compilation_cache()


def operator_path(value: Any) -> str | None:
    """Return the path after `torch.` of a value like `torch.ops.aten`, `….aten.add` or `….add.Tensor`, else None."""
    if isinstance(value, torch._ops._OpNamespace):
        return f"ops.{value.name}"
    return f"ops.{value}" if isinstance(value, torch._ops.OpOverloadPacket | torch._ops.OpOverload) else None


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def global_module_hooks() -> list[int]:
    """The numbers of the hooks that run for every module."""
    kinds = (value for name, value in vars(nn.modules.module).items() if name.startswith("_global_"))
    return [number for hooks in kinds if isinstance(hooks, dict) for number in hooks]


def global_step_hook_count() -> int:
    return len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks)


def step_hook_count(optimizer: Optimizer) -> int:
    # A wrapper may never have called `Optimizer.__init__`.
    own = sum(len(vars(optimizer).get(f"_optimizer_step_{when}_hooks", ())) for when in ("pre", "post"))
    return own + global_step_hook_count()


@contextmanager
def step_hooks_taken_off(optimizer: Optimizer) -> Iterator[tuple[list[Callable[..., Any]], list[Callable[..., Any]]]]:
    """Remove the optimizer's step hooks within the block, and yield its pre-hooks and post-hooks."""
    before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = type(before)(), type(after)()
    try:
        yield list(before.values()), list(after.values())
    finally:
        optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = before, after


@contextmanager
def noticing_step(optimizer: Optimizer) -> Iterator[list[bool]]:
    """Yield a list that becomes non-empty between the work of `step` and its post-hooks, if it has any."""
    stepped: list[bool] = []
    hooks = vars(optimizer).get("_optimizer_step_post_hooks")
    if hooks:
        hooks[-1] = lambda *_: stepped.append(True)
        hooks.move_to_end(-1, last=False)
    try:
        yield stepped
    finally:
        if hooks:
            del hooks[-1]


def has_patched_step(optimizer: Optimizer) -> bool:
    """Whether anyone but a scheduler has put a `step` on this instance."""
    step = vars(optimizer).get("step")
    return step is not None and not (hasattr(step, "_wrapped_by_lr_sched") and getattr(step, "__name__", "") == "step")


def mark_stepped(optimizer: Optimizer) -> None:
    """Keep a scheduler from warning that `optimizer.step()` has not been called, when the fused kernels stepped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def inner_schedulers(scheduler: Any) -> list[Any]:
    """Return the schedulers inside a SequentialLR or a ChainedScheduler, or [] for any other."""
    return getattr(scheduler, "_schedulers", [])


def draws_a_set_number(sampler: torch.utils.data.RandomSampler) -> bool:
    return sampler._num_samples is not None


def unwatch_loader_processes(iterator: Any) -> None:
    """Stop torch's signal handler from reporting a dead loader process in the middle of whatever is running."""
    if getattr(iterator, "_worker_pids_set", False):
        signal_handling._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False


def end_loader_processes(iterator: Any) -> None:
    try:
        iterator._shutdown_workers()
    finally:
        for process in iterator._workers:  # one that is stuck ignores torch's SIGTERM
            process.kill()
            process.join()


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def gloo_group(
    store: dist.Store, rank: int, size: int, interface: str | None, connecting: timedelta, timeout: timedelta
) -> Any:
    """Make a Gloo group apart from the default one. The public way to pick an interface is process-wide."""
    options: Any = connecting
    if interface:
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(interface=interface)], connecting
    group = dist.ProcessGroupGloo(store, rank, size, options)
    group._set_default_timeout(timeout)
    return group


def nccl_group(store: dist.Store, rank: int, size: int, timeout: timedelta, *, blocking: bool) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    options.config.blocking = int(blocking)
    return dist.ProcessGroupNCCL(store, rank, size, options)


def all_gather(group: Any, whole: torch.Tensor, own: torch.Tensor) -> Any:
    """Start an all-gather into one tensor. A group's public method takes a list, and copies into it."""
    return group._allgather_base(whole, own)


def reduce_scatter(group: Any, own: torch.Tensor, whole: torch.Tensor) -> Any:
    return group._reduce_scatter_base(own, whole)


# Within this context manager, a subclass's `__torch_function__` is not called.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass

# The private attributes that can be read from a tensor whose values are absent.
PRIVATE_METADATA = ("_version", "_base", "_backward_hooks", "_post_accumulate_grad_hooks", "_grad")


def lazily_negated(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view that torch negates when it is read. Assigning it to a parameter's `.data` keeps that mark."""
    return torch._neg_view(tensor)


def notice_negated_reads(listener: Callable[[torch.Tensor], None]) -> Callable[[], None]:
    """Call `listener` before any kernel reads a `lazily_negated` tensor or a view of one. Returns what undoes that.

    Unlike `__torch_function__`, this sees calls from C++ too: torch resolves the mark by `copy_`, whatever the kernel.
    """

    def copy_(keys: Any, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
        listener(source)
        rest = keys.remove(torch._C.DispatchKey.Negative)
        with as_plain_tensors():
            return torch.ops.aten.copy_.default.redispatch(rest, target, source, non_blocking)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # about the kernel that is replaced, which only passes the call on
        library.impl("copy_", never_compiled(copy_), "Negative", with_keyset=True, allow_override=True)
    return library._destroy


def never_compiled(function: Function, *, calls_too: bool = True) -> Function:
    """Keep the compiler out of a function. Unlike `disable_compiler`, a call costs nothing."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    inner = skip if calls_too else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, inner))
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)
    return function


def hide_from_compiler(kind: type[torch.Tensor]) -> None:
    """Have the compiler break its graph at such tensors, and check parameters' classes on each call, as they change."""
    if config := sys.modules.get("torch._dynamo.config"):
        config.nontraceable_tensor_subclasses.add(kind)
        if config.skip_tensor_guards_with_matching_dict_tags:
            setattr(config, "skip_tensor_guards_with_matching_dict_tags", False)  # noqa: B010


def is_compiler_on() -> bool:
    """Whether `torch.compile` would take up the next function that is called."""
    return bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def has_compiled_parts(module: nn.Module) -> bool:
    return any(is_compiled_in_place(each) or "_orig_mod" in each._modules for each in module.modules())


def is_in_functorch() -> bool:
    """Whether a transform such as `vmap` is running."""
    return torch._C._are_functorch_transforms_active()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def cast_leaf(tensor: torch.Tensor) -> torch.Tensor | None:
    """If this tensor (or its base, for a view) is an unchanged copy of a leaf in another dtype, return that leaf."""
    base = tensor if tensor._base is None else tensor._base
    if type(base.grad_fn).__name__ != "ToCopyBackward0" or base._version or "_gave_data" in vars(base):
        return None
    leaf = getattr(base.grad_fn.next_functions[0][0], "variable", None)  # type: ignore[union-attr]
    with as_plain_tensors():
        alike = leaf is not None and (leaf.device, base.dtype) == (base.device, tensor.dtype)
    return leaf if alike and base.is_contiguous() else None


def wrap_call(module: nn.Module, wrapper: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Callable[[], None]:
    """Wrap a module's calls, and return what undoes that. A hook would be copied, and turn fast paths off."""
    before = vars(module).get("_compiled_call_impl")
    vars(module)["_compiled_call_impl"] = wrapped = wrapper(before or module._call_impl)

    def undo() -> None:
        if vars(module).get("_compiled_call_impl") is wrapped:
            vars(module)["_compiled_call_impl"] = before

    return undo


_patches: dict[tuple[type, str], list[tuple[Any, list[bool]]]] = {}  # (replaced value, whether it is undone)


def patch(kind: Any, name: str, value: Any) -> Callable[[], None]:
    """Set an attribute of torch's class or module, and return what undoes that once all later patches are undone."""
    stack, is_undone = _patches.setdefault((kind, name), []), list[bool]()
    stack.append((vars(kind).get(name), is_undone))
    setattr(kind, name, value)

    def undo() -> None:
        is_undone.append(True)
        while stack and stack[-1][1]:
            before = stack.pop()[0]
            delattr(kind, name) if before is None else setattr(kind, name, before)

    return undo


def notice_new_parameters(listener: Callable[[torch.Tensor], None]) -> Callable[[], None]:
    """Call `listener` with each new parameter, and return what undoes that. torch's own hook would miss a deep copy."""
    new = nn.Parameter.__new__

    def noticed(kind: type[nn.Parameter], *args: Any, **kwargs: Any) -> Any:
        listener(parameter := new(kind, *args, **kwargs))
        return parameter

    return patch(nn.Parameter, "__new__", staticmethod(noticed))


def spare_parametrized_weights() -> Callable[[], None]:
    """Keep a new parametrization from counting as a write to its weight. Returns what undoes that.

    torch sets the weight to itself. peft adds one in every forward pass, to adapt a parameter that is not a layer's.
    """
    maybe_set = nn.utils.parametrize._maybe_set
    return patch(nn.utils.parametrize, "_maybe_set", lambda old, new: None if old is new else maybe_set(old, new))


def empty_pinned_cache() -> None:
    """Give back the pinned memory that torch keeps for reuse. A build without CUDA has no such function."""
    getattr(torch._C, "_host_emptyCache", lambda: None)()


def around_module_calls(around: Callable[[nn.Module], AbstractContextManager[object]]) -> Callable[[], None]:
    """Run each outermost call of a module within `around(module)`. Returns a function that undoes this."""
    call, depth = nn.Module._call_impl, 0

    def wrapped(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if torch.compiler.is_compiling() or depth:
            return call(module, *args, **kwargs)
        depth += 1
        try:
            with around(module):
                return call(module, *args, **kwargs)
        finally:
            depth -= 1

    return patch(nn.Module, "_call_impl", wrapped)


Hooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]  # to pack a saved tensor, and to unpack it


def wrap_saved_tensor_hooks(wrapper: Callable[[Hooks, bool], Hooks]) -> Callable[[], None]:
    """Wrap all saved-tensor hooks entered from now on, as torch calls only the innermost. Returns an undo function.

    `wrapper` is also told whether they are the hooks with which `checkpoint` keeps the tensors that it has recomputed.
    """
    kind: Any = torch.autograd.graph.saved_tensors_hooks
    enter = kind.__enter__

    def wrapped(own: Any) -> None:
        enter(kind(*wrapper((own.pack_hook, own.unpack_hook), isinstance(own, _recomputation_hook))))

    return patch(kind, "__enter__", wrapped)


AliasListener = Callable[[torch.Tensor, Any], None]  # gets a tensor, and the alias that is about to be handed out
_on_reading: list[AliasListener] = []
_on_assigning: list[AliasListener] = []
_alias_patches: dict[type, ExitStack] = {}
_alias_users = Counter[type]()


def _noticed(function: Callable[..., Any], listeners: list[AliasListener]) -> Callable[..., Any]:
    def noticed(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        alias = function(tensor, *args, **kwargs)
        for listener in listeners:
            listener(tensor, alias)
        return alias

    return noticed


@contextmanager
def noticing_aliases(
    listener: AliasListener, kind: type = torch.Tensor, *, assignments: bool = False
) -> Iterator[None]:
    """Wrap `.data` of this `kind` of tensor, and `Tensor.numpy`, since torch counts no write through what they give.

    With `assignments`, the listener also hears of `tensor.data = ...`.
    """
    if not _alias_users[kind]:
        undo, data = _alias_patches.setdefault(kind, ExitStack()), inspect.getattr_static(kind, "data")
        get, put = (data_of, set_data) if kind is nn.Parameter else (data.__get__, data.__set__)
        undo.callback(patch(kind, "data", property(_noticed(get, _on_reading), _noticed(put, _on_assigning))))
        if kind is torch.Tensor:
            undo.callback(patch(kind, "numpy", _noticed(torch.Tensor.numpy, _on_reading)))
    lists = [_on_reading, _on_assigning] if assignments else [_on_reading]
    _alias_users[kind] += 1
    for listeners in lists:
        listeners.append(listener)
    try:
        yield
    finally:
        for listeners in lists:
            listeners.remove(listener)
        _alias_users[kind] -= 1
        if not _alias_users[kind]:
            _alias_patches[kind].close()


def note_use_of_data(tensor: torch.Tensor, _alias: Any) -> None:
    """A listener that lets `cast_leaf` know that a computed tensor may have been written through `.data`."""
    if type(tensor) is torch.Tensor and tensor.grad_fn is not None:
        vars(tensor if tensor._base is None else tensor._base)["_gave_data"] = True


def outside_modes(function: Function) -> Function:
    """Run `function`, which is Turret's own work within a tower, outside that tower's inference and dispatch modes."""

    @wraps(function)
    def wrapped(*arguments: Any) -> Any:
        infers = torch.is_inference_mode_enabled()
        if not (infers or torch._C._len_torch_dispatch_stack()):
            return function(*arguments)
        with _disable_current_modes(), ExitStack() as stack:
            for mode in (torch.inference_mode(False), torch.no_grad()) if infers else ():
                stack.enter_context(mode)
            return function(*arguments)

    return never_compiled(wrapped)  # type: ignore[return-value]


class Observer(TorchDispatchMode):
    """A dispatch mode that only observes, and so lets compiled code stay compiled."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler. Use `never_compiled` instead.


def launches_nothing(operator: Any) -> bool:
    """Whether the operator only makes a view or allocates memory, and so launches no kernel."""
    return getattr(operator, "is_view", False) or str(operator).startswith(("aten.empty", "aten.new_empty"))


def stop_allocating_to(pool: Any, device: torch.device) -> None:
    """Stop allocating to a CUDA graph's pool. In some releases, a failed capture ends without doing this."""
    with suppress(RuntimeError, AttributeError):  # it has been done, or the build has no CUDA
        torch._C._cuda_endAllocateToPool(device.index, pool)


def can_report_waits() -> bool:
    """Whether `torch.cuda.set_sync_debug_mode` works, which it does not in a build without CUDA."""
    return hasattr(torch._C, "_cuda_set_sync_debug_mode")


def wrap_compiled_graphs(wrapper: Callable[[Callable[..., Any], Any, list[Any]], Any]) -> Callable[[], None]:
    """Have `wrapper(call, graph, inputs)` run each graph that Inductor has compiled. Returns what undoes that."""
    kind = getattr(sys.modules.get("torch._inductor.output_code"), "CompiledFxGraph", None)
    if kind is None:
        return lambda: None
    call = kind.__call__
    return patch(kind, "__call__", never_compiled(lambda graph, inputs: wrapper(call, graph, inputs)))


def inductor(graph: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Any:
    """Compile a graph with the default backend of `torch.compile`. A custom backend calls this."""
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph, inputs, config_patches=options)


def never_falling_back(compiled: Callable[..., Any], variants: int) -> Callable[..., Any]:
    """Make `compiled` raise after `variants` compilations of a function, where torch would run it eagerly."""
    limits = {"recompile_limit": variants, "accumulated_recompile_limit": 1 << 16}
    raising = {"fail_on_recompile_limit_hit": True, "suppress_errors": False}
    return torch._dynamo.config.patch(limits | raising)(compiled)
