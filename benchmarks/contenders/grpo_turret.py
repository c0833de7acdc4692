"""The GRPO of `examples/grpo.py`."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AutoTokenizer

import turret
from benchmarks.job import Job, Pause, latest
from examples import grpo as example


def _without_cache(model: nn.Module, cache: object, **options: Any) -> torch.Tensor:
    return type(model).generate(model, **options)


def train(job: Job, pause: Pause, micro_batches: int, shares: bool = True) -> None:
    """Unless it `shares`, it drops the cache of the prompts that the example has made, though it pays for that."""
    settings = job.workload
    model, tokenizer = (
        example.with_adapter(settings.model),
        AutoTokenizer.from_pretrained(settings.model, padding_side="left"),
    )
    adapter = nn.ParameterList(each for each in model.parameters() if each.requires_grad)
    grpo = example.GRPO(tokenizer, settings.group, settings.longest)

    if not shares:
        model.generate = partial(_without_cache, model)

    def score(examples: list[example.Example]) -> list[example.Example]:
        latest["tokens"] = latest.get("tokens", 0) + sum(len(each["mask"]) for each in examples)
        return grpo.score(examples)

    with turret.Trainer(
        model,
        grpo.tower,
        torch.optim.AdamW(adapter, settings.rate, weight_decay=0.0),
        replace(grpo.rollouts(example.problems(1000), settings.prompts), score=score),
        grad_transforms=[turret.clip_norm(1.0)],
        towers=micro_batches,
        devices=["cpu"] * job.workers,
        callbacks=[turret.at(job.stops, lambda trainer: pause(adapter), readonly=True)],
        progress=False,
    ) as trainer:
        trainer.fit(steps=job.stops[-1])
