"""Each contender trains a fresh model on the same batches, and calls `mark` after the warm-up and at the end."""

import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import turret
from benchmarks.gpu.workloads import IGNORED, Workload
from benchmarks.job import LEARNING_RATE
from benchmarks.workloads import SEED, cross_entropy
from turret.data.order import permutation

WARM_UP = 12  # steps, by which Turret has captured its graphs


@dataclass
class Turn:
    workload: Workload
    model: nn.Module  # on the GPU
    data: tuple[Any, Tensor]  # on the host
    steps: int  # with the warm-up
    compile: bool
    mark: Callable[[], None]

    def rows(self) -> Tensor:
        """Each step's examples, in Turret's order."""
        epochs = (permutation(SEED, epoch, len(self.data[0])).view(-1, self.workload.batch_size) for epoch in count())
        return torch.stack(list(islice((row for epoch in epochs for row in epoch), self.steps)))

    def batches(self) -> Iterator[list[Any]]:
        return self._padded() if self.workload.is_ragged else self._gathered()

    def _padded(self) -> Iterator[list[Any]]:
        """Each micro-batch's inputs, and all labels."""
        inputs, labels = self.data
        for row in self.rows():
            parts = (
                pad_sequence([inputs[at] for at in part.tolist()], True) for part in row.chunk(self.workload.towers)
            )
            *own, whole = (each.pin_memory().to("cuda", non_blocking=True) for each in (*parts, labels[row]))
            yield [own, whole]

    def _gathered(self) -> Iterator[list[Tensor]]:
        """Gathered straight into pinned memory, and copied without a wait."""
        for row in self.rows():
            rooms = [torch.empty(len(row), *each.shape[1:], dtype=each.dtype, pin_memory=True) for each in self.data]
            pinned = [torch.index_select(each, 0, row, out=room) for each, room in zip(self.data, rooms, strict=True)]
            yield [each.to("cuda", non_blocking=True) for each in pinned]

    def end_step(self, step: int) -> None:
        if step in (WARM_UP, self.steps):
            self.mark()


def _by_hand(turn: Turn, optimizer: Any, backward: Callable[[Tensor], object] = Tensor.backward) -> Callable[..., None]:
    """One step, in which the host never waits."""
    workload, loss_of = turn.workload, torch.compile(cross_entropy) if turn.compile else cross_entropy
    parameters = list(turn.model.parameters())

    def step(inputs: Any, labels: Tensor) -> None:
        counts = (labels != IGNORED).view(workload.towers, -1).sum(1) if workload.towers > 1 else None
        parts = inputs if workload.is_ragged else inputs.chunk(workload.towers)
        for at, part in enumerate(zip(parts, labels.chunk(workload.towers), strict=True)):
            with torch.autocast("cuda", torch.bfloat16, enabled=workload.bf16):
                loss = loss_of(turn.model, *part)
            backward(loss if counts is None else loss * (counts[at] / counts.sum()))
        if workload.clip:
            nn.utils.clip_grad_norm_(parameters, workload.clip)
        optimizer.step()
        optimizer.zero_grad()

    return step


def loop(turn: Turn) -> None:
    step = _by_hand(turn, torch.optim.AdamW(turn.model.parameters(), LEARNING_RATE, fused=True))
    for number, batch in enumerate(turn.batches(), 1):
        step(*batch)
        turn.end_step(number)


def one_graph(turn: Turn) -> None:
    """The loop as a single CUDA graph, which even picks its own batch from data on the GPU."""
    step = _by_hand(turn, torch.optim.AdamW(turn.model.parameters(), LEARNING_RATE, fused=True, capturable=True))
    data, rows, done = [each.cuda() for each in turn.data], turn.rows().cuda(), torch.zeros(1, dtype=torch.long).cuda()

    def whole_step() -> None:
        row = rows.index_select(0, done)[0]
        step(*(each.index_select(0, row) for each in data))
        done.add_(1)

    eager, stream, graph = 3, torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(eager):
            whole_step()
    with torch.cuda.graph(graph):
        whole_step()
    for number in range(eager + 1, turn.steps + 1):
        graph.replay()
        turn.end_step(number)


def lightning(turn: Turn) -> None:
    """With its own optimization where that can do the work. It cannot weight towers, nor clip for a fused optimizer."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.loss_of = turn.model, torch.compile(cross_entropy) if turn.compile else cross_entropy
            self.automatic_optimization = not (turn.workload.clip or turn.workload.towers > 1)

        def on_train_start(self) -> None:
            self.step = _by_hand(turn, self.optimizers(), self.manual_backward)

        def training_step(self, batch: list[Tensor]) -> Tensor | None:
            return self.loss_of(self.model, *batch) if self.automatic_optimization else self.step(*batch)

        def on_train_batch_end(self, outputs: object, batch: object, index: int) -> None:
            turn.end_step(index + 1)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), LEARNING_RATE, fused=True)

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    module = Module()
    precision = "bf16-mixed" if turn.workload.bf16 and module.automatic_optimization else "32-true"
    trainer = lightning.Trainer(accelerator="cuda", devices=1, precision=precision, max_epochs=1, barebones=True)
    trainer.fit(module, turn.batches())


def weighted(model: nn.Module, inputs: Tensor, labels: Tensor) -> turret.Loss:
    return turret.Loss(cross_entropy(model, inputs, labels), turret.count_tokens(labels))


def _collate(examples: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    inputs, labels = zip(*examples, strict=True)
    return pad_sequence(list(inputs), batch_first=True), torch.stack(labels)


def with_turret(turn: Turn, cuda_graphs: bool) -> None:
    workload, data, lengths = turn.workload, turn.data, None
    if workload.is_ragged:
        examples, order = list(zip(*data, strict=True)), turn.rows().flatten().tolist()
        data, lengths = (
            DataLoader(examples, workload.batch_size, sampler=order, collate_fn=_collate),
            [*map(len, data[0])],
        )
    turret.Trainer(
        turn.model,
        weighted if workload.towers > 1 else cross_entropy,
        torch.optim.AdamW(turn.model.parameters(), LEARNING_RATE),
        data,
        batch_size=workload.batch_size,
        lengths=lengths,
        devices=["cuda:0"],
        towers=workload.towers,
        grad_transforms=[turret.clip_norm(workload.clip)] if workload.clip else [],
        precision="bf16" if workload.bf16 else None,
        compile=turn.compile,
        cuda_graphs=cuda_graphs,
        callbacks=[turret.at([WARM_UP, turn.steps], lambda _: turn.mark(), readonly=True)],
        seed=SEED,
        progress=False,
    ).fit(turn.steps)


CONTENDERS: dict[str, Callable[[Turn], None]] = {
    "loop": loop,
    "one-graph": one_graph,
    "lightning": lightning,
    "turret": partial(with_turret, cuda_graphs=False),
    "turret-graphs": partial(with_turret, cuda_graphs=True),
}
