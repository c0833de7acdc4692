"""Compile a tower so that a new step or tower does not mean a new graph."""

from collections.abc import Callable
from typing import Any

import torch
import torch.compiler.config

from turret import torch_internals
from turret.errors import TurretError

# The compiler takes integers that it finds in globals for constants, unless they are listed.
_CHANGING = r".*turret.*\.active\.context\.(_?step|_?epoch|tower|offset|settings\[.*\])$"
VARIANTS = 64  # the most compiled variants of a function under `exact`


def compiled(tower: Callable[..., Any], *, exact: bool) -> Callable[..., Any]:
    """Compile a tower. If `exact`, a call's kernels depend only on its inputs, not on this worker's earlier calls."""
    config = torch.compiler.config
    if _CHANGING not in config.dynamic_sources:
        config.dynamic_sources = ",".join(filter(None, (config.dynamic_sources, _CHANGING)))
    if not exact:
        return torch.compile(tower)
    function = torch.compile(tower, backend=_deterministically, dynamic=False)
    return torch_internals.never_falling_back(function, VARIANTS)


def _deterministically(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    values = (node.meta.get("example_value") for node in graph.graph.nodes)
    sizes = (size for value in values if isinstance(value, torch.Tensor) for size in value.shape)
    if any(isinstance(size, torch.SymInt) and not str(size).isdigit() for size in sizes):
        raise TurretError(
            "A tensor's shape depends on turret.context(). The compiler would tune its kernels to the first value that "
            "each worker sees, so `exact` cannot hold. Use a mask of a fixed shape, or turn `compile` off."
        )
    return torch_internals.inductor(graph, inputs, {"deterministic": True})
