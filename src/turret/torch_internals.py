"""Every use of a private part of torch, each with its reason. Check a new release of torch against this file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import _engine_run_backward
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data._utils import signal_handling

# Base classes that torch does not export.
BatchNorm = _BatchNorm
InstanceNorm = _InstanceNorm
DispatchMode = TorchDispatchMode

# One kernel for a list of tensors, and the optimizers' kernels, which can step pieces and skip on the device.
foreach_add_, foreach_copy_, foreach_mul_ = torch._foreach_add_, torch._foreach_copy_, torch._foreach_mul_
foreach_lerp_, foreach_norm = torch._foreach_lerp_, torch._foreach_norm
fused_adam_, fused_adamw_, fused_sgd_ = torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_

# Their public twins spend seconds importing the compiler.
disable_compiler, set_deterministic = torch._disable_dynamo, torch._C._set_deterministic_algorithms

# By backend and operation. The public properties differ between releases.
get_fp32_precision, set_fp32_precision = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter


def backward(loss: torch.Tensor, seed: torch.Tensor) -> None:
    """`loss.backward(seed)` without the checks of its arguments, which a tiny model notices."""
    _engine_run_backward((loss,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True)


def version(tensor: torch.Tensor) -> int:
    """How often it has been written in place, other than through `.data`."""
    return tensor._version


def write_stamp(tensor: torch.Tensor) -> int:
    """Of a dense tensor: a number that changes with its `version`, and with `tensor.data = ...`."""
    return tensor._version + tensor.data_ptr()


def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def owns_its_memory(tensor: torch.Tensor) -> bool:
    """Whether no other tensor can see this one's memory. The storage's Python object counts as a user too."""
    return not tensor.storage_offset() and torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2


def has_other_users(tensor: torch.Tensor) -> bool:
    """Whether any tensor but this one and its base can see its memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2 + is_view(tensor)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def swap_memory(storage: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    """Point every tensor of `storage` at the other's memory. torch 2.11 cannot, and then nothing happens."""
    if hasattr(storage, "_swap_data_ptr_"):
        storage._swap_data_ptr_(other)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices and values as they are stored. The public methods want them coalesced, which makes a GPU wait."""
    return tensor._indices(), tensor._values()


def gradient_hooks(tensor: torch.Tensor) -> tuple[list[Any], list[Any]]:
    """The hooks from before and after a leaf's gradient is accumulated, which pickling drops."""
    before, after = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if tensor.is_leaf else (None, None)
    return list((before or {}).values()), list((after or {}).values())


def buffer_slots(module: nn.Module) -> dict[str, torch.Tensor | None]:
    """A module's own buffers, to read or to set. `named_buffers` leaves out those that are None or tied."""
    return module._buffers


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def has_forward_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def global_step_hook_count() -> int:
    return len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks)


def step_hook_count(optimizer: Optimizer) -> int:
    own = len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
    return own + global_step_hook_count()


@contextmanager
def step_hooks_taken_off(optimizer: Optimizer) -> Iterator[tuple[list[Callable[..., Any]], list[Callable[..., Any]]]]:
    """The hooks for before and after a step, which meanwhile runs none."""
    before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = type(before)(), type(after)()
    try:
        yield list(before.values()), list(after.values())
    finally:
        optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = before, after


def has_patched_step(optimizer: Optimizer) -> bool:
    """Whether anyone but a scheduler has put a `step` on this instance."""
    step = vars(optimizer).get("step")
    return step is not None and not (hasattr(step, "_wrapped_by_lr_sched") and getattr(step, "__name__", "") == "step")


def mark_stepped(optimizer: Optimizer) -> None:
    """Or a scheduler would warn that `optimizer.step()` has not been called, when the kernels were."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def inner_schedulers(scheduler: Any) -> list[Any]:
    """Those of a SequentialLR or a ChainedScheduler."""
    return getattr(scheduler, "_schedulers", [])


def draws_a_set_number(sampler: torch.utils.data.RandomSampler) -> bool:
    return sampler._num_samples is not None


def unwatch_loader_processes(iterator: Any) -> None:
    """Otherwise torch reports a dead process from a signal handler, in the middle of whatever is running."""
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
    """A group that the default one does not know of. The public way to pick an interface is process-wide."""
    options: Any = connecting
    if interface:
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(interface=interface)], connecting
    group = dist.ProcessGroupGloo(store, rank, size, options)
    group._set_default_timeout(timeout)
    return group


def nccl_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)
