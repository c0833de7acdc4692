"""What one objective trains, and which sums of gradients each worker holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from turret.errors import TurretError, listed
from turret.gradients.summation import Span, subtrees
from turret.gradients.transforms import Transform
from turret.torch_internals import step_hook_count
from turret.wrapped import is_wrapper


def even_share(index: int, shares: int, count: int) -> range:
    """One share of `count` things, such as a worker's towers. The first shares take any extra."""
    each, extra = divmod(count, shares)
    first = index * each + min(index, extra)
    return range(first, first + each + (index < extra))


def names_in_groups(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[list[str]]:
    """The model's name for each parameter of each of the optimizer's groups."""
    known = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = [group["params"] for group in optimizer.param_groups]
    strangers = [tuple(p.shape) for group in groups for p in group if id(p) not in known]
    if strangers:
        raise TurretError(
            f"`optimizer` holds {len(strangers)} parameter(s) that are not in `model`, the first of shape "
            f"{strangers[0]}. Build the optimizer from this model, and put all that is trained inside it."
        )
    return [[known[id(parameter)] for parameter in group] for group in groups]


def check_disjoint(model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
    """Refuse optimizers of one objective that have a parameter in common."""
    seen: set[str] = set()
    for optimizer in optimizers if len(optimizers) > 1 else ():
        own = [name for group in names_in_groups(model, optimizer) for name in group]
        if twice := [name for name in own if name in seen]:
            raise TurretError(
                f"Two of the optimizers hold {listed(twice)}, which would be stepped twice. Give each parameter to one."
            )
        seen.update(own)


@dataclass
class Plan:
    """The parameters that an objective trains, in the model's order. Gradients go by index into them."""

    optimizers: list[torch.optim.Optimizer]  # no parameter is in two of them
    names: list[str]
    parameters: list[nn.Parameter]
    optimizer_of: list[torch.optim.Optimizer]  # by parameter
    sparse: frozenset[int]  # sparse embeddings, which get no room in flat storage
    spans: list[list[Span]]  # by worker: the place in the summation tree of each sum that it offers
    exact: bool
    towers: int
    transforms: Sequence[Transform] = ()  # of the averaged gradient
    recoverable: bool = False  # whether the chief has to hold all state, whenever another worker dies
    cuda_graphs: bool = False
    autocasts: bool = False  # whether a `precision` is set
    compiles: bool = False
    cuts_by_length: bool = False
    generates: bool = False  # whether its data is `Rollouts`
    title: str = ""  # the objective's name, for a message
    needs_complete_gradient: bool = False  # whether it has a transform that cannot work on shards

    def __post_init__(self) -> None:
        self.like: Sequence[torch.Tensor] = self.parameters  # what gradients are laid out as; on `meta` if sharded

    @classmethod
    def of(
        cls, model: nn.Module, optimizers: list[torch.optim.Optimizer], workers: int, towers: int, exact: bool
    ) -> "Plan":
        check_disjoint(model, optimizers)  # a callback may have added a group
        members = {
            name: optimizer for optimizer in optimizers for group in names_in_groups(model, optimizer) for name in group
        }
        named = {name: p for name, p in model.named_parameters() if name in members and p.requires_grad}
        if wrappers := [name for name, parameter in named.items() if is_wrapper(parameter)]:
            raise TurretError(
                f"{listed(wrappers)} is a {type(named[wrappers[0]]).__name__} that requires grad, but Turret trains "
                "only plain tensors. Freeze it with requires_grad_(False), and train adapters beside it."
            )
        used_densely = {
            id(parameter)
            for module in model.modules()
            if not (isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse)
            for parameter in module.parameters(recurse=False)
        }
        sparse = frozenset(index for index, p in enumerate(named.values()) if id(p) not in used_densely)
        spans = [subtrees(even_share(w, workers, towers)) if exact else [(w, 1)] for w in range(workers)]
        optimizer_of = [members[name] for name in named]
        return cls(optimizers, list(named), list(named.values()), optimizer_of, sparse, spans, exact, towers)

    @property
    def groups(self) -> list[dict[str, Any]]:
        """All the optimizers' parameter groups."""
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def groups_by_parameter(self) -> dict[int, dict[str, Any]]:
        """Return each parameter's optimizer group, keyed by the parameter's `id`."""
        return {id(parameter): group for group in self.groups for parameter in group["params"]}

    @property
    def has_step_hooks(self) -> bool:
        return any(map(step_hook_count, self.optimizers))

    @property
    def dense(self) -> list[int]:
        """The indices of the parameters that get room in flat storage."""
        return [index for index in range(len(self.parameters)) if index not in self.sparse]

    @property
    def all_spans(self) -> list[Span]:
        return [span for spans in self.spans for span in spans]
