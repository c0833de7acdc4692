"""One objective on one worker: the parts that its updates are made of."""

from contextlib import ExitStack

import torch

from turret import seeding
from turret.data.feed import Feed
from turret.data.source import Batch
from turret.distributed.group import WorkerGroup
from turret.errors import TurretError
from turret.gradients.transforms import are_built_in
from turret.objects.record import undo as undo_writes
from turret.state.buffers import Buffers
from turret.state.job import CheckedObjective, Job
from turret.state.loss_scale import LossScale
from turret.state.train_state import TrainState
from turret.step.accumulation import Accumulator
from turret.step.streaming import Streamer
from turret.step.towers import StepContext, Towers
from turret.strategies.base import Reducer
from turret.strategies.plan import even_share
from turret.tower.carried import Carried


class DataEndedError(TurretError):
    """An objective's data has run dry. The message is only " of `name`", or empty, for the catcher to complete."""


class ActiveObjective:
    def __init__(
        self,
        job: Job,
        state: TrainState,
        checked: CheckedObjective,
        reducer: Reducer,
        buffers: Buffers,
        feed: Feed,
        undo: ExitStack,
    ) -> None:
        self.job = job
        self.state = state
        self.checked = checked
        self.name = checked.name
        self.reducer = reducer
        self.buffers = buffers
        self.feed = feed
        self.group: WorkerGroup = reducer.group
        self.plan = plan = reducer.plan
        self.on_gpu = self.group.device.type == "cuda"
        self.not_yet_stepped = set(range(len(plan.names)))  # parameters that may still lack optimizer state
        self.has_fp16_weights = any(parameter.dtype is torch.float16 for parameter in plan.parameters)
        # Whether the host has to decide, since it cannot take back a call of the user's code.
        self.always_synchronous = not self.on_gpu or not are_built_in(checked.tower_grad_transforms)
        self.steps_on_device = reducer.all_fused and are_built_in(checked.grad_transforms) and not self.has_fp16_weights
        self.has_step_hooks = plan.has_step_hooks
        self.hooks_on_chief = self.has_step_hooks and not reducer.weights.steps_everywhere
        self.transforms_unsharded = bool(checked.grad_transforms) and not (
            reducer.applies_built_ins and are_built_in(checked.grad_transforms)
        )
        self.keeps_everything = plan.recoverable and self.group.index == 0 and self.group.size > 1

        self.first_towers = [even_share(worker, self.group.size, job.towers).start for worker in range(self.group.size)]
        own_towers = even_share(self.group.index, self.group.size, job.towers)
        transforms = checked.tower_grad_transforms
        self.gradient_sum = (
            Streamer(state.model, reducer, own_towers, transforms, undo)
            if reducer.batches
            else Accumulator(state.model, plan, own_towers, transforms, undo)
        )
        self.towers = Towers(job, state, self.group, checked.binding, buffers, plan.parameters, reducer.weights)
        self.towers.no_gather = "tower_grad_transforms" if checked.tower_grad_transforms else ""
        self.towers.carried = self.carried = state.carried.setdefault(self.name, {})
        for tower in [tower for tower in self.carried if self.group.index and tower not in own_towers]:
            del self.carried[tower]
        self.towers.watch_side_effects(self.group.size, is_early=self.name in state.unchecked)

        # What this worker's replays have shown so far.
        self.last_agreed = 0  # the step
        self.has_agreed_closely = False  # whether the worker before it seems to have the same kernels
        self.largest_gradient = 0.0

    @property
    def loss_scale(self) -> LossScale:
        return self.state.loss_scales[self.name]

    def reference(self, batch: Batch) -> float | None:
        """The weight that counts as 1 in the sums. All workers know it before any tower runs.

        It is a usual tower's weight, so that its gradient needs no scaling. In float16 it is the batch's, so that
        the sums stay in range.
        """
        if self.job.towers == 1:
            return None
        return batch.size * self.loss_scale.unit / (1 if self.has_fp16_weights else self.job.towers)

    def seed_of_transforms(self, at: StepContext) -> int:
        """Return the seed for `grad_transforms`. The optimizers use that seed plus 1."""
        return seeding.base(self.job.seed, "update", self.name, at.repeat) + 2 * at.step

    def next_batch(self) -> Batch:
        """Return this worker's part of the next batch, or raise DataEndedError. Collective."""
        if self.checked.source.runs_user_code or self.checked.rollouts:  # which may read the weights
            self.group.catch_up()
        batch = self.feed.next_batch()
        if batch is None:
            raise self.group.together(DataEndedError(f" of `{self.name}`" if self.name else ""))
        return batch

    def accept_carried(self) -> Carried:
        """Keep what the towers have put into `context().state`, and return what it replaces."""
        before = {tower: self.carried.get(tower, {}) for tower in self.towers.drafts}
        self.carried.update(self.towers.drafts)
        return before

    def reset_model(self) -> None:
        """Undo what the latest towers have written to buffers and attributes."""
        undo_writes(self.towers.writes)
        self.towers.writes = []
        self.buffers.reset()

    def roll_back(self) -> None:
        """Drop the current update. Collective."""
        self.reset_model()
        self.reducer.discard()
