"""Tell weights that are new, such as a head, from weights that a file has under another name or in another form."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile

import torch

Tensors = Mapping[str, torch.Tensor]

_HEAD_MATRICES = 2  # as in a pooler and a classifier


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to cut a dotted name into a prefix and a rest, from the empty prefix on."""
    parts = name.split(".")
    return ((".".join(parts[:at]), ".".join(parts[at:])) for at in range(len(parts)))


def head_of(parameters: Iterable[str], loaded: set[str]) -> set[str]:
    """Return the parameters after the last one that is loaded."""
    return set(takewhile(lambda name: name not in loaded, reversed(list(parameters))))


def misnamed(absent: Tensors, unused: Tensors, loaded: set[str], head: set[str]) -> list[str]:
    """Return those of the model's `absent` parameters that the file seems to have among its `unused` tensors.

    A tensor's block is the innermost module around it of which something is loaded. Before the head, it is enough that
    an unused tensor has the same shape or block, since a layer may be stored fused or split. A new head often has a
    shape in common with an old one, so it counts only if it is large, or has a place for all that its block leaves.
    """
    blocks = {prefix for name in loaded for prefix, _ in _splits(name)}

    def shapes_by_block(tensors: Tensors) -> dict[str, Counter[torch.Size]]:
        found = defaultdict[str, Counter[torch.Size]](Counter)
        for name, tensor in tensors.items():
            found[block_of(name)][tensor.shape] += 1
        return found

    def block_of(name: str) -> str:
        return max((prefix for prefix, _ in _splits(name) if prefix in blocks), key=len, default="")

    left, wanted, shapes = shapes_by_block(unused), shapes_by_block(absent), {t.shape for t in unused.values()}
    fitting = {block for block in left if left[block] <= wanted[block]}
    matrices = Counter(tensor.shape for name, tensor in absent.items() if name in head and tensor.ndim > 1)
    is_large = (matrices & Counter(tensor.shape for tensor in unused.values())).total() > _HEAD_MATRICES
    return [
        name
        for name, tensor in absent.items()
        if (tensor.shape in shapes and (name not in head or is_large or block_of(name) in fitting))
        or (name not in head and (block := block_of(name)) and block in left)
    ]


def prefixes(absent: Tensors, unused: Tensors) -> dict[str, str]:
    """Propose a `rename`: each unused tensor votes for the absent one of its shape whose name ends most alike."""
    endings = defaultdict(list)
    for name, tensor in absent.items():
        for prefix, rest in _splits(name):
            endings[rest, tensor.shape].append(prefix)
    votes = Counter[tuple[str, str]]()
    for name, tensor in unused.items():
        found = ((prefix, endings[rest, tensor.shape]) for prefix, rest in _splits(name))
        old, candidates = next(((prefix, new) for prefix, new in found if new), ("", []))
        if len(candidates) == 1:
            votes[old, candidates[0]] += 1
    proposed: dict[str, str] = {}
    for (old, new), _ in votes.most_common():
        is_covered = any(f"{old}.".startswith(f"{other}.") or not other for other in proposed)
        if not is_covered and new not in proposed.values():
            proposed[old] = new
    return proposed
