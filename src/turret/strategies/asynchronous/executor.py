"""The `Async` loop on each worker: take a ticket from the chief's server, work it, hand in the gradient."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from turret import seeding
from turret.cluster.group import WorkerGroup
from turret.data.feed import Feed
from turret.data.source import Batch
from turret.gradients.summation import Gradients
from turret.state.changes import buffers_of, set_tensors
from turret.state.job import CaptureRequest, Job
from turret.state.loss_scale import LossScale
from turret.step.accumulation import Backprop
from turret.step.executor import Command, Training
from turret.step.towers import StepContext
from turret.strategies.asynchronous.server import Result, Server, Ticket
from turret.strategies.flat import total_bytes, views_in


class _Courier:
    """Carries tensors shaped like the parameters one way along a link: in shared memory if there is any."""

    def __init__(self, slot: list[torch.Tensor] | None) -> None:
        self._slot = slot

    def wrap(self, tensors: Gradients) -> dict[int, torch.Tensor | None]:
        return {key: self._put(key, tensor) for key, tensor in tensors.items()}

    def _put(self, key: int, tensor: torch.Tensor) -> torch.Tensor | None:
        if self._slot is None or key < 0:
            return tensor.detach().clone()
        self._slot[key].copy_(tensor.detach())
        return None

    def unwrap(self, wrapped: dict[int, Any], device: torch.device) -> Gradients:
        return {key: (self._slot[key] if t is None and self._slot else t).to(device) for key, t in wrapped.items()}


class Asynchronous(Training):
    def __init__(
        self, job: Job, group: WorkerGroup, feeds: dict[str, Feed], scalings: dict[str, LossScale], _undo: ExitStack
    ) -> None:
        super().__init__(job, group, feeds, scalings)
        alone = WorkerGroup(group.device)
        alone.clock = group.clock
        self._plan = job.plan(job.primary, 1)
        self._backprop = Backprop(job, job.primary, self._plan, alone, self.buffers)
        self._backprop.runner.no_gather = "the Async strategy"
        # A link never carries weights and gradients at the same time, so one slot serves both ways.
        room = total_bytes(self._plan.parameters)
        memory = group.shared_memory(room * group.size) if group.size > 1 else None
        self._couriers = [
            _Courier(views_in(memory, room * worker, self._plan.parameters) if memory else None)
            for worker in range(group.size)
        ]
        if group.index == 0:
            feeds[""].attach(job.place(alone, ""))
            self._server = Server(job, self._plan, group, feeds[""], scalings[""])

    def peek(self) -> bool:
        return self.group.index == 0 and super().peek()

    def unreached(self) -> set[str]:
        return {self._plan.names[index] for index in self._server.unreached}

    def train(self, step: int, wants: CaptureRequest, command: Command | None) -> None:
        self.clear_gradients()
        self.group.clock.mark("callbacks")
        if command is None:
            self._work_for_chief()
            return
        server = self._server
        with server.serving(step, wants, command):
            threads = [
                threading.Thread(target=self._serve, args=(worker,), name="turret-server", daemon=True)
                for worker in range(1, self.group.size)
            ]
            for thread in threads:
                thread.start()
            while ticket := server.take(0, self._load):
                server.give(0, self._work(ticket))
                self.group.clock.mark("optimizer")
            for thread in threads:
                thread.join()
            self.group.clock.mark("waiting")
            server.take_weights(self._load)
            for worker in range(1, self.group.size):  # so that callbacks find every worker alike
                self.group.send(worker, server.take_weights(self._wrapper(worker)))

    def _wrapper(self, worker: int) -> Callable[[Gradients, Any], Any]:
        return lambda weights, buffers: (self._couriers[worker].wrap(weights), buffers)

    def _serve(self, worker: int) -> None:
        group, server = self.group, self._server
        try:
            if group.device.type == "cuda":
                torch.cuda.set_device(group.device)
            while ticket := server.take(worker, self._wrapper(worker)):
                group.send(worker, ticket)
                result = group.receive(worker)
                server.give(
                    worker, result._replace(gradients=self._couriers[worker].unwrap(result.gradients, group.device))
                )
            group.send(worker, None)
        except BaseException as error:
            server.break_off(error)

    def _work_for_chief(self) -> None:
        group, courier = self.group, self._couriers[self.group.index]
        while ticket := group.receive(0):
            self._load(courier.unwrap(ticket.weights[0], group.device), ticket.weights[1])
            result = self._work(ticket)
            group.send(0, result._replace(gradients=courier.wrap(result.gradients), signal=group.signal))
            group.clock.mark("exchange")
        weights, buffers = group.receive(0)
        self._load(courier.unwrap(weights, group.device), buffers)

    def _load(self, weights: Gradients, buffers: dict[str, torch.Tensor | None]) -> None:
        self.group.clock.mark("waiting")
        for index, tensor in weights.items():
            self._plan.parameters[index].detach().copy_(tensor)
        if buffers:
            set_tensors(self.job.model, buffers, self.group.device)
        self.group.clock.mark("exchange")

    def _work(self, ticket: Ticket) -> Result:
        job, backprop, part = self.job, self._backprop, ticket.part
        self.buffers.settle()
        self.buffers.save()
        moment = StepContext(ticket.step, ticket.epoch, seeding.tower_key(job.seed, ticket.step, "", 0, 0, job.towers))
        with torch.enable_grad():
            backprop.run(Batch(part.size, [part], first=part.tower), moment, None, ticket.loss_scale, ticket.wants)
        buffers = buffers_of(job.model) if self.buffers else {}
        return Result(
            backprop.sums[0],
            {name: None if buffer is None else buffer.detach().clone() for name, buffer in buffers.items()},
            backprop.rows,
            backprop.nonfinite,
            backprop.large,
            backprop.looks,
            backprop.runner.failure,
        )
