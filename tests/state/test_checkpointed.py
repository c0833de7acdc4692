"""A checkpoint holds all plain data that differs from the script's, and a resume that lacks more is refused."""

import copy
import dataclasses
import itertools
import random
from collections import defaultdict
from datetime import datetime
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import turret
from tests.helpers import assert_close, assert_identical
from tests.promise.plain import BATCHES, X, Y, by_hand, mse, net, sgd, trainer
from tests.state.scripts import assert_devices_do_not_matter, assert_resumes, refused, resumed, run


@dataclasses.dataclass
class Best:
    loss: float
    step: int


class KeepBest(turret.Callback):
    """It has no `state_dict`, and opens its log on first use."""

    def __init__(self, folder):
        self.folder, self.best, self.opened = folder, None, False

    def on_train_start(self, trainer):
        self.model = trainer.model

    def on_step_end(self, trainer):
        if not self.opened:
            self.log, self.opened = (self.folder / "log").open("a", 1), True
        self.counts = getattr(self, "counts", defaultdict(int))
        loss = mse(self.model, X, -Y).item()
        self.log.write(f"{trainer.step}\n")
        self.counts[trainer.step % 3] += 1
        if self.best is None or loss < self.best.loss:
            self.best, self.path = Best(loss, trainer.step), self.folder / str(trainer.step)
            self.weights, self.twin = copy.deepcopy(self.model.state_dict()), copy.deepcopy(self.model)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("readonly", [False, True])
def test_a_callback_keeps_its_attributes_but_not_its_files(readonly, tmp_path):
    for steps in 4, 5, 6:
        (callback := KeepBest(tmp_path)).readonly = readonly
        model = run(dict, steps, run_dir=tmp_path / "run", callbacks=[callback])
    losses, states = [], []
    by_hand(
        net(),
        after=lambda _, m, __: (losses.append(mse(m, X, -Y).item()), states.append(copy.deepcopy(m.state_dict()))),
    )
    step = int(np.argmin(losses)) + 1
    assert step < 5 and (callback.best, callback.path) == (Best(pytest.approx(min(losses)), step), tmp_path / str(step))
    torch.testing.assert_close(callback.weights, states[step - 1])
    torch.testing.assert_close(callback.twin.state_dict(), states[step - 1])
    assert callback.counts == {0: 2, 1: 2, 2: 2} and callback.model is model
    assert (tmp_path / "log").read_text().split() == list("123456")


def test_a_function_keeps_its_variables_whatever_callbacks_are_added(tmp_path):
    for steps in 3, 6:
        count, losses = 0, []

        def note(run, losses=losses):
            nonlocal count
            count += 1
            losses.append(run.metrics["loss"])

        others = [turret.every(1, lambda _: None)] * (steps == 6)
        history = trainer(net(), run_dir=tmp_path, callbacks=[*others, turret.every(1, note)]).fit(steps)
    assert (count, losses) == (6, history["loss"])


def test_no_credential_is_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "from-the-environment")

    class Client(turret.Callback):
        def on_train_start(self, trainer):
            self.api_key, self.address, self.name = "named-as-one", "https://me:in-a-url@host", "kept"
            self.headers = {"x": "from-the-environment", "X-Api-Key": "named-in-a-dict", "token": "kept too"}
            self.auth, self.link = ("me", "named-as-a-pair"), "https://host/?token=in-a-url"

    run(dict, 2, run_dir=tmp_path, callbacks=[Client()])
    saved = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert [word for word in (b"named-", b"in-a-url", b"from-the-env", b"kept too") if word in saved] == [b"kept too"]


class Row(dict):
    __getattr__ = dict.get


