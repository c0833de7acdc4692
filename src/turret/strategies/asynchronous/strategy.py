"""The `Async` strategy as the user names it."""

from dataclasses import dataclass

from turret.errors import TurretError, whole_number
from turret.strategies.asynchronous.executor import AsyncExecutor
from turret.strategies.base import Strategy
from turret.strategies.plan import Plan


@dataclass(frozen=True)
class Async(Strategy):
    """A free worker takes the next tower, and its gradient is applied at once, scaled by its share.

    At most `max_staleness` other updates come between a tower's reading the weights and its own update.
    Results depend on timing.
    """

    max_staleness: int = 4
    executor, chief_has_all, can_be_captured = AsyncExecutor, False, False

    def __post_init__(self) -> None:
        whole_number("max_staleness", self.max_staleness, least=0)

    def check_auto_towers(self) -> None:
        raise TurretError('towers="auto" needs a synchronous strategy. Give a number.')

    def check(self, plans: list[Plan], workers: int) -> None:
        problems = {
            "`exact`, since its result depends on timing": plans[-1].exact,
            "`secondary` objectives, since it has no order of updates": len(plans) > 1,
            "Rollouts, since each tower would be an update on a part of a round": plans[-1].generates,
            "`lengths`, since each update would see examples of only one length": plans[-1].cuts_by_length,
            "hooks on the optimizer's step, since it steps a copy of the weights": plans[-1].has_step_hooks,
        }
        for problem, present in problems.items():
            if present:
                raise TurretError(f"The Async `strategy` does not take {problem}. Use a synchronous strategy.")
