"""The models and data on which speed is compared on one GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.uneven.workloads import Encoder, log_normal_text
from benchmarks.workloads import GPT, SEED, images, mlp, text

IGNORED = -100


class BasicBlock(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(_convolution(before, after, 3, stride), nn.ReLU(), _convolution(after, after, 3, 1))
        self.shortcut = nn.Identity() if stride == 1 else _convolution(before, after, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


def _convolution(before: int, after: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after))


def resnet18() -> nn.Module:
    """For small images, so the first layer keeps their size."""
    blocks = [BasicBlock(*widths) for widths in pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    return nn.Sequential(_convolution(3, 64, 3, 1), nn.ReLU(), *blocks, *head).to(memory_format=torch.channels_last)


def padded_text(tokens: int, vocabulary: int, examples: int) -> tuple[Tensor, Tensor]:
    """Up to a quarter of each row has no label."""
    inputs, labels = text(tokens, vocabulary, examples)
    lengths = torch.randint(3 * tokens // 4, tokens + 1, (examples, 1), generator=torch.Generator().manual_seed(SEED))
    return inputs, labels.masked_fill(torch.arange(tokens) >= lengths, IGNORED)


@dataclass(frozen=True)
class Workload:
    architecture: Callable[[], nn.Module]
    data: Callable[[], tuple[Tensor | list[Tensor], Tensor]]
    batch_size: int
    goals: tuple[float, float | None]  # against the loop: without graphs, and with them
    towers: int = 1  # with more than one, each is weighted by its number of labels
    bf16: bool = True
    clip: float | None = None
    is_ragged: bool = False  # whether the inputs are a list, and each micro-batch is padded by itself


WORKLOADS = {
    "tiny": Workload(partial(mlp, 784, 128, 10), partial(images, 784), 64, (0.9, 3), bf16=False),
    "resnet18": Workload(resnet18, partial(images, 3, 32, 32, examples=51_200), 256, (0.97, 2)),
    "gpt11m": Workload(
        partial(GPT, layers=6, width=384, heads=6, tokens=256, vocabulary=256),
        partial(text, 256, 256),
        32,
        (0.97, 1.3),
        clip=1.0,
    ),
    "gpt124m": Workload(
        partial(GPT, layers=12, width=768, heads=12, tokens=1024, vocabulary=50_304, tied=True),
        partial(padded_text, 1024, 50_304, 4096),
        32,
        (0.99, 1.0),
        towers=4,
        clip=1.0,
    ),
    "ragged": Workload(  # of the size of BERT-base
        partial(Encoder, layers=12, width=768, heads=12, vocabulary=30_522),
        partial(log_normal_text, 30_522, 16_384),
        256,
        (2, None),
        towers=4,
        is_ragged=True,
    ),
}
