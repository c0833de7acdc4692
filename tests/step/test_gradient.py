"""A tower's backward pass is that of a plain loop, and only then is its gradient weighted."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import turret
from tests import oracle
from tests.helpers import assert_close, classify, examples, mlp, on_every_layout, sgd, trainer

pytestmark = on_every_layout
SIZES = {"batch_size": 31, "towers": 3}  # unequal towers, so that each gradient is scaled


@pytest.fixture(params=[False, True], ids=["default", "exact"])
def matches(request, devices, strategy):
    def check(build, tower):
        model, twin = build(), build()
        layout = {"devices": devices, "strategy": strategy, "exact": request.param}
        with trainer(model, tower, data=examples(), **SIZES, **layout) as run:
            run.fit(steps=3)
        oracle.train(twin, tower, sgd(twin), examples(), steps=3, **SIZES)
        assert_close(model, twin)

    return check


@pytest.mark.parametrize("width", [3, 20_000], ids=["small", "added as it arrives"])
def test_two_parameters_whose_gradients_share_memory(matches, width):
    def tower(model, x, y):
        return F.cross_entropy(x @ (model["a"].t() + model["b"].t()), y)

    matches(lambda: nn.ParameterDict({"a": torch.ones(width, 6), "b": torch.zeros(width, 6)}), tower)


def test_a_gradient_in_memory_that_the_user_holds_is_left_alone(matches):
    class Constant(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, model):
            ctx.model = model
            return weight.sum()

        @staticmethod
        def backward(ctx, gradient):
            return ctx.model.slope.detach(), None

    def build():
        model = nn.ParameterDict({"weight": torch.ones(4)})
        model.register_buffer("slope", torch.arange(4.0))
        return model

    matches(build, lambda model, x, y: Constant.apply(model["weight"], model))


def test_a_loss_that_is_injected_in_the_backward_pass(matches):
    class Attach(torch.autograd.Function):  # as mixtures of experts add their balancing loss
        @staticmethod
        def forward(ctx, value, extra):
            return value.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient, gradient.new_ones(())

    def tower(model, x, y):
        gates = model[0](x)
        return F.cross_entropy(model[2](Attach.apply(gates, 0.1 * gates.logsumexp(1).square().mean())), y)

    matches(mlp, tower)


def test_a_hook_that_clips_sees_the_towers_own_gradient(matches):
    def build():
        model = mlp()
        model[2].weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
        return model

    matches(build, classify)


@pytest.mark.parametrize("weight", [8, lambda x: x.new_full((), 8.0)], ids=["number", "tensor"])
def test_a_sum_that_overflows_float16_never_reaches_the_weights(devices, strategy, weight):
    def tower(model, x):
        return turret.Loss((model.weight.float() * 10_000).sum(), len(x) * (weight(x) if callable(weight) else weight))

    model = nn.Linear(1, 1, bias=False).half()
    expected = model.weight.item() - 1000
    layout = {"batch_size": 6, "towers": 3, "devices": devices, "strategy": strategy}
    with trainer(model, tower, torch.optim.SGD(model.parameters(), 0.1), torch.zeros(6, 1), **layout) as run:
        run.fit(steps=1)
    assert model.weight.item() == pytest.approx(expected, abs=3)
