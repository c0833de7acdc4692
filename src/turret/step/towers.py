"""Run one worker's towers on a batch, and trade the results with the other workers."""

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from turret import seeding
from turret.cluster.group import WorkerGroup
from turret.data.source import Part, describe
from turret.errors import TowerError, TurretError
from turret.state.buffers import Buffers
from turret.state.job import Job
from turret.tower import attributes, modes
from turret.tower.binding import Binding
from turret.tower.capture import Capture
from turret.tower.context import Active, Context, active
from turret.tower.gathering import Gatherer
from turret.tower.scheduler import Abandoned, TowerScheduler
from turret.trees import map_tensors, to_device

# Each round of messages, a worker is at a meeting of towers, or it has finished: with towers or with none.
_MEETING, _FINISHED, _IDLE = range(3)
_OUTSIDE = vars(Active())

_HINTS = {
    "out of memory": "Raise `towers`: each tower then holds fewer examples, and the batch stays the same.",
    "Expected more than 1 value per channel": (
        "Batch norm cannot train on a slice of one example. Lower `towers`, drop the short last batch "
        "(a DataLoader with drop_last=True), or use turret.sync_batch_norm(model)."
    ),
    "deterministic implementation": (
        "exact=True needs a deterministic kernel for the operation named here. Replace it, or turn `exact` off."
    ),
    "leaf Variable that requires grad": "Parameters are read-only in a tower. Change them in a callback.",
}


class StepContext(NamedTuple):
    """When towers run."""

    step: int
    epoch: int
    key: int  # seeds tower 0
    training: bool = True
    stride: int = 1  # between the keys of one tower and the next


