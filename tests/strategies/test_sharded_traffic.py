"""What FullySharded sends: few collectives, and weights in `precision` where that changes no result."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import turret
from tests.helpers import adamw, assert_identical, counters, trainer
from turret.strategies.flat import CUT, FINE_CUT, Layout

WIDTH = 64
DATA = (torch.randn(32, WIDTH, generator=torch.Generator().manual_seed(0)),)


class Block(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256), nn.Linear(256, WIDTH)
        self.use = use

    def forward(self, x):
        return x + self.down(self.use(self.up, self.norm(x)).relu())


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return weight.square().mean()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2 * ctx.saved_tensors[0] / ctx.saved_tensors[0].numel()


def without_autocast(layer, x):
    with torch.autocast(x.device.type, enabled=False):
        return layer(x.float())


def in_float16(layer, x):
    with torch.autocast(x.device.type, torch.float16):
        return layer(x)


def late(use):
    """From step 3 on, when the weights travel in bf16 already, and on one worker alone."""
    return lambda layer, x: use(layer, x) if turret.context().step > 2 and turret.context().tower else layer(x)


USES = {
    "once": lambda layer, x: layer(x),
    "twice": lambda layer, x: layer(x) * layer(x.flip(0)),
    "checkpointed": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "transposed": lambda layer, x: x @ layer.weight.T,
    "unnoticed": lambda layer, x: layer(x) + x.new_tensor(layer.weight).sum(1),
    "under vmap": lambda layer, x: torch.vmap(layer)(x),
    "late, in a penalty": late(lambda layer, x: layer(x) + layer.weight.square().mean()),
    "late, in a custom function": late(lambda layer, x: layer(x) + Square.apply(layer.weight)),
    "late, without autocast": late(without_autocast),
    "late, in another dtype": late(in_float16),
}


def blocks(count, use=USES["once"]):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(use) for _ in range(count)))


def reconstruct(model, x):
    return (model(x).float() - x.flip(1)).square().mean()


@pytest.mark.parametrize("devices", [2, pytest.param(2, marks=pytest.mark.cuda, id="gpu-2")])
@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("name", [*USES, "partly frozen", "convolutions", "a gradient penalty"])
def test_weights_that_travel_in_bf16_give_the_bits_of_one_device(name, devices):
    def penalised(model, x):
        (slope,) = torch.autograd.grad(reconstruct(model, x.requires_grad_()), x, create_graph=True)
        return slope.square().sum()

    def fit(devices):
        model, tower = blocks(4, USES.get(name, USES["once"])), penalised if "gradient" in name else reconstruct
        if name == "partly frozen":
            model[1].requires_grad_(False), model[2].up.requires_grad_(False)
        if name == "convolutions":
            layers = [nn.Conv2d(4, 4, 3, padding=1) for _ in range(4)]
            model = nn.Sequential(nn.Unflatten(1, (4, 4, 4)), *layers, nn.Flatten())
            model.to(memory_format=torch.channels_last)
        options = {"batch_size": 8, "towers": 2, "precision": "bf16", "exact": True, "strategy": "fully_sharded"}
        with trainer(model, tower, adamw(model), DATA, devices=devices, **options) as run:
            run.fit(5)
            return model, name != "a gradient penalty" and run.evaluate(DATA)

    (model, scores), (expected, expected_scores) = fit(devices), fit(1)
    assert_identical(model, expected)
    assert scores == expected_scores


def traffic(model, devices, **options):
    """The collectives of a step, and their bytes."""

    def tower(model, x):
        if turret.context().tower == 0:
            turret.log("collectives", counters().collectives)
            turret.log("bytes", counters().collective_bytes % 2**24)
        return reconstruct(model, x)

    options |= {"batch_size": 8, "strategy": "fully_sharded", "grad_transforms": [turret.clip_norm(1.0)]}
    with trainer(model, tower, adamw(model), DATA, devices=devices, **options) as run:
        history = run.fit(7)
    return [(history[name][6] - history[name][5]) % 2**24 for name in ("collectives", "bytes")]


@pytest.mark.cuda
@pytest.mark.standin
@pytest.mark.own_workers
def test_a_unit_takes_three_collectives(monkeypatch):
    monkeypatch.setattr("tests.standin.cuda.GPUS", 4)
    monkeypatch.setenv("STANDIN_GPUS", "4")
    collectives, _ = traffic(blocks(14), 4, precision="bf16")
    assert 2 * 14 < collectives <= 3 * 14 + 6


@pytest.mark.cuda
@pytest.mark.standin
def test_weights_take_half_the_bytes_in_bf16():
    """Of a step's bytes in float32, the gradients are a third, and the weights the rest."""
    assert traffic(blocks(14), 2, precision="bf16")[1] < 0.72 * traffic(blocks(14), 2)[1]


@pytest.mark.cuda
@pytest.mark.standin
def test_adapters_take_no_collectives_of_their_own():
    model = blocks(14, lambda layer, x: layer(x + F.linear(F.linear(x, layer.a), layer.b))).requires_grad_(False)
    for block in model:
        block.up.a, block.up.b = nn.Parameter(torch.randn(2, WIDTH)), nn.Parameter(torch.zeros(WIDTH, 2))
    assert traffic(model, 2, precision="bf16")[0] <= 2 * 14 + 6


@pytest.mark.parametrize("cut", [CUT, FINE_CUT])
@given(st.lists(st.integers(0, 40) | st.integers(0, 5 * CUT), min_size=1, max_size=6), st.integers(2, 9))
def test_equal_stretches_hold_each_element_once_and_cut_only_at_multiples(cut, lengths, workers):
    like = {index: torch.empty(length, device="meta") for index, length in enumerate(lengths)}
    layout = Layout(like, torch.device("cpu"), workers, equal_at=cut)
    assert len(set(layout.sizes)) == 1
    assert layout.length <= sum(lengths) + workers * (2 * cut + FINE_CUT * len(lengths))
    assert all(a.start + a.shape.numel() <= b.start for a, b in pairwise(layout.places.values()))
    for index, length in enumerate(lengths):
        pieces = [own[index] for own in map(layout.pieces, range(workers)) if index in own]
        assert [0, *(last for _, last in pieces)] == [*(first for first, _ in pieces), length]
        assert all(first % cut == 0 for first, _ in pieces)
