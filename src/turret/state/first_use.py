"""Find the flags that mark a first-use set-up as done. A checkpoint that omits the set-up must omit them too."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from turret.data.loading_code import set_with
from turret.objects.assignments import Place
from turret.objects.fields import is_a
from turret.state.ledger import Entry, Ledger
from turret.torch_internals import MODULE_HOOKS


def flags_of(set_ups: list[Entry], ledger: Ledger, values: Mapping[Place, Any], step: int) -> set[Place]:
    """Return the places in `values` that are flags of these `set_ups`.

    A flag is written once, is found by the same check as its set-up, and is not a measurement such as a float.
    """
    once = [
        entry
        for place, value in (values.items() if set_ups else ())
        if not ((entry := ledger.entries[place]).repeats or entry.by_callback)
        and not is_a(value, (float, torch.Tensor, np.ndarray, np.floating))
        # Anything but a bool may yet turn out to be a counter, and a callback's may be its best result.
        and (type(value) is bool or (step > entry.step + 1 and place[0][0].kind != "callback"))
    ]
    return {flag.first.place for each in set_ups for flag in _flags(each, [e for e in once if e.look == each.look])}


def _flags(set_up: Entry, candidates: list[Entry]) -> list[Entry]:
    path, key, owner, *_ = set_up.first
    if not candidates:
        return []
    if key in (*MODULE_HOOKS, "__class__") and path[0].kind == "module":  # a module may hook any that is within it
        above = [each for each in candidates if _is_within(path[0].owner, each.first.path[0])]
        nearest = max((len(each.first.path[0].owner) for each in above), default=None)
        outside = [each for each in candidates if each.first.path[0].kind == "code" and set_up.is_narrow]
        return [each for each in above if len(each.first.path[0].owner) == nearest] or outside
    beside = [each for each in candidates if each.first.owner is owner]
    kind: Any = type(owner)
    if beside and (names := set_with(kind, key, frozenset(name for base in kind.__mro__ for name in vars(base)))):
        return [each for each in beside if each.first.key in names]  # the flags that are set under the same `if`
    return beside if set_up.is_narrow else []


def _is_within(module: str, root: Any) -> bool:
    return root.kind == "module" and (not root.owner or f"{module}.".startswith(f"{root.owner}."))
