"""Under a launcher, give every rank the result that the chief gets."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from turret.chief.state import RunState
from turret.chief.workers import Workers
from turret.cluster.processes import signals
from turret.cluster.transport import shipping
from turret.errors import TurretError
from turret.state.changes import Changes

T = TypeVar("T")


def on_every_rank(workers: Workers, action: Callable[[], T], state: RunState | None, schedulers: dict[str, Any]) -> T:
    """Run `action` on the chief, while the other ranks serve it. With a `state`, they end up with its trainer's."""
    job = workers.job
    if not workers.is_chief:
        result, failure, trained = pickle.loads(workers.follow())
        if trained and state:
            everything, job.towers, (state.history, state.epochs, state.examples), scheduled = trained
            everything.apply(job, workers.devices[0])
            for name, scheduler in schedulers.items():
                scheduler.load_state_dict(scheduled[name])
        if failure:
            raise _unpacked(failure)
        return _unless_signalled(workers, result)

    def part(result: T | None, error: BaseException | None) -> None:
        if workers.launch and workers.group.size > 1:
            trained = state and (
                Changes.everything(job),
                job.towers,
                (state.history, state.epochs, state.examples),
                {name: scheduler.state_dict() for name, scheduler in schedulers.items()},
            )
            workers.part(shipping.dumps((result, None if error is None else _packed(error), trained)))

    try:
        result = action()
    except BaseException as error:
        try:
            part(None, error)
        except Exception:  # the others then learn of it from the broken connection
            workers.close()
        raise
    try:
        part(result, None)
    except BaseException:
        workers.close()
        raise
    return _unless_signalled(workers, result)


def _unless_signalled(workers: Workers, result: T) -> T:
    """A signal may have reached some rank after the last step."""
    if workers.group.signal:
        raise signals.exception_for(workers.group.signal)
    return result


def _packed(error: BaseException) -> tuple[list[bytes], str]:
    """The error with its class by name, which each rank's own `except` then matches; by value; and as text."""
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
