"""Run one worker's towers on a batch, and exchange the results with the other workers."""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from turret import seeding
from turret.data.source import MicroBatch, describe
from turret.data.staging import Stager
from turret.distributed.group import WorkerGroup
from turret.distributed.transport.payloads import Payload
from turret.distributed.transport.tree import Tally
from turret.errors import TowerError, TurretError, listed
from turret.gradients.summation import Number
from turret.objects.assignments import Root
from turret.objects.trees import map_tensors, moves_its_own_way
from turret.out_of_memory import is_out_of_memory, let_go
from turret.state.attributes import Attributes, Writes
from turret.state.buffers import Buffers
from turret.state.generators import note_writes
from turret.state.job import Job
from turret.state.places import module_roots
from turret.state.train_state import TrainState
from turret.step.captured import Captured, toward_host
from turret.strategies.weights import Weights
from turret.torch_internals import is_jit_optimizing, set_jit_optimizing
from turret.tower import modes
from turret.tower.binding import Binding
from turret.tower.capture import Capture
from turret.tower.carried import Carried, copied
from turret.tower.compiling import VARIANTS, compiled
from turret.tower.context import Active, Context, WatchedContext, active
from turret.tower.gathering import Contribution, Gatherer, Meeting
from turret.tower.results import Log, Output, checked
from turret.tower.scheduler import Abandoned, TowerScheduler
from turret.tower.side_effects import SideEffects

# In each round of messages, a worker is at a meeting of towers, is about to start the gradients' collectives, or has
# finished: with towers or with none.
_MEETING, _STARTING, _FINISHED, _IDLE = range(4)
_OUTSIDE = vars(Active())

# CUDA's words for a fault of the GPU itself, rather than of the code.
_DEVICE_FAULTS = ("uncorrectable ECC error", "uncorrectable NVLink error", "is/are busy or unavailable")

_HINTS = {
    "Expected more than 1 value per channel": (
        "Batch norm cannot train on a slice of one example. Lower `towers`, drop the short last batch "
        "(a DataLoader with drop_last=True), or use turret.sync_batch_norm(model)."
    ),
    "deterministic implementation": (
        "exact=True needs a deterministic kernel for the operation named here. Replace it, or turn `exact` off."
    ),
    "fail_on_recompile_limit_hit": (
        f"Under `exact`, each shape of input is compiled by itself, up to {VARIANTS} of them. Pad to fewer shapes, or "
        "turn `compile` off."
    ),
    "support saved tensor hooks": "FullySharded needs such hooks. Use torch.autograd.grad, or another strategy.",
    "leaf Variable that requires grad": "Parameters are read-only in a tower. Change them in a callback.",
}


class Watcher(Protocol):
    """Observes running towers, to find out whether they can be replayed. It has put their input on the GPU."""

    def run(self, body: Callable[[MicroBatch], Any], micro_batch: MicroBatch) -> None:
        """Seed the tower, and call `body`."""

    def end_forward(self, context: Context) -> None: ...

    def gathers(self) -> None:
        """The tower is about to wait for others."""


class StepContext(NamedTuple):
    """The point in the run at which towers are called, and the key for their seeds."""

    step: int
    epoch: int
    key: int  # seeds tower 0
    repeat: int = 0  # of a secondary objective, within its step
    captured: Captured | None = None  # receives what callbacks want to see
    training: bool = True
    stride: int = 1  # between the keys of one tower and the next
    watcher: Watcher | None = None
    round: int = 0  # of `Rollouts`, if the towers are generating it


