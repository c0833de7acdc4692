"""The chief's hold on the workers: start or join them, command them, and keep them in step with callbacks."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from turret import seeding
from turret.chief.preparation import check_combination, check_shipping, prepare
from turret.cluster import devices as device_choice
from turret.cluster import settings, shipping, surroundings
from turret.cluster.arena import Arena
from turret.cluster.collectives import PeerLostError
from turret.cluster.crew import Crew
from turret.cluster.launchers import Launch
from turret.cluster.stalls import Watchdog, warning_if_slow
from turret.cluster.team import Team
from turret.data.feed import Position
from turret.data.source import Source
from turret.engine import controls
from turret.engine.changes import Changes, Snapshot, buffers_of
from turret.engine.job import Job, Wants
from turret.engine.scaling import Scaling
from turret.engine.worker import PARTING, ROUTINE, SHIPMENT, SURROUNDINGS, Worker, serve
from turret.errors import TurretError, WorkerError, logger
from turret.strategies.sharded import ShardedOptimizer

# Sessions that a fork has inherited. Freeing their Gloo groups there would wait for threads that it lacks.
_inherited: list["Session"] = []


class Session:
    """Under a launcher every rank has one, and those of the other ranks only `follow`."""

    def __init__(self, job: Job, devices: list[torch.device], launch: Launch | None) -> None:
        """Under a `launch`, `devices` holds this rank's alone."""
        self.job = job
        self.devices = devices
        self.launch = launch
        self.worker = Worker(Team(devices[0]))
        self.worker.job = job
        self.positions: dict[str, Position] = {}  # as of the last `stop` or resume
        self.scalings = {task.name: Scaling.initial(job.precision) for task in job.tasks}
        self.unreached: set[str] | None = None  # parameters without a gradient, as of the last `stop`
        self.torn = False  # whether an update may have been cut off halfway
        self.seconds: list[dict[str, float]] = []  # each worker's time by phase, from `stop_clock`
        self._crew: Crew | None = None
        self._watchdog: Watchdog | None = None
        self._snapshot: Snapshot | None = None
        self._while_training = ExitStack()
        self._clock_running: tuple[str | None] | None = None
        self._warned_idle = False
        self._in_shards = False  # whether other workers hold optimizer state that the chief lacks
        self._threads = 1
        self._owner = os.getpid()

    @property
    def team(self) -> Team:
        return self.worker.team

    @property
    def is_chief(self) -> bool:
        return self.launch is None or self.launch.rank == 0

    @property
    def available(self) -> int:
        """How many devices the user gave."""
        return self.launch.size if self.launch else len(self.devices)

    @property
    def size(self) -> int:
        """How many workers the job runs on."""
        return self.launch.size if self.launch else min(len(self.devices), self.job.towers)

    @contextmanager
    def entered(self, method: str, source: Source | None = None) -> Iterator[None]:
        """Around a public method, with its data: the caller's generators and torch settings are put back afterwards."""
        device = self.devices[0]
        with ExitStack() as stack:
            stack.enter_context(seeding.preserved(device))
            stack.enter_context(settings.preserved())
            if device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))
            self._threads = torch.get_num_threads()
            settings.apply(settings.EXACT if self.job.exact else {})
            stack.callback(self._leave)
            if self.launch and self.launch.size > 1:
                self._greet(self.launch, method, source)
            yield

    def _greet(self, launch: Launch, method: str, source: Source | None) -> None:
        """Wait, for as long as it takes, until every rank has called the same method."""
        rule = "Every rank must call the same Trainer methods, in the same order."
        try:
            with warning_if_slow(f"Rank {launch.rank} is waiting for the other ranks to call `{method}`. {rule}"):
                if self.team.size < launch.size:
                    self.worker.team = launch.join(self.devices[0])
                methods, counts = zip(*self.team.exchange((method, len(self.job.known))), strict=True)
        except BaseException as error:
            self.close()
            if isinstance(error, PeerLostError):
                raise WorkerError(
                    f"Rank {launch.rank} called `{method}`, but another rank has ended. {rule}"
                ) from error
            raise
        for rank, theirs in enumerate(methods):
            if theirs != methods[0]:
                raise TurretError(f"Rank 0 called `{methods[0]}`, but rank {rank} called `{theirs}`. {rule}")
        # A script may give its callbacks to rank 0 alone, and then their data has to travel.
        self.worker.in_common = ([source] if source else []) + (self.job.known if len(set(counts)) == 1 else [])

    def _leave(self) -> None:
        self._stop_watching()
        self.worker.in_common = None
        self.team.shared_error = None  # its traceback would keep the trainer, and so the workers, alive

    def _stop_watching(self) -> None:
        if self._watchdog:
            self._watchdog.close()
            self._watchdog = None

    def summon(self) -> None:
        """Start any worker processes that are missing, without waiting for them."""
        if self.available > self.job.towers and not self._warned_idle:
            self._warned_idle = True
            logger.warning(
                "There are %d devices but only %d tower(s), so %d device(s) will idle. Raise `towers` to use them.",
                *(self.available, self.job.towers, self.available - self.job.towers),
            )
        if self.launch is None and (self.team.lost or self.team.size != self.size):
            self.close()
            if self.size > 1:
                self._crew = Crew(self.devices[: self.size], serve)
                self._crew.team.signal = self.team.signal
                self.worker.team = self._crew.team
        if self.launch is None and not self.job.exact:
            share = max(1, min(self._threads, device_choice.cores()) // self.size)
            settings.apply({"threads": share if self._crew else self._threads})

    def close(self) -> None:
        """End the other workers, or leave them."""
        if os.getpid() != self._owner:
            _inherited.append(self)
            return
        self._stop_watching()
        crew, team, self._crew = self._crew, self.team, None
        self.worker.team = Team(self.devices[0])
        self.team.signal = team.signal
        if crew:
            crew.close()
        else:
            team.close()

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """Around a command. After an error that the workers do not all share, they are given up."""
        team = self.team
        if team.size > 1 and self._watchdog is None:
            self._watchdog = Watchdog(team, self._crew)
        team.busy = True
        try:
            yield
        except BaseException as error:
            if error is team.shared_error and not team.lost:
                raise
            cause = (
                self._crew.cause_of_loss() if self._crew and (isinstance(error, PeerLostError) or team.lost) else None
            )
            self.close()
            if self.worker.training:
                self.torn = True
                self.positions = self.worker.own_positions()
            self._wind_down()
            if cause and isinstance(error, Exception):
                raise WorkerError(cause) from None
            raise
        finally:
            team.busy = False

    def _call(self, name: str, *arguments: Any) -> Any:
        """Have every worker carry out a command."""
        with self._in_step():
            if self.team.size > 1:
                self.team.links.broadcast(ROUTINE + shipping.dumps((name, arguments)))
            return getattr(self.worker, name)(*arguments)

    def _ship(self, name: str, *arguments: Any, known: bool) -> None:
        """Send the others a command that holds the user's objects, and wait until they have read it."""
        job, arena = self.job, Arena() if self._crew else None
        own = [*job.model.parameters(), *buffers_of(job.model).values()]
        own += [
            v for task in job.tasks for s in task.optimizer.state.values() if isinstance(s, dict) for v in s.values()
        ]
        private = {t.untyped_storage()._cdata for t in own if isinstance(t, torch.Tensor) and t.layout == torch.strided}
        try:
            message = SHIPMENT + shipping.dumps((name, arguments), arena, private, self.worker.known() if known else ())
        except Exception as error:
            check_shipping(job)
            shipping.check("data", arguments)
            raise TurretError(f"The job cannot be shipped to the other workers: {error}") from error
        with self._in_step():
            if self._crew:
                self._crew.connect()
                self.team.links.broadcast(SURROUNDINGS + surroundings.current())
            self.team.links.broadcast(message)
            self.team.agree(lambda: None)
        if arena and not known:
            arena.move_in()

    def _load(self) -> None:
        """Give every worker the job as it stands now."""
        job = self.job
        self.summon()
        prepare(job, self.devices[0])
        check_combination(job, self.size)  # hooks may have come since the constructor
        controls.read(job)  # refuses bad settings on one worker, as it would on several
        if self._crew:
            self._ship("receive_job", job, settings.current(), known=False)
        elif self.team.size > 1:
            shared = {name: value for name, value in settings.current().items() if name != "threads"}
            self._call("mirror_job", Changes.everything(job), job.towers, job.facts(self.devices[0]), shared)

    def start(self) -> None:
        """Get every worker ready to train."""
        self._load()
        try:
            self._call("start", self.positions, self.scalings)
        except BaseException:
            self._wind_down()
            raise
        if isinstance(self.job.strategy, ShardedOptimizer) and self.team.size > 1:
            for task in self.job.tasks:  # so that a callback which saves the optimizer saves all of it
                hook = task.optimizer.register_state_dict_pre_hook(lambda _: self._collect_state())
                self._while_training.callback(hook.remove)
                hook = task.optimizer.register_load_state_dict_post_hook(lambda _: setattr(self, "_in_shards", False))
                self._while_training.callback(hook.remove)

    def stop(self) -> None:
        """Make the chief's model and optimizers whole and ordinary."""
        if self.worker.training is None:
            return
        try:
            self.stop_clock()
            self._collect_state()
            self.positions = self._call("collect_positions")
        finally:
            if self.worker.training:
                self.unreached = self.find_unreached()
                self._call("stop")
            self._wind_down()

    def _wind_down(self) -> None:
        self._snapshot = self._clock_running = None
        self._while_training.close()
        self.worker.stop()

    def find_unreached(self) -> set[str]:
        """The trained parameters that have had no gradient yet."""
        now = self.worker.training.unreached() if self.worker.training else self.unreached or set()
        return now if self.unreached is None else now & self.unreached

    def _collect_state(self) -> None:
        if isinstance(self.job.strategy, ShardedOptimizer) and self.team.size > 1:
            snapshot = self._snapshot
            unchanged = snapshot and not snapshot.states_changed()
            self._call("collect_state", snapshot.states_cleared() if snapshot else [])
            self._in_shards = False
            if snapshot and unchanged:
                snapshot.note_states()

    def watch(self) -> None:
        """A callback that may change things is about to run."""
        if self._snapshot is None and self.worker.training:
            self._snapshot = Snapshot(
                self.job, alone=self.team.size == 1, weights_shared=self.worker.training.weights_shared
            )

    def sync(self) -> None:
        """Repeat on every worker what callbacks have changed since `watch`."""
        snapshot = self._snapshot
        if snapshot is None:
            return
        if self._in_shards and snapshot.states_changed() and not snapshot.states_cleared():
            raise TurretError(
                "A callback changed `optimizer.state`, of which this process holds only its own part under "
                "ShardedOptimizer. Call optimizer.state_dict() first, which gathers the rest."
            )
        if snapshot.restructured():
            clock = self._clock_running
            self.stop()
            self.start()
            if clock:
                self._call("start_clock", clock[0] is not None)
                self._clock_running = clock
        elif changes := snapshot.changes():
            self._call("change", changes)
        self._snapshot = None

    @contextmanager
    def changing_controls(self) -> Iterator[None]:
        """Around a change to plain values only: the workers repeat it, and no tensor is copied or compared."""
        if self.team.size == 1 or self._snapshot is not None:
            yield
            return
        before = controls.read(self.job)
        yield
        if changed := controls.changed(before, controls.read(self.job)):
            self._call("change", Changes(changed, {}))

    def peek(self) -> bool:
        self.sync()
        return self._call("peek")

    def train(self, step: int, wants: Wants) -> None:
        self.sync()
        self._in_shards = isinstance(self.job.strategy, ShardedOptimizer) and self.team.size > 1
        self._call("train", step, wants)

    def current_positions(self) -> dict[str, Position]:
        """Where the data stands, for a checkpoint."""
        self.sync()
        return self._call("collect_positions") if self.worker.training else self.positions

    def evaluate(self, source: Source, step: int, epoch: int, outputs: list[str] | None) -> dict[str, Any]:
        watching = self._snapshot is not None
        if self.worker.training:
            self.sync()
        else:
            self._load()
        try:
            facts = None
            if self.team.size > 1:
                facts = self.worker.facts_of(source) if self.launch else None
                self._ship("evaluate", source, step, epoch, outputs, facts, known=True)
            with self._in_step():
                return self.worker.evaluate(source, step, epoch, outputs, facts)
        finally:
            if watching:
                self.watch()

    def start_clock(self, trace_folder: str | None) -> None:
        """Time each worker's phases until `stop_clock`, or the end of training."""
        self._call("start_clock", trace_folder is not None)
        self._clock_running, self.seconds = (trace_folder,), []

    def stop_clock(self) -> None:
        running, self._clock_running = self._clock_running, None
        if running:
            earlier, self.seconds = self.seconds, self._call("stop_clock", *running)
            for before, phases in zip(earlier, self.seconds, strict=False):  # the workers started afresh in between
                phases.update({phase: phases[phase] + seconds for phase, seconds in before.items()})

    def part(self, message: bytes) -> None:
        """Under a launcher, release the other ranks from `follow`."""
        with self._in_step():
            self.team.links.broadcast(PARTING + message)
        self._take_leave()

    def _take_leave(self) -> None:
        """Gloo drops what is unsent when a process ends, so none goes on until all have the parting message."""
        with suppress(PeerLostError):  # one of them is ahead, and has ended
            self.team.signal = max(self.team.links.exchange(bytes([self.team.signal])))[0] or self.team.signal

    def follow(self) -> bytes:
        """On a launched rank other than 0: serve the chief, and return its parting message."""
        try:
            prepare(self.job, self.devices[0])
            self._watchdog = Watchdog(self.team, None)
            message = self.worker.serve()
            self._take_leave()
            return message
        except BaseException:
            self.close()
            raise
        finally:
            self.worker.stop()
