"""`on_disk`: build a model whose large weights live in scratch files.

The constructor runs as ever, in memory. Each weight moves to a file once the next is made, so few are ever in memory.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from turret import torch_internals
from turret.disk import scratch
from turret.distributed import heap
from turret.distributed.environment import variables_set
from turret.tensors import is_dense, is_packed

LARGE = 1 << 20  # bytes from which a weight moves

_movers: list["_Mover | None"] = []  # the innermost block's is last; None while a trainer is at work


def _should_move(parameter: torch.Tensor) -> bool:
    if not (type(parameter) is nn.Parameter and parameter.is_cpu and is_dense(parameter)) or parameter.is_quantized:
        return False
    is_placed = parameter.is_shared() or scratch.folder_of(parameter)
    return parameter.nbytes >= LARGE and is_packed(parameter) and not is_placed


class _Mover:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._waiting: dict[int, list[torch.Tensor]] = {}  # by thread, since another may still be writing to its own
        self._trimmer = heap.Trimmer()  # glibc would keep the memory that the weights have left

    def note(self, parameter: torch.Tensor) -> None:
        """Move this thread's earlier weights, but for those whose memory another tensor still sees."""
        waiting = self._waiting.setdefault(threading.get_ident(), [])
        for earlier in waiting:
            if earlier is not parameter and _should_move(earlier) and not torch_internals.has_other_users(earlier):
                torch_internals.set_data(earlier, self._copy(earlier))
        waiting[:] = [each for each in waiting if each is not parameter and _should_move(each)] + [parameter]

    def finish(self) -> None:
        """Move all that are left. Tensors that share a weight's memory move with it, if torch owns that memory."""
        waiting, self._waiting = self._waiting, {}
        copies: dict[Any, torch.Tensor] = {}
        for parameter in filter(_should_move, (each for own in waiting.values() for each in own)):
            if torch_internals.has_other_users(parameter) and (storage := parameter.untyped_storage()).resizable():
                whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
                torch_internals.swap_memory(storage, self._copy(whole).untyped_storage())
                continue
            view = parameter.data_ptr(), parameter.dtype, parameter.shape, parameter.stride()
            copies[view] = copies[view] if view in copies else self._copy(parameter)
            torch_internals.set_data(parameter, copies[view])
        heap.trim()

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        self._trimmer.note(tensor.nbytes)
        return scratch.empty_like(tensor.detach(), self._folder).copy_(tensor.detach())


@contextmanager
def on_disk(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Keep each weight of 1 MB or more that is made in this block in a file in `folder`, and not in memory.

    The model is an ordinary one, with the values of an ordinary build. No file outlasts the process.
    """
    scratch.check(path := scratch.as_folder("folder", folder))
    mover = _Mover(path)

    def note(tensor: torch.Tensor, alias: Any = None) -> None:
        if alias is None and isinstance(tensor, nn.Parameter) and _movers and _movers[-1] is mover:
            mover.note(tensor)

    with ExitStack() as undo:
        undo.callback(torch_internals.notice_new_parameters(note))
        undo.enter_context(torch_internals.noticing_aliases(note, assignments=True))  # as by `model.to(dtype)`
        # transformers' threads would convert all weights to another dtype before the first is handed to the model.
        undo.enter_context(variables_set({"HF_DEACTIVATE_ASYNC_LOAD": "1"}))
        _movers.append(mover)
        undo.callback(_movers.remove, mover)
        yield
        mover.finish()


@contextmanager
def suspended() -> Iterator[None]:
    """Move no weight during a trainer's work, as a strategy relies on where each is. A script may be all one block."""
    for mover in filter(None, _movers):
        mover.finish()
    _movers.append(None)
    try:
        yield
    finally:
        del _movers[max(at for at, each in enumerate(_movers) if each is None)]
