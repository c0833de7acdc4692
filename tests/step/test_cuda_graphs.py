"""`cuda_graphs=True` gives what `cuda_graphs=False` gives, with far fewer launches."""

import os
import queue
import signal
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR, StepLR

import turret
from benchmarks.workloads import GPT, text
from tests.distributed.processes import workers_of
from tests.helpers import (
    adamw,
    assert_close,
    assert_identical,
    classify,
    counters,
    examples,
    mlp,
    noisy_mlp,
    sgd,
    slow,
    trainer,
)
from turret.callbacks import EMA, Evaluate, Profile

pytestmark = pytest.mark.cuda

LAYOUTS = [(1, "auto"), (2, "replicated"), slow(2, "sharded_optimizer")]
on_gpus = pytest.mark.parametrize(("devices", "strategy"), LAYOUTS)
CALLS = queue.SimpleQueue()  # Turret does not look into it
STEPS = 20


def note(value):
    CALLS.put(value)


def counted(tower):
    def counting(model, *batch):
        if turret.context().training and turret.context().tower == 0:
            note(None)
        return tower(model, *batch)

    return counting


def eager_calls():
    """How often the first tower's Python code has run, since the last time that this was asked."""
    return len([CALLS.get() for _ in range(CALLS.qsize())])


def outcome(build, steps=STEPS, **options):
    """`build` gives the trainer's arguments."""
    torch.manual_seed(0)
    arguments = {"tower": classify, "data": examples(640), "batch_size": 32, "towers": 4, "exact": True, **build()}
    arguments["tower"] = counted(arguments["tower"])
    arguments.setdefault("optimizer", adamw(arguments["model"]))
    with trainer(**arguments | options) as run:
        eager_calls()
        history = run.fit(steps)
    return run.model, arguments["optimizer"], {name: list(map(repr, history[name])) for name in history}


def assert_alike(build, steps=STEPS, **options):
    """Returns the number of eager calls with graphs."""
    expected = outcome(build, steps, **options | {"devices": 1})
    model, optimizer, history = outcome(build, steps, cuda_graphs=True, **options)
    assert_identical(model, expected[0])
    assert_identical(optimizer, expected[1])
    assert history == expected[2]
    return eager_calls()


def cnn():
    convolutions = [nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout2d(0.2), nn.MaxPool2d(2)]
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Dropout(0.3), nn.Linear(36, 3))
    optimizer = sgd(model)
    schedule = OneCycleLR(optimizer, 0.1, total_steps=200)  # which changes the momentum too
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": schedule,
        "data": (torch.randn(640, 1, 8, 8), labels()),
    }


def labels():
    return examples(640)[1]


def next_token(model, tokens, targets):
    targets = torch.where(targets % 5 == 0, -100, targets)
    turret.log("tokens", count := turret.count_tokens(targets), reduce="sum")
    return turret.Loss(F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten()), count)


def gpt(layers=2):
    model = GPT(layers=layers, width=16, heads=2, tokens=8, vocabulary=64, tied=True)
    decayed = [{"params": [p for p in model.parameters() if (p.dim() > 1) == decays]} for decays in (True, False)]
    optimizer = torch.optim.AdamW([decayed[0], decayed[1] | {"weight_decay": 0.0}], 0.01)
    options = {"scheduler": OneCycleLR(optimizer, 0.01, total_steps=200), "grad_transforms": [turret.clip_norm(0.5)]}
    data = text(8, 64, examples=640)
    return {"model": model, "tower": next_token, "optimizer": optimizer, "data": data, "precision": "bf16", **options}


def generator_loss(model, x, y):
    return F.softplus(-model.critic(model.generator(torch.randn_like(x)))).mean()


def critic_loss(model, x, y):
    fake = model.generator(torch.randn_like(x)).detach()
    real = model.critic(x.requires_grad_())
    (slope,) = torch.autograd.grad(real.sum(), x, create_graph=True)
    return F.softplus(model.critic(fake)).mean() + F.softplus(-real).mean() + slope.square().mean()


def gan():
    critic = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 8)), nn.Tanh(), nn.Linear(8, 1))
    generator = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 6))
    second = turret.Objective(critic_loss, adamw(critic), name="critic", repeat=2)
    model = nn.ModuleDict({"generator": generator, "critic": critic})
    return {"model": model, "tower": generator_loss, "optimizer": adamw(generator), "secondary": [second]}


