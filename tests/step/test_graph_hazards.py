"""What a CUDA graph would freeze is noticed, named with its line, and changes no result."""

import inspect
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import turret
from tests.helpers import classify, examples, mlp, noisy_mlp, slow
from tests.step.test_cuda_graphs import STEPS, assert_alike, outcome
from turret.strategies.flat import Layout

pytestmark = pytest.mark.cuda

TOWERS = {}


def hazard(*words):
    """The warning has these `words`, and quotes the line that is marked."""

    def register(tower):
        TOWERS[tower.__name__] = tower, words
        return tower

    return register


@hazard("context().step")
def step(model, x, y):
    late = turret.context().step > 15  # here
    return classify(model, x, y) * (2 if late else 1)


@hazard("context().epoch")
def epoch(model, x, y):
    return classify(model, x, y) / turret.context().epoch  # here


@hazard("draws from NumPy")
def numpy_draw(model, x, y):
    logits = model(x)
    rare = np.random.rand() < 0.03  # here
    return nn.functional.cross_entropy(-logits if rare else logits, y)


@hazard("draws from `random`")
def python_draw(model, x, y):
    rare = random.random() < 0.03  # here
    return classify(model, -x if rare else x, y)


@hazard("torch's CPU generator")
def cpu_draw(model, x, y):
    rare = torch.rand(()) < 0.03  # here
    return classify(model, -x if rare else x, y)


@hazard("torch's CPU generator")
def derived_generator(model, x, y):
    rare = torch.rand((), generator=torch.Generator().manual_seed(torch.initial_seed())) < 0.03  # here
    return classify(model, -x if rare else x, y)


@hazard("draws from a generator of its own")
def own_generator(model, x, y):
    rare = model.chance.random() < 0.03  # here
    return classify(model, -x if rare else x, y)


@hazard("sets `model.calls`")
def counter(model, x, y):
    loss = classify(model, x, y)
    model.calls = getattr(model, "calls", 0) + 1  # here
    return loss * (2 if model.calls > 15 else 1)


@hazard("sets `model.ticks`")
def ticks(model, x, y):
    return classify(model, x, y) * (2 if next(model.ticks) > 15 else 1)  # here


@hazard("sets `model.previous`")
def kept_tensor(model, x, y):
    loss = classify(model, x + getattr(model, "previous", 0), y)
    model.previous = x.mean()  # here
    return loss


@hazard("a Python number changes")
def hidden_number(model, x, y):
    return classify(model, x, y) * next(model.numbers)  # here


@hazard("other operators")
def hidden_branch(model, x, y):
    x = x.abs() if next(model.numbers) % 2 else x.neg()  # here
    return classify(model, x, y)


@hazard("logs as 'number'")
def hidden_log(model, x, y):
    turret.log("number", next(model.numbers))
    return classify(model, x, y)


@hazard("waits for the GPU", "reading a tensor's value")
def item(model, x, y):
    turret.log("mean", x.mean().item())  # here
    return classify(model, x, y)


@hazard("waits for the GPU", "mask")
def mask(model, x, y):
    return classify(model, x, y) + x[x > 0].sum()  # here


@hazard("waits for the GPU")
def synchronize(model, x, y):
    torch.cuda.current_stream().synchronize()
    return classify(model, x, y)


@hazard("backward pass of `prod`")
def product(model, x, y):
    return model(x).prod(1).mean()  # here


@hazard("between the host and the GPU")
def new_tensor(model, x, y):
    return classify(model, x * torch.tensor([1.0, 2, 3, 4, 5, 6], device=x.device), y)  # here


@hazard("between the host and the GPU")
def copy_to_gpu(model, x, y):
    return classify(model, x * torch.arange(6).to(x.device), y)  # here


@hazard("sets the GPU's generator")
def recomputed_dropout(model, x, y):
    return checkpoint(nn.functional.dropout, model(x), use_reentrant=False).square().mean()


@hazard("context().state")
def carried(model, x, y):
    state = turret.context().state
    state["mean"] = x.mean() + state.get("mean", 0)
    return classify(model, x + state["mean"], y)


@hazard("turret.gather")
def gathering(model, x, y):
    return turret.gather(model(x)).square().mean()  # here


@hazard("another shape")
def growing_buffer(model, x, y):
    model.seen = torch.cat([model.seen, x[0]])
    return classify(model, x + model.seen.mean(), y)


def model_with_state():
    model = mlp()
    model.chance, model.ticks, model.numbers = np.random.default_rng(0), itertools.count(), iter(range(1, 1000))
    model.register_buffer("seen", torch.zeros(1))
    return model


