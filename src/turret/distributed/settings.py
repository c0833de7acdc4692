"""The process-wide settings under which a worker computes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.utils.deterministic

from turret import torch_internals


def _attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


def _precision(backend: str, operation: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    getter, setter = torch_internals.get_fp32_precision, torch_internals.set_fp32_precision
    return partial(getter, backend, operation), partial(setter, backend, operation)


def _reduction(name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    matmul = torch.backends.cuda.matmul
    return lambda: (getattr(matmul, name), getattr(matmul, f"{name}_split_k")), partial(setattr, matmul, name)


def _library(preferred: Callable[..., Any]) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return lambda: preferred().name.lower(), preferred


_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "deterministic": (
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda value: torch_internals.set_deterministic(value[0], warn_only=value[1]),
    ),
    "fill": _attribute(torch.utils.deterministic, "fill_uninitialized_memory"),
    "jit": (torch_internals.is_jit_optimizing, torch_internals.set_jit_optimizing),
    "anomaly": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "flush_denormal": (lambda: (torch.tensor(1e-39, dtype=torch.float32) * 1).item() == 0, torch.set_flush_denormal),
    "cudnn": _attribute(torch.backends.cudnn, "enabled"),
    "cudnn.benchmark": _attribute(torch.backends.cudnn, "benchmark"),
    "cudnn.deterministic": _attribute(torch.backends.cudnn, "deterministic"),
    "cudnn.benchmark_limit": _attribute(torch.backends.cudnn, "benchmark_limit"),
    "mkldnn": _attribute(torch.backends.mkldnn, "enabled"),
    "mkldnn.deterministic": _attribute(torch.backends.mkldnn, "deterministic"),
    "quantized": _attribute(torch.backends.quantized, "engine"),
    "einsum": _attribute(torch.backends.opt_einsum, "enabled"),
    "attention.fastpath": (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    "attention.reduction": (
        torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed,
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp,
    ),
    "fp16.accumulation": _attribute(torch.backends.cuda.matmul, "allow_fp16_accumulation"),
    **{f"{kind}.reduction": _reduction(f"allow_{kind}_reduced_precision_reduction") for kind in ("fp16", "bf16")},
    "blas": _library(torch.backends.cuda.preferred_blas_library),
    "linalg": _library(torch.backends.cuda.preferred_linalg_library),
    **{
        f"autocast.{kind}": (partial(torch.get_autocast_dtype, kind), partial(torch.set_autocast_dtype, kind))
        for kind in ("cpu", "cuda")
    },
    # TF32 has an older switch and a newer family of them. The older one sets the newer, so it goes first.
    "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "cudnn.tf32": _attribute(torch.backends.cudnn, "allow_tf32"),
    "generic.all": _precision("generic", "all"),
    **{
        f"{backend}.{operation}": _precision(backend, operation)
        for backend in ("cuda", "mkldnn")
        for operation in ("all", "matmul", "conv", "rnn")
    },
    **{
        f"attention.{kind}": (
            getattr(torch.backends.cuda, f"{kind}_sdp_enabled"),
            getattr(torch.backends.cuda, f"enable_{kind}_sdp"),
        )
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
}

EXACT = {"threads": 1, "deterministic": (True, False), "fill": False, "cudnn.benchmark": False, "jit": False}


def _read(name: str) -> Any:
    try:
        return _SETTINGS[name][0]()
    except RuntimeError:  # torch will not read the older TF32 switches once the newer have been used
        return None


def current() -> dict[str, Any]:
    """Return this process's torch settings."""
    return {name: value for name in _SETTINGS if (value := _read(name)) is not None}


def apply(settings: dict[str, Any]) -> None:
    """Apply these torch settings to this process."""
    for name, value in settings.items():
        if _read(name) != value:
            _SETTINGS[name][1](value)


@contextmanager
def preserved() -> Iterator[None]:
    """Leave the torch settings as they were found."""
    before = current()
    try:
        yield
    finally:
        apply(before)
