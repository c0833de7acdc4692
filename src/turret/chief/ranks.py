"""Under a launcher, give every rank the result that the chief gets."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from turret.checkpoint.history import History
from turret.chief.checkpointing.saving import stateful_objects
from turret.chief.workers import Workers
from turret.distributed.transport import shipping
from turret.errors import TurretError
from turret.quantised import move
from turret.state.changes import Changes
from turret.state.schedules import load_state, state_of

T = TypeVar("T")


class _Trained(NamedTuple):
    """The chief's `TrainState` at the end of `fit`, as far as other ranks have a use for it."""

    everything: Changes
    towers: int
    history: History
    objects: dict[str, Any]  # each `state_dict` of `_mirrored`


def _mirrored(workers: Workers) -> dict[str, Any]:
    found = stateful_objects(workers.job, workers.state)
    return {name: o for name, o in found.items() if name.startswith("scheduler") or getattr(o, "mirrored", False)}


def lead(workers: Workers, method: Callable[[], T], *, trains: bool) -> T:
    """On the chief: carry out a public method, and give the other ranks its result or its error."""
    try:
        result = method()
    except BaseException as error:
        try:
            _release(workers, None, error, trains)
        except Exception:  # the others then learn of it from the broken connection
            workers.close()
        raise
    try:
        _release(workers, result, None, trains)
    except BaseException:
        workers.close()
        raise
    return result


def _release(workers: Workers, result: Any, error: BaseException | None, trains: bool) -> None:
    if workers.launch and workers.group.size > 1:
        state, trained = workers.state, None
        if trains:
            objects = {name: state_of(owner) for name, owner in _mirrored(workers).items()}
            trained = _Trained(Changes.everything(state), workers.job.towers, state.history, objects)
        workers.release_ranks((result, None if error is None else _packed(error), trained))


def follow(workers: Workers) -> Any:
    """On another rank: serve the chief, and end up with its result, and after `fit` with its state."""
    result, failure, trained = workers.follow()
    if trained:
        if home := workers.job.strategy.home:
            move(workers.state.model, home)
        trained.everything.apply(workers.state, home or workers.devices[0])
        workers.job.towers, workers.state.history = trained.towers, trained.history
        for name, owner in _mirrored(workers).items():
            if name in trained.objects:
                load_state(owner, trained.objects[name])
    if failure:
        raise _unpacked(failure)
    return result


def _packed(error: BaseException) -> tuple[list[bytes], str]:
    """Pickle the error with its class by name, so each rank's `except` matches it, and by value. Add its text too."""
    forms = []
    for dumps in (pickle.dumps, shipping.dumps):
        with suppress(Exception):
            forms.append(dumps(error))
    return forms, f"Rank 0 raised {type(error).__name__}: {error}"


def _unpacked(failure: tuple[list[bytes], str]) -> BaseException:
    forms, text = failure
    for form in forms:
        with suppress(Exception):
            return pickle.loads(form)
    return TurretError(text)