STATEFUL = ("own_generator", "counter", "ticks", "kept_tensor", "hidden_number", "hidden_branch", "hidden_log")


@pytest.mark.parametrize(
    ("name", "devices"), [(name, 1) for name in TOWERS] + [slow(name, 2) for name in TOWERS if name not in STATEFUL]
)
def test_a_hazard_is_named_and_changes_nothing(name, devices, warned):
    tower, words = TOWERS[name]
    towers = 1 if name in STATEFUL else 4
    build = lambda: {"model": model_with_state(), "tower": tower, "data": examples(128), "towers": towers}  # noqa: E731
    assert assert_alike(build, devices=devices) >= STEPS
    (message,) = warned()
    assert all(word in message for word in words), message
    assert ("# here`" in message) == ("# here" in inspect.getsource(tower)), message


def only_on_tower_3(model, x, y):
    if turret.context().tower == 3:
        x = x * random.random()  # here
    return classify(model, x, y)


def test_a_hazard_on_one_worker_is_named_by_the_chief(warned):
    assert_alike(lambda: {"model": noisy_mlp(), "tower": only_on_tower_3}, devices=2)
    (message,) = warned()
    assert "random.random()  # here" in message


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda: {"tower_grad_transforms": [lambda gradients: gradients]}, "`tower_grad_transforms` of your own"),
        (lambda: {"data": [(*examples(32), object())] * 4, "batch_size": None, "tower": ignoring}, "its batch holds"),
        (lambda: {"callbacks": [turret.every(1, lambda run: None, wants=["logits"])]}, "a callback wants"),
    ],
)
def test_so_is_an_option_that_rules_graphs_out(options, words, warned):
    assert_alike(lambda: {"model": noisy_mlp(), "towers": 1, **options()})
    (message,) = warned()
    assert words in message


def ignoring(model, x, y, _extra):
    return classify(model, x, y)


def test_a_tower_that_uses_the_trainer_runs_eagerly(warned):
    def tower(model, x, y):
        return classify(model, x, y) * (2 if runs[-1].step > 12 else 1)

    runs = []
    assert_alike(
        lambda: {
            "model": mlp(),
            "tower": tower,
            "callbacks": [turret.on("train_start", runs.append), turret.every(1, id)],
        }
    )
    assert "it uses the Trainer" in warned()[0]


def test_a_wait_in_a_library_gets_advice_that_fits(warned):
    def tower(model, x, y):
        return model(x[:, None], mask=torch.zeros(len(x), len(x), device=x.device)).square().mean()

    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 1, 4), 1, enable_nested_tensor=False)
    outcome(lambda: {"model": model, "tower": tower}, 6, cuda_graphs=True)
    assert "Pass `is_causal`" in warned()[0]


@pytest.mark.standin
@pytest.mark.parametrize(("owner", "name"), [(Layout, "pack"), (torch.cuda.CUDAGraph, "capture_end")])
def test_a_capture_that_fails_on_one_worker_after_the_towers_changes_nothing(owner, name, monkeypatch, warned):
    def failing(self, *arguments):
        is_capturing, result = torch.cuda.is_current_stream_capturing(), original(self, *arguments)
        if is_capturing and next(calls) == (name == "capture_end"):
            raise RuntimeError("CUDA error: the cause\nCompile with a flag")
        return result

    original, calls = getattr(owner, name), itertools.count()
    monkeypatch.setattr(owner, name, failing)
    assert_alike(lambda: {"model": noisy_mlp()}, devices=2)
    (message,) = warned()
    assert "CUDA error: the cause." in message


def refusing(model, x, y):
    loss = classify(model, x, y)
    if turret.context().tower == 3 and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("this kernel cannot be captured")
    return loss


@pytest.mark.parametrize("devices", [1, 2])
def test_a_capture_that_fails_changes_nothing(devices, warned):
    assert_alike(lambda: {"model": noisy_mlp(), "tower": refusing}, devices=devices)
    (message,) = warned()
    assert "this kernel cannot be captured" in message


def test_without_room_for_an_eager_step_the_graphs_go(warned):
    room = iter([False])

    def tower(model, x, y):
        if len(x) == 4 and turret.context().tower == 1 and not next(room, True) and cramped:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return classify(model, x, y)

    def build():
        nonlocal room
        room = iter([False])
        return {"model": noisy_mlp(), "tower": tower, "data": examples(32 * 10 + 16)}

    cramped = False
    expected = outcome(build)
    cramped = True
    assert outcome(build, cuda_graphs=True)[2] == expected[2]
    (message,) = warned()
    assert "no room for an eager step" in message
