"""TRL's GRPO trainer, in float32 and without activation checkpointing, extra padding, logging or saving."""

import tempfile
from typing import Any

from datasets import Dataset
from torch import nn
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.contenders.pytorch import keep_freed_memory
from benchmarks.job import Job, Pause, latest
from examples import grpo as example


def train(job: Job, pause: Pause, micro_batches: int, malloc: bool = False) -> None:
    settings = job.workload
    model = example.with_adapter(settings.model)
    adapter = nn.ParameterList(each for each in model.parameters() if each.requires_grad)
    if malloc:
        keep_freed_memory()

    def reward(completions: list[Any], completion_ids: list[Any], answer: list[str], **_: Any) -> list[float]:
        latest["tokens"] = latest.get("tokens", 0) + sum(map(len, completion_ids))
        return [example.reward(chat[0]["content"], own) for chat, own in zip(completions, answer, strict=True)]

    class Pausing(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step in job.stops:
                pause(adapter)

    with tempfile.TemporaryDirectory() as folder:
        arguments = GRPOConfig(
            folder,
            num_generations=settings.group,
            max_completion_length=settings.longest,
            per_device_train_batch_size=settings.prompts * settings.group // micro_batches,
            gradient_accumulation_steps=micro_batches // job.workers,
            learning_rate=settings.rate,
            lr_scheduler_type="constant",
            optim="adamw_torch_fused",
            max_steps=job.stops[-1],
            bf16=False,
            activation_checkpointing=False,
            pad_to_multiple_of=None,
            use_cpu=True,
            ddp_backend="gloo",
            ddp_find_unused_parameters=False,
            dataloader_pin_memory=False,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            model,
            reward_funcs=reward,
            args=arguments,
            train_dataset=Dataset.from_list(example.problems(1000)),
            processing_class=AutoTokenizer.from_pretrained(settings.model, padding_side="left"),
            callbacks=[Pausing()],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        assert isinstance(trainer.model_wrapped, nn.parallel.DistributedDataParallel), (
            "it did not see the other process"
        )
