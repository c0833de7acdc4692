"""A run that is stopped and resumed, by new objects each time, is the uninterrupted run bit for bit."""

import json
import random
from collections import deque
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn, optim
from torch.optim import lr_scheduler as schedules
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import turret
from tests import oracle
from tests.data.watching import (
    Counter,
    Draws,
    Ids,
    Resumable,
    Rewinding,
    Shuffled,
    StatefulRewinding,
    batches_of,
    flat,
    joined,
    watched,
)
from tests.helpers import adamw, assert_close, assert_identical, classify, examples, mlp, noisy_mlp, sgd, trainer

ACROSS_DEVICES = [(2, 2, "auto"), (4, 4, "auto"), (5, 1, "auto"), (9, 3, "auto")]
ACROSS_STRATEGIES = [(3, 2, "sharded_optimizer"), (5, 3, "auto"), (6, 2, "replicated"), (9, 3, "sharded_optimizer")]
ALONE = [(3, 1, "auto"), (6, 1, "auto"), (9, 1, "auto")]
ACROSS_GPUS = [(2, 2, "sharded_optimizer"), (4, 1, "auto"), (6, 2, "replicated"), (9, 2, "sharded_optimizer")]
ON_GPUS = pytest.param(ACROSS_GPUS, marks=pytest.mark.cuda, id="gpus")
across_strategies = pytest.mark.parametrize("legs", [pytest.param(ACROSS_STRATEGIES, id="cpus"), ON_GPUS])


def assert_resumes(make, run_dir, legs):
    """`legs` lists (the step to stop at, devices, strategy)."""
    with make(towers=4, exact=True) as whole:
        whole.fit(legs[-1][0])
    done = 0
    for steps, devices, strategy in legs:
        trained = []
        note = turret.every(1, lambda run, add=trained.append: add(run.step), readonly=True)
        towers = None if done else 4
        with make(towers=towers, exact=True, devices=devices, strategy=strategy, run_dir=run_dir) as run:
            run.add_callback(note)
            run.fit(steps)
        assert trained == list(range(done + 1, steps + 1))
        done = steps
    assert_identical(run.model, whole.model)
    torch.testing.assert_close(dict(run.model.named_buffers()), dict(whole.model.named_buffers()), rtol=0, atol=0)
    assert dict(run.history) == dict(whole.history) and run.epoch == whole.epoch
    lines = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], line["loss"]) for line in lines] == list(enumerate(whole.history["loss"], 1))
    return run, whole


@pytest.mark.parametrize("legs", [ACROSS_DEVICES, ACROSS_STRATEGIES, ON_GPUS], ids=["devices", "strategies", "gpus"])
def test_a_resumed_run_is_the_plain_pytorch_run(tmp_path, legs):
    def make(**options):
        model = noisy_mlp()
        return trainer(model, optimizer=adamw(model), data=examples(108), batch_size=32, **options)

    run, whole = assert_resumes(make, tmp_path, legs)
    assert_identical(run.optimizer, whole.optimizer)
    model = noisy_mlp()
    losses = oracle.train(model, classify, adamw(model), examples(108), batch_size=32, towers=4, steps=9)
    assert_close(run.model, model, 1e-4)
    assert run.history["loss"] == pytest.approx(losses, abs=1e-4)


class OwnGenerators:
    def __init__(self):
        self.numpy, self.python = np.random.default_rng(0), random.Random(0)

    def __iter__(self):
        return iter(self.python.sample(self.numpy.permutation(20)[:10].tolist(), 10))


def hugging_face_stream():
    table = pytest.importorskip("datasets").Dataset.from_dict({"x": range(10)})
    return table.to_iterable_dataset(num_shards=2)


def stateful_batches(tower, towers):
    class Batches(Resumable):
        def __iter__(self):
            return (torch.tensor([10.0 * tower + at]) for at in super().__iter__())

    return Batches(tower)