def test_a_callbacks_records_come_back_whole_and_with_their_classes(tmp_path):
    def train(steps):
        rows = []

        def note(trainer):
            rows.append(Row(step=trainer.step, at=datetime(2020, 1, trainer.step), odd=Fraction(1, 3)))

        run(dict, steps, run_dir=tmp_path, callbacks=[turret.every(1, note)])
        return rows

    train(3)
    rows = train(6)
    assert [(row.step, row.at.day) for row in rows] == [(step, step) for step in range(1, 7)]
    with refused("state", "rows"):
        rows[0].odd * 2


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_flag_is_kept_beside_a_set_up_that_it_has_nothing_to_do_with(tmp_path):
    class Once(turret.Callback):
        done = False

        def on_step_end(self, trainer):
            if trainer.step >= 2 and not self.done:
                trainer.optimizer.param_groups[0]["lr"] /= 2
                self.done = True
            if trainer.step % 2 == 0:
                self.file = (tmp_path / "log").open("a")

    halve = lambda step, _, optimizer: step == 2 and optimizer.param_groups[0].update(lr=0.05)  # noqa: E731
    assert_resumes(lambda: {"callbacks": [Once()]}, tmp_path, 4, 6, expected=by_hand(net(), after=halve))


def test_a_callback_that_steers_by_what_no_checkpoint_holds_is_refused(tmp_path):
    class Lazy(turret.Callback):
        scheduler = None

        def on_step_end(self, trainer):
            self.scheduler = self.scheduler or lr_scheduler.StepLR(trainer.optimizer, 3)
            self.scheduler.step()

    with refused("state", r"`Lazy\.scheduler`"):
        resumed(lambda: {"callbacks": [Lazy()]}, tmp_path)


def test_a_sampler_that_keeps_an_iterator_trains_but_is_refused_when_it_has_to_draw_again(tmp_path):
    class Cycling:
        def __init__(self):
            self.rows = itertools.cycle(range(48))

        def __iter__(self):
            return itertools.islice(self.rows, 16)

    script = lambda: {"data": DataLoader(TensorDataset(X, Y), 8, sampler=Cycling())}  # noqa: E731
    assert_close(run(script, 6), by_hand(net()))
    with refused("state", "the sampler"):
        resumed(script, tmp_path)
    with trainer(net(), **script()) as each, refused("state", "The sampler"):
        each.fit(3)
        each.fit(6)


def test_a_scheduler_and_a_probe_that_a_callback_steps_go_on(tmp_path):
    def parts(model):
        optimizer, probe = sgd(model), nn.Linear(4, 1)
        scheduler, own = lr_scheduler.MultiStepLR(optimizer, [4], 0.1), torch.optim.Adam(probe.parameters(), 0.1)

        def after(*_):
            scheduler.step(), own.zero_grad(), mse(probe, X, Y).backward(), own.step()

        return optimizer, probe, after

    for steps in 3, 6:
        optimizer, probe, after = parts(model := net())
        trainer(model, make=lambda _, o=optimizer: o, run_dir=tmp_path, callbacks=[turret.every(1, after)]).fit(steps)
    optimizer, expected_probe, after = parts(expected := net())
    assert_close(model, by_hand(expected, make=lambda _: optimizer, after=after))
    assert_close(probe, expected_probe)


class Warmup:
    steps = 0


class Warming(torch.optim.SGD):
    def __init__(self, model):
        super().__init__(model.parameters(), lr=0.1)
        self.warmup = Warmup()

    def step(self):
        self.warmup.steps += 1
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.mul_(min(1.0, self.warmup.steps / 10))
        super().step()


class Damping:
    last = 0.0

    def __call__(self, gradients):
        before, self.last = self.last, float(gradients["0.bias"].norm())
        return {name: gradient / (1 + before) for name, gradient in gradients.items()}


def test_an_optimizers_helper_goes_on(tmp_path):
    assert_resumes(lambda: {"make": Warming}, tmp_path, 3, 6, expected=by_hand(net(), make=Warming))


@pytest.mark.parametrize("argument", ["grad_transforms", "tower_grad_transforms"])
def test_a_transforms_state_goes_on(argument, tmp_path):
    assert_resumes(lambda: {argument: [Damping()]}, tmp_path)


def test_a_tower_transform_with_a_memory_is_refused_on_several_workers():
    with refused("replay", "Damping"):
        run(lambda: {"tower_grad_transforms": [Damping()]}, 6, towers=2, devices=2)


def carries_a_distribution(model, x, y):
    before, model.belief = getattr(model, "belief", None), torch.distributions.Normal(x.mean(), 1.0)
    return mse(model, x + (0 if before is None else before.mean), y)


