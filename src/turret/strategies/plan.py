"""What one objective trains, and which sums of gradients each worker holds."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from turret.errors import TurretError
from turret.gradients.summation import Span, subtrees
from turret.gradients.transforms import Transform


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


@dataclass
class Plan:
    """The parameters that an objective trains, in the model's order. Gradients go by index into them."""

    optimizer: torch.optim.Optimizer
    names: list[str]
    parameters: list[nn.Parameter]
    sparse: frozenset[int]  # sparse embeddings, which get no room in flat storage
    spans: list[list[Span]]  # by worker: the place in the summation tree of each sum that it offers
    exact: bool
    transforms: Sequence[Transform] = ()  # of the averaged gradient

    def __post_init__(self) -> None:
        self.like: Sequence[torch.Tensor] = self.parameters  # what gradients are laid out as; on `meta` if sharded

    @classmethod
    def of(cls, model: nn.Module, optimizer: torch.optim.Optimizer, workers: int, towers: int, exact: bool) -> "Plan":
        members = {name for group in names_in_groups(model, optimizer) for name in group}
        named = {name: p for name, p in model.named_parameters() if name in members and p.requires_grad}
        used_densely = {
            id(parameter)
            for module in model.modules()
            if not (isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse)
            for parameter in module.parameters(recurse=False)
        }
        sparse = frozenset(index for index, p in enumerate(named.values()) if id(p) not in used_densely)
        spans = [subtrees(even_share(w, workers, towers)) if exact else [(w, 1)] for w in range(workers)]
        return cls(optimizer, list(named), list(named.values()), sparse, spans, exact)

    @property
    def dense(self) -> list[int]:
        """The indices of the parameters that get room in flat storage."""
        return [index for index in range(len(self.parameters)) if index not in self.sparse]

    @property
    def all_spans(self) -> list[Span]:
        return [span for spans in self.spans for span in spans]