DATA = {
    "dict of arrays": lambda: ({"x": np.arange(10)}, 4),
    "dataset": lambda: (Draws(10), 4),
    "loader": lambda: (DataLoader(Draws(10), 4, shuffle=True, generator=torch.Generator()), None),
    "loader workers": lambda: (DataLoader(Draws(22), 4, shuffle=True, num_workers=1), None),
    "weighted": lambda: (DataLoader(Ids(10), 4, sampler=WeightedRandomSampler(range(10), 10)), None),
    "sampler's generators": lambda: (DataLoader(Ids(20), 4, sampler=OwnGenerators()), None),
    "generator": lambda: ((random.random() for _ in range(100)), 4),
    "iterable": lambda: (Shuffled(10), 4),
    "iterable of whole batches": lambda: (Shuffled(8), 4),
    "loader of an iterable": lambda: (DataLoader(Shuffled(10), 4), None),
    "list of batches": lambda: (list(torch.arange(13).split(5)), None),
    "stateful": lambda: (Counter(10), 4),
    "resumable": lambda: (Resumable(8), 4),
    "rewinding": lambda: (Rewinding(10), 4),
    "stateful rewinding": lambda: (StatefulRewinding(8), 4),
    "hugging face stream": lambda: (hugging_face_stream(), 4),
    "per tower": lambda: (turret.PerTower(lambda t, _: (torch.rand(2) for _ in range(t))), None),
    "stateful per tower": lambda: (turret.PerTower(stateful_batches), None),
}


def regress(model, x):
    return (model(x.float().reshape(len(x), -1).mean(1, keepdim=True)) - 1).tanh().square().mean()


def on_data(kind, **options):
    data, batch_size = DATA[kind]()
    torch.manual_seed(0)
    return trainer(nn.Linear(1, 1), regress, data=data, batch_size=batch_size, **options)


@pytest.mark.parametrize("kind", DATA)
def test_every_kind_of_data_resumes_on_other_devices(tmp_path, kind):
    assert_resumes(partial(on_data, kind), tmp_path, ACROSS_DEVICES)


@pytest.mark.parametrize("kind", [kind for kind in DATA if kind != "loader workers"])
@pytest.mark.parametrize("event", ["step_start", "step_end", "epoch_end"])
def test_every_kind_of_data_resumes_after_a_stop_at_any_event(tmp_path, kind, event):
    whole = on_data(kind, towers=4).fit(7)

    def stop(run):
        if run.step > done + (event == "step_start"):
            run.stop()

    done = 0
    while done < 7:
        run = on_data(kind, towers=4, run_dir=tmp_path, callbacks=[turret.on(event, stop)])
        run.fit(7)
        done = run.step
    assert dict(run.history) == dict(whole)


def test_a_resume_loads_no_earlier_example_but_the_last_batch(tmp_path):
    class Noting(Ids):
        def __getitem__(self, index):
            loaded.append(index)
            return index

    for name, wrap in {"bare": lambda d: (d, 4), "loader": lambda d: (DataLoader(d, 4, shuffle=True), None)}.items():
        for steps in (3, 5):
            loaded = []
            data, size = wrap(Noting(40))
            trained = flat(batches_of(data, steps, batch_size=size, run_dir=tmp_path / name))
        assert (len(loaded), len(trained), loaded[4:]) == (12, 8, trained)
    for steps in (3, 5):
        batches_of(stream := Counter(40), steps, batch_size=4, run_dir=tmp_path / "stream")
    assert stream.made == list(range(12, 20))


def test_a_stateful_stream_goes_back_with_a_run_that_restarts(tmp_path):
    def fail(run):
        if len(run.seen) == 3:
            raise turret.WorkerError("as if a worker had died")

    with watched(Counter(40), batch_size=2, run_dir=tmp_path, restarts=1, callbacks=[turret.every(1, fail)]) as run:
        run.fit(4)
    assert flat(joined(run.seen)) == [*range(6), *range(8)]


def test_steps_per_epoch_resumes(tmp_path):
    run, _ = assert_resumes(partial(on_data, "generator", steps_per_epoch=2), tmp_path, ALONE)
    assert run.epoch == 4


class Formula(schedules.LRScheduler):
    def __init__(self, optimizer, formula):
        self.formula = formula
        super().__init__(optimizer)

    def get_lr(self):
        return [self.formula(self.last_epoch)]


