"""Optimizers as people write them."""

from collections import Counter
from fractions import Fraction

import pytest
import torch
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import ExponentialLR

import turret
from tests.helpers import assert_close, assert_identical, on_every_layout
from tests.promise.plain import adam, by_hand, fit, net, one_warning, trainer
from tests.state.scripts import refused


class Pair(Optimizer):
    """With a `state_dict` of its own."""

    def __init__(self, model):
        self.parts = adam(model[0]), SGD(model[2].parameters(), 0.1, momentum=0.9)
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def step(self):
        for part in self.parts:
            part.step()

    def state_dict(self):
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state):
        for part, own in zip(self.parts, state["parts"], strict=True):
            part.load_state_dict(own)


class Forgetful(Pair):
    """Its `state_dict` is torch's, which knows nothing of the parts."""

    state_dict, load_state_dict = Optimizer.state_dict, Optimizer.load_state_dict


class Delegating(Optimizer):
    """It never calls `Optimizer.__init__`, as Accelerate's wrapper does not."""

    def __init__(self, model):
        self.inner = adam(model)

    state = property(lambda self: self.inner.state)
    param_groups = property(lambda self: self.inner.param_groups)
    defaults = property(lambda self: self.inner.defaults)

    def step(self):
        self.inner.step()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Counting(Optimizer):
    """It counts in its group, once for each parameter that it steps."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1, "count": 0, "recent": [torch.ones(())]})

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        for parameter in (each for each in group["params"] if each.grad is not None):
            group["count"] += 1
            parameter -= group["lr"] * parameter.grad * group["recent"][0].item() / group["count"] ** 0.5
        group["recent"] = [group["recent"][0] * 0.9]


class Normalising(SGD):
    """It couples its parameters."""

    def __init__(self, model):
        super().__init__(model.parameters(), 0.1)

    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        super().step()


class Signs(Optimizer):
    """It steps each parameter by itself, so it can be sharded."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for parameter in (each for each in self.param_groups[0]["params"] if each.grad is not None):
            average = self.state[parameter].setdefault("average", torch.zeros_like(parameter))
            parameter -= self.param_groups[0]["lr"] * average.lerp_(parameter.grad, 0.5).tanh()


@on_every_layout
@pytest.mark.parametrize("kind", [Pair, Forgetful, Delegating, Counting, Normalising, Signs])
def test_it_trains_and_resumes_as_in_a_plain_loop(devices, strategy, kind, tmp_path, warned):
    def decay(step, model, optimizer):
        for group in optimizer.param_groups:
            group["lr"] *= 0.8

    for steps in 3, 6:
        model = net()
        optimizer = kind(model)
        options = {"scheduler": ExponentialLR(optimizer, 0.8), "devices": devices, "strategy": strategy, "towers": 3}
        fit(model, make=lambda _, optimizer=optimizer: optimizer, steps=steps, run_dir=tmp_path, **options)
    assert_close(model, by_hand(net(), make=kind, after=decay))
    unsharded = "sharded" in strategy and kind is not Signs
    assert [text.startswith(kind.__name__) for text in warned()] == [True, True] * unsharded


@pytest.mark.parametrize("strategy", ["auto", "replicated", "sharded_optimizer", "fully_sharded"])
def test_one_that_draws_noise_gives_the_bits_of_one_worker(strategy, warned):
    class Noisy(SGD):
        def step(self):
            for parameter in (each for each in self.param_groups[0]["params"] if each.grad is not None):
                parameter.grad += torch.randn_like(parameter)
            super().step()

    options = {"make": lambda model: Noisy(model.parameters(), 0.05), "strategy": strategy, "exact": True}
    assert_identical(fit(net(), devices=2, **options), fit(net(), **options))
    if "sharded" in strategy:
        one_warning(warned, "Noisy draws random numbers")


@pytest.mark.parametrize("strategy", ["auto", "replicated"])
def test_a_callback_may_reset_an_inner_optimizer(strategy):
    reset = turret.at(3, lambda run: run.optimizer.parts[0].state.clear())
    model = fit(net(), make=Pair, devices=2, strategy=strategy, callbacks=[reset])
    after = lambda step, _, optimizer: step == 3 and optimizer.parts[0].state.clear()  # noqa: E731
    assert_close(model, by_hand(net(), make=Pair, after=after))


