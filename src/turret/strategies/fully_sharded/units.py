"""Divide a model into units, whose weights are fetched together."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import nn

ROOT = 0  # the unit of all that is in no other. It stays unsharded for as long as a worker's towers run.
_SMALL = 8 << 20  # bytes. Up to this, a collective's latency matters more than the memory that dividing would save.


class Division(NamedTuple):
    """The units of modules and parameters, which are identified by position. It travels as a plain tuple."""

    modules: dict[int, int]  # the unit that each of these needs when it is called
    parameters: list[int | None]  # each one's unit; None for one that is never released


def divide(model: nn.Module, classes: Sequence[type] | None, *, with_layers: bool = False) -> Division:
    """With no `classes`, the units are the children of each ModuleList and Sequential, with small ones joined.

    `with_layers`, each large layer outside those is a unit too, such as an embedding or a head.
    """
    numbers: dict[int, int] = {}  # by a module's id
    homes: dict[int, set[int | None]] = {}  # by a parameter's id
    visited = set()

    def visit(module: nn.Module, unit: int, is_divisible: bool) -> None:
        if (id(module), unit) in visited:
            return
        visited.add((id(module), unit))
        # TorchScript reads weights unnoticed, a subclass has ways of its own, and few rows of a sparse table are used.
        stays = isinstance(module, torch.jit.ScriptModule) or getattr(module, "sparse", None) is True
        for parameter in module.parameters(recurse=False):
            is_plain = type(parameter) is nn.Parameter and (parameter.is_floating_point() or parameter.is_complex())
            homes.setdefault(id(parameter), set()).add(unit if is_plain and not stays else None)
        is_divisible = is_divisible and (numbers.get(id(module)) is None or _bytes_of(module) > _SMALL)
        for child in module.children():
            if classes:
                is_unit = isinstance(child, tuple(classes))
            else:  # a norm within a block is not worth a fetch of its own
                is_small = unit != ROOT and all(parameter.dim() < 2 for parameter in child.parameters())
                is_unit = is_divisible and isinstance(module, nn.ModuleList | nn.Sequential) and not is_small
                is_unit |= with_layers and unit == ROOT and not [*child.children()] and _bytes_of(child) > _SMALL
            visit(child, numbers.setdefault(id(child), len(numbers) + 1) if is_unit else unit, is_divisible)

    visit(model, ROOT, True)
    found = [homes[id(parameter)] for parameter in model.parameters()]
    parameters = [None if None in units else ROOT if len(units) > 1 else units.pop() for units in found]
    if not classes:
        joined = _joined(parameters, [parameter.nbytes for parameter in model.parameters()])
        parameters = [unit and joined[unit] for unit in parameters]
        numbers = {key: joined.get(unit, unit) for key, unit in numbers.items()}
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and id(module.layers[0]) in numbers:
            numbers[id(module)] = numbers[id(module.layers[0])]  # it looks at that layer's weights to choose its path
    used = set(parameters)
    modules = {at: numbers[id(each)] for at, each in enumerate(model.modules()) if numbers.get(id(each), -1) in used}
    return Division(modules, parameters)


def _bytes_of(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def _joined(units: list[int | None], sizes: list[int]) -> dict[int, int]:
    """Map each unit to the first of its run of neighbours. A run is small, and hardly larger than the largest unit."""
    totals = Counter[int]()
    for unit, size in zip(units, sizes, strict=True):
        if unit:
            totals[unit] += size
    most, joined, first = min(1.125 * max(totals.values(), default=0), _SMALL), {}, None
    for unit in sorted(totals):
        if first and totals[first] + totals[unit] <= most:
            totals[first] += totals[unit]
        else:
            first = unit
        joined[unit] = first
    return joined


def without_small_parts(
    units: list[int | None], kinds: Sequence[Hashable], sizes: list[int], workers: int
) -> list[int | None]:
    """Each parameter's unit, after the root has taken the small parts that would need collectives of their own.

    A part is a unit's parameters of one kind, such as its adapters. The parts that move add at most a quarter to the
    weights that a worker holds.
    """
    parts: dict[int, Counter[Hashable]] = {}
    for unit, kind, size in zip(units, kinds, sizes, strict=True):
        if unit is not None:
            parts.setdefault(unit, Counter())[kind] += size
    small = set()
    for unit, own in parts.items():
        room = own.total() / workers / 4
        for kind, size in own.most_common()[:0:-1]:
            if (room := room - size) >= 0:
                small.add((unit, kind))
    return [ROOT if (unit, kind) in small else unit for unit, kind in zip(units, kinds, strict=True)]
