"""The commands that the chief gives, and every worker, the chief too, carries out."""

import errno
import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from turret import seeding
from turret.checkpoint import files, shard_writing
from turret.checks import agreement
from turret.checks.verify.trial import losses_alone
from turret.data.feed import Feed, Position
from turret.data.rollouts import RolloutFeed, Round
from turret.data.source import MicroBatch, Source, describe
from turret.distributed import heap, settings
from turret.distributed.group import WorkerGroup
from turret.distributed.processes import interpreter_state
from turret.distributed.transport import shipping
from turret.distributed.transport.shipping import Serialized
from turret.errors import TurretError
from turret.objects.assignments import Assignment, Place, carry_out
from turret.objects.contents import fingerprint
from turret.objects.fields import Absent, find, get
from turret.state import generators, imports, weight_views
from turret.state.buffers import Buffers
from turret.state.changes import Changes
from turret.state.job import Job
from turret.state.places import roots
from turret.state.placing import place
from turret.state.train_state import PRIMARY, TrainState
from turret.step.captured import Captured, CaptureRequest
from turret.step.dry_run import dry_run
from turret.step.evaluation import Evaluation, Request
from turret.step.generation import Generated, Generation
from turret.step.objective import DataEndedError
from turret.step.scoring import Scoring
from turret.step.towers import StepContext
from turret.strategies.base import Strategy
from turret.strategies.fully_sharded.model import ShardedModel
from turret.strategies.fully_sharded.moving_average import MovingAverage
from turret.strategies.fused import release_counts
from turret.strategies.weights import Weights
from turret.tensors import Edit
from turret.torch_internals import spare_parametrized_weights
from turret.tower import modes
from turret.worker.executor import Executor, SynchronousExecutor

# The first byte of a command. Workers confirm one with the user's objects, since they may fail to unpickle it.
ROUTINE, USERS_OBJECTS, INTERPRETER, PARTING = b"r", b"s", b"u", b"p"


class Command(NamedTuple):
    """A call of one of `Worker`'s methods, as the chief sends it."""

    method: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def __call__(self, worker: "Worker") -> Any:
        return self.method(worker, *self.arguments, **self.options)