def test_a_wrapper_keeps_its_state_under_async(tmp_path):
    with trainer(net(), make=Pair, towers=1, strategy="async") as run:
        run.fit(steps=3)
        run.fit(steps=6)
    assert_close(run.model, by_hand(net(), make=Pair))


class Remembering(SGD):
    """It keeps a flag, a list, a dict by parameter and a generator, and has no `state_dict` for them."""

    def __init__(self, model):
        super().__init__(model.parameters(), 0.1)
        self.first, self.norms, self.slow, self.generator = True, [], {}, torch.Generator().manual_seed(0)

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        self.norms.append(parameters[0].grad.norm().item())
        for parameter in parameters:
            noise = torch.randn(parameter.shape, generator=self.generator) / 100
            slow = self.slow.setdefault(parameter, parameter.clone()).lerp_(parameter, 0.5)
            parameter.lerp_(slow, 0.3).sub_(parameter.grad * (0.3 if self.first else 0.1) / max(self.norms) + noise)
        self.first = False


class HalfDelegating(Optimizer):
    """Its `state_dict` is the inner one's, and leaves out its own `state`."""

    def __init__(self, model):
        self.inner = adam(model)
        super().__init__(self.inner.param_groups, {})

    state_dict, load_state_dict = Delegating.state_dict, Delegating.load_state_dict

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for parameter in self.param_groups[0]["params"]:
            parameter.copy_(self.state[parameter].setdefault("slow", parameter.clone()).lerp_(parameter, 0.5))


@pytest.mark.parametrize("strategy", ["auto", "replicated"])
@pytest.mark.parametrize("kind", [Remembering, HalfDelegating])
def test_state_that_its_state_dict_leaves_out_is_saved_too(kind, strategy, tmp_path, warned):
    for steps in 3, 6:
        model = fit(net(), make=kind, steps=steps, devices=2, strategy=strategy, run_dir=tmp_path)
    assert_close(model, by_hand(net(), make=kind))
    assert warned() == []


class Master(Optimizer):
    """An inner optimizer steps copies in float64."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1})
        self.inner = torch.optim.Adam([p.detach().double() for p in model.parameters()], 0.05)

    @torch.no_grad()
    def step(self):
        pairs = list(zip(self.inner.param_groups[0]["params"], self.param_groups[0]["params"], strict=True))
        for master, parameter in pairs:
            master.grad = parameter.grad.double()
        self.inner.step()
        for master, parameter in getattr(self, "pairs", pairs):
            parameter.copy_(master)


class ListedMaster(Master):
    def __init__(self, model):
        super().__init__(model)
        self.pairs = list(zip(self.inner.param_groups[0]["params"], model.parameters(), strict=True))


class Flat(Optimizer):
    """Its momenta are views of one tensor, which it makes in its first step."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1})
        self.flat = None

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        if self.flat is None:
            self.flat = parameters[0].new_zeros(sum(sizes := [p.numel() for p in parameters]))
            self.first, *others = (part.view_as(p) for part, p in zip(self.flat.split(sizes), parameters, strict=True))
            self.state.update({p: {"momentum": part} for p, part in zip(parameters[1:], others, strict=True)})
        self.flat *= 0.5
        for at, parameter in enumerate(parameters):
            parameter -= 0.1 * (self.state[parameter]["momentum"] if at else self.first).add_(parameter.grad)


