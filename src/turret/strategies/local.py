"""The update of a single worker, which every synchronous strategy comes down to."""

from turret.distributed.group import WorkerGroup
from turret.gradients.summation import Gradients, add_gradients, merge, scale, tree_sum
from turret.strategies.base import Reduced, Reducer
from turret.strategies.fused import Fused
from turret.strategies.plan import Plan


class LocalReducer(Reducer):
    """Steps with the gradients where autograd left them."""

    def __init__(self, group: WorkerGroup, plan: Plan) -> None:
        super().__init__(group, plan, Fused.of(plan))

    def average(self, reduced: Reduced, whole: bool) -> Gradients:
        sums, self.offered = self.offered, []
        total = sums[0] if len(sums) == 1 else tree_sum(self.plan.spans[0], sums, add_gradients)
        scale(total.values(), self.factor_now(reduced, whole))
        return merge(total, reduced.sparse)