def test_a_tower_that_reads_what_no_checkpoint_holds_is_refused(tmp_path):
    with refused("state", r"`model\.belief` is read"):
        resumed(lambda: {"tower": carries_a_distribution}, tmp_path)
    run(lambda: {"tower": carries_a_distribution}, 10, run_dir=tmp_path / "run", allow=("state",))


def test_so_is_one_that_reads_from_an_iterator(tmp_path):
    def script():
        others = itertools.cycle(BATCHES)
        return {"tower": lambda model, x, y: mse(model, x, y) + mse(model, *next(others))}

    with refused("state", r"`tower\.others`"):
        resumed(script, tmp_path)


class Examples(Dataset):
    def __init__(self):
        self.served, self.recent, self.cache, self.transform = 0, [], {}, nn.Identity()

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return self.transform(X[index]), Y[index]


class Curriculum(Examples):
    def __getitem__(self, index):
        self.served += 1
        return X[index] * min(1.0, self.served / 200), Y[index]


class Mosaic(Examples):
    def __getitem__(self, index):
        self.recent = [*self.recent[-15:], index]
        return X[index] + X[random.choice(self.recent)], Y[index]


class Caching(Examples):
    def __getitem__(self, index):
        self.served += 1  # which changes no example
        return self.cache.setdefault(index, X[index].repeat(5000))[:4], Y[index]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("kind", "name"), [(Curriculum, "served"), (Mosaic, "recent")])
def test_a_dataset_with_a_memory_is_refused_in_a_resume_and_on_two_workers(kind, name, workers, tmp_path):
    script = lambda: {"data": DataLoader(kind(), 8, num_workers=workers)}  # noqa: E731
    with refused("dataset", f"dataset.{name}`"):
        resumed(script, tmp_path)
    run(script, 10, run_dir=tmp_path / "run", allow=("dataset",))
    with refused("replay", f"dataset.{name}`"):
        run(script, 6, towers=2, devices=2)


def test_a_cache_is_neither_refused_nor_saved(tmp_path):
    script = lambda: {"data": DataLoader(Caching(), 8), "callbacks": [turret.every(1, lambda _: None)]}  # noqa: E731
    assert_resumes(script, tmp_path, 3, 6, towers=2, devices=2, expected=by_hand(net()))
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) < 50_000


def test_a_resume_without_a_callbacks_new_transform_is_refused_until_the_script_brings_it(tmp_path):
    def script(repaired=False):
        data = Examples()
        swap = lambda _: setattr(data, "transform", nn.ReLU())  # noqa: E731
        return {
            "data": data,
            "callbacks": [turret.at(4, swap), turret.on("train_start", lambda run: repaired and swap(run))],
        }

    with refused("change", r"`data\.transform`.*train_start"):
        resumed(script, tmp_path)
    run(script, 0, run_dir=tmp_path / "run")  # loading the weights is always allowed
    assert_identical(run(lambda: script(True), 14, run_dir=tmp_path / "run"), run(script, 14))


class Labelled(Dataset):
    def __init__(self, width):
        self.labels = np.zeros((48, width), np.float32)

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return X[index], torch.tensor(self.labels[index, :1])


def relabelled(width, make):
    def script():
        data = Labelled(width)
        return {"data": DataLoader(data, 8), "callbacks": [make(lambda: data.labels.fill(1))]}

    return script


RELABELLED = [(x, torch.full((8, 1), float(step > 5))) for step, (x, _) in enumerate(BATCHES * 2, 1)]


def test_a_callback_may_relabel_any_amount_of_data(tmp_path):
    script = relabelled(400_000, lambda write: turret.at(5, lambda _: write()))  # 77 MB
    assert_close(resumed(script, tmp_path, 8, 12, towers=2, devices=2), by_hand(net(), data=RELABELLED))


def test_a_late_write_to_large_data_is_right_on_one_worker_and_refused_on_two(tmp_path):
    script = relabelled(2000, lambda write: turret.every(1, lambda run: run.step == 5 and write()))
    assert_resumes(script, tmp_path, 8, 12, expected=by_hand(net(), data=RELABELLED))
    with refused("change", r"`data\.dataset\.labels`.*turret\.at"):
        run(script, 12, towers=2, devices=2, run_dir=tmp_path / "two")
    assert not list(tmp_path.glob("two/checkpoints/step-*"))