class ThroughData(Optimizer):
    """`previous` and `both` begin as aliases, and do not stay so."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1})
        self.weights = self.previous = [p.data for p in model.parameters()]
        self.both = [torch.zeros(())] * 2
        self.counts = Counter()

    def step(self):
        before, self.previous = self.previous, [weight.clone() for weight in self.weights]
        self.both[0] = self.both[0] + 1
        self.counts[self.counts.total() // 4] += 1
        for parameter, weight, old in zip(self.param_groups[0]["params"], self.weights, before, strict=True):
            weight += 0.5 * (weight - old) - 0.1 * parameter.grad / (self.both[0] - self.both[1])


class OnParameters(Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in (each for each in self.param_groups[0]["params"] if each.grad is not None):
            parameter.momentum = 0.9 * getattr(parameter, "momentum", 0) + parameter.grad
            parameter -= 0.1 * parameter.momentum


@pytest.mark.parametrize("kind", [Master, ListedMaster, Flat, ThroughData, OnParameters])
def test_what_shared_memory_before_a_resume_does_so_after_it(kind, tmp_path, warned):
    for steps in 2, 4, 6:
        model = fit(net(), make=kind, steps=steps, run_dir=tmp_path)
    assert_close(model, by_hand(net(), make=kind))
    assert warned() == []


@pytest.mark.parametrize("strategy", ["auto", "replicated", "sharded_optimizer"])
@pytest.mark.parametrize("kind", [ListedMaster, Flat, OnParameters])
def test_such_state_survives_on_several_workers(kind, strategy, tmp_path, warned):
    for steps in 3, 6:
        model = fit(net(), make=kind, steps=steps, devices=2, strategy=strategy, run_dir=tmp_path)
    assert_close(model, by_hand(net(), make=kind))
    assert ["keeps state outside" in text for text in warned()] == [True, True] * (strategy == "sharded_optimizer")


def test_a_resumed_optimizer_still_sees_the_scripts_objects(tmp_path):
    class Masked(SGD):
        @torch.no_grad()
        def step(self):
            super().step()
            self.param_groups[0]["params"][0].mul_(self.mask * self.options["decay"])

    def build():
        model, options = net(), {"decay": 1.0}
        model[0].register_buffer("mask", torch.ones(8, 4))
        optimizer = Masked(model.parameters(), 0.1)
        optimizer.mask, optimizer.options = model[0].mask, options
        return model, lambda _: optimizer, lambda *_: (model[0].mask[:4].zero_(), options.update(decay=0.5))

    for steps in 3, 6:
        model, make, prune = build()
        fit(model, make=make, steps=steps, run_dir=tmp_path, callbacks=[turret.at(4, prune)])
    expected, make, prune = build()
    assert_close(model, by_hand(expected, make=make, after=lambda step, *_: step == 4 and prune()))


def test_an_object_on_a_parameter_that_cannot_be_saved_is_refused_when_it_is_read(tmp_path):
    class Hiding(SGD):
        def step(self):
            parameter = self.param_groups[0]["params"][0]
            parameter.tally = Fraction(getattr(parameter, "tally", 0) + 1)
            super().step()

    fit(net(), make=lambda model: Hiding(model.parameters()), steps=3, run_dir=tmp_path)
    with refused("state", r"`model\.0\.weight\.tally`"):
        fit(net(), make=lambda model: Hiding(model.parameters()), run_dir=tmp_path)


class ThroughData(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.05})
        self.weights = [parameter.data for parameter in model.parameters()]

    def step(self):
        for weight, parameter in zip(self.weights, self.param_groups[0]["params"], strict=True):
            weight.sub_(parameter.grad, alpha=0.05)


@on_every_layout
def test_one_that_keeps_views_of_the_weights_trains_them_wherever_they_move(devices, strategy, tmp_path):
    for steps in 3, 6:
        model = fit(
            net(), make=ThroughData, steps=steps, devices=devices, strategy=strategy, run_dir=tmp_path, towers=3
        )
    assert_close(model, by_hand(net(), make=ThroughData))


@on_every_layout
def test_an_update_is_not_made_twice_after_its_hook_has_raised(devices, strategy):
    def fail_once(optimizer, *_):
        optimizer.calls = getattr(optimizer, "calls", 0) + 1
        if optimizer.calls == 3:
            raise KeyError("after the step")

    model = net()
    (optimizer := SGD(model.parameters(), 0.05, momentum=0.9)).register_step_post_hook(fail_once)
    with trainer(model, make=lambda _: optimizer, devices=devices, strategy=strategy, towers=3) as run:
        with pytest.raises(turret.TurretError, match="That update has been made"):
            run.fit(steps=6)
        assert run.step == 3
        run.fit(steps=6)
    assert_close(model, by_hand(net(), make=lambda twin: SGD(twin.parameters(), 0.05, momentum=0.9)))
