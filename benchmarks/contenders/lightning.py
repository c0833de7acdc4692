"""Lightning, with all that its guide to speed advises."""

import logging
import warnings

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from benchmarks.job import LEARNING_RATE, Job, Pause, tower


class Module(lightning.LightningModule):
    def __init__(self, job: Job, pause: Pause) -> None:
        super().__init__()
        self.model = job.workload.model()
        self.loss_of = torch.compile(tower) if job.workload.compiled else tower
        self.stops, self.pause = set(job.stops), pause

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self.loss_of(self.model, *batch)

    def on_train_batch_end(self, outputs: object, batch: object, index: int) -> None:
        if index + 1 in self.stops:
            self.pause(self.model)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=LEARNING_RATE, fused=True)


def train(job: Job, pause: Pause) -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    trainer = lightning.Trainer(
        accelerator=job.device_type,
        devices=job.workers,
        strategy=DDPStrategy(gradient_as_bucket_view=True, static_graph=True),
        precision="bf16-mixed" if job.workload.bf16 else "32-true",
        max_steps=job.stops[-1],
        use_distributed_sampler=False,
        barebones=True,  # no logger, checkpoints, progress bar or summary
    )
    trainer.fit(Module(job, pause), job.batches())
