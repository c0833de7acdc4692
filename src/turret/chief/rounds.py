"""Make the rounds of `Rollouts`: the workers generate, and the chief scores."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from numbers import Real
from typing import Any

import torch

from turret import seeding
from turret.checkpoint import packing
from turret.chief.run import Run
from turret.data.rollouts import RolloutFeed, Round
from turret.data.source import Batch, describe
from turret.distributed.group import WorkerGroup
from turret.errors import CheckpointError, TowerError, TurretError, WorkerError, listed
from turret.objects.record import Record
from turret.objects.walking import is_writer
from turret.state.buffers import Buffers
from turret.state.job import Job
from turret.state.places import tower_roots
from turret.state.score_state import Bookmark
from turret.state.train_state import PRIMARY, TrainState
from turret.step.generation import Generated, Generation, logged_by, metrics_of_round, on_host, pickled
from turret.step.towers import StepContext
from turret.strategies.weights import Weights
from turret.tower.context import Context, active, outside_towers


def scored(
    job: Job, state: TrainState, generated: Generated, at: StepContext, device: torch.device, is_sent: bool = False
) -> tuple[Round, bytes | None]:
    """Call `score`. Return the checked round and, if it `is_sent` to other workers, its pickled examples."""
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
                were_numbers, examples = _are_numbers(examples), on_host(score(examples))
            if examples and _are_numbers(examples) and not were_numbers:
                raise TurretError("It returned only numbers. Return the examples, each with its reward in a field.")
            own = metrics_of_round([logged_by(0, logs, 1)])
            if twice := sorted(own.keys() & metrics.keys()):
                raise TurretError(f"It logs {listed(twice)}, and so does `generate`. Use two names.")
            metrics = metrics | own
        if examples and job.keeps_checkpoints:
            examples = _as_saved(examples)
        message = pickled(examples) if is_sent else None
    except WorkerError:  # in an evaluation that it has asked for
        raise
    except Exception as error:
        raise _failure(at, f"`{'generate' if score is None else 'score'}` failed. {describe(error)}") from error
    if not examples:
        raise _failure(at, "`score` kept no example, so there is nothing to train on. Keep some, or raise `size`.")
    return Round(at.round, at.step, examples, metrics), message


def _are_numbers(examples: list[Any]) -> bool:
    return all(isinstance(each, Real) for each in examples)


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
    record, bookmark = Record(tower_roots(job, state), is_writer), Bookmark(job, state)
    try:
        with seeding.preserved(device):
            prompts = primary.source.sample(job.shard(group, PRIMARY))
            generation = Generation(job, state, group, Buffers(state.model), Weights(group))
            examples = scored(job, state, generation.run(Batch(0, prompts), at), at, device)[0].examples
    finally:
        record.undo()
        bookmark.go_back()
    primary = replace(primary, source=primary.rollouts.batching.source_of(examples), rollouts=None)
    return replace(job, objectives=[*job.objectives[:-1], primary])


class Rounds:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._before_failure: Bookmark | None = None  # from before a call of `score` that has failed

    def make_if_due(self, step: int) -> None:
        """Give the workers a round to train on at this step, if the data is `Rollouts` and the last one is used up."""
        run, workers = self._run, self._run.workers
        feed = workers.worker.feeds[PRIMARY]
        if not (isinstance(feed, RolloutFeed) and feed.needs_round):
            return
        at = StepContext(step, run.job.epoch_of(step, feed.passes), 0, round=feed.round.number + 1)
        generated = workers.generate(at)
        with self._as_callback():
            new, message = scored(run.job, run.state, generated, at, workers.devices[0], workers.size > 1)
        run.is_unsaved = True
        workers.begin_round(new, message)

    @contextmanager
    def _as_callback(self) -> Iterator[None]:
        """Watch `score` as a callback is watched, so that its changes reach the workers and the checkpoints."""
        run = self._run
        assert run.job.primary.rollouts
        if (score := run.job.primary.rollouts.score) is None:
            yield
            return
        run.workers.check_graphs_before({id(score)})
        run.event = "step_start"
        try:
            run.watch(score)
            bookmark = Bookmark(run.job, run.state) if run.storage else None
            try:
                yield
            except TowerError as error:
                self._before_failure = bookmark
                error.is_torn = bool(bookmark and not bookmark.is_in_reach())
                raise
            except WorkerError:  # in an evaluation, halfway through `score`
                run.workers.interrupted |= run.job.survives
                raise
        finally:
            run.event = None
            run.workers.script.note()

    def as_before_failure(self) -> AbstractContextManager[None]:
        """Undo for a block what a failed `score` has changed, since a resume will call it again."""
        return self._before_failure.visited() if self._before_failure else nullcontext()
