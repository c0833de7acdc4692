"""The update of a single worker."""

from turret.cluster.group import WorkerGroup
from turret.gradients.summation import add_gradients, scale, tree_sum
from turret.strategies.base import Agreed, Finish, Reducer
from turret.strategies.fused import Fused, can_fuse
from turret.strategies.plan import Plan


class LocalReducer(Reducer):
    """Steps with the gradients where autograd left them."""

    def __init__(self, group: WorkerGroup, plan: Plan) -> None:
        super().__init__(group, plan, Fused(plan) if can_fuse(plan) else None)

    def update(self, agreed: Agreed, finish: Finish | None) -> None:
        sums = self.offered
        total = sums[0] if len(sums) == 1 else tree_sum(self.plan.spans[0], sums, add_gradients)
        scale(total.values(), agreed.factor)
        self.step(self.finished(total, agreed, finish), agreed)
