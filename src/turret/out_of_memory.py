"""Recognise that memory has run out, on a GPU or on the host."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from turret.errors import TurretError

_CLUES = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")


class OutOfMemoryError(TurretError, torch.OutOfMemoryError):
    """Memory ran out outside a tower. An `except` for either base class catches this error."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` says that memory ran out. Its text counts too, as it may have come from another worker."""
    return isinstance(error, torch.OutOfMemoryError) or any(clue in str(error) for clue in _CLUES)


def let_go(error: BaseException | None) -> None:
    """Free the tensors that the error's frames hold."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


@contextmanager
def as_turret_error(who: str) -> Iterator[None]:
    """Turn torch's out-of-memory error into a TurretError, which `WorkerGroup.agree` can raise on all workers."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, TurretError) or not is_out_of_memory(error):
            raise
        let_go(error)
        raise OutOfMemoryError(f"{who} ran out of memory: {error}") from None
