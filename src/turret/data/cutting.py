"""Cut a batch into towers: in order and evenly, or by the lengths of its examples."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from turret.strategies.plan import even_share

_CLOSE = 1.005  # the search for the smallest padded size ends when its bounds are within this factor


class Slice(NamedTuple):
    """One tower's part of a batch."""

    offset: int  # how many examples the towers before it have
    rows: Sequence[int]  # the positions of its examples in the batch, in rising order

    def pick(self, items: Sequence[Any]) -> list[Any]:
        return [items[row] for row in self.rows]


@lru_cache(maxsize=64)
def evenly(size: int, towers: int) -> list[Slice]:
    """Cut as `torch.tensor_split` does."""
    return [Slice(rows.start, rows) for rows in (even_share(tower, towers, size) for tower in range(towers))]


def by_length(lengths: np.ndarray, towers: int) -> list[Slice]:
    """Cut into slices of about equal padded size: the number of examples times the longest one's length.

    Only basic arithmetic decides, so every machine finds the same cut.
    """
    if not len(lengths):
        return evenly(0, towers)
    order = np.argsort(-lengths, kind="stable")
    longest = lengths[order[0]] or 1.0
    falling = np.maximum(lengths[order] / longest, 1e-6)  # an empty example still takes a row
    edges = _edges(falling, towers) if len(order) > towers else list(range(len(order) + 1))
    largest_first = np.argsort(-np.diff(edges) * falling[edges[:-1]], kind="stable").tolist()
    # The largest, the smallest, the second largest and so on, so that any run of towers has about its share of work.
    runs = [largest_first[-1 - at // 2 if at % 2 else at // 2] for at in range(len(largest_first))]
    positions = order.tolist()
    rows = [sorted(positions[edges[run] : edges[run + 1]]) for run in runs] + [[]] * (towers - len(runs))
    return list(map(Slice, accumulate(map(len, rows), initial=0), rows))


def _edges(falling: np.ndarray, towers: int) -> list[int]:
    """Divide lengths that fall from 1 into `towers` runs, such that the largest run of several examples is smallest."""
    lengths, size = falling.tolist(), len(falling)

    def fits(limit: float) -> bool:
        at = 0
        for _ in range(towers):
            at += int(limit / lengths[at]) or 1
            if at >= size:
                return True
        return False

    low, high = lengths[-1], float(size)  # with the one, each example needs a tower; with the other, all fit in one
    while high > _CLOSE * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if fits(middle) else (middle, high)
    # `high` may leave towers unused, and `low` needs too many. Go by `high` until `low` uses up exactly those left.
    ends = np.minimum(np.arange(size) + np.maximum(low / falling, 1).astype(np.int64), size).tolist()
    needed = [0] * (size + 1)  # how many towers `low` takes from each example on
    for at in range(size - 1, -1, -1):
        needed[at] = needed[ends[at]] + 1
    edges = [0]
    while (at := edges[-1]) < size:
        has_room = len(edges) - 1 + needed[at] <= towers
        edges.append(ends[at] if has_room else min(at + (int(high / lengths[at]) or 1), size))
    return edges