class Towers:
    """Runs one worker's towers. For each batch, use `run` with a body that makes the `call`, and then `report`."""

    def __init__(
        self,
        job: Job,
        state: TrainState,
        group: WorkerGroup,
        binding: Binding,
        buffers: Buffers,
        trained: Sequence[torch.Tensor] | None = None,
        weights: Weights | None = None,
        *,
        isolates: bool = True,
    ) -> None:
        """In training, `trained` lists the parameters that get gradients.

        Without `isolates`, a tower sees the attributes that the one before has written.
        """
        self.no_gather = ""  # if set, the feature that rules out `turret.gather`
        self.gatherers: dict[int, Gatherer] = {}
        self.gathered = False  # whether the towers have met, on any worker
        self.failure: TowerError | None = None
        self.attributes = Attributes(state.model, binding.function) if job.towers > 1 and isolates else None
        self.writes: Writes = []  # to attributes, which the latest run has left in the model
        self.carried: Carried | None = {}  # each tower's `context().state`; None where it cannot be kept
        self.drafts: Carried = {}  # the states that the latest run has left, until the caller accepts them
        self.meetings: list[list[Contribution]] | None = None  # if a list, the next run's are kept there
        self._replay: Iterator[list[Contribution]] | None = None
        self._side_effects: SideEffects | None = None
        self.weights = weights or Weights(group)
        self._job = job
        self._state = state
        self._group = group
        self._binding = binding
        self._buffers = buffers
        compiles = job.compile and trained is not None
        self._function = compiled(binding.function, exact=job.exact) if compiles else binding.function
        self._trained = trained or ()
        # A float16 overflow reruns the towers, which may have changed their inputs. A GPU always gets a copy.
        self._copies_inputs = job.precision == "fp16" or any(p.dtype is torch.float16 for p in self._trained)
        self._read_only = {} if trained is None else dict(state.model.named_parameters())
        self._recurrent = modes.recurrent_layers(state.model)
        self._stage = Stager(group.device) if group.device.type == "cuda" else None
        self._context = WatchedContext if job.cuda_graphs and self._stage and trained is not None else Context
        self._abandoned = False
        self._busy: list[bool] = []  # by worker, whether it had a tower in the latest run; empty if it is alone
        self._collectives_due = False  # whether any worker has announced collectives in the latest run
        self._jit_optimizes = is_jit_optimizing()

    def watch_side_effects(self, workers: int, *, is_early: bool = False) -> None:
        """Watch for writes to parameters and metrics that would be lost. If `is_early`, compare all weights too."""
        job, model = self._job, self._state.model
        watches_metrics = workers > 1 and job.refuses("metric")
        if watches_metrics or job.watches_parameters(workers):
            roots = module_roots(model) | {Root("", "code", ""): self._binding.function} if watches_metrics else {}
            compared = self.weights.resident(model) if is_early and job.refuses("parameter") else {}
            self._side_effects = SideEffects(model, roots, compared)

    def run(self, micro_batches: list[MicroBatch], at: StepContext, body: Callable[[MicroBatch], object]) -> None:
        """Call `body` for each micro-batch, each time with the same model. The first error is kept as `failure`."""
        self._micro_batches, self._at, self.failure, self.gatherers = micro_batches, at, None, {}
        self.gathered = self._abandoned = self._collectives_due = False
        self.drafts, self.writes, effects = {}, [], None if self._replay else self._side_effects
        if self.attributes:
            self.attributes.save()
        if effects and effects.needs_begin:
            self._group.catch_up()
            effects.begin()
        self._scheduler = TowerScheduler(
            [partial(self._attend, body, micro_batch) for micro_batch in micro_batches], self, self._convene
        )
        stamps = self.weights.stamps(self._read_only.values())
        with self.weights.computing(self, trains=bool(self._trained)), modes.weights_in_place(self._recurrent):
            try:
                self._scheduler.run()
            except Abandoned:
                self._abandoned = True
            finally:
                self._scheduler.close()
                vars(active).update(_OUTSIDE)
                for gatherer in self.gatherers.values():
                    gatherer.close()
                if self.attributes:
                    self.attributes.commit()
                    self.writes = self.attributes.kept
                    note_writes(self._state, self.writes)
        for parameter in self._trained if self._abandoned else ():
            parameter.grad = None
        problem = effects.found() if effects else None
        if micro_batches and stamps != (now := self.weights.stamps(self._read_only.values())):
            self._blame_write([name for name, a, b in zip(self._read_only, stamps, now, strict=True) if a != b])
        elif problem and micro_batches:
            self.fail(micro_batches[0].tower, problem, is_torn=True)

    @contextmanager
    def replaying(self, carried: Carried) -> Iterator[None]:
        """Let a tower run again on this worker alone, with `gather` answered from the kept `meetings`."""
        before = self.carried, self.drafts, self.writes, self.gathered
        self.carried, self._replay = carried, iter(self.meetings or ())
        try:
            yield
        finally:
            self.carried, self.drafts, self.writes, self.gathered = before
            self._replay = self.failure = None

    def _attend(self, body: Callable[[MicroBatch], object], micro_batch: MicroBatch) -> None:
        if self.failure:
            raise Abandoned
        if micro_batch.failure is not None:
            self.fail(micro_batch.tower, f"Loading its data raised {micro_batch.failure}")
            raise Abandoned
        if self.gatherers:  # an interleaved tower has a new thread
            torch.get_num_threads()  # which makes MKL take torch's count on this one
            set_jit_optimizing(self._jit_optimizes)
            if self._stage:
                torch.cuda.set_device(self._group.device)
        elif micro_batch is not self._micro_batches[0]:
            self._buffers.reset()
            if self.attributes:
                self.attributes.reset()
        threads = torch.autograd.is_multithreading_enabled()
        try:
            with self.weights.in_tower():
                self._at.watcher.run(body, micro_batch) if self._at.watcher else body(micro_batch)
        except Exception as error:
            if self._job.survives and self._group.index and any(clue in str(error) for clue in _DEVICE_FAULTS):
                raise  # which ends this worker, so that the others take over
            hints = "".join(f"{hint}\n" for clue, hint in _HINTS.items() if clue in str(error))
            if is_out_of_memory(error):
                hints += f"{self._job.advice_on_memory(in_tower=True)}\n"
                let_go(error)
            self.fail(micro_batch.tower, hints + describe(error), error)
            raise Abandoned from None
        finally:
            if self.attributes and (micro_batch is self._micro_batches[0] or micro_batch is self._micro_batches[-1]):
                self.attributes.keep(self._buffers.attributes_along, is_first=micro_batch is self._micro_batches[0])
            if micro_batch.tower in self.gatherers:
                torch.autograd.set_multithreading_enabled(threads)

    def trimmed(self, micro_batch: MicroBatch) -> MicroBatch:
        """Return the micro-batch without the keys that the tower does not take."""
        is_plain = isinstance(micro_batch.data, Mapping) and not moves_its_own_way(micro_batch.data)
        return micro_batch._replace(data=self._binding.taken(micro_batch.data)) if is_plain else micro_batch

    def staged(self, data: Any) -> Any:
        """Return the data as the tower gets it: on the GPU, or cloned if the tower may have to run again."""
        if self._stage:
            return self._stage(data)
        return map_tensors(torch.clone, data) if self._copies_inputs else data

    def seed(self, micro_batch: MicroBatch, at: StepContext) -> None:
        seeding.seed_all(at.key + at.stride * micro_batch.tower, self._group.device)

    def forward(self, micro_batch: MicroBatch, *, read_weight: bool) -> tuple[torch.Tensor, Number, list[Log]]:
        """`call` the tower function, and return its checked loss, the weight of that, and what it has logged."""
        return checked(self.call(micro_batch), read_weight=read_weight)

    def call(self, micro_batch: MicroBatch, capture: Capture | None = None) -> Output:
        """Call the tower function with its seeds, context and autocast. A `capture` may stop it early."""
        job, state, at, device = self._job, self._state, self._at, self._group.device
        data = micro_batch.data if at.watcher else self.staged(micro_batch.data)
        args, kwargs = self._binding.bind(data, partial=capture is not None and capture.stop)
        if at.captured and at.captured.request.exposed:
            capture = Capture(at.captured.request.exposed)
        if not at.watcher:
            self.seed(micro_batch, at)
        logs: list[Any] = []
        before = self.carried.get(micro_batch.tower) if self.carried else None
        active.context = context = self._context(
            *(
                at.step,
                at.epoch,
                micro_batch.tower,
                job.towers,
                micro_batch.offset,
                at.training,
                device,
                state.settings,
            ),
            copied(before) if before else {},
        )
        active.logs, active.capture, active.gather = logs, capture, self._gather
        self._group.clock.mark("data")
        self._group.catch_up()
        self.weights.begin_forward()
        try:
            with modes.autocast(job.precision, device, cache=not job.exact):
                result = self._function(state.model, *args, **kwargs)
        finally:  # a capture ends it with an exception
            if before or context.state:
                self._carry(micro_batch.tower, context.state)
        active.logs = None  # activation checkpointing runs code again, which must not log twice
        if at.watcher:
            at.watcher.end_forward(context)
        if capture and at.captured:
            at.captured.exposed[micro_batch.tower] = map_tensors(toward_host, capture.found)
            at.captured.names.update(capture.seen)
        self._group.clock.mark("forward")
        return Output(micro_batch, result, logs)

    def _carry(self, tower: int, state: dict[str, Any]) -> None:
        if self.carried is None:
            raise TurretError(
                "turret.context().state cannot be used with the Async strategy, which runs a tower's steps in no "
                "fixed order. Use a synchronous strategy."
            )
        self.drafts[tower] = copied(state)

    def fail(self, tower: int, problem: str, cause: Exception | None = None, *, is_torn: bool = False) -> None:
        """Record an error of a tower, unless there is one already."""
        at = self._at
        when = f"at step {at.step}" if at.training else f"in evaluation at step {at.step}"
        when = f"in round {at.round}, before step {at.step}" if at.round else when
        error = TowerError(
            f"Tower {tower} (`{self._binding.name}`) failed {when}. {problem}", tower=tower, step=at.step
        )
        error.__cause__ = None if isinstance(cause, TurretError) else cause
        error.is_torn = is_torn
        self.failure = self.failure or error

    def _blame_write(self, written: list[str]) -> None:
        self.failure = None  # an error from autograd about this write would be less clear
        self.fail(
            self._micro_batches[0].tower,
            f"It wrote to {listed(written)}, but parameters are read-only in a tower. "
            "Change them in a callback or in a hook on the optimizer's step.",
            is_torn=True,
        )

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.no_gather:
            raise TurretError(f"turret.gather and sync_batch_norm cannot be used with {self.no_gather}.")
        assert active.context is not None
        tower = active.context.tower
        if tower not in self.gatherers:
            if self._at.watcher:
                self._at.watcher.gathers()
            self.gatherers[tower] = Gatherer(tower, self._replayed if self._replay else self._scheduler.meet)
            torch.autograd.set_multithreading_enabled(False)  # backward passes meet too, each on its own thread
        return self.gatherers[tower](tensor)

    def _replayed(self, own: Contribution) -> Meeting:
        assert self._replay is not None
        return Meeting([own if each.tower == own.tower else each for each in next(self._replay)])

    def announce_collectives(self) -> None:
        """Tell the other workers that the last backward pass is about to start its first collective.

        Starting one can block the host until every worker has started it too. So from here on, no worker waits for a
        message until it has started all of them: see `report`.
        """
        self._group.clock.mark("backward")
        self._collectives_due = True
        self.weights.exchange((_STARTING, (None, None)))

    def _convene(self, own: list[Contribution]) -> Meeting:
        if self._collectives_due:
            raise Abandoned
        payload = Payload.of([each.tensor for each in own], self._group)
        heads = [(each.tower, each.label, each.differentiable) for each in own]
        met = self._meeting(self.weights.exchange((_MEETING, (heads, payload.metadata))), payload)
        if met is None:
            raise Abandoned
        return Meeting(met)

    def _meeting(self, told: list[tuple[int, Any]], payload: Payload) -> list[Contribution] | None:
        """Every tower's contribution, or None if the towers are not all at the same call. Collective."""
        heads, labels = zip(*(content if kind == _MEETING else ([], []) for kind, content in told), strict=True)
        present = [head for worker in heads for head in worker]
        kinds = {kind for kind, _ in told}
        self._collectives_due |= _STARTING in kinds
        if not kinds <= {_MEETING, _IDLE} or len({label for _, label, _ in present}) > 1:
            return None
        self.gathered = True
        tensors = payload.deliver(labels, self._group)
        met = [Contribution._make((*head, tensor)) for head, tensor in zip(present, tensors, strict=True)]
        if self.meetings is not None:
            self.meetings.append(met)
        return met

    def report(self, content: Any, tally: Tally | None = None, start: Callable[[], None] = lambda: None) -> list[Any]:
        """Return every worker's `content`. If any tower failed, raise on every worker. Collective.

        If a worker has announced collectives, all `start` those first.
        """
        if self._group.size == 1 and not (self.failure or self._abandoned):
            return [content]
        failure = self.failure and pickle.dumps(self.failure)
        trouble = (failure, self._abandoned)
        message = (_FINISHED if self._micro_batches else _IDLE, (trouble if any(trouble) else None, content))
        while True:
            if self._collectives_due:
                start()
            told = self.weights.exchange(message, tally)
            contents = [content for kind, (trouble, content) in told if kind >= _FINISHED and not trouble]
            if len(contents) == len(told):
                self._busy = [kind != _IDLE for kind, _ in told]
                return contents
            if all(kind >= _FINISHED for kind, _ in told):
                break
            self._meeting(told, Payload.of([], self._group))  # a worker without towers still has to take part
        troubles = {worker: trouble for worker, (_, (trouble, _)) in enumerate(told) if trouble}
        for worker, (failure, _) in troubles.items():
            if failure:
                own = self.failure if worker == self._group.index else None  # it has its cause attached
                raise self._group.together(own or pickle.loads(failure))
        raise self._group.together(
            TowerError(
                f"The towers of `{self._binding.name}` did not make the same calls of turret.gather at step "
                f"{self._at.step}. Every tower must gather equally often, and in the same order.",
                step=self._at.step,
            )
        )

    def update_idle_workers(self) -> None:
        """After `report`, send the first tower's writes to attributes to the workers that had no tower. Collective."""
        if not self.attributes or all(self._busy) or not any(self._busy):
            return
        first = self._busy.index(True)
        message = self._group.exchange(self.attributes.for_idle_workers() if self._group.index == first else None)[
            first
        ]
        if message and not self._micro_batches:
            self.attributes.follow(message)
            self.writes = self.attributes.kept

    # These implement the scheduler's `TowerState`, which gives each interleaved tower its own state.

    def fresh(self) -> Any:
        return _OUTSIDE, None, self._buffers.copies(), [None] * len(self._trained), []

    def get(self) -> Any:
        gradients = [parameter.grad for parameter in self._trained]
        generators = seeding.get_state(self._group.device)
        own = self.attributes.own() if self.attributes else []
        return vars(active).copy(), generators, self._buffers.current(), gradients, own

    def set(self, state: Any) -> None:
        running, generators, buffers, gradients, own_attributes = state
        if self.attributes:
            self.attributes.switch(own_attributes)
        vars(active).update(running)
        if generators:
            seeding.set_state(generators, self._group.device)
        self._buffers.install(buffers)
        for parameter, gradient in zip(self._trained, gradients, strict=True):
            parameter.grad = gradient
