"""Sum gradients in an order that does not depend on which worker holds which tower.

The order is a pairwise tree over tower indices. A worker adds up the complete subtrees that it holds, and
only those sums travel.
"""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import torch

from turret.gradients import half
from turret.torch_internals import foreach_add_, foreach_mul_, sparse_parts

T = TypeVar("T")
Span = tuple[int, int]  # a subtree: its first leaf and its number of leaves

Gradients = dict[int, torch.Tensor]  # by parameter index
Number = float | torch.Tensor  # a tensor of no dimensions while it is on a GPU, so that the host need not wait


class Tree(Generic[T]):
    """Takes subtrees from left to right, and adds two as soon as they are siblings."""

    def __init__(self, add: Callable[[T, T], T]) -> None:
        self._add = add
        self.spans: list[Span] = []
        self.values: list[T] = []

    def push(self, span: Span, value: T) -> None:
        first, leaves = span
        while self.spans and self.spans[-1] == (first - leaves, leaves) and first // leaves % 2:
            first, leaves = self.spans.pop()[0], 2 * leaves
            value = self._add(self.values.pop(), value)
        self.spans.append((first, leaves))
        self.values.append(value)

    def total(self) -> T:
        """Return the sum at the root. Every leaf from 0 on must have been pushed."""
        value = self.values[-1]
        for left in self.values[-2::-1]:
            value = self._add(left, value)
        return value


class Partials:
    """The same tree, for dense gradients that come a few at a time, from towers in any order."""

    def __init__(self, add: Callable[[Gradients, Gradients], Gradients] | None = None) -> None:
        self._add = add or add_gradients
        self._sums: dict[Span, Gradients] = {}
        self._closed: set[Span] = set()

    def add(self, span: Span, gradients: Gradients) -> None:
        """Take some of a subtree's gradients, each at most once."""
        while gradients:
            sibling, waiting = self._sums.get(_sibling(span), {}), self._sums.setdefault(span, {})
            theirs = {index: sibling.pop(index) for index in gradients if index in sibling}
            waiting.update({index: gradient for index, gradient in gradients.items() if index not in theirs})
            span, gradients = _parent(span), self._add(theirs, {index: gradients[index] for index in theirs})

    def close(self, tower: int) -> None:
        """Note that this tower will add no more gradients."""
        span = tower, 1
        while _sibling(span) in self._closed:
            self._closed.remove(_sibling(span))
            unmatched = self._sums.pop(span, {}) | self._sums.pop(_sibling(span), {})
            self.add(span := _parent(span), unmatched)
        self._closed.add(span)

    def finish(self, towers: range) -> list[Gradients]:
        """The sum of each of `subtrees(towers)`."""
        for tower in towers:
            if not any(first <= tower < first + leaves for first, leaves in self._closed):
                self.close(tower)
        return [self._sums.pop(span, {}) for span in sorted(self._closed)]


def _sibling(span: Span) -> Span:
    return span[0] ^ span[1], span[1]


def _parent(span: Span) -> Span:
    return span[0] & ~span[1], 2 * span[1]


def subtrees(leaves: range) -> list[Span]:
    """Return the fewest complete subtrees that cover these consecutive leaves."""
    tree: Tree[None] = Tree(lambda left, right: None)
    for leaf in leaves:
        tree.push((leaf, 1), None)
    return tree.spans


def tree_sum(spans: Iterable[Span], values: Iterable[T], add: Callable[[T, T], T]) -> T:
    """Return the sum at the root, given the sums of subtrees that cover all leaves in order."""
    tree = Tree(add)
    for span, value in zip(spans, values, strict=True):
        tree.push(span, value)
    return tree.total()


def add_gradients(left: Gradients, right: Gradients) -> Gradients:
    """Add dense `right` into `left`. A missing gradient is skipped, as adding 0.0 would turn -0.0 into 0.0."""
    if both := [index for index in right if index in left]:
        foreach_add_([left[index] for index in both], [right[index] for index in both])
    return right | left


def add_pieces(pieces: Iterable[tuple[int, torch.Tensor]]) -> Gradients:
    """Sum towers' gradients, by parameter index, in the order given. Sparse plus dense is dense."""
    by_index: dict[int, list[torch.Tensor]] = {}
    for index, piece in pieces:
        by_index.setdefault(index, []).append(piece)
    return {index: _sum_of_pieces(found) for index, found in by_index.items()}


def _sum_of_pieces(pieces: list[torch.Tensor]) -> torch.Tensor:
    dtype = half.sum_dtype(pieces[0].dtype, len(pieces))
    dense = [piece for piece in pieces if not piece.is_sparse]
    total = sum(dense[1:], dense[0].to(dtype)) if dense else None
    if sparse := [sparse_parts(piece) for piece in pieces if piece.is_sparse]:
        indices, values = zip(*sparse, strict=True)
        rows = torch.cat(indices, 1), torch.cat(values).to(dtype)
        joined = torch.sparse_coo_tensor(*rows, pieces[0].shape, check_invariants=False).coalesce()
        total = joined if total is None else total.add_(joined)
    assert total is not None
    return total.to(pieces[0].dtype)


def merge(dense: Gradients, others: Gradients) -> Gradients:
    """Return `dense` plus `others`, which were summed separately since they may be sparse."""
    return dense | {index: dense[index].add_(other) if index in dense else other for index, other in others.items()}


def scale(gradients: Iterable[torch.Tensor], factor: Number) -> None:
    """Multiply in place."""
    if not isinstance(factor, torch.Tensor):
        if factor != 1 and (values := list(map(numbers, gradients))):
            foreach_mul_(values, factor)
        return
    for dtype, values in half.by_dtype(map(numbers, gradients)).items():
        if half.is_half(dtype):
            half.multiply(values, factor.float())
        else:
            foreach_mul_(values, factor.to(dtype))


def numbers(gradient: torch.Tensor) -> torch.Tensor:
    """A real, dense view of a gradient's stored numbers."""
    values = sparse_parts(gradient)[1] if gradient.is_sparse else gradient
    return torch.view_as_real(values) if values.is_complex() else values
