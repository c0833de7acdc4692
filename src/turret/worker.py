"""The commands that the chief gives, and every worker, the chief too, carries out."""

import pickle
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from turret import seeding
from turret.cluster import settings
from turret.cluster.group import WorkerGroup
from turret.cluster.processes import interpreter_state
from turret.cluster.transport import shipping
from turret.data.feed import Feed, Position
from turret.data.source import Source, describe
from turret.errors import TurretError
from turret.state.changes import Changes
from turret.state.job import CaptureRequest, Job
from turret.state.loss_scale import LossScale
from turret.step.evaluation import Evaluation
from turret.step.executor import Command, Synchronous, Training
from turret.strategies.asynchronous.executor import Asynchronous
from turret.strategies.choice import Async

# The first byte of a command. Workers confirm a shipment, since it holds the user's own classes.
ROUTINE, SHIPMENT, SURROUNDINGS, PARTING = b"r", b"s", b"u", b"p"


class Worker:
    """Every public method is collective, but for `known`, `facts_of`, `own_positions` and `stop`."""

    job: Job

    def __init__(self, group: WorkerGroup) -> None:
        self.group = group
        self.training: Training | None = None
        self.command: Command | None = None  # on the chief only
        self.feeds: dict[str, Feed] = {}
        self.scalings: dict[str, LossScale] = {}
        self.in_common: list[Any] | None = None  # under a launcher: the data that every rank has its own copy of
        self._undo = ExitStack()
        self._profiler: torch.profiler.profile | None = None

    def serve(self) -> bytes:
        """Carry out the chief's commands until it sends a parting message, and return that."""
        while True:
            message = self.group.transport.broadcast(b"")
            self.group.beats += 1
            if message.startswith(PARTING):
                return message[1:]
            if message.startswith(SURROUNDINGS):
                interpreter_state.adopt(message[1:])
                continue
            try:
                self.group.busy = True
                name, arguments = self._read(message)
                del message  # it may be as large as the model
                getattr(self, name)(*arguments)
            except TurretError as error:
                if error is not self.group.shared_error:
                    raise
            finally:
                self.group.busy, arguments = False, ()

    def _read(self, message: bytes) -> Any:
        if message.startswith(SHIPMENT):
            return self.group.agree(lambda: self._decode(message[1:]))
        return pickle.loads(memoryview(message)[1:])

    def _decode(self, message: bytes) -> Any:
        try:
            return shipping.loads(message, self.known())
        except Exception as error:
            raise TurretError(
                f"Worker {self.group.index} could not unpickle what the chief shipped. Classes must be defined in "
                f"the script or notebook, or in a module on sys.path. The error: {describe(error)}"
            ) from error

    def known(self) -> list[Any]:
        """The data that every worker holds already, so that a shipment need only refer to it."""
        if self.in_common is not None:
            return self.in_common
        return self.job.known if hasattr(self, "job") else []

    def receive_job(self, job: Job, torch_settings: dict[str, Any]) -> None:
        """Take the chief's job."""
        self.job = job
        self.group.signal = 0
        settings.apply(torch_settings)

    def mirror_job(self, everything: Changes, towers: int, facts: Any, torch_settings: dict[str, Any]) -> None:
        """Make the job that this rank built equal to the chief's."""
        settings.apply(torch_settings)
        self.job.towers = towers
        self.group.agree(lambda: self._mirror(everything, facts))

    def _mirror(self, everything: Changes, facts: dict[str, Any]) -> None:
        if self.group.index == 0:
            return
        self._compare(self.job.facts(self.group.device), facts, "")
        everything.apply(self.job, self.group.device)

    def _compare(self, own_facts: dict[str, Any], facts: dict[str, Any], where: str) -> None:
        for name, own in own_facts.items():
            if own != facts.get(name):
                raise TurretError(
                    f"Rank {self.group.index} and rank 0 disagree on {name}{where}: {own} and {facts.get(name)}. "
                    "Every rank must build the same Trainer on the whole data; seed any random split or synthetic data."
                )

    def facts_of(self, source: Source) -> dict[str, Any]:
        """What ranks that each hold a copy of this data must agree on."""
        with seeding.preserved(self.group.device):
            return replace(self.job, tasks=[replace(self.job.primary, source=source)]).facts(self.group.device)

    def change(self, changes: Changes) -> None:
        """Repeat what callbacks changed on the chief."""
        if self.group.index:
            changes.apply(self.job, self.group.device)

    def start(self, positions: dict[str, Position], scalings: dict[str, LossScale]) -> None:
        """Deploy the strategy."""
        self.scalings = scalings
        for task in self.job.tasks:
            if self.group.index or task.name not in self.feeds:  # the chief's streams carry on
                self.feeds[task.name] = Feed(task.source, positions.get(task.name))
        settings.keep_freed_memory(True)
        self._undo.callback(settings.keep_freed_memory, False)
        loop = Asynchronous if isinstance(self.job.strategy, Async) else Synchronous
        self.training = loop(self.job, self.group, self.feeds, scalings, self._undo)

    def train(self, step: int, wants: CaptureRequest) -> None:
        assert self.training is not None
        self.training.train(step, wants, self.command)

    def peek(self) -> bool:
        assert self.training is not None
        return self.training.peek()

    def collect_state(self, but: list[str]) -> None:
        """Make the chief's optimizers whole, `but` for those objectives'. What it has already stays."""
        assert self.training is not None
        named = dict(self.job.model.named_parameters())
        optimizers = {task.name: task.optimizer for task in self.job.tasks if task.name not in but}
        for states in self.group.gather(self.training.foreign_state()):
            for objective, optimizer in optimizers.items():
                for name, state in states.get(objective, {}).items():
                    if name in named and not optimizer.state.get(named[name]):
                        optimizer.state[named[name]] = state

    def collect_positions(self) -> dict[str, Position]:
        """On the chief, where each objective's data stands, with every worker's streams."""
        told = self.group.gather(self.group.agree(self._positions))
        for positions in told[1:] if not isinstance(self.job.strategy, Async) else ():
            for name, position in positions.items():
                if not self.feeds[name].source.on_chief:
                    told[0][name]["streams"] = told[0][name]["streams"] | position["streams"]
        return told[0] if told else {}

    def own_positions(self) -> dict[str, Position]:
        """Where the data stands, without the streams' own state, which a resume makes up for by replaying."""
        return {
            name: {"passes": feed.passes, "batches": feed.batches, "streams": {}} for name, feed in self.feeds.items()
        }

    def _positions(self) -> dict[str, Position]:
        try:
            return {name: feed.position() for name, feed in self.feeds.items()}
        except Exception as error:
            raise TurretError(f"The `state_dict()` of a stream in `data` raised {describe(error)}") from error

    def stop(self) -> None:
        """Make model and optimizers ordinary again."""
        self.training = None
        for name, feed in list(self.feeds.items()):
            if self.group.index or not feed.source.on_chief:
                self.feeds.pop(name).close()
        self._undo.close()
        self.group.clock.stop()
        if self._profiler:
            self._profiler.stop()
            self._profiler = None

    def evaluate(
        self, source: Source, step: int, epoch: int, outputs: list[str] | None, facts: dict[str, Any] | None
    ) -> dict[str, Any]:
        """`facts` are those of the chief's data, where each worker has its own copy."""
        if facts:
            index = self.group.index
            self.group.agree(lambda: self._compare(self.facts_of(source) if index else {}, facts, " in evaluation"))
        evaluation = Evaluation(
            self.job, self.group, source, step, epoch, bool(self.training and self.training.weights_shared)
        )
        return evaluation.metrics() if outputs is None else evaluation.outputs(outputs)

    def start_clock(self, trace: bool) -> None:
        """Time the phases of a step, and with `trace` run torch's profiler too."""
        if trace:
            self._profiler = torch.profiler.profile()
            self._profiler.start()
        self.group.barrier()
        self.group.clock.start(torch.cuda.synchronize if self.group.device.type == "cuda" else None)

    def stop_clock(self, trace_folder: str | None) -> list[dict[str, float]]:
        """On the chief, each worker's seconds by phase."""
        self.group.clock.mark("callbacks")
        seconds = self.group.clock.stop()
        profiler, self._profiler = self._profiler, None
        if profiler:
            profiler.stop()
            profiler.export_chrome_trace(f"{trace_folder}/worker-{self.group.index}.json")
        return self.group.gather(seconds)


def serve(group: WorkerGroup) -> None:
    """The life of a worker that Turret started."""
    Worker(group).serve()
