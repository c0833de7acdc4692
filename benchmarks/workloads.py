"""The models and data on which speed is compared."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SEED = 0


def mlp(*widths: int) -> nn.Module:
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def cnn() -> nn.Module:
    def stage(a: int, b: int) -> list[nn.Module]:
        return [nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*stage(1, 32), *stage(32, 64), nn.Flatten(), mlp(64 * 7 * 7, 256, 10))


class Residual(nn.Module):
    """An MLP whose gradients neither vanish nor explode at any depth."""

    def __init__(self, features: int, width: int, layers: int) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(features, width), nn.Linear(width, 10)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for layer in self.layers:
            x = x + 0.1 * layer(x).tanh()
        return self.last(x)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Without a `mask`, attention is causal."""
        q, k, v = (t.unflatten(2, (self.heads, -1)).transpose(1, 2) for t in self.qkv(x).chunk(3, dim=2))
        attended = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class GPT(nn.Module):
    def __init__(
        self, *, layers: int, width: int, heads: int, tokens: int, vocabulary: int, tied: bool = False
    ) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embed.weight, std=0.02)
        self.position = nn.Parameter(0.02 * torch.randn(tokens, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, vocabulary, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(tokens) + self.position))


def images(*shape: int, examples: int = 16_384) -> tuple[Tensor, Tensor]:
    """Noise with a faint pattern per class: learnable, yet the loss stays away from zero."""
    generator = torch.Generator().manual_seed(SEED)
    labels = torch.randint(10, (examples,), generator=generator)
    patterns = 0.05 * torch.randn(10, *shape, generator=generator)
    return torch.randn(examples, *shape, generator=generator).add_(patterns[labels]), labels


def text(tokens: int, vocabulary: int, examples: int = 16_384) -> tuple[Tensor, Tensor]:
    """Random walks over the vocabulary, and the token that follows each."""
    generator = torch.Generator().manual_seed(SEED)
    walk = torch.randint(32, (examples, tokens + 1), generator=generator)
    walk[:, 0] = torch.randint(vocabulary, (examples,), generator=generator)
    walk = walk.cumsum(1) % vocabulary
    return walk[:, :-1].contiguous(), walk[:, 1:].contiguous()


def cross_entropy(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())


@dataclass(frozen=True)
class Workload:
    architecture: Callable[[], nn.Module]
    data: Callable[[], tuple[Tensor, Tensor]]
    batch_size: int
    warm_up: int = 8  # steps
    bf16: bool = False
    compiled: bool = False

    def model(self) -> nn.Module:
        """The model, with the same initial weights in every process."""
        torch.manual_seed(SEED)
        return self.architecture()


CPU_WORKLOADS = {
    "tiny": Workload(partial(mlp, 784, 128, 10), partial(images, 784), 64, warm_up=32),
    "wide": Workload(partial(mlp, 784, 2048, 2048, 2048, 10), partial(images, 784), 128),
    "cnn": Workload(cnn, partial(images, 1, 28, 28), 128),
    "gpt": Workload(partial(GPT, layers=4, width=192, heads=4, tokens=64, vocabulary=256), partial(text, 64, 256), 16),
}
GPT2 = Workload(
    partial(GPT, layers=12, width=768, heads=12, tokens=1024, vocabulary=50_304, tied=True),
    partial(text, 1024, 50_304, examples=2048),
    batch_size=8,
    bf16=True,
)
GPU_WORKLOADS = {**CPU_WORKLOADS, "gpt2": GPT2, "gpt2-compiled": replace(GPT2, compiled=True)}
# For memory: 200 MB of weights in 24 equal blocks, beside which the data and the activations are small.
DEEP = Workload(partial(Residual, 64, 1440, 24), partial(images, 64, examples=2048), 16)
WORKLOADS = {**GPU_WORKLOADS, "deep": DEEP}
