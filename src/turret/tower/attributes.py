"""Save and put back what a forward pass may leave on modules, such as `self.aux_loss` or a dict of features."""

from collections.abc import Iterable
from typing import Any

from torch import nn

_TORCHS_OWN = frozenset(vars(nn.Module()))
Saved = list[tuple[Any, Any]]  # each container, with a shallow copy of it


def save(modules: Iterable[nn.Module]) -> Saved:
    """The modules' attributes, and the contents of those that are plain dicts and lists."""
    saved: Saved = []
    for module in modules:
        own = vars(module)
        saved.append((own, own.copy()))
        saved += [(own[name], own[name].copy()) for name in own.keys() - _TORCHS_OWN if type(own[name]) in (dict, list)]
    return saved


def restore(saved: Saved) -> None:
    for container, contents in saved:
        if type(container) is list:
            container[:] = contents
        else:
            for key in container.keys() - contents.keys():
                del container[key]
            container.update(contents)