SCHEDULERS = {
    "multi-step": lambda o: schedules.MultiStepLR(o, [2, 5, 7]),
    "sequential": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o, total_iters=4), schedules.MultiStepLR(o, [1, 3])], [4]
    ),
    "chained": lambda o: schedules.ChainedScheduler([Formula(o, lambda n: 0.1 / (1 + n)), schedules.StepLR(o, 4)]),
    "one cycle": lambda o: schedules.OneCycleLR(o, 0.1, total_steps=12),
    "cyclic": lambda o: schedules.CyclicLR(o, 0.01, 0.1, 2, mode="triangular2"),
    "warm restarts": lambda o: schedules.CosineAnnealingWarmRestarts(o, 2, 2),
    "lambda": lambda o: schedules.LambdaLR(o, lambda n: 1 / (1 + n)),
    "the user's own": lambda o: Formula(o, lambda n: 0.1 / (1 + n)),
    "exponential decay": lambda o: turret.exponential_decay(o, 0.5, 2),
}


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_schedulers_resume(tmp_path, kind):
    def make(**options):
        optimizer = sgd(model := mlp())
        return trainer(model, optimizer=optimizer, scheduler=SCHEDULERS[kind](optimizer), **options)

    run, _ = assert_resumes(make, tmp_path, [(3, 1, "auto"), (6, 2, "auto"), (9, 1, "auto")])
    optimizer, rates = sgd(mlp()), []
    scheduler = SCHEDULERS[kind](optimizer)
    for _ in range(9):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert run.history["lr"] == rates


