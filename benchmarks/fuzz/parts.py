"""The models, towers, data, optimizers and callbacks that a configuration is drawn from."""

import math
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop, lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

import turret

FEATURES, WIDTH, CLASSES = 12, 128, 4  # at this width, the number of threads changes the bits of a product
EXAMPLES, BATCH = 110, 24
CARRIED, OUTSIDE = "carried attribute", "counter outside the model"  # the parts that may be refused
FEW_LEFT = (97, 98)  # numbers of examples whose last batch leaves towers, and so workers, without one


class Experts(nn.Module):
    """Towers reach different parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        return self.experts[random.randrange(4)](x)


class Memory(nn.Module):
    """A buffer that grows in place, with an attribute that counts its rows."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(0, WIDTH))
        self.length = 0

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.length < 5:
            self.length += 1
            self.rows.resize_(self.length, WIDTH)[-1] = x[0].detach()
        return x + self.rows[: self.length].sum(0) / 5


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.RNNCell(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        state = turret.context().state
        x = self.cell(x.float(), state["mean"].expand(len(x), -1) if state else None)
        state["mean"] = x.float().mean(0)
        return x


class Twins(nn.Module):
    """Autograd gives both parameters the same gradient memory."""

    def __init__(self) -> None:
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.randn(WIDTH, WIDTH) / 20) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return x @ (self.a.t() + self.b.t())


class Annealed(nn.Module):
    """It counts its training steps in a plain attribute, and in a tensor that is no buffer."""

    def __init__(self) -> None:
        super().__init__()
        self.calls, self.total = 0, torch.zeros(())

    def forward(self, x: Tensor) -> Tensor:
        self.calls += self.training
        self.total += self.training
        return x * (1 + (self.calls + self.total.item()) / 100)


class FirstUse(nn.Module):
    """It hooks a layer and makes a table when it is first called."""

    def __init__(self) -> None:
        super().__init__()
        self.layer, self.is_set_up = nn.Tanh(), False

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_set_up:
            self.layer.register_forward_hook(lambda module, inputs, output: 2 * output)
            self.table, self.is_set_up = torch.arange(WIDTH, device=x.device).cos(), True
        return self.layer(x) * self.table


class Jitter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.generators = np.random.default_rng(1), random.Random(2)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.generators[0].uniform(0.9, 1.1) + self.generators[1].random() / 10


class Centred(nn.Module):
    """Its loss depends on an attribute that each tower leaves with another value, which has to be refused."""

    def forward(self, x: Tensor) -> Tensor:
        before, self.centre = getattr(self, "centre", 0.0), x.detach().mean(0)
        return x - before


def squash(x: Tensor) -> Tensor:
    return x.tanh()


def _sigmoid(self, x: Tensor) -> Tensor:  # noqa: ANN001
    return x.sigmoid()


GAINS = {"first": 1.0}  # a registry
# What a script may do to imported modules: an owner, a name and a value.
PATCHES: dict[str, tuple[Any, str, Any]] = {
    "a function": (sys.modules[__name__], "squash", lambda x: x.sin()),
    "a registry": (sys.modules[__name__], "GAINS", {"first": 0.8}),
    "a method of torch": (nn.Tanh, "forward", _sigmoid),
}

LAYERS: dict[str, Callable[[], nn.Module]] = {
    "linear": partial(nn.Linear, WIDTH, WIDTH),
    "dropout": partial(nn.Dropout, 0.2),
    "batch norm": partial(nn.BatchNorm1d, WIDTH),
    "synchronised batch norm": lambda: turret.sync_batch_norm(nn.Sequential(nn.BatchNorm1d(WIDTH))),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "scripted": lambda: torch.jit.script(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())),
    "experts": Experts,
    "memory": Memory,
    "recurrent": Recurrent,
    "twins": Twins,
    "counter": Annealed,
    "first use": FirstUse,
    "own generators": Jitter,
}


class Network(nn.Module):
    def __init__(self, layers: list[str]) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(FEATURES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.body = nn.Sequential(*((LAYERS | {CARRIED: Centred})[name]() for name in layers))
        self.scale: Any = 1.0
        self.offsets = [0.0]

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.body(squash(self.first(x) * GAINS["first"]) + sum(self.offsets))) * getattr(
            self, "scale", 0.9
        )


