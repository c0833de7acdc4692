"""Race Turret's `lengths=` against DDP and Hugging Face's Trainer, in tokens a second.

Steps differ in size, so a contender's speed is all its tokens over all its time. All but the one that groups by length
get the same batches, and must reach the weights of a plain loop that takes one example at a time.
"""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import processes
from benchmarks.contenders import Contender
from benchmarks.job import Job
from benchmarks.same_work import WEIGHT_TOLERANCE, weights_of
from benchmarks.tables import megabytes, progress, show, verdict
from benchmarks.turns import Result, take_turns
from benchmarks.uneven.workloads import LEARNING_RATE, UNEVEN, Example, collate
from turret.data import cutting
from turret.data.order import permutation

STEPS = 5  # in a turn. Grouping by length goes from long to short batches in 25 steps, which is five turns.


def _ddp(*counts: int, malloc: bool = False) -> Contender:
    title = "Tuned DDP, Turret's allocator" if malloc else "Tuned DDP"
    return Contender(title, "uneven_ddp", variants=tuple({"micro_batches": each, "malloc": malloc} for each in counts))


CONTENDERS = {
    "ddp": _ddp(4),
    "ddp-more": _ddp(8, 16, 32),
    "ddp-malloc": _ddp(4, malloc=True),
    "ddp-malloc-more": _ddp(16, 32, malloc=True),
    "trainer": Contender("Hugging Face's Trainer", "hf_trainer", variants=({"micro_batches": 4},)),
    "grouping": Contender("The same, grouping", "hf_trainer", variants=({"micro_batches": 4, "groups": True},)),
    "even": Contender("Turret without `lengths`", "uneven_turret", variants=({"towers": 4, "by_length": False},)),
    "turret": Contender("Turret", "uneven_turret", variants=({"towers": 4},)),
    "turret-more": Contender("Turret", "uneven_turret", variants=({"towers": 8},)),
}


class Rival(NamedTuple):
    title: str
    names: tuple[str, ...]  # the fastest of these contenders counts
    goal: float | None = None


RIVALS = {
    "ragged": [
        Rival("Tuned DDP, 4 micro-batches", ("ddp",), 2.8),
        Rival("Tuned DDP at its best number", ("ddp", "ddp-more"), 1.5),
        Rival("With Turret's allocator, 4 micro-batches", ("ddp-malloc",)),
        Rival("With Turret's allocator, at its best number", ("ddp-malloc", "ddp-malloc-more")),
        Rival("Turret without `lengths`, 4 towers", ("even",)),
    ],
    "text": [
        Rival("Hugging Face's Trainer, 4 micro-batches", ("trainer",), 2.0),
        Rival("The same, grouping by length", ("grouping",), 1.0),
    ],
}


def _batches(job: Job) -> list[list[Example]]:
    examples = job.workload.examples()
    return [[examples[at] for at in row.tolist()] for row in replace(job, workers=1).indices(len(examples))]


def _cut(batch: list[Example], result: Result) -> list[list[Example]]:
    """The contender's micro-batches."""
    count = result.options.get("towers") or result.options["micro_batches"]
    lengths = np.array([len(tokens) for tokens, _ in batch], dtype=float)
    slices = (
        cutting.by_length(lengths, count) if result.name.startswith("turret") else cutting.evenly(len(batch), count)
    )
    return [own.pick(batch) for own in slices]


def _padded(part: list[Example]) -> int:
    return len(part) * max(len(tokens) for tokens, _ in part)


def _work(batches: list[list[Example]], result: Result) -> float:
    """The busier worker's padded tokens, over what each worker would have without padding and with an equal share."""
    sizes = np.array([list(map(_padded, _cut(batch, result))) for batch in batches]).reshape(len(batches), 2, -1)
    return sizes.sum(2).max(1).sum() / (sum(len(tokens) for batch in batches for tokens, _ in batch) / 2)


def _activations(job: Job, batches: list[list[Example]], result: Result) -> int:
    """The bytes that the backward pass needs of the contender's largest micro-batch."""
    largest = max((part for batch in batches for part in _cut(batch, result)), key=_padded)
    model, saved = job.workload.model(), dict[int, int]()

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        job.workload.tower(model, **collate(largest))
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(size for address, size in saved.items() if address not in weights)


class Finding(NamedTuple):
    tokens: int  # in the timed turns
    work: float | None
    activations: int | None  # bytes
    weight_error: float | None  # after the warm-up, relative to the distance that the weights have moved


def _examine(job: Job, results: list[Result]) -> list[Finding]:
    model, batches = job.workload.model(), _batches(job)
    initial, optimizer = weights_of(model), torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    for batch in batches[: job.stops[0]]:
        for example in batch:
            (job.workload.tower(model, **collate([example])) / len(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
    expected, timed = weights_of(model), batches[job.stops[0] :]
    return [
        Finding(sum(result.evidence.tokens[1:]), None, None, None)
        if result.options.get("groups")
        else Finding(
            sum(len(tokens) for batch in timed for tokens, _ in batch),
            _work(timed, result),
            _activations(job, timed, result),
            float(np.linalg.norm(result.evidence.warm_weights - expected) / np.linalg.norm(expected - initial)),
        )
        for result in results
    ]


def run(workload: str, rounds: int) -> bool:
    """Print the race's tables, and return whether all did the same work."""
    progress(f"{workload}: {rounds} rounds of {STEPS} steps")
    stops = [UNEVEN[workload].warm_up + turn * STEPS for turn in range(rounds + 1)]
    job = Job(UNEVEN[workload], "cpu", stops, permutation)
    names = {"turret", "turret-more", *(name for rival in RIVALS[workload] for name in rival.names)}
    results, outside_load = take_turns({name: each for name, each in CONTENDERS.items() if name in names}, job)
    findings = processes.call(_examine, job, results)
    seconds = [sum((b - a) / rate for (a, b), rate in zip(pairwise(stops), r.rates, strict=True)) for r in results]
    speeds = [finding.tokens / own for finding, own in zip(findings, seconds, strict=True)]
    is_same = [(finding.weight_error or 0) <= WEIGHT_TOLERANCE for finding in findings]
    rows = [
        [
            CONTENDERS[result.name].title,
            result.options.get("towers") or result.options["micro_batches"],
            f"{speed:,.0f}",
            "" if finding.work is None else f"{finding.work:.2f}",
            "" if finding.activations is None else megabytes(finding.activations),
            "" if finding.weight_error is None else f"{finding.weight_error:.0e}",
            "other batches" if finding.weight_error is None else "yes" if same else "**no**",
        ]
        for result, finding, speed, same in zip(results, findings, speeds, is_same, strict=True)
    ]
    header = ["Contender", "Micro-batches", "Tokens/s", "Work", "Peak activations", "Weight error", "Same work"]
    show(f"`{workload}`", header, rows, f"Other programs kept {outside_load:.2f} cores busy meanwhile.")

    def best(*names: str) -> float:
        return max(speed for result, speed in zip(results, speeds, strict=True) if result.name in names)

    def ratio(ours: str, rival: Rival) -> str:
        found = best(ours) / best(*rival.names)
        return f"{found:.2f}x" + (f" (goal {rival.goal}x: {verdict(found >= rival.goal)})" if rival.goal else "")

    ratios = [[rival.title, ratio("turret", rival), ratio("turret-more", rival)] for rival in RIVALS[workload]]
    show(f"Goals on `{workload}`", ["Against", "4 towers", "8 towers"], ratios)
    return all(is_same)
