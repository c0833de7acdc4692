"""The tree along which messages are merged on their way to the chief, so that nobody reads more than a few."""

import marshal
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

FAN_OUT = 4
CAPACITY = 1 << 18  # bytes of a merged message
_TOO_LONG = b""

Merge = Callable[[list[bytes]], bytes]  # a worker's own message and its children's, in order


class Branch(NamedTuple):
    parent: int
    children: list[int]


def branch_of(worker: int, size: int) -> Branch:
    """Return a worker's parent and children. Each subtree holds consecutive workers, with the first as its root."""
    parent, head, stop = 0, 0, size
    while True:
        edges = sorted({head + 1 + (stop - head - 1) * share // FAN_OUT for share in range(FAN_OUT + 1)})
        if head == worker:
            return Branch(parent, edges[:-1])
        parent = head
        head, stop = next((first, end) for first, end in pairwise(edges) if worker < end)


@dataclass
class Tally:
    """Numbers that are added up during an exchange. The `total` is None unless every worker gives its `own`."""

    own: Any
    add: Callable[[list[Any]], Any]
    total: Any = None


def gathered(fold: Callable[[bytes, Merge], bytes], message: bytes, tally: Tally | None) -> list[Any] | None:
    """Return every worker's value, or None if together they are too long. Neighbours' equal messages go as one."""

    def packed(runs: list[tuple[int, bytes]], total: Any) -> bytes:
        text = marshal.dumps((runs, total))
        return text if len(text) <= CAPACITY else _TOO_LONG

    def merge(messages: list[bytes]) -> bytes:
        if _TOO_LONG in messages:
            return _TOO_LONG
        parts, totals = zip(*map(marshal.loads, messages), strict=True)
        runs: list[tuple[int, bytes]] = []
        for count, text in (run for part in parts for run in part):
            runs.append((count + (runs.pop()[0] if runs and runs[-1][1] == text else 0), text))
        return packed(runs, tally.add(list(totals)) if tally and None not in totals else None)

    merged = fold(packed([(1, message)], tally and tally.own), merge)
    runs, total = marshal.loads(merged) if merged else ([], None)
    if tally:
        tally.total = total
    values: list[Any] = []
    for count, text in runs:
        values += [marshal.loads(text)] * count
    return values or None