def plain(model: Network, x: Tensor, y: Tensor) -> Tensor:
    logits = model(x * turret.context().settings.get("gain", 1.0))
    turret.log("accuracy", (logits.argmax(1) == y).float().mean())
    return F.cross_entropy(logits, y)


def weighted(model: Network, x: Tensor, y: Tensor) -> turret.Loss:
    """Some towers have the weight 0, and the loss 0/0."""
    counted = y == 0
    return turret.Loss((F.cross_entropy(model(x), y, reduction="none") * counted).sum() / counted.sum(), counted.sum())


def contrastive(model: Network, x: Tensor, y: Tensor) -> Tensor:
    mine = model(x).float()
    labels = torch.arange(len(x), device=x.device) + turret.context().offset
    return F.cross_entropy(mine @ turret.gather(mine).T, labels)


def sometimes_nan(model: Network, x: Tensor, y: Tensor) -> Tensor:
    return plain(model, x + torch.randn_like(x) / 10, y) * (math.nan if np.random.rand() < 0.08 else 1)


def counting() -> Callable[..., Tensor]:
    """A tower that is right on one worker, and has to be refused on several."""
    calls = 0

    def tower(model: Network, x: Tensor, y: Tensor) -> Tensor:
        nonlocal calls
        calls += turret.context().training
        return plain(model, x, y) * (1 + calls / 10)

    return tower


TOWERS = {"plain": plain, "weighted": weighted, "contrastive": contrastive, "sometimes NaN": sometimes_nan}
# The layers and towers that a CUDA graph cannot replay.
EAGER = {"synchronised batch norm", "experts", "memory", "recurrent", "contrastive", "sometimes NaN"}
EAGER |= {"counter", "own generators", CARRIED, OUTSIDE}


def examples(count: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(count)
    return torch.randn(count, FEATURES, generator=generator), torch.randint(CLASSES, (count,), generator=generator)


class Augmented(Dataset):
    def __init__(self, count: int) -> None:
        self.x, self.y = examples(count)
        self.noise = 0.1

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.x[index] + self.noise * torch.randn(FEATURES), self.y[index]


class Shuffling(IterableDataset):
    def __init__(self, count: int) -> None:
        self.x, self.y = examples(count)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((self.x[at], self.y[at]) for at in torch.randperm(len(self.y)))


class OwnNoise(Augmented):
    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.generator, self.cache = torch.Generator().manual_seed(3), dict[int, Tensor]()

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        x = self.cache.setdefault(index, self.x[index].clone())
        return x + self.noise * torch.randn(FEATURES, generator=self.generator), self.y[index]


class Buckets:
    """A sampler that shuffles its own list."""

    def __init__(self, count: int) -> None:
        self.batches = [rows.tolist() for rows in torch.arange(count).split(BATCH)]

    def __iter__(self) -> Iterator[list[int]]:
        random.shuffle(self.batches)
        return iter(self.batches)


class CountingPasses(Shuffling):
    passes = 0

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        self.passes += 1
        return ((self.x[at], self.y[at]) for at in np.random.RandomState(self.passes).permutation(len(self.y)))


def centred(batch: list[tuple[Tensor, Tensor]]) -> dict[str, Any]:
    """Its `count` is no row per example, so it has to be collated per tower."""
    x, y = map(torch.stack, zip(*batch, strict=True))
    return {"x": x - x.mean(0), "y": y, "count": len(y)}


def shard(tower: int, towers: int) -> list[tuple[Tensor, Tensor]]:
    """The last tower's stream ends early."""
    x, y = examples(24 if tower == towers - 1 else 30 + 6 * (tower % 2))
    return list(zip((x + tower).split(6), y.split(6), strict=True))


# From a number of examples, each gives `data` and `batch_size`.
DATA: dict[str, Callable[[int], tuple[Any, int | None]]] = {
    "tensors": lambda n: (examples(n), BATCH),
    "dataset": lambda n: (Augmented(n), BATCH),
    "loader": lambda n: (DataLoader(Augmented(n), BATCH, sampler=WeightedRandomSampler([1.0] * n, n)), None),
    "stream": lambda n: (Shuffling(n), BATCH),
    "loader of a stream": lambda n: (DataLoader(Shuffling(n), BATCH, collate_fn=centred), None),
    "own generator": lambda n: (OwnNoise(n), BATCH),
    "buckets": lambda n: (DataLoader(OwnNoise(n), batch_sampler=Buckets(n)), None),
    "stream that counts": lambda n: (CountingPasses(n), BATCH),
    "batches": lambda n: (list(zip(*(field.split(BATCH) for field in examples(n)), strict=True)), None),
    "per tower": lambda _: (turret.PerTower(shard), None),
}


class Lookahead(Optimizer):
    """It wraps another, counts in its groups, and keeps slow weights in an attribute."""

    def __init__(self, parameters: Any) -> None:
        self.inner = Adam(parameters, lr=0.003)
        super().__init__(self.inner.param_groups, {"count": 0})
        self.slow = [parameter.detach().clone() for parameter in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self) -> None:
        self.inner.step()
        group = self.param_groups[0]
        group["count"] += 1
        if group["count"] % 3 == 0:
            for at, parameter in enumerate(group["params"]):
                self.slow[at] = self.slow[at].to(parameter.device).lerp(parameter, 0.5)
                parameter.copy_(self.slow[at])


class Langevin(SGD):
    @torch.no_grad()
    def step(self) -> None:
        super().step()
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.add_(torch.randn_like(parameter), alpha=1e-3)


OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "SGD": partial(SGD, lr=0.02, momentum=0.9),
    "AdamW": partial(AdamW, lr=0.003),
    "RMSprop": partial(RMSprop, lr=0.001),
    "Lookahead": Lookahead,
    "Langevin": partial(Langevin, lr=0.02),
}
SCHEDULERS: dict[str, Callable[[Optimizer], Any]] = {
    "none": lambda optimizer: None,
    "exponential": partial(lr_scheduler.ExponentialLR, gamma=0.9),
}


