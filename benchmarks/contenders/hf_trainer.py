"""Hugging Face's Trainer, with fused AdamW and without clipping, logging or saving."""

import tempfile
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from benchmarks.job import Job, Pause, latest
from benchmarks.uneven.workloads import LEARNING_RATE, collate


def train(job: Job, pause: Pause, micro_batches: int, groups: bool = False) -> None:
    """If it `groups` by length, it chooses its own batches."""
    model, examples = job.workload.model(), job.workload.examples()
    order = torch.cat(list(replace(job, worker=0, workers=1).indices(len(examples)))).tolist()

    class InOrder(Trainer):
        def _get_train_sampler(self, *_: Any) -> list[int]:
            return order

    class Pausing(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step in job.stops:
                pause(model)

    def count(_: nn.Module, args: Any, batch: dict[str, torch.Tensor]) -> None:
        latest["tokens"] = latest.get("tokens", 0) + batch["attention_mask"].sum()

    model.register_forward_pre_hook(count, with_kwargs=True)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=job.workload.batch_size // micro_batches,
            gradient_accumulation_steps=micro_batches // job.workers,
            train_sampling_strategy="group_by_length" if groups else "random",
            max_steps=job.stops[-1],
            lr_scheduler_type="constant",
            max_grad_norm=0.0,
            use_cpu=True,
            ddp_backend="gloo",
            ddp_find_unused_parameters=False,
            dataloader_pin_memory=False,
            remove_unused_columns=False,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = (Trainer if groups else InOrder)(
            model,
            arguments,
            data_collator=lambda rows: collate([(row["input_ids"], row["labels"]) for row in rows]),
            train_dataset=[{"input_ids": tokens, "labels": label} for tokens, label in examples],
            optimizers=(torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True), None),
            callbacks=[Pausing()],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        assert isinstance(trainer.model_wrapped, nn.parallel.DistributedDataParallel), (
            "it did not see the other process"
        )