class Quirky(optim.Optimizer):
    """Keeps state of the types that torch's `load_state_dict` changes."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad is None:
                continue
            state = self.state[p]
            if not state:
                state.update(phase="up", recent=deque(maxlen=2), total=p.double() * 0, count=np.zeros(1))
            state["phase"] = {"up": "down", "down": "up"}[state["phase"]]
            state["recent"].append(p.grad.clone())
            state["total"] += p.grad.double() / 3
            state["count"] += 1
            p -= 0.1 * (sum(state["recent"]) + state["total"].float()) / float(state["count"][0])


OPTIMIZERS = {
    "adam with amsgrad": partial(optim.Adam, amsgrad=True),
    "tensor rate": lambda parameters: optim.Adam(parameters, torch.tensor(0.01)),
    "groups": lambda parameters: optim.AdamW([{"params": [p], "lr": 0.01 / n} for n, p in enumerate(parameters, 1)]),
    "rmsprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    "adagrad": optim.Adagrad,
    "nadam": optim.NAdam,
    "asgd": optim.ASGD,
    "adafactor": optim.Adafactor,
    "the user's own": Quirky,
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@across_strategies
def test_optimizers_resume_across_strategies(tmp_path, kind, legs):
    def make(**options):
        return trainer(model := mlp(), optimizer=OPTIMIZERS[kind](model.parameters()), **options)

    run, whole = assert_resumes(make, tmp_path, legs)
    if kind != "the user's own":
        assert_identical(run.optimizer, whole.optimizer)


class Tied(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.embed, self.out = nn.Embedding(20, 3, sparse=sparse), nn.Linear(3, 20, bias=False)
        if not sparse:
            self.out.weight = self.embed.weight

    def forward(self, x):
        return self.out(self.embed((x.abs() * 5).long() % 20).mean(1))


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 3, dtype=torch.cdouble))

    def forward(self, x):
        return (x.cdouble() @ self.weight).abs()


class Remembering(nn.Linear):
    """Has buffers that `state_dict` leaves out, that start as None, and that grow."""

    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("level", torch.zeros(6), persistent=False)
        self.register_buffer("first", None)
        self.register_buffer("means", torch.zeros(0))

    def forward(self, x):
        self.level += x.mean(0)
        self.first = x[0].clone() if self.first is None else self.first
        self.means = torch.cat([self.means, x.mean()[None]])
        return super().forward(x + self.level + self.first + self.means.sum())


class Halved(nn.Linear):
    def forward(self, x):
        return super().forward(x.bfloat16()).float()


def convolution():
    layers = nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 4, 3, padding=1), nn.Flatten(), nn.Linear(12, 3)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


MODELS = {
    "tied": (Tied, adamw),
    "sparse momentum": (partial(Tied, sparse=True), sgd),
    "sparse adam": (partial(Tied, sparse=True), lambda model: optim.SparseAdam(model.embed.parameters())),
    "channels last": (convolution, adamw),
    "complex": (Complex, adamw),
    "bf16": (lambda: Halved(6, 3).bfloat16(), adamw),
    "buffers": (Remembering, sgd),
    "lazy": (lambda: nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(3)), adamw),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)), adamw),
}


@pytest.mark.parametrize("kind", MODELS)
@across_strategies
def test_models_resume_across_strategies(tmp_path, kind, legs):
    def make(**options):
        torch.manual_seed(0)
        return trainer(model := MODELS[kind][0](), optimizer=MODELS[kind][1](model), **options)

    run, whole = assert_resumes(make, tmp_path, legs)
    assert_identical(run.optimizer, whole.optimizer)
    assert [p.stride() for p in run.model.parameters()] == [p.stride() for p in whole.model.parameters()]
    assert kind != "tied" or run.model.out.weight is run.model.embed.weight


@pytest.mark.parametrize("stream", [False, True])
def test_secondary_objectives_resume_with_their_own_data_and_scheduler(tmp_path, stream):
    def make(**options):
        model = nn.ModuleDict({"a": mlp(), "b": mlp()})
        other = adamw(model["b"])
        second = turret.Objective(
            lambda m, x, y: F.mse_loss(m["b"](x), m["a"](x) + 1),
            other,
            name="b",
            repeat=2,
            every=2,
            scheduler=schedules.StepLR(other, 3),
        )
        data = iter(TensorDataset(*examples(400))) if stream else examples(50)
        first = lambda m, x, y: F.cross_entropy(m["a"](x) + m["b"](x), y)  # noqa: E731
        return trainer(model, first, sgd(model["a"]), data, batch_size=16, secondary=[second], **options)

    run, _ = assert_resumes(make, tmp_path, [(1, 1, "auto"), *ACROSS_DEVICES])
    assert run.history.steps("b/loss") == [2, 4, 6, 8]


def test_the_fp16_loss_scale_resumes(tmp_path):
    calls = []

    def tower(model, x, y):
        calls.append(turret.context().step)
        return 1000 * classify(model, x, y)

    def make(**options):
        return trainer(model := mlp(), tower, optim.SGD(model.parameters(), 1e-5), precision="fp16", **options)

    assert_resumes(make, tmp_path, ALONE)
    whole = calls[: calls.index(1, calls.index(9))]
    assert whole.count(1) > 4 and calls == whole * 2  # the overflows are not found anew after a resume


def test_what_callbacks_changed_and_their_own_state_resume(tmp_path):
    class Changer(turret.Callback):
        steps = 0

        def on_step_end(self, run):
            self.steps += 1
            run.metrics["steps"] = self.steps
            if self.steps == 2:
                run.model[0].requires_grad_(True)
                run.optimizer.add_param_group({"params": run.model[0].parameters(), "lr": 0.02})
                run.model[1].eval()
                run.model[3].p = 0.1
                run.settings["factor"] = 2.0

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    def tower(model, x, y):
        return classify(model, x, y) * turret.context().settings.get("factor", 1)

    def make(**options):
        model = noisy_mlp()
        model[0].requires_grad_(False)
        return trainer(model, tower, adamw(model[4]), examples(108), batch_size=32, callbacks=[Changer()], **options)

    run, _ = assert_resumes(make, tmp_path, ACROSS_STRATEGIES)
    assert not torch.equal(run.model[0].weight, noisy_mlp()[0].weight)


def test_a_compiled_models_checkpoint_loads_into_the_plain_model(tmp_path):
    model = nn.Sequential(torch.compile(mlp(), backend="eager"))
    with torch.compiler.set_stance("force_eager"):
        trainer(torch.compile(model, backend="eager"), run_dir=tmp_path).fit(2)
    plain = nn.Sequential(mlp())
    plain.load_state_dict(load_file(tmp_path / "checkpoints/step-000000002/model.safetensors"))
    assert torch.equal(plain[0][0].weight, model[0]._orig_mod[0].weight)
    resumed, whole = trainer(nn.Sequential(mlp()), run_dir=tmp_path), trainer(nn.Sequential(mlp()))
    assert resumed.fit(4)["loss"] == whole.fit(4)["loss"]
    turret.load_weights(tmp_path, model)
    assert torch.equal(model[0]._orig_mod[0].weight, whole.model[0][0].weight)


def test_a_run_goes_on_in_a_wider_dtype(tmp_path):
    trainer(model := mlp(), optimizer=adamw(model), run_dir=tmp_path).fit(2)
    wide = mlp().double()
    run = trainer(wide, lambda m, x, y: classify(m, x.double(), y), adamw(wide), run_dir=tmp_path)
    whole = trainer(model := mlp(), optimizer=adamw(model))
    assert run.fit(4)["loss"] == pytest.approx(whole.fit(4)["loss"], abs=1e-5)
    assert run.optimizer.state[wide[0].weight]["exp_avg"].dtype == torch.float64
