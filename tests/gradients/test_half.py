"""Gradients of 16-bit weights add up rightly over any number of towers, and are scaled in float32."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import turret
from tests.helpers import counters, on_every_layout, slow, trainer
from turret.gradients import half
from turret.gradients.summation import scale


def step_of(model, tower, data, **options):
    """What one step of plain SGD takes from a weight of zeros: its gradient."""
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with trainer(model, tower, optimizer, data, batch_size=len(data[0]), **options) as run:
        run.fit(1)
    return -model.weight.detach().cpu()


def mean_output(model, x):
    return model(x).float().mean()


@on_every_layout
@pytest.mark.parametrize("exact", [False, slow(True)])
def test_many_towers_add_up_the_gradients_of_bf16_weights(devices, strategy, exact):
    towers = 300 * devices  # added in bfloat16, a worker's sum would stop at 256
    model, x = nn.Linear(1, 1, bias=False).bfloat16(), torch.ones(towers, 1, dtype=torch.bfloat16)
    options = {"towers": towers, "devices": devices, "strategy": strategy, "exact": exact, "self_check": False}
    torch.testing.assert_close(step_of(model, mean_output, (x,), **options), x[:1], rtol=2**-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [8, 1 << 17], ids=["small", "added as it arrives"])
def test_unequal_terms_are_rounded_once(dtype, width):
    x = (torch.rand(64, width) + 1).to(dtype)
    gradient = step_of(nn.Linear(width, 1, bias=False).to(dtype), mean_output, (x,), towers=64)
    torch.testing.assert_close(gradient[0], x.float().mean(0).to(dtype), rtol=0, atol=0)


def test_so_do_sparse_gradients():
    model, rows = nn.Embedding(2, 1, sparse=True).bfloat16(), torch.zeros(512, dtype=torch.long)
    assert step_of(model, mean_output, (rows,), towers=512).tolist() == [[1.0], [0.0]]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["auto", "replicated", "sharded_optimizer", "fully_sharded"])
def test_and_those_of_many_workers(strategy):
    x = (torch.eye(9) * 255 + 1).repeat(1, 1024).bfloat16()  # in bfloat16, 256 + 1 is 256
    model = nn.Linear(x.shape[1], 1, bias=False).bfloat16()
    gradient = step_of(model, mean_output, (x,), towers=9, devices=9, strategy=strategy)
    torch.testing.assert_close(gradient[0], x.float().mean(0).bfloat16(), rtol=2**-7, atol=0)


def test_and_those_of_a_hand_written_loop():
    mean = turret.average_gradients([{"w": torch.ones(2, dtype=torch.bfloat16)}] * 512)["w"]
    torch.testing.assert_close(mean, torch.ones(2, dtype=torch.bfloat16), rtol=0, atol=0)


@given(st.lists(st.lists(st.integers(0, 6), max_size=3), max_size=8), st.floats(1e-4, 1e4))
def test_a_factor_is_not_rounded_to_16_bits(shapes, factor):
    values = [torch.randn(shape).to((torch.bfloat16, torch.float16)[at % 3 == 0]) for at, shape in enumerate(shapes)]
    expected = [(value.float() * factor).to(value.dtype) for value in values]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(half, "_LARGE", 20)
        patch.setattr(half, "_CHUNK", 10)
        scale(values, torch.tensor(factor, dtype=torch.float64))
    torch.testing.assert_close(values, expected, rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.standin
@pytest.mark.parametrize("devices", [1, 2])
def test_token_weights_and_clipping_add_few_launches(devices):
    def launches(weighs, **options):
        def tower(model, x):
            turret.log(f"launches {turret.context().tower}", counters().launches)
            loss = model(x).float().square().mean()
            return turret.Loss(loss, (x[:, 0] > -1).sum()) if weighs else loss

        model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(152))).bfloat16()  # 304 tensors
        data = (torch.randn(64, 64).bfloat16(),)
        with trainer(model, tower, data=data, batch_size=8, towers=2, devices=devices, **options) as run:
            counts = run.fit(5)["launches 0"]
        return counts[-1] - counts[-2]

    added = launches(True, grad_transforms=[turret.clip_norm(1.0)]) - launches(False)
    assert 0 < added <= 100