def _calm_moments(trainer: turret.Trainer, data: Any) -> None:
    optimizer = getattr(trainer.optimizer, "inner", trainer.optimizer)
    for parameter in trainer.model.parameters():
        for value in optimizer.state.get(parameter, {}).values():
            value.data.mul_(0.5) if torch.is_tensor(value) and value.dim() else None


def _forget_a_layer(trainer: turret.Trainer, data: Any) -> None:
    for parameter in trainer.model.last.parameters():
        trainer.optimizer.state.pop(parameter, None)


def _change_data(trainer: turret.Trainer, data: Any) -> None:
    if isinstance(data, tuple):
        data[0][::2] *= 0.5
    elif isinstance(dataset := getattr(data, "dataset", data), Augmented):
        dataset.noise *= 2
        dataset.y[:20] = 1
        if isinstance(getattr(data, "sampler", None), WeightedRandomSampler):
            data.sampler.weights[::3] *= 2


def _lower_rate(trainer: turret.Trainer, data: Any) -> None:
    trainer.optimizer.param_groups[0]["lr"] *= 0.8


def _scale_by_a_tensor(trainer: turret.Trainer, data: Any) -> None:
    device = "cuda:0" if torch.cuda.device_count() else "cpu"  # sharded weights are on the host just now
    trainer.model.scale = torch.full((CLASSES,), 1 / trainer.step, device=device)


class Patience(turret.Callback):
    """It counts in its own attributes, and has no `state_dict`."""

    def __init__(self) -> None:
        self.best, self.waited = math.inf, 0

    def on_step_end(self, trainer: turret.Trainer) -> None:
        self.best, self.waited = min(self.best, trainer.metrics["loss"]), self.waited + 1
        if self.waited % 5 == 0:
            trainer.optimizer.param_groups[0]["lr"] *= 0.9


EDITS: dict[str, Callable[[turret.Trainer, Any], object]] = {
    "weights": lambda trainer, data: trainer.model.first.weight.data.mul_(0.9),
    "freezing": lambda trainer, data: trainer.model.first.requires_grad_(not trainer.model.first.bias.requires_grad),
    "a list": lambda trainer, data: trainer.model.offsets.append(0.05),
    "a deleted attribute": lambda trainer, data: vars(trainer.model).pop("scale", None),
    "a setting": lambda trainer, data: trainer.settings.update(gain=1 + trainer.step / 10),
    "a tensor": _scale_by_a_tensor,
    "moments": _calm_moments,
    "forgetting": _forget_a_layer,
    "the rate": _lower_rate,
    "data": _change_data,
}
