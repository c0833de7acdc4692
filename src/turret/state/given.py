"""Hyper-parameters and settings as the script gave them, whatever schedules and callbacks have made of them since."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from turret.credentials import masked
from turret.state import hyper

Groups = dict[str, dict[int, dict[str, Any]]]  # by the optimizer's key, the group's index and the name


def of_group(group: dict[str, Any]) -> dict[str, Any]:
    """Return a group's values as given. A new scheduler changes `lr`, and keeps the original as `initial_lr`."""
    values = hyper.of_group(group)
    values.pop("param_names", None)
    if "initial_lr" in values:
        values["lr"] = values.pop("initial_lr")
    return values


def _groups(optimizers: dict[str, Optimizer]) -> Groups:
    return {key: dict(enumerate(map(of_group, each.param_groups))) for key, each in optimizers.items()}


def _settings(settings: dict[str, Any]) -> dict[str, Any]:
    plain = {name: found for name, value in settings.items() if (found := hyper.plain(value)) is not hyper.OPAQUE}
    return masked(plain)


def _edited(given: dict[Any, Any], left: dict[Any, Any], now: dict[Any, Any]) -> dict[Any, Any]:
    """`given`, with the edits that have turned `left` into `now`."""
    result = {name: value for name, value in given.items() if name in now or name not in left}
    for name, value in now.items():
        if all(isinstance(each, dict) for each in (value, left.get(name), given.get(name))):
            result[name] = _edited(given[name], left[name], value)
        elif name not in left or repr(left[name]) != repr(value):  # NaN is no edit
            result[name] = value
    return result


class Given:
    """The values that the script has set. Any change outside `fit` is attributed to the script."""

    def __init__(self) -> None:
        self._groups: Groups = {}
        self._settings: dict[str, Any] = {}
        self._left: tuple[Groups, dict[str, Any]] | None = ({}, {})  # as the last `fit` left them; None during one

    def groups(self, optimizers: dict[str, Optimizer]) -> Groups:
        return _edited(self._groups, self._left[0], _groups(optimizers)) if self._left else self._groups

    def settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        return _edited(self._settings, self._left[1], _settings(settings)) if self._left else self._settings

    def resume(self, groups: Groups) -> None:
        """A resume goes on with the checkpoint's hyper-parameters, whatever the script says now."""
        self._groups = groups

    @contextmanager
    def training(self, optimizers: dict[str, Optimizer], settings: dict[str, Any]) -> Iterator[None]:
        self._groups, self._settings, self._left = self.groups(optimizers), self.settings(settings), None
        try:
            yield
        finally:
            self._left = _groups(optimizers), _settings(settings)
