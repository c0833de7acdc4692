"""Make the rounds of `Rollouts`: the workers generate, and the chief scores."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from turret import seeding
from turret.checkpoint import packing
from turret.chief.run import Run
from turret.data.rollouts import RolloutFeed, Round
from turret.data.source import Batch, describe
from turret.distributed.group import WorkerGroup
from turret.errors import CheckpointError, TowerError, TurretError, WorkerError, listed
from turret.objects.record import Difference, Record, redo, undo
from turret.objects.walking import is_writer
from turret.state.buffers import Buffers
from turret.state.job import Job
from turret.state.places import roots
from turret.state.train_state import PRIMARY, TrainState
from turret.step.generation import Generated, Generation, logged_by, metrics_of_round, on_host, pickled
from turret.step.towers import StepContext
from turret.strategies.weights import Weights
from turret.tower.context import Context, active, outside_towers


def scored(job: Job, state: TrainState, generated: Generated, at: StepContext, device: torch.device) -> Round:
    """Call `score`, and return the checked round."""
    assert job.primary.rollouts
    (examples, metrics), score = generated, job.primary.rollouts.score
    if not examples:
        raise _failure(at, "`generate` returned no example on any tower. Have it return some, or raise `size`.")
    try:
        if score is not None:
            seeding.seed_all(seeding.base(job.seed, "score") + at.round, device)
            with outside_towers():
                active.context = Context(at.step, at.epoch, training=False, device=device, settings=state.settings)
                active.logs = logs = list[Any]()
                examples = on_host(score(examples))
            own = metrics_of_round([logged_by(0, logs, 1)])
            if twice := sorted(own.keys() & metrics.keys()):
                raise TurretError(f"It logs {listed(twice)}, and so does `generate`. Use two names.")
            metrics = metrics | own
        if examples and job.keeps_checkpoints:
            examples = _as_saved(examples)
        elif job.towers > 1:
            pickled(examples)
    except WorkerError:  # in an evaluation that it has asked for
        raise
    except Exception as error:
        raise _failure(at, f"`{'generate' if score is None else 'score'}` failed. {describe(error)}") from error
    if not examples:
        raise _failure(at, "`score` kept no example, so there is nothing to train on. Keep some, or raise `size`.")
    return Round(at.round, at.step, examples, metrics)


def _failure(at: StepContext, problem: str) -> TowerError:
    return TowerError(f"In round {at.round}, before step {at.step}, {problem}", step=at.step)


def _as_saved(examples: list[Any]) -> list[Any]:
    """Return the examples as a resume would read them."""
    try:
        return packing.unpack(packing.pack(examples, "examples"))
    except CheckpointError as error:
        raise TurretError(f"Its examples cannot be saved: {error}") from None


def with_trial_round(job: Job, state: TrainState, device: torch.device) -> Job:
    """Return the job with a first round, made in this process and without a trace, in place of any `Rollouts`."""
    primary, group = job.primary, WorkerGroup(device)
    if not primary.rollouts:
        return job
    at = StepContext(state.step + 1, state.epochs + 1, 0, round=1)
    record = Record({root: each for root, each in roots(job, state).items() if root.kind != "data"}, is_writer)
    try:
        with seeding.preserved(device):
            prompts = primary.source.sample(job.shard(group, PRIMARY))
            generation = Generation(job, state, group, Buffers(state.model), Weights(group))
            examples = scored(job, state, generation.run(Batch(0, prompts), at), at, device).examples
    finally:
        record.undo()
    primary = replace(primary, source=primary.rollouts.batching.source_of(examples), rollouts=None)
    return replace(job, objectives=[*job.objectives[:-1], primary])


class Rounds:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._half_scored: list[Difference] = []  # what a call of `score` had changed when it failed

    def make_if_due(self, step: int) -> None:
        """Give the workers a round to train on at this step, if the data is `Rollouts` and the last one is used up."""
        run, workers = self._run, self._run.workers
        feed = workers.worker.feeds[PRIMARY]
        if not (isinstance(feed, RolloutFeed) and feed.needs_round):
            return
        at = StepContext(step, run.job.epoch_of(step, feed.passes), 0, round=feed.round.number + 1)
        generated = workers.generate(at)
        with self._as_callback():
            new = scored(run.job, run.state, generated, at, workers.devices[0])
        run.is_unsaved = True
        workers.begin_round(new)

    @contextmanager
    def _as_callback(self) -> Iterator[None]:
        """Watch `score` as a callback is watched, so that its changes reach the workers and the checkpoints."""
        run, self._half_scored = self._run, []
        assert run.job.primary.rollouts
        if (score := run.job.primary.rollouts.score) is None:
            yield
            return
        run.workers.check_graphs_before({id(score)})
        run.event = "step_start"
        try:
            run.watch(score)
            own = {("score",): score, ("settings",): run.state.settings}
            record = Record(own, is_writer, known=run.state.model.modules()) if run.storage else None
            try:
                yield
            except BaseException:
                self._half_scored = (
                    [each.kept() for each in record.differences() if each.can_be_undone] if record else []
                )
                raise
        finally:
            run.event = None
            run.workers.script.note()

    @contextmanager
    def as_before_failure(self) -> Iterator[None]:
        """Undo for the block what a failed `score` has changed, since a resume will call it again."""
        changes, self._half_scored = self._half_scored, []
        undo(changes)
        try:
            yield
        finally:
            redo(changes)
