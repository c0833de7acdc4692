"""scikit-learn's handwritten digits, and a small network with batch norm and dropout that learns them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import turret

Digits = tuple[np.ndarray, np.ndarray]


def load() -> Digits:
    """1,797 images of 8x8 pixels and their labels, in a fixed random order."""
    from sklearn.datasets import load_digits  # here, since workers import this module and it takes a second

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    return (digits.images[order, None] / 16).astype(np.float32), digits.target[order].astype(np.int64)


def network(channels: int, seed: int = 0) -> nn.Module:
    def stage(a: int, b: int) -> list[nn.Module]:
        return [nn.Conv2d(a, b, 3, padding=1, bias=False), nn.BatchNorm2d(b), nn.ReLU()]

    torch.manual_seed(seed)
    return nn.Sequential(
        *stage(1, channels),
        *stage(channels, 2 * channels),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(2 * channels * 4 * 4, 10),
    )


def tower(model: nn.Module, image: Tensor, label: Tensor) -> Tensor:
    logits = model(image)
    turret.log("accuracy", (logits.argmax(1) == label).float().mean())
    return F.cross_entropy(logits, label)
