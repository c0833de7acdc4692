"""The `Async` loop on each worker: take a ticket from the chief's server, run its tower, send back the gradient."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from turret import seeding
from turret.data.feed import Feed
from turret.data.source import MicroBatch
from turret.distributed.group import WorkerGroup
from turret.gradients.summation import Gradients, add_pieces, merge
from turret.state.job import Job
from turret.state.train_state import PRIMARY, TrainState
from turret.step.accumulation import Accumulator
from turret.step.captured import Captured, CaptureRequest
from turret.step.metrics import TowerMetrics, take_numbers, with_numbers
from turret.step.towers import StepContext, Towers
from turret.strategies.asynchronous.server import Result, Server, Ticket
from turret.strategies.flat import total_bytes, views_in
from turret.tensors import set_tensors
from turret.worker.executor import ChiefHooks, Executor


class _Courier:
    """Carries tensors shaped like the parameters one way along a link: in shared memory if there is any."""

    def __init__(self, slot: list[torch.Tensor] | None) -> None:
        self._slot = slot

    def wrap(self, tensors: Gradients) -> dict[int, torch.Tensor | None]:
        return {index: self._put(index, tensor) for index, tensor in tensors.items()}

    def _put(self, index: int, tensor: torch.Tensor) -> torch.Tensor | None:
        if self._slot is None or tensor.is_sparse:
            return tensor.detach().clone()
        self._slot[index].copy_(tensor.detach())
        return None

    def unwrap(self, wrapped: dict[int, Any], device: torch.device) -> Gradients:
        return {
            index: (self._slot[index] if t is None and self._slot else t).to(device) for index, t in wrapped.items()
        }


class AsyncExecutor(Executor):
    weights_current = False  # the server steps a copy
    commits_attributes = False

    def __init__(
        self, job: Job, state: TrainState, group: WorkerGroup, feeds: dict[str, Feed], undo: ExitStack
    ) -> None:
        super().__init__(job, state, group, feeds, undo)
        alone, objective = WorkerGroup(group.device), job.primary
        alone.clock = group.clock
        self._plan = job.plan(state, objective, 1)
        self._sums = Accumulator(state.model, self._plan, range(1), objective.tower_grad_transforms)
        self._towers = Towers(job, state, alone, objective.binding, self.buffers, self._plan.parameters, isolates=False)
        self._towers.no_gather = "the Async strategy"
        self._towers.carried = None
        self._towers.watch_side_effects(group.size)
        # A link never carries weights and gradients at the same time, so one slot serves both ways.
        room = total_bytes(self._plan.parameters)
        memory = group.shared_memory(room * group.size) if group.size > 1 else None
        self._couriers = [
            _Courier(views_in(memory, room * worker, self._plan.parameters) if memory else None)
            for worker in range(group.size)
        ]
        if group.index == 0:
            feeds[PRIMARY].attach(job.shard(alone, PRIMARY))
            self._server = Server(self, self._plan)

    def peek(self) -> bool:
        return self.group.index == 0 and super().peek()

    def reads(self, objective: str) -> bool:
        return self.group.index == 0

    def train(self, step: int, request: CaptureRequest | None, chief: ChiefHooks | None) -> None:
        self.resume(request)
        if chief is None:
            self._work_for_chief()
        last_step, edits = self._serve_all(step, chief) if chief else self.group.receive(0)
        for index in edits:
            self.edit(index, last_step)
        if self.fault:
            raise self.group.together(self.fault)

    def _serve_all(self, step: int, chief: ChiefHooks) -> tuple[int, list[int]]:
        group, server = self.group, self._server
        with server.serving(step, self.captured, chief):
            threads = [
                threading.Thread(target=self._serve, args=(worker,), name="turret-server", daemon=True)
                for worker in range(1, group.size)
            ]
            for thread in threads:
                thread.start()
            while ticket := server.take(0, self._load):
                server.give(0, self._work(ticket))
                group.clock.mark("optimizer")
            for thread in threads:
                thread.join()
            group.clock.mark("waiting")
            server.take_weights(self._load)
            for worker in range(1, group.size):  # so that callbacks find every worker alike
                group.send(worker, server.take_weights(self._wrapper(worker)))
                group.send(worker, server.edits)
        return server.edits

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
                gradients = self._couriers[worker].unwrap(result.gradients, group.device)
                server.give(worker, result._replace(gradients=gradients))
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
            set_tensors(self.state.model, buffers, self.group.device)
        self.group.clock.mark("exchange")

    def _work(self, ticket: Ticket) -> Result:
        job, towers, on_gpu = self.job, self._towers, self.group.device.type == "cuda"
        captured = ticket.request and Captured(ticket.request)
        key = seeding.tower_key(job.seed, ticket.step, PRIMARY, 0, job.towers)
        tower_metrics: list[TowerMetrics] = []

        def run_tower(micro_batch: MicroBatch) -> None:
            loss, weight, logs = towers.forward(micro_batch, read_weight=True)
            tower_metrics.append(self._sums.backward(micro_batch.tower, loss, weight, logs, {}))

        self.buffers.save()
        self._sums.begin(None, ticket.loss_scale, True, captured)
        with torch.enable_grad():
            towers.run([ticket.micro_batch], StepContext(ticket.step, ticket.epoch, key, captured=captured), run_tower)
        sums = self._sums.finish()
        plain, numbers = take_numbers(tower_metrics, on_gpu)
        if on_gpu:
            torch.cuda.current_stream().synchronize()  # what is captured has then reached the host
        tower_metrics = with_numbers(plain, map(float, numbers))
        self.buffers.keep()
        buffers = self.buffers.changing()
        self.buffers.reset()  # the server decides what lasts
        self.group.clock.mark("backward")
        gradients = merge(sums.dense[0], add_pieces(sums.pieces))
        return Result(gradients, buffers, tower_metrics, sums.nonfinite(tower_metrics), captured, towers.failure)