@on_gpus
@pytest.mark.parametrize("build", [cnn, gpt, gan])
def test_the_bits_are_those_of_an_eager_run(build, devices, strategy, warned):
    assert assert_alike(build, devices=devices, strategy=strategy) <= 8
    assert warned() == []


@on_gpus
def test_without_exact_the_result_is_that_of_a_plain_loop(devices, strategy):
    x, y = (field[:32] for field in examples())
    expected = mlp()
    optimizer = sgd(expected)
    for _ in range(STEPS):
        optimizer.zero_grad()
        F.cross_entropy(expected(x), y).backward()
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.2)
        optimizer.step()
    model = mlp()
    options = {"data": (x, y), "optimizer": sgd(model), "grad_transforms": [turret.clip_norm(0.2)], "exact": False}
    outcome(lambda: {"model": model, **options}, cuda_graphs=True, devices=devices, strategy=strategy)
    assert_close(model, expected)
    assert eager_calls() <= 8


def plain(**options):
    return lambda: {"model": noisy_mlp(), **options}


def with_optimizer(optimize):
    return lambda: {"model": (model := noisy_mlp()), "optimizer": optimize(model)}


def averaging(model, x, y):
    model.mean = 0.9 * model.mean + 0.1 * x.mean(0)  # another tensor each time
    model.queue.copy_(model.queue.roll(6))[:6] = x[0]
    return classify(model, x - model.mean + model.queue[12:18] + model.table[:6], y)


def with_buffers(**options):
    model = mlp()
    for name, size in {"mean": 6, "queue": 10_000, "table": 100_000}.items():
        model.register_buffer(name, torch.zeros(size))
    return {"model": model, "tower": averaging, **options}


def with_nan():
    x, y = examples(640)
    x[::200] = torch.nan
    return {"model": noisy_mlp(), "data": (x, y), "nonfinite": "skip"}


def hooked(model):
    def bound(*_):
        model[0].weight.detach().clamp_(-0.3, 0.3)

    (optimizer := adamw(model)).register_step_post_hook(bound)
    return optimizer


def optimistic(model):
    """Its hook keeps each gradient, without a copy, until the next update."""

    def extrapolate(optimizer, *_):
        for parameter in model.parameters():
            state, gradient = kept.setdefault(parameter, {}), parameter.grad
            parameter.grad, state["before"] = 2 * gradient - state.get("before", 0), gradient

    kept = {}
    (optimizer := sgd(model)).register_step_pre_hook(extrapolate)
    return optimizer


