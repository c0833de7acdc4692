"""Concatenate the towers' values of one thing as they come, in little more memory than the result takes."""

import mmap
from collections import deque
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from turret.distributed.transport.shared_pool import bytes_at
from turret.errors import TurretError
from turret.objects.trees import branches

_BLOCK = 1 << 20  # the minimum size of a block, in bytes


class Joiner:
    """Concatenates pieces shaped like the first. A list holds examples, unless it is the `top` level of a batch."""

    def __init__(self, name: str, first: Any, *, top: bool = False, ragged: bool = False) -> None:
        """If `ragged`, rows of different shapes are no error, but give a list of rows."""
        self._name = name
        self._ragged = ragged
        self._rows = _Rows() if isinstance(first, torch.Tensor | np.ndarray) else None
        self._is_list = isinstance(first, list) and not top
        self._tree = None if self._is_list else branches(first)
        self._children = [Joiner(name, child, ragged=ragged) for child in self._tree[1]] if self._tree else []
        self._items: list[Any] = []  # a list's items, or all pieces from the first that `_rows` refused
        if not self._tree:
            self.add(first)

    def add(self, piece: Any) -> None:
        if self._tree:
            keys, children, _ = branches(piece) or ([], [], None)
            by_key = dict(zip(keys, children, strict=True))
            if by_key.keys() != set(self._tree[0]):
                raise TurretError(
                    f"Cannot join the towers' `{self._name}`, whose parts differ: {self._tree[0][:8]} and {keys[:8]}. "
                    "Expose the same parts each time, or a list with an item per example."
                )
            for joiner, key in zip(self._children, self._tree[0], strict=True):
                joiner.add(by_key[key])
        elif self._is_list:
            self._items.extend(piece)
        elif self._items or not (self._rows and self._rows.take(piece)):
            self._items.append(piece)

    def result(self) -> Any:
        """Return the concatenation. It can be called only once."""
        if self._tree:
            return self._tree[2]([joiner.result() for joiner in self._children])
        if self._rows is None:
            return self._items
        if not self._items:
            return self._rows.whole()
        pieces = self._rows.pieces() + self._items
        if self._ragged and len({tuple(piece.shape[1:]) for piece in pieces}) > 1:
            return [row for piece in pieces for row in piece]
        return _concatenated(self._name, pieces)


def _concatenated(name: str, pieces: list[Any]) -> Any:
    """Concatenate tensors or arrays of any kind, including those that `_Rows` refuses."""
    first, shapes = pieces[0], sorted({tuple(piece.shape[1:]) for piece in pieces})
    if isinstance(first, np.ndarray):
        return pieces if len(shapes) > 1 else np.concatenate([np.atleast_1d(piece) for piece in pieces])
    if len(shapes) > 1:
        raise TurretError(
            f"Cannot join the towers' `{name}`, whose rows have different shapes, such as {shapes[0]} and "
            f"{shapes[1]}. Pad it to one shape before exposing it, or expose a list with an item per example."
        )
    return torch.cat([piece if piece.dim() else piece.unsqueeze(0) for piece in pieces])


class _Form(NamedTuple):
    """What pieces must have in common for their bytes to be laid end to end."""

    is_array: bool
    dtype: Any  # torch's or NumPy's
    scalar: bool
    row: tuple[int, ...]
    strides: tuple[int, ...] = ()  # of a tensor whose channels come last


def _is_plain(piece: Any) -> bool:
    if type(piece) is np.ndarray:
        return piece.dtype.kind in "biufc" and piece.dtype.isnative and piece.flags.c_contiguous
    if type(piece) is not torch.Tensor or piece.is_quantized or piece.is_nested or piece.requires_grad:
        return False
    return piece.is_cpu and piece.layout == torch.strided


class _Rows:
    """Stores the bytes of pieces of one form. It uses `mmap` blocks, since `malloc` may keep memory that is freed."""

    def __init__(self) -> None:
        self._form: _Form | None = None
        self._lengths: list[int] = []
        self._blocks: deque[mmap.mmap] = deque()
        self._size = 0

    def take(self, piece: Any) -> bool:
        """Copy a piece in, if it is plain and of the same form as those before."""
        if not _is_plain(piece):
            return False
        form = _Form(isinstance(piece, np.ndarray), piece.dtype, not piece.ndim, tuple(piece.shape[1:]))
        if not form.is_array:
            piece = (piece if piece.is_contiguous() else torch.cat([piece])).resolve_conj().resolve_neg()
            form = form if piece.is_contiguous() else form._replace(strides=piece.stride())
        if self._form and form != self._form:
            return False
        self._form = form
        self._lengths.append(1 if form.scalar else len(piece))
        rest = _bytes_of(piece)
        while rest:
            if not self._blocks or self._blocks[-1].tell() == len(self._blocks[-1]):
                self._blocks.append(mmap.mmap(-1, max(_BLOCK, self._size // 64), flags=mmap.MAP_PRIVATE))
            block = self._blocks[-1]
            written = block.write(rest[: len(block) - block.tell()])
            rest, self._size = rest[written:], self._size + written
        return True

    def whole(self) -> Any:
        """Return all rows. The result's pages cost nothing until written, and each block is freed once copied."""
        assert self._form is not None
        form, shape = self._form, (sum(self._lengths), *self._form.row)
        result: Any
        if form.is_array:
            result = np.empty(shape, form.dtype)
        else:  # in deterministic mode, `torch.empty` would write to every page
            storage = torch.UntypedStorage(self._size, device="cpu")
            result = torch.empty(0, dtype=form.dtype, device="cpu").set_(storage, 0, shape, form.strides)
        rest = _bytes_of(result)
        while self._blocks:
            with self._blocks.popleft() as block, memoryview(block) as filled:
                rest[: block.tell()] = filled[: block.tell()]
                rest = rest[block.tell() :]
        return result

    def pieces(self) -> list[Any]:
        """The pieces as they were taken."""
        if self._form is None:
            return []
        whole, starts = self.whole(), accumulate(self._lengths, initial=0)
        if self._form.scalar:
            return [whole[at, ...] for at in range(len(whole))]
        return [whole[start:stop] for start, stop in pairwise(starts)]


def _bytes_of(dense: Any) -> memoryview:
    address = dense.ctypes.data if isinstance(dense, np.ndarray) else dense.data_ptr()
    return bytes_at(address, dense.nbytes).data if dense.nbytes else memoryview(b"")


def joined(name: str, pieces: list[Any], *, top: bool = False) -> Any:
    """The result of a `Joiner` of these pieces."""
    joiner = Joiner(name, pieces[0], top=top)
    for piece in pieces[1:]:
        joiner.add(piece)
    return joiner.result()
