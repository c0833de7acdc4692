"""Sum gradients in an order that does not depend on which worker holds which tower.

The order is a pairwise tree over tower indices. A worker adds up the whole subtrees that it holds, and
only those sums travel.
"""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import torch

T = TypeVar("T")
Span = tuple[int, int]  # a subtree: its first leaf and its number of leaves

# Gradients by parameter index. Parameter i's dense gradient is under i and its sparse one under ~i.
# They meet only at the end, so that neither sum's rounding depends on where the other kind occurs.
Gradients = dict[int, torch.Tensor]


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
        """The root, once every leaf from 0 on has been pushed."""
        value = self.values[-1]
        for left in self.values[-2::-1]:
            value = self._add(left, value)
        return value


def subtrees(leaves: range) -> list[Span]:
    """The fewest whole subtrees that cover consecutive leaves."""
    tree: Tree[None] = Tree(lambda left, right: None)
    for leaf in leaves:
        tree.push((leaf, 1), None)
    return tree.spans


def tree_sum(spans: Iterable[Span], values: Iterable[T], add: Callable[[T, T], T]) -> T:
    """The root, from subtrees that cover all leaves in order."""
    tree = Tree(add)
    for span, value in zip(spans, values, strict=True):
        tree.push(span, value)
    return tree.total()


def add_gradients(left: Gradients, right: Gradients) -> Gradients:
    """Add `right` into `left`. A missing gradient is skipped, as adding 0.0 would turn -0.0 into 0.0."""
    for key, gradient in right.items():
        if key not in left:
            left[key] = gradient
        elif key < 0:
            left[key] = (left[key] + gradient).coalesce()
        else:
            left[key].add_(gradient)
    return left


def scale(gradients: Iterable[torch.Tensor], factor: float) -> None:
    """Multiply in place."""
    if factor != 1:
        for gradient in gradients:
            numbers(gradient).mul_(factor)


def numbers(gradient: torch.Tensor) -> torch.Tensor:
    """A real, dense view of a gradient's stored numbers."""
    values = gradient._values() if gradient.is_sparse else gradient
    return torch.view_as_real(values) if values.is_complex() else values


def merge_kinds(gradients: Gradients) -> Gradients:
    """Put every gradient under its parameter's index. Sparse plus dense is dense."""
    for key in [key for key in gradients if key < 0]:
        sparse = gradients.pop(key)
        gradients[~key] = gradients[~key].add_(sparse) if ~key in gradients else sparse
    return gradients
