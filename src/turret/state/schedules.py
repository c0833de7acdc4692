"""A scheduler's state as plain values, and the rates that its functions give."""

import inspect
import time
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from turret import seeding
from turret.objects.record import Record
from turret.objects.walking import is_writer
from turret.torch_internals import inner_schedulers

_STEPS = sorted({0, *(int(1.25**power) for power in range(80))})  # at which a function is tried, up to 45 million
_SECONDS = 0.05  # after which no later step is tried


class Wrapper:
    """Turret's own wrapper of a user's scheduler."""

    scheduler: Any


def _held(scheduler: Any) -> dict[str, LRScheduler]:
    """Return the schedulers in its attributes, as a warm-up has the one that follows it."""
    own = vars(scheduler).items() if isinstance(scheduler, LRScheduler) else ()
    return {name: value for name, value in own if isinstance(value, LRScheduler)}


def state_of(owner: Any) -> Any:
    """Return the owner's `state_dict`. A scheduler's goes without its functions, which the script brings again."""
    state = owner.state_dict()
    return _plain(state) if isinstance(owner, LRScheduler) else state


def _plain(state: dict[str, Any]) -> dict[str, Any]:
    kept = {
        name: state_of(value) if isinstance(value, LRScheduler) else value
        for name, value in state.items()
        if not inspect.isroutine(value) and type(value) is not partial
    }
    if "_schedulers" in kept:  # of a SequentialLR or a ChainedScheduler
        kept["_schedulers"] = list(map(_plain, kept["_schedulers"]))
    return kept


def load_state(owner: Any, state: Any) -> None:
    """Load a result of `state_of`."""
    held = _held(owner)
    owner.load_state_dict(state)
    for name, inner in held.items():
        if isinstance(loaded := getattr(owner, name), dict):  # torch has put the inner one's state in its place
            setattr(owner, name, inner)
            load_state(inner, loaded)


def within(scheduler: Any) -> list[Any]:
    """Return the scheduler, and all that it holds."""
    inner = [*inner_schedulers(scheduler), *_held(scheduler).values()]
    inner += [scheduler.scheduler] if isinstance(scheduler, Wrapper) else []
    return [scheduler, *(each for own in inner for each in within(own))]


def is_used(scheduler: Any) -> bool:
    """Whether a torch scheduler has been stepped since it was built."""
    return getattr(scheduler.scheduler if isinstance(scheduler, Wrapper) else scheduler, "last_epoch", 0) > 0


def factors(scheduler: Any) -> list[dict[int, float]]:
    """For each function of a scheduler such as LambdaLR: its values at some steps. What it writes is undone."""
    functions = [function for each in within(scheduler) for function in getattr(each, "lr_lambdas", ())]
    return [_values(function) for function in dict(zip(map(id, functions), functions, strict=True)).values()]


def _values(function: Any) -> dict[int, float]:
    record, tries = Record({("schedule",): function}, is_writer), list[dict[int, float]]()
    for _ in range(2):  # a value that depends on the time, or on chance, says nothing
        tries.append({})
        deadline = time.monotonic() + _SECONDS
        with seeding.preserved():
            seeding.seed_all(len(tries))
            for step in _STEPS:
                try:
                    tries[-1][step] = float(function(step))
                except Exception:  # the schedule ends here
                    break
                if time.monotonic() > deadline:  # its cost may grow with the step
                    break
        record.undo()
    return dict(tries[0].items() & tries[1].items())