class Worker:
    """Every public method is collective, except `known`, `facts_of`, `own_positions`, `positions_alone` and `stop`."""

    job: Job
    state: TrainState

    def __init__(self, group: WorkerGroup) -> None:
        self.group = group
        self.executor: Executor | None = None
        self.feeds: dict[str, Feed] = {}
        self.in_common: list[Any] | None = None  # under a launcher: the data that every rank has its own copy of
        self.whole_averages: dict[str, torch.Tensor] = {}  # on the chief: what `take_average` scatters
        self._averages: dict[int, MovingAverage] = {}
        self._generation: Generation | None = None
        self._undo = ExitStack()
        self._views: list[weight_views.WeightView] = []
        self._profiler: torch.profiler.profile | None = None

    @property
    def _deployed(self) -> Executor:
        """The executor, for the commands that come between `start` and `stop`."""
        assert self.executor is not None
        return self.executor

    @property
    def rollouts(self) -> RolloutFeed:
        feed = self.feeds[PRIMARY]
        assert isinstance(feed, RolloutFeed)
        return feed

    def serve(self) -> Serialized:
        """Carry out the chief's commands until it sends a parting message, and return that."""
        while True:
            message, storages = self.group.broadcast()
            kind, serialized = message[:1], Serialized(message[1:], storages)
            del message, storages  # they may be as large as the model
            if kind == PARTING:
                return serialized
            if kind == INTERPRETER:
                interpreter_state.adopt(serialized.message)
                continue
            try:
                self.group.busy = True
                command = shipping.unpack(serialized) if kind == ROUTINE else self._unpack(serialized, self.known())
                del serialized
                command(self)
            except TurretError as error:
                if error is not self.group.shared_error:
                    raise
            finally:
                self.group.busy, command = False, None

    def _unpack(self, serialized: Serialized, known: list[Any]) -> Any:
        def unpacked() -> Any:
            try:
                return shipping.unpack(serialized, known) if self.group.index else None
            except Exception as error:
                raise TurretError(
                    f"Worker {self.group.index} could not unpickle what the chief shipped. Classes must be defined in "
                    f"the script or notebook, or in a module on sys.path. The error: {describe(error)}"
                ) from error

        return self.group.agree(unpacked)

    def known(self) -> list[Any]:
        """What every worker holds already, so that a pickle need only refer to it: data, and the model's parts."""
        if not hasattr(self, "job"):
            return []
        model = self.state.model
        data = self.job.kept_data if self.in_common is None else self.in_common
        return [*data, *model.modules(), *model.parameters(), *model.buffers()]

    def forget_job(self) -> None:
        """Drop the job to make room for the next. Only workers other than the chief call this."""
        imports.forget()
        seeding.own_generators = {}
        if hasattr(self, "job"):
            large = heap.is_large(self.state.model)
            del self.job, self.state
            if large:
                heap.collect()

    def compare_imports(self, marks: imports.Marks) -> list[Place]:
        """Return, on the chief, the places where any worker's imported modules differ from the chief's."""
        told = self.group.gather(imports.differing(marks) if self.group.index else [])
        return [place for places in told for place in places]

    def try_unpickling(self, pickles: dict[int, bytes]) -> set[int]:
        """Return, on the chief, the keys of the pickles that some worker cannot load."""
        failed = set()
        for key, message in pickles.items() if self.group.index else ():
            try:
                pickle.loads(message)
            except Exception:
                failed.add(key)
        return set().union(*self.group.gather(failed))

    def receive_job(
        self, job: Job, state: TrainState, torch_settings: dict[str, Any], patches: list[Assignment]
    ) -> None:
        self.job, self.state = job, state
        settings.apply(torch_settings)
        imports.adopt(patches)
        generators.install(job, state)

    def mirror_job(
        self,
        everything: Changes,
        towers: int,
        survives: bool,
        strategy: Strategy,
        facts: Any,
        torch_settings: dict[str, Any],
    ) -> None:
        """Make the job and the state that this rank built equal to the chief's."""

        def mirror() -> None:
            if self.group.index:
                self.state.generators = everything.progress["generators"]
                generators.install(self.job, self.state)
                self._compare(self.job.facts(self.group.device), facts, "")
                is_own = type(strategy) is type(self.job.strategy)  # each rank may have named its own folder
                self.job.strategy_in_use = self.job.strategy if is_own else strategy
                place(self.job, self.state, self.group.device, on_chief=False)
                everything.apply(self.state, strategy.home or self.group.device)

        settings.apply(torch_settings)
        self.job.towers, self.job.survives = towers, survives
        self.group.agree(mirror)

    def _compare(self, own_facts: dict[str, Any], facts: dict[str, Any], where: str) -> None:
        for name, own in own_facts.items():
            if own != facts.get(name):
                raise TurretError(
                    f"Rank {self.group.index} and rank 0 disagree on {name}{where}: {own} and {facts.get(name)}. "
                    "Every rank must build the same Trainer on the whole data; seed any random split or synthetic data."
                )

    def facts_of(self, source: Source) -> dict[str, Any]:
        """Return the facts that ranks must agree on when each holds its own copy of this data."""
        with seeding.preserved(self.group.device):
            return replace(self.job, objectives=[replace(self.job.primary, source=source)]).facts(self.group.device)

    def take_changes(self, changes: Changes) -> list[str]:
        """Repeat the chief's changes. On the chief, return the names of any objects that a worker could not find."""
        not_found = self._assign(changes.assignments if self.group.index else []) if changes.assignments else []
        if changes.generators is not None:
            self.state.generators = changes.generators
            generators.install(self.job, self.state)
        for feed in self.feeds.values() if changes.reopens_data else ():
            feed.reopen()
        if self.group.index:
            changes.apply(self.state, self.group.device)
        if changes.scatters_weights:
            self._deployed.weights.scatter()
        return not_found

    def _assign(self, assignments: list[Assignment]) -> list[str]:
        where = roots(self.job, self.state) if assignments else {}
        imports.note_changes(assignments)
        for each, objective in product(assignments, self.job.objectives):
            objective.source.pass_start.spare(find(where, each.path), each.key)
        failed = carry_out(assignments, where)
        told = self.group.gather([str(each) for each in failed if each.root.kind != "kept"])
        return sorted({name for names in told for name in names})

    def fingerprints(self, places: list[Place]) -> list[int]:
        """Return, on the chief, the fingerprints of worker 1's values at these places."""
        where = roots(self.job, self.state)
        owners = [(find(where, path), key) for path, key in places] if self.group.index == 1 else []
        told = self.group.gather([0 if owner is Absent else fingerprint(get(owner, key)) for owner, key in owners])
        return told[1] if told else []

    def follow_views(self) -> None:
        """Find the views of weights that callbacks have stored, so that they follow when the weights move back."""
        self._views = weight_views.find(self.job, self.state)

    def imported(self) -> list[str]:
        """Return, on the chief, the names of the modules that worker 1 has imported."""
        told = self.group.gather(list(sys.modules) if self.group.index == 1 else [])
        return told[1] if told else []

    def compare(self) -> None:
        self._deployed.compare()

    def check_graphs(self) -> None:
        assert self._deployed.graph_runner
        self._deployed.graph_runner.check()

    def compare_data(self, source: Source | int) -> None:
        """Check that all workers read the same from a dataset that they open anew. An int is an objective's index."""
        source = self.job.objectives[source].source if isinstance(source, int) else source
        agreement.check_reopened(source, self.job.shard(self.group, "reopened"))

    def start(self) -> None:
        """Deploy the strategy."""
        job, state = self.job, self.state
        for objective in job.objectives:
            if self.group.index or objective.name not in self.feeds:  # the chief's streams carry on
                self.feeds[objective.name] = objective.feed(state.positions.get(objective.name))
        for optimizer in state.optimizers.values():
            self._undo.callback(release_counts, optimizer)
        trained = {name for plan in job.plans(state, 1) for name in plan.names}
        state.unreached = trained if state.unreached is None or not state.examples else trained & state.unreached
        heap.keep_freed_memory(True)
        self._undo.callback(heap.keep_freed_memory, False)
        if heap.is_large(state.model):
            self._undo.callback(heap.collect)  # the executor and its reducers
        self._views = weight_views.find(job, state)
        self._undo.callback(lambda: weight_views.follow(self._views))
        self.executor = (job.strategy.executor or SynchronousExecutor)(job, state, self.group, self.feeds, self._undo)
        weight_views.follow(self._views)
        self._undo.enter_context(modes.weights_in_place(modes.recurrent_layers(state.model)))  # in callbacks too
        self._undo.callback(spare_parametrized_weights())
        for reducer in self.executor.reducers.values():
            reducer.take_state()

    def set_edits(self, edits: list[Edit]) -> None:
        self._deployed.edits = edits

    def train(self, step: int, request: CaptureRequest | None) -> None:
        """Train on a worker other than the chief, which calls its executor itself."""
        self._deployed.train(step, request, None)

    def generate(self, at: StepContext) -> Generated:
        """Return, on the chief, the examples that the next prompts give."""
        executor, prompts = self._deployed, self.rollouts.prompts()
        if prompts is None:
            raise self.group.together(DataEndedError(""))
        if self._generation is None:  # it records the model's attributes, which takes a while
            self._generation = Generation(self.job, self.state, self.group, executor.buffers, executor.weights)
        self.group.clock.mark("callbacks")
        return self._generation.run(prompts, at)

    def begin_round(self, new: Round, examples: bytes) -> None:
        """Take on the round that the chief has begun, with these pickled examples."""
        received = self._unpack(Serialized(examples), [])
        if self.group.index:
            self.rollouts.begin(new._replace(examples=received))

    def dry_run(self, spares: bool) -> None:
        assert isinstance(self.executor, SynchronousExecutor)
        dry_run(self.executor.objectives, spares)

    def gather_captured(self) -> Captured | None:
        """Return, on the chief, what callbacks asked to see of all towers in the last step."""
        own, self._deployed.captured = self._deployed.captured, None
        for other in self.group.gather(own)[1:]:
            if own and other:
                own.include(other)
        return own

    def peek(self) -> bool:
        return self._deployed.peek()

    def gather_optimizer_state(self, but: list[str], for_good: bool) -> None:
        """Gather the optimizers' state on the chief, except for the optimizers whose keys are in `but`."""
        for reducer in self._deployed.reducers.values():
            reducer.gather_state([self.state.optimizers[key] for key in but], for_good=for_good)

    def outline_optimizer_state(self) -> None:
        for reducer in self._deployed.reducers.values():
            reducer.outline_state()

    def gather_weights(self) -> None:
        self._deployed.weights.gather()

    def write_shards(self, order: shard_writing.Order) -> list[shard_writing.Receipt]:
        return shard_writing.write(self.group, self._deployed.weights, order)

    def start_average(self, key: int, dtypes: dict[str, torch.dtype]) -> None:
        weights = self._deployed.weights
        assert isinstance(weights, ShardedModel)
        self._averages[key] = MovingAverage(weights, dtypes)

    def take_average(self, key: int) -> dict[str, torch.Tensor]:
        return self._averages[key].take(self.whole_averages)

    def move_average(self, key: int, share: float) -> None:
        self._averages[key].move(share)

    def give_back_average(self, key: int) -> dict[str, torch.Tensor]:
        return self._averages.pop(key).give_back()

    def checksums(self, names: list[str]) -> list[int]:
        return self._deployed.weights.checksums(self.state.model, names)

    def gather_progress(self) -> None:
        """Bring the chief's `state.positions` and `state.carried` up to date, with every worker's."""
        told = self.group.gather((self.group.agree(self._positions), self.state.carried))
        if not told:
            return
        self.state.positions = told[0][0]
        for positions, carried in told[1:]:
            for name, by_tower in carried.items():
                self.state.carried[name].update(by_tower)
            for name, position in positions.items():
                self.state.positions[name]["streams"] = self.state.positions[name]["streams"] | position["streams"]

    def _positions(self) -> dict[str, Position]:
        try:
            return {name: feed.position() for name, feed in self.feeds.items() if self._deployed.reads(name)}
        except Exception as error:
            raise TurretError(f"The `state_dict()` of a stream in `data` raised {describe(error)}") from error

    def own_positions(self) -> dict[str, Position]:
        """Return the data positions without the streams' own state, which a resume makes up for by replaying."""
        return {name: feed.position(with_streams=False) for name, feed in self.feeds.items()}

    def positions_alone(self) -> dict[str, Position]:
        """Return the data positions, with as much of the streams' state as the chief knows without the others."""
        known = self.state.positions
        return {name: feed.position_since(known.get(name)) for name, feed in self.feeds.items()}

    def synchronize(self) -> None:
        """Wait until every GPU has done its work. A worker may then be killed without harm to the others' results."""
        torch.cuda.synchronize(self.group.device)
        self.group.barrier()

    def stop(self) -> None:
        """Make model and optimizers ordinary again."""
        if self.executor and self.group.index and self.in_common is None:  # a worker that Turret has started
            self.group.signal = 0  # the chief has heard of it, and the next `fit` is not to stop for it again
        self.executor, self._generation, self._averages, self.whole_averages = None, None, {}, {}
        for name, feed in list(self.feeds.items()):
            if self.group.index or not feed.source.on_chief:
                self.feeds.pop(name).close()
        self._undo.close()
        self._views = []
        self.group.clock.stop()
        if self._profiler:
            self._profiler.stop()
            self._profiler = None

    def evaluate(self, request: Request, facts: dict[str, Any] | None, scoring: Scoring | None = None) -> Any:
        """Evaluate or predict. If each worker has its own copy of the data, it must match the chief's `facts`."""
        group, executor, source = self.group, self.executor, request.source
        if facts:
            group.agree(lambda: self._compare(self.facts_of(source) if group.index else {}, facts, " in evaluation"))
        with ExitStack() as undo:
            weights = self._weights(undo)
            buffers = executor.buffers if executor else Buffers(self.state.model, undo)
            evaluation = Evaluation(self.job, self.state, group, buffers, request, weights)
            return evaluation.outputs() if request.predicts else evaluation.metrics(scoring)

    def _weights(self, undo: ExitStack) -> Weights:
        if self.executor:
            return self.executor.weights
        return self.job.strategy_in_use.deploy_weights(self.group, self.state.model, undo)

    def losses(self, micro_batches: dict[str, MicroBatch]) -> list[dict[str, float]]:
        """Return, on the chief, every worker's loss for each objective's micro-batch. Nothing is changed."""
        self.group.barrier()
        with ExitStack() as undo:
            weights = self._weights(undo)
            own = losses_alone(self.job, self.state, micro_batches, self.group.device, weights)
            weights.exchange(None)
        return self.group.gather(own)

    def start_clock(self, trace: bool) -> None:
        """Time the phases of a step, and with `trace` run torch's profiler too."""
        if trace:
            self._profiler = torch.profiler.profile()
            self._profiler.start()
        self.group.barrier()
        self.group.clock.start()

    def stop_clock(self, trace_folder: str | None) -> list[dict[str, float]]:
        """Stop timing, and return, on the chief, each worker's seconds by phase."""
        self.group.clock.mark("callbacks")
        seconds = self.group.clock.read()
        self.group.clock.stop()
        profiler, self._profiler = self._profiler, None
        if profiler:
            profiler.stop()
            self.group.agree(partial(_write_trace, profiler, Path(f"{trace_folder}/worker-{self.group.index}.json")))
        return self.group.gather(seconds)


def _write_trace(profiler: torch.profiler.profile, path: Path) -> None:
    with files.writing(path):
        path.unlink(missing_ok=True)
        profiler.export_chrome_trace(str(path))  # it only logs a failure
        if not (path.exists() and path.read_bytes().rstrip().endswith(b"}")):
            raise OSError(errno.ENOSPC, "torch's profiler could not write all of it")


def serve(group: WorkerGroup) -> None:
    """Serve the chief for as long as this group lasts. A worker process that Turret started runs this."""
    worker = Worker(group)
    try:
        worker.serve()
    finally:  # it may be given a place in another group
        group.leave_memory()
        worker.stop()
        worker.forget_job()
