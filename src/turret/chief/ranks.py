"""Under a launcher, give every rank the result that the chief gets."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from turret.chief.session import Session
from turret.chief.state import RunState
from turret.cluster import shipping
from turret.engine.changes import Changes
from turret.errors import TurretError

T = TypeVar("T")


def on_every_rank(session: Session, action: Callable[[], T], state: RunState | None, schedulers: dict[str, Any]) -> T:
    """Run `action` on the chief, while the other ranks serve it. With a `state`, they end up with its trainer's."""
    job = session.job
    if not session.is_chief:
        result, error, trained = session.follow()
        if trained and state:
            everything, job.towers, (state.history, state.epochs, state.examples), scheduled = trained
            everything.apply(job, session.devices[0])
            for name, scheduler in schedulers.items():
                scheduler.load_state_dict(scheduled[name])
        if error:
            raise error
        return result

    def part(result: T | None, error: BaseException | None) -> None:
        if session.launch and session.team.size > 1:
            trained = state and (
                Changes.everything(job),
                job.towers,
                (state.history, state.epochs, state.examples),
                {name: scheduler.state_dict() for name, scheduler in schedulers.items()},
            )
            session.part((result, error and _portable(error), trained))

    try:
        result = action()
    except BaseException as error:
        try:
            part(None, error)
        except Exception:  # the others then learn of it from the broken connection
            session.close()
        raise
    part(result, None)
    return result


def _portable(error: BaseException) -> BaseException:
    """The error itself if it survives pickling, or else its text."""
    try:
        pickle.loads(shipping.dumps(error))
    except Exception:
        return TurretError(f"Rank 0 raised {type(error).__name__}: {error}")
    return error