class Remembering(torch.optim.Optimizer):
    """It steps with the gradient of the update before, which it has kept without a copy."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.detach().sub_(0.1 * self.state[parameter].get("kept", 0))
            self.state[parameter]["kept"] = parameter.grad


@torch.library.custom_op("tests::seed_like", mutates_args=())
def seed_like(x: torch.Tensor) -> torch.Tensor:
    """As the memory-efficient attention returns its own."""
    return torch.ones((), device=x.device if torch.cuda.is_current_stream_capturing() else "cpu")


def attending(model, x, y):
    return classify(model, x * seed_like(x), y)


def by_tower(model, x, y):
    turret.log("constant", 3.0)
    return classify(model, x, y) * (1 + turret.context().tower + turret.context().offset)


REPLAYED = {
    "a ragged last batch": plain(data=examples(106)),
    "a last batch that leaves towers empty": lambda: {"model": mlp(), "data": examples(65)},
    "evaluation and EMA": lambda: plain(callbacks=[EMA(0.9), Evaluate(examples(50), 3)])(),
    "a callback at every step": plain(callbacks=[turret.every(1, lambda run: run.model[0].weight.data.mul_(0.99))]),
    "a callback that looks now and then": plain(callbacks=[turret.every(15, lambda run: None, wants=["logits"])]),
    "buffers that are rebound, large or constant": with_buffers,
    "a callback that writes a constant buffer": lambda: with_buffers(
        callbacks=[turret.every(12, lambda run: run.model.table.add_(1))]
    ),
    "NaN": with_nan,
    "fp16": plain(precision="fp16"),
    "another optimizer": with_optimizer(lambda model: torch.optim.RMSprop(model.parameters())),
    "an optimizer that keeps gradients": with_optimizer(Remembering),
    "a step hook": with_optimizer(hooked),
    "a step hook that keeps gradients": with_optimizer(optimistic),
    "a seed that moves to the GPU in a capture": plain(tower=attending),
    "a transform of the user's": plain(grad_transforms=[lambda named: {n: g.sign() for n, g in named.items()}]),
    "clipping each tower": plain(tower_grad_transforms=[turret.clip_norm(0.1)]),
    "the tower's index and offset": plain(tower=by_tower),
    "a stream": lambda: {"model": noisy_mlp(), "data": zip(*examples(32 * 50), strict=True)},
    "data on the GPU": lambda: {"model": noisy_mlp(), "data": tuple(field.cuda() for field in examples(640))},
    "profiling": lambda: plain(callbacks=[Profile(steps=10)])(),
}


@pytest.mark.parametrize("devices", [1, slow(2)])
@pytest.mark.parametrize("case", REPLAYED)
def test_it_replays_with(case, devices, warned):
    assert assert_alike(REPLAYED[case], steps=40, devices=devices) <= 20
    assert not [message for message in warned() if "cuda_graphs" in message]


def scaled(model, x, y):
    return (
        classify(model, x * turret.context().settings.get("scale", 1.0), y)
        * getattr(model, "factor", 1.0)
        * model.table[7][0]
    )


def tabled(**options):
    model = noisy_mlp()
    model.table = [[1.0] for _ in range(100)]
    return {"model": model, "tower": scaled, **options}


def rebind(run):
    run.model[1].running_mean = run.model[1].running_mean + 1


CHANGES = {
    "a setting": lambda run: run.settings.update(scale=run.step / 10),
    "an attribute": lambda run: setattr(run.model, "factor", run.step / 10),
    "an item of a long list": lambda run: run.model.table[7].insert(0, run.step / 10),
    "a rate of dropout": lambda run: setattr(run.model[3], "p", 1 / run.step),
    "a module's mode": lambda run: run.model[1].train(not run.model[1].training),
    "a buffer's tensor": rebind,
    "what is trained": lambda run: run.model[0].requires_grad_(not run.model[0].weight.requires_grad),
    "weight decay": lambda run: run.optimizer.param_groups[0].update(weight_decay=run.step / 10),
    "a hook": lambda run: run.model[2].register_forward_hook(halve),
}


def halve(_module, _inputs, output):
    return output / 2


@pytest.mark.parametrize("devices", [1, slow(2)])
@pytest.mark.parametrize("change", CHANGES)
def test_it_captures_again_after_a_callback_has_changed(change, devices, warned):
    build = partial(tabled, callbacks=[turret.every(15, CHANGES[change])])
    assert assert_alike(build, steps=44, devices=devices) <= 24
    assert warned() == []


@pytest.mark.parametrize("holder", ["weight", "running_mean", "plain"])
def test_and_after_a_callback_has_changed_an_attribute_of_a_tensor(holder):
    def build():
        def tower(model, x, y):
            return classify(model, x, y) * getattr(getattr(model[1], holder), "gain", 1.0)

        (model := noisy_mlp())[1].plain = torch.ones((), device="cuda")
        turn_up = turret.every(15, lambda run: setattr(getattr(run.model[1], holder), "gain", run.step / 10))
        return {"model": model, "tower": tower, "callbacks": [turn_up]}

    assert assert_alike(build, steps=44) <= 24


def test_and_after_a_scheduler_has_changed_a_rate_that_the_tower_reads():
    def build():
        def tower(model, x, y):
            return classify(model, x, y) * optimizer.param_groups[0]["lr"]

        optimizer = sgd(model := mlp())
        return {"model": model, "tower": tower, "optimizer": optimizer, "scheduler": StepLR(optimizer, 15)}

    assert assert_alike(build, steps=44) <= 24


def test_and_after_a_hook_has_been_put_on_all_modules():
    def hook(run):
        handles.append(nn.modules.module.register_module_forward_hook(halve))

    def unhook(run):
        handles.pop().remove()

    handles = []
    assert_alike(plain(callbacks=[turret.at(10, hook, readonly=True), turret.at(STEPS, unhook, readonly=True)]))


@pytest.mark.standin
def test_the_graphs_are_freed_when_fit_ends(monkeypatch):
    graphs, freed = [], []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", noting(graphs, torch.cuda.CUDAGraph.capture_end))
    monkeypatch.setattr(torch.cuda.CUDAGraph, "reset", noting(freed, torch.cuda.CUDAGraph.reset))
    outcome(plain(), cuda_graphs=True)
    assert graphs and set(graphs) == set(freed)


def noting(found, method):
    return lambda self: (found.append(self), method(self))[1]


def test_a_change_at_every_step_is_named(warned):
    assert_alike(partial(tabled, callbacks=[turret.every(1, CHANGES["a setting"])]))
    (message,) = warned()
    assert "`settings.scale` keeps changing" in message


@pytest.mark.parametrize("devices", [1, 2])
def test_nan_in_a_replay_is_named_and_changes_nothing(devices):
    x, y = examples(640)
    data = [(x[at : at + 32].clone(), y[at : at + 32]) for at in range(0, 640, 32)]
    data[14][0][20] = torch.nan
    runs = [trainer(noisy_mlp(), data=data, towers=4, exact=True, devices=devices, cuda_graphs=on) for on in (1, 0)]
    with runs[0], pytest.raises(turret.NonFiniteError) as raised:
        runs[0].fit(20)
    with runs[1]:
        runs[1].fit(14)
    assert (raised.value.step, raised.value.tower) == (15, 2)
    assert_identical(runs[0].model, runs[1].model)


def test_a_resume_on_other_devices_ends_in_the_same_bits(tmp_path):
    expected = outcome(cnn, 30)
    outcome(cnn, 13, cuda_graphs=True, run_dir=tmp_path)
    model, _, history = outcome(cnn, 30, cuda_graphs=True, run_dir=tmp_path, devices=2)
    assert_identical(model, expected[0])
    assert history == expected[2]


def test_a_worker_that_dies_in_a_replay_costs_no_step(tmp_path, warned):
    def killing(step):
        if step == 12 and runs:  # on the chief, between two updates that are replayed
            os.kill(workers_of(runs.pop())[0].pid, signal.SIGKILL)
        return 1.0

    def build(**options):
        optimizer = adamw(model := noisy_mlp())
        return {"model": model, "optimizer": optimizer, "scheduler": LambdaLR(optimizer, killing), **options}

    runs = []
    expected = outcome(build, 30)
    options = {"run_dir": tmp_path, "restarts": 1, "callbacks": [turret.at(1, runs.append, readonly=True)]}
    model, _, history = outcome(build, 30, cuda_graphs=True, devices=2, **options)
    assert_identical(model, expected[0])
    assert history == expected[2]
    (message,) = warned()
    assert "with nothing lost" in message


def test_too_many_forms_of_batch_run_eagerly(warned):
    x, y = examples(640)
    assert_alike(plain(data=[(x[:size], y[:size]) for size in range(8, 18)], batch_size=None), steps=60)
    (message,) = warned()
    assert "more than 8 forms" in message


@pytest.mark.parametrize("strategy", ["fully_sharded", "async"])
def test_a_strategy_that_cannot_be_replayed_says_so(strategy, warned):
    outcome(plain(), 6, cuda_graphs=True, devices=2, strategy=strategy, exact=False)
    (message,) = warned()
    assert "Steps run eagerly, because under" in message


def test_on_a_cpu_it_does_nothing(warned):
    runs = [trainer(noisy_mlp(), devices=["cpu"], cuda_graphs=on) for on in (True, False)]
    assert runs[0].fit(8)["loss"] == runs[1].fit(8)["loss"]
    assert warned() == []


def constant_rate(_step):
    """A scheduler's function, since that is called at each step without a pause."""
    note(counters())
    return 1.0


def counts(build, **options):
    """The chief's most launches and waits in a step, once it replays."""
    arguments = {"tower": classify, "batch_size": 32, "data": examples(640), **build(), **options}
    arguments.setdefault("optimizer", adamw(arguments["model"]))
    arguments["scheduler"] = LambdaLR(arguments["optimizer"], constant_rate)
    with trainer(**arguments, cuda_graphs=True) as run:
        eager_calls()
        run.fit(16)
    steps = list(pairwise([CALLS.get() for _ in range(CALLS.qsize())][9:-1]))
    return max(b.launches - a.launches for a, b in steps), max(b.waits - a.waits for a, b in steps)


@pytest.mark.standin
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(("devices", "towers"), [(1, 1), slow(1, 4), (2, 2), slow(2, 8)])
def test_launches_do_not_depend_on_the_model(devices, towers, exact):
    options = {"devices": devices, "towers": towers, "exact": exact}
    found = [counts(build, **options) for build in (cnn, gpt, lambda: gpt(layers=12))]
    print(options, found)  # docs/reference/cuda-graphs.md has these
    assert all(launches <= 10 + 6 * towers // devices and waits == 0 for launches, waits in found), found
    assert found[1] == found[2]
