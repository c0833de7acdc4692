"""Call an optimizer's step hooks apart from its step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from turret.errors import TurretError

Hooks = list[Callable[..., Any]]


def global_hook_count() -> int:
    return len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks)


def hook_count(optimizer: Optimizer) -> int:
    return len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks) + global_hook_count()


@contextmanager
def taken_off(optimizer: Optimizer) -> Iterator[tuple[Hooks, Hooks]]:
    """The hooks for before and after a step, which meanwhile runs none."""
    before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = type(before)(), type(after)()
    try:
        yield list(before.values()), list(after.values())
    finally:
        optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = before, after


def call(optimizer: Optimizer, hooks: Hooks) -> None:
    try:
        for hook in hooks:
            hook(optimizer, (optimizer,), {})
    except Exception as error:
        raise TurretError(f"A hook on the optimizer's step raised {type(error).__name__}: {error}") from error
