"""The chief's connection to the workers: start or join them, give them the job, and command them."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch

from turret import seeding
from turret.chief import launched
from turret.chief.checkpointing.script_saving import ScriptSaver
from turret.chief.faulty import FaultyDevices
from turret.chief.preparation import check_combination, check_shipping, prepare, prepare_to_follow
from turret.chief.script import Script
from turret.data import handles
from turret.data.source import Source
from turret.distributed import devices as device_choice
from turret.distributed import settings
from turret.distributed.group import WorkerGroup
from turret.distributed.launchers import Launch
from turret.distributed.processes import interpreter_state
from turret.distributed.processes.heartbeat import Heartbeat
from turret.distributed.processes.stalls import Watchdog, warning_if_slow
from turret.distributed.processes.supervision import WorkerProcesses
from turret.distributed.transport import shippable, shipping
from turret.distributed.transport.collectives import PeerLostError
from turret.distributed.transport.shared_pool import SharedPool
from turret.distributed.transport.shipping import Serialized
from turret.distributed.turns import taking_turns
from turret.errors import TurretError, WorkerError, listed, logger
from turret.objects.assignments import ON_CHIEF, Assignment
from turret.objects.trees import tensors_in
from turret.objects.walking import is_writer
from turret.state import generators, imports, plain_attributes
from turret.state.changes import Changes
from turret.state.job import Job
from turret.state.optimizers import export
from turret.state.places import roots
from turret.state.train_state import TrainState
from turret.strategies.released import is_released
from turret.torch_internals import storage_id
from turret.worker.commands import INTERPRETER, PARTING, ROUTINE, USERS_OBJECTS, Command, Worker, serve

P = ParamSpec("P")
T = TypeVar("T")

# Connections that a fork has inherited. Freeing their Gloo groups there would wait for threads that it lacks.
_inherited: list["Connection"] = []


class Connection:
    """The chief's link to the workers. Under a launcher every rank has one, and the other ranks only `follow`."""

    def __init__(self, job: Job, state: TrainState, devices: list[torch.device], launch: Launch | None) -> None:
        """Under a `launch`, `devices` holds this rank's alone."""
        self.job = job
        self.state = state
        self.devices = devices
        self.launch = launch
        self.worker = Worker(WorkerGroup(devices[0]))
        self.worker.job, self.worker.state = job, state
        self.script = Script(job, state, needed=len(devices) > 1 or launch is not None or job.keeps_checkpoints)
        self.script_saver = ScriptSaver(job, state, self.script)
        self.local_run_dir: Path | None = None
        self.kept_streams: list[Source] = []  # which callbacks will evaluate
        self._processes: WorkerProcesses | None = None
        self._watchdog: Watchdog | None = None
        self._heartbeat: Heartbeat | None = None
        self._faulty = FaultyDevices()
        self.waits_for_all = True  # otherwise the workers that are ready begin, and the rest join later
        self._is_resized = False  # since the group was formed
        self._warned_idle = False
        self._threads = 1
        self._owner = os.getpid()

    @property
    def group(self) -> WorkerGroup:
        return self.worker.group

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
        """Set up for a public method and its data, and then restore the caller's generators and torch settings."""
        with ExitStack() as stack:
            if "threads" not in self.job.allow:
                stack.enter_context(taking_turns(method))
            stack.callback(self._leave)
            if self.launch and self.launch.size > 1:
                self._greet(self.launch, method, source)
            device = self.devices[0]
            stack.callback(setattr, seeding, "own_generators", seeding.own_generators)
            generators.note(self.job, self.state)
            stack.callback(generators.note_adopted, self.job, self.state)
            stack.enter_context(seeding.preserved(device))
            stack.enter_context(settings.preserved())
            if device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))
            self._threads = torch.get_num_threads()
            settings.apply(settings.EXACT if self.job.exact else {})
            if self.launch and self.launch.size > 1:
                self._compare_ranks(method, source)
            yield

    def _compare_ranks(self, method: str, source: Source | None) -> None:
        waiting = "A rank is waiting for the first item of a stream. If only rank 0 can read it, allow `stream`."
        try:
            if method == "fit":
                launched.compare_run_dirs(self.group, self.local_run_dir)
            if "stream" not in self.job.allow:
                with warning_if_slow(waiting):
                    launched.compare_streams(self.job, self.group, source, self.kept_streams)
        except BaseException as error:
            if isinstance(error, WorkerError | PeerLostError) or not isinstance(error, TurretError):
                self.close()  # any other error is raised by every rank
            raise

    def _greet(self, launch: Launch, method: str, source: Source | None) -> None:
        """Wait, for as long as it takes, until every rank has called the same method."""
        rule = "Every rank must call the same Trainer methods, in the same order."
        try:
            with warning_if_slow(f"Rank {launch.rank} is waiting for the other ranks to call `{method}`. {rule}"):
                if self.group.size < launch.size:
                    self.worker.group = launch.join(self.devices[0])
                    self.devices[0] = self.group.device
                methods, counts = zip(*self.group.exchange((method, len(self.job.kept_data))), strict=True)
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
        self.worker.in_common = ([source] if source else []) + (self.job.kept_data if len(set(counts)) == 1 else [])
        self._heartbeat = Heartbeat(self.group) if self.group.on_nccl else None

    def _leave(self) -> None:
        self._stop_watching()
        self.worker.in_common, self.waits_for_all = None, True
        self.group.shared_error = None  # its traceback would keep the trainer, and so the workers, alive

    def _stop_watching(self) -> None:
        if self._watchdog:
            self._watchdog.close()
            self._watchdog = None
        if self._heartbeat:
            self._heartbeat.close()
            self._heartbeat = None

    def spawn_workers(self) -> None:
        """Start any worker processes that are missing, without waiting for them."""
        if self.available > self.job.towers and not self._warned_idle:
            self._warned_idle = True
            logger.warning(
                "There are %d devices but only %d tower(s), so %d device(s) will idle. Raise `towers` to use them.",
                *(self.available, self.job.towers, self.available - self.job.towers),
            )
        if self.launch is None:
            self._form_group()
        if self.launch is None and not self.job.exact:
            share = max(1, min(self._threads, device_choice.cores()) // self.size)
            settings.apply({"threads": share if self._processes else self._threads})

    def _form_group(self) -> None:
        if self._is_resized and self.size > 1:
            self.state.schedule_replays()
        processes, self._is_resized = self._processes, False
        if processes and self.group.lost:
            self._destroy_group(processes)
        self._replace_dead()
        if self.size == 1:
            if processes:
                self.close()
            return
        if processes is None:
            processes = self._processes = WorkerProcesses(self.devices[: self.size], serve)
        elif not processes.is_complete and (self.waits_for_all or processes.has_newcomers):
            self._destroy_group(processes)
            self._replace_dead()
            processes.regroup(everyone=self.waits_for_all)
        self._adopt(processes.group)

    def _adopt(self, group: WorkerGroup) -> None:
        if group is not self.group:
            self._stop_watching()
            left, self.worker.group = self.group, group
            group.signal = left.signal

    def _destroy_group(self, processes: WorkerProcesses) -> None:
        self._stop_watching()
        processes.destroy_group()
        self._adopt(processes.group)

    def _replace_dead(self) -> None:
        """Start a process for each device that lacks one, and is not given up."""
        if self._processes:
            for death in self._processes.take_dead():
                if self._faulty.is_to_be_left_out(death) and death.device in self.devices[1:]:
                    del self.devices[self.devices.index(death.device, 1)]
            self._processes.fill_devices(self.devices[: self.size])

    @property
    def has_news(self) -> bool:
        """Whether the next pause should ask `is_due_to_change`. This check is cheap."""
        return self._is_resized or bool(self._processes and self._processes.has_news)

    def is_due_to_change(self) -> bool:
        """Whether another group of workers should take over."""
        if self._is_resized or not (self._processes and self._processes.has_news) or self.group.lost:
            return self._is_resized
        self._replace_dead()
        return self._processes.has_newcomers

    def resize(self, devices: list[torch.device]) -> None:
        """Change the devices. That takes effect when the workers are next spawned."""
        if len(devices) > 1:
            self.script.needed = True
        self.devices, self._is_resized, self._warned_idle, self._faulty = devices, True, False, FaultyDevices()
        self.waits_for_all = True

    def dismiss_surplus(self) -> None:
        """Free at once the devices that are no longer wanted. Use it between two public methods."""
        if self._processes:
            self._destroy_group(self._processes)
            self._replace_dead()

    def close(self) -> None:
        """End the other workers if Turret started them, and otherwise leave their group."""
        if os.getpid() != self._owner:
            _inherited.append(self)
            return
        if self._heartbeat:
            self.group.abandon()
        self._stop_watching()
        processes, group, self._processes = self._processes, self.group, None
        self.worker.group = WorkerGroup(self.devices[0])
        self.group.signal = group.signal
        if processes:
            processes.close()
        else:
            group.close()

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """Guard a command. After an error that the workers do not all share, give up on the group."""
        group = self.group
        if group.size > 1 and self._watchdog is None:
            self._watchdog = Watchdog(group, self._processes)
        group.busy, group.survives = True, self.job.survives
        try:
            yield
        except BaseException as error:
            if error is group.shared_error and not group.lost:
                raise
            lost, processes = isinstance(error, PeerLostError) or group.lost, self._processes
            cause = processes.cause_of_loss() if processes and lost else None
            group.abandon()
            if processes and lost and self.job.survives and isinstance(error, Exception):
                self._destroy_group(processes)
            else:
                self.close()
            self._broken()
            if lost and isinstance(error, Exception) and (cause or not isinstance(error, WorkerError)):
                raise WorkerError(cause or str(PeerLostError())) from (None if cause else error)
            raise
        finally:
            group.busy = False

    def _broken(self) -> None:
        """Clean up after giving up on the other workers."""
        self.worker.stop()

    def _send(self, kind: bytes, serialized: Serialized) -> None:
        self.group.broadcast(Serialized(kind + serialized.message, serialized.storages))

    @contextmanager
    def _commanding(self, command: Command) -> Iterator[None]:
        """Have the others carry out a command, while the chief does its own part."""
        with self._in_step():
            if self.group.size > 1:
                self._send(ROUTINE, shipping.pack(command, self.devices[0]))
            yield

    def _call(self, method: Callable[Concatenate[Worker, P], T], *arguments: P.args, **options: P.kwargs) -> T:
        """Have every worker, the chief too, call one of `Worker`'s methods. Returns the chief's result."""
        with self._commanding(command := Command(method, arguments, options)):
            return command(self.worker)

    def _ship(
        self, method: Callable[..., object], *arguments: Any, what: str | None, patches: Sequence[Assignment] = ()
    ) -> None:
        """Send the others a command with the user's objects, and wait until they have read it.

        `what` names them for a message, unless they are the job itself, which can refer to nothing that workers hold.
        `patches` are the changes to imported modules among them.
        """
        data = [
            each.given
            for each in (getattr(one, "source", one) for one in (*arguments, *self.job.objectives))
            if isinstance(each, Source) and not each.on_chief
        ]
        handles.look([*data, *self.job.kept_data])
        state, shared_pool = self.state, SharedPool() if self._processes else None
        own = [*(p for p in state.model.parameters() if not is_released(p)), *state.model.buffers()]
        own += tensors_in([export(optimizer) for optimizer in state.optimizers.values()])
        private = {storage_id(t.untyped_storage()) for t in own if torch.is_tensor(t) and t.layout == torch.strided}
        try:
            known = self.worker.known() if what else ()
            options: Any = {"is_job": not what, "by_value": imports.stand_ins(patches)}
            serialized = shipping.pack(
                Command(method, arguments, {}), self.devices[0], known, shared_pool, private, **options
            )
        except Exception as error:
            shippable.check(what, arguments) if what else check_shipping(self.job, state)
            raise TurretError(f"The job cannot be shipped to the other workers: {error}") from error
        with self._in_step():
            if self._processes and what:
                self._send(INTERPRETER, Serialized(interpreter_state.current()))
            self._send(USERS_OBJECTS, serialized)
            self.group.agree(lambda: None)
        if shared_pool and not what:
            shared_pool.move_in()

    def _patches(self) -> list[Assignment]:
        """Have the workers drop their job. Return the assignments that make their imported modules like the chief's."""
        assert self._processes is not None
        names = imports.Names(roots(self.job, self.state))
        marks = names.marks()
        with self._in_step():
            self._processes.connect()
            self._send(INTERPRETER, Serialized(interpreter_state.current()))
            self._send(ROUTINE, shipping.pack(Command(Worker.forget_job, (), {}), None))
        patches = names.assignments(self._call(Worker.compare_imports, marks))
        trials = {at: shipping.dumps(each.value) for at, each in enumerate(patches) if names.may_be_a_cache(each)}
        failed = self._call(Worker.try_unpickling, trials) if trials else ()
        return [each for at, each in enumerate(patches) if at not in failed]

    def _load(self, *, trains: bool) -> None:
        """Give every worker the job and the state as they stand now, but for what the strategy scatters."""
        job, state = self.job, self.state
        self.spawn_workers()
        prepare(job, state, self.devices[0], self.size)
        check_combination(job, state, self.size)  # hooks may have come since the constructor
        plain_attributes.controls(state)  # refuses bad settings on one worker, as it would on several
        if self.script.has_new_generator:
            self.script.has_new_generator = False
            generators.note(job, state, by_callback=True)
        if self._processes and self.group.size > 1:
            patches = self._patches()
            with job.strategy_in_use.withholding(state.model, job.plans(state, 1)):
                self._ship(Worker.receive_job, job, state, settings.current(), patches, what=None, patches=patches)
            for at, objective in enumerate(job.objectives):
                if self._reopens(objective.source):
                    self._call(Worker.compare_data, at)
        elif self.group.size > 1:
            self._publish(Changes(assignments=self.script_saver.for_ranks()))
            shared = {name: value for name, value in settings.current().items() if name != "threads"}
            facts, strategy = job.facts(self.devices[0]), job.strategy_in_use
            with strategy.withholding(state.model, job.plans(state, 1)) as withheld:
                everything = Changes.everything(state, but=withheld.weights)
            if withheld.optimizer_state and not trains:  # nothing will be scattered, so the ranks keep their own
                everything.optimizer_states = {}
            self._call(Worker.mirror_job, everything, job.towers, job.survives, strategy, facts, shared)

    def _note_imports(self) -> None:
        """Record the modules that workers have imported, so that a replacement imports them before it joins."""
        if self._processes and self.job.survives and self.group.size > 1:
            self._processes.modules = self._call(Worker.imported)

    def _reopens(self, source: Source) -> bool:
        """Whether the other workers have to open a file or a connection that this data holds open here."""
        return self.launch is None and self.group.size > 1 and not source.on_chief and handles.look([source.given])

    def _publish(self, changes: Changes) -> None:
        """Bring the workers up to date. Once they have the job, they learn of every change in this way."""
        assignments, unsendable = self._sendable(changes.assignments) if self.group.size > 1 else ([], [])
        changes = replace(changes, assignments=assignments)
        if assignments:
            self._ship(Worker.take_changes, changes, what="a callback's change", patches=assignments)
            with self._in_step():
                unsendable += self.worker.take_changes(changes)
        elif changes:
            self._call(Worker.take_changes, changes)
        if unsendable and "change" not in self.job.allow:
            raise self.script.refused(
                f"A callback changed {listed(unsendable)}, which cannot be pickled for the other workers, so only the "
                "chief's towers would see it. Give it a value that can be pickled, or use trainer.settings."
            )

    def _sendable(self, assignments: list[Assignment]) -> tuple[list[Assignment], list[str]]:
        """The assignments that can be sent to the other workers, and the names of those that they will miss.

        An open log file does not count as missed. Nor does what the model sets up by itself, as it does there too.
        """
        needed = [each for each in assignments if each.root.kind not in ON_CHIEF]
        by_forward, self.script.by_forward = self.script.by_forward, set()
        failed = [each for each in needed if shippable.holds_a_handle(each.value)]
        left_out = {each.place for each in failed}
        if not left_out.isdisjoint(by_forward):
            left_out |= by_forward
        missed = [str(each) for each in failed if each.place not in by_forward and not is_writer(each.value)]
        return [each for each in needed if each.place not in left_out], missed

    def release_ranks(self, message: Any) -> None:
        """Under a launcher, release the other ranks from `follow`."""
        serialized = shipping.pack(message, self.devices[0])
        with self._in_step():
            self._send(PARTING, serialized)
        self._take_leave()

    def _take_leave(self) -> None:
        """Wait until all ranks have the parting message, since what is unsent when a process ends is lost."""
        if self.devices[0].type == "cuda":
            torch.cuda.synchronize(self.devices[0])
        with suppress(PeerLostError):  # one of them is ahead, and has ended
            self.group.signal = max(self.group.transport.exchange(bytes([self.group.signal])))[0] or self.group.signal

    def follow(self) -> Any:
        """On a launched rank other than 0: serve the chief, and return its parting message."""
        try:
            prepare_to_follow(self.job, self.state, self.devices[0])
            self.group.folder = self.job.strategy.folder_for(self.state.model)
            self._watchdog = Watchdog(self.group, None)
            message = self.worker.serve()
            self._take_leave()
            return shipping.unpack(message)
        except BaseException as error:
            group = self.group
            was_lost = group.lost
            group.abandon()
            self.close()
            if was_lost and isinstance(error, Exception) and not isinstance(error, WorkerError):
                raise PeerLostError from error
            raise
        finally:
            self.worker.stop()