class Runner:
    """For each batch: `run`, whose body calls `forward`, and then `report`."""

    def __init__(
        self, job: Job, group: WorkerGroup, binding: Binding, buffers: Buffers, parameters: Sequence[torch.Tensor] = ()
    ) -> None:
        """`parameters` are those whose gradients interleaved towers must keep apart."""
        self.function = binding.function
        self.no_gather = ""  # if set, the feature that rules out `turret.gather`
        self.copies_inputs = False
        self.gatherers: dict[int, Gatherer] = {}
        self.failure: TowerError | None = None
        self._job = job
        self._group = group
        self._binding = binding
        self._buffers = buffers
        self._parameters = parameters
        self._modules = list(job.model.modules())
        self._on_gpu = group.device.type == "cuda"
        self._abandoned = False

    def run(self, parts: list[Part], moment: StepContext, body: Callable[[Part], None]) -> None:
        """Call `body` for each part, each time with the saved buffers. The first error is kept as `failure`."""
        self._parts, self._moment, self.failure, self.gatherers = parts, moment, None, {}
        self.relay = TowerScheduler([partial(self._attend, body, part) for part in parts], self, self._convene)
        try:
            self._abandoned = not self.relay.run()
        finally:
            vars(active).update(_OUTSIDE)

    def _attend(self, body: Callable[[Part], None], part: Part) -> None:
        if self.failure:
            raise Abandoned
        if part.failure is not None:
            self.fail(part.tower, f"Loading its data raised {part.failure}")
            raise Abandoned
        if part is not self._parts[0] and not self.relay.interleaved:
            self._buffers.reset()
        if self._on_gpu:
            torch.cuda.set_device(self._group.device)  # an interleaved tower has a new thread
        threads = torch._C._is_multithreading_enabled()
        try:
            body(part)
        except Exception as error:
            hints = "".join(f"{hint}\n" for clue, hint in _HINTS.items() if clue in str(error))
            self.fail(part.tower, hints + describe(error), error)
            raise Abandoned from None
        finally:
            if part.tower in self.gatherers:
                torch._C._set_multithreading_enabled(threads)

    def fail(self, tower: int, problem: str, cause: Exception | None = None) -> None:
        """Record an error of a tower, unless there is one already."""
        moment = self._moment
        when = f"at step {moment.step}" if moment.training else f"in evaluation at step {moment.step}"
        error = TowerError(
            f"Tower {tower} (`{self._binding.name}`) failed {when}. {problem}", tower=tower, step=moment.step
        )
        error.__cause__ = None if isinstance(cause, TurretError) else cause
        self.failure = self.failure or error

    def forward(
        self, part: Part, capture: Capture | None = None, *, partial_batch: bool = False
    ) -> tuple[Any, list[Any]]:
        """Call the tower function, and return its result and what it logged."""
        job, moment, device = self._job, self._moment, self._group.device
        data = to_device(part.data, device) if self._on_gpu else part.data
        if self.copies_inputs:
            data = map_tensors(torch.clone, data)
        args, kwargs = self._binding.bind(data, partial=partial_batch)
        seeding.seed_all(moment.key + moment.stride * part.tower, device)
        logs: list[Any] = []
        active.context = Context(
            moment.step, moment.epoch, part.tower, job.towers, part.offset, moment.training, device, job.settings
        )
        active.logs, active.capture, active.gather = logs, capture, self._gather
        self._group.clock.mark("data")
        self._group.catch_up()
        with modes.autocast(job.precision, device, cache=not job.exact):
            result = self.function(job.model, *args, **kwargs)
        active.logs = None  # activation checkpointing runs code again, which must not log twice
        return result, logs

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.no_gather:
            raise TurretError(f"turret.gather and sync_batch_norm cannot be used with {self.no_gather}.")
        assert active.context is not None
        tower = active.context.tower
        if tower not in self.gatherers:
            self.gatherers[tower] = Gatherer(tower, lambda label, value: self.relay.meet((tower, label, value)))
            torch._C._set_multithreading_enabled(False)  # backward passes meet too, each on its own thread
        return self.gatherers[tower](tensor)

    def _convene(self, messages: list[Any]) -> dict[int, Any]:
        told = self._group.exchange((_MEETING, messages))
        present = [message for kind, content in told if kind == _MEETING for message in content]
        if any(kind == _FINISHED for kind, _ in told) or len({label for _, label, _ in present}) > 1:
            raise Abandoned
        return {tower: value for tower, _, value in present}

    def report(self, content: Any, reject: Callable[[], None] = lambda: None) -> list[Any]:
        """Every worker's `content`. If any tower failed, call `reject` and raise, on every worker."""
        failure = self.failure and pickle.dumps(self.failure)
        message = (_FINISHED if self._parts else _IDLE, (failure, self._abandoned, content))
        told = self._group.exchange(message)
        while any(kind == _MEETING for kind, _ in told):
            told = self._group.exchange(message)
        if not any(failure or abandoned for _, (failure, abandoned, _) in told):
            return [content for _, (_, _, content) in told]
        reject()
        for worker, (_, (failure, _, _)) in enumerate(told):
            if failure:
                own = self.failure if worker == self._group.index else None  # it has its cause attached
                raise self._group.together(own or pickle.loads(failure))
        raise self._group.together(
            TowerError(
                f"The towers of `{self._binding.name}` did not make the same calls of turret.gather at step "
                f"{self._moment.step}. Every tower must gather equally often, and in the same order.",
                step=self._moment.step,
            )
        )

    # The relay's scene: what each interleaved tower has its own of.

    def fresh(self) -> Any:
        return _OUTSIDE, None, self._buffers.copies(), [None] * len(self._parameters), attributes.save(self._modules)

    def get(self) -> Any:
        gradients = [parameter.grad for parameter in self._parameters]
        generators = seeding.get_state(self._group.device)
        return vars(active).copy(), generators, self._buffers.current(), gradients, attributes.save(self._modules)

    def set(self, state: Any) -> None:
        running, generators, buffers, gradients, own_attributes = state
        attributes.restore(own_attributes)
        vars(active).update(running)
        if generators:
            seeding.set_state(generators, self._group.device)
        self._buffers.install(buffers)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient


def to_host(lists: list[list[Any]]) -> None:
    """Replace the GPU scalars in these lists by floats, with one transfer. The host waits here."""
    places = [(items, at) for items in lists for at, item in enumerate(items) if isinstance(item, torch.Tensor)]
    if places:
        values = torch.stack([items[at].detach().reshape(()).double() for items, at in places]).tolist()
        for (items, at), value in zip(places, values, strict=True):
            items[at] = value