def test_a_datasets_own_late_write_is_no_callbacks():
    class Refreshing(Labelled):
        def set_epoch(self, epoch):
            self.labels.fill(epoch)

    script = lambda: {"data": Refreshing(2000), "callbacks": [turret.every(1, lambda _: None)]}  # noqa: E731
    assert_devices_do_not_matter(script, 14)


class Buckets:
    def __init__(self):
        self.batches, self.passes = [list(range(at, at + 8)) for at in range(0, 48, 8)], 0

    def __iter__(self):
        self.passes += 1
        random.shuffle(self.batches)
        for batch in self.batches:
            random.shuffle(batch)
            yield batch[: 8 - self.passes % 2]


class CountsItsPasses(IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return ((X[at], Y[at]) for at in random.Random(self.passes).sample(range(48), 48))


class Endless:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class KeepsItsIterator(DataLoader):
    """As YOLOv5's loader does."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        vars(self)["batch_sampler"] = Endless(self.batch_sampler)
        self.running = super().__iter__()

    def __iter__(self):
        return (next(self.running) for _ in range(6))


def stateful(**options):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(TensorDataset(X, Y), 8, **options)


def mapped_stream():
    stream = pytest.importorskip("datasets").Dataset.from_dict({"at": range(48)}).to_iterable_dataset()
    noisy = stream.map(lambda row: {"x": X[row["at"]] + random.random(), "y": Y[row["at"]]})
    return noisy.map(lambda chunk: chunk, batched=True, batch_size=30).with_format("torch")


def seeded():
    return torch.Generator().manual_seed(1)


ORDERS = {
    "a sampler that shuffles in place": lambda: DataLoader(TensorDataset(X, Y), batch_sampler=Buckets()),
    "a stream that counts its passes": CountsItsPasses,
    "a loader of that": lambda: DataLoader(CountsItsPasses(), 8),
    "a kept iterator": lambda: KeepsItsIterator(TensorDataset(X, Y), 8, shuffle=True, generator=seeded()),
    "no automatic batching": lambda: DataLoader(
        TensorDataset(X, Y), None, sampler=BatchSampler(RandomSampler(range(48), generator=seeded()), 8, False)
    ),
    "a stateful loader with weights": lambda: stateful(sampler=WeightedRandomSampler(torch.arange(1.0, 49), 48)),
    "a stateful loader with a generator": lambda: stateful(shuffle=True, generator=seeded()),
    "a random map before a batched one": mapped_stream,
}


@pytest.mark.parametrize("stop", [3, 12, 14])
@pytest.mark.parametrize("name", ORDERS)
def test_data_that_changes_itself_goes_on_in_its_order(name, stop, tmp_path, warned):
    assert_resumes(lambda: {"data": ORDERS[name]()}, tmp_path, stop, 20)
    assert warned() == []


def test_a_stream_that_has_ended_its_epoch_goes_on_as_in_a_plain_loop(tmp_path):
    for epochs in 2, 4:
        trainer(model := net(), data=DataLoader(CountsItsPasses(), 8), run_dir=tmp_path).fit(epochs=epochs)
    loader = DataLoader(CountsItsPasses(), 8)
    assert_close(model, by_hand(net(), data=[batch for _ in range(4) for batch in loader]))


def test_a_sampler_that_changes_itself_goes_on_in_another_fit_and_on_other_workers():
    data = ORDERS["a sampler that shuffles in place"]
    with trainer(
        net(), data=data(), exact=True, devices=2, callbacks=[turret.at(15, lambda run: run.resize(1))]
    ) as each:
        each.fit(8)
        each.fit(20)
    assert_identical(each.model, run(lambda: {"data": data()}, 20, towers=2))


def test_a_stream_that_depends_on_the_weights_is_refused_in_a_resume(tmp_path):
    def script():
        def rollouts(model):
            x = X[:8]
            while True:
                yield (x := (x + model(x)).tanh().detach()), Y[:8]

        return {"model": (model := net()), "data": rollouts(model), "batch_size": None}

    with refused("stream", "gave other items"):
        resumed(script, tmp_path)
    run(script, 14, run_dir=tmp_path / "run", allow=("stream",))
