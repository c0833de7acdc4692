"""Every generator in the script's state is seeded with the global ones, or saved."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

import turret
from tests.helpers import assert_identical
from tests.promise.plain import X, Y, by_hand, mse, net, one_warning, trainer
from tests.state.scripts import assert_devices_do_not_matter, assert_resumes, refused, resumed, run

# Each makes a generator from a seed, and draws a number from it.
KINDS = {
    "NumPy": (np.random.default_rng, lambda generator: generator.normal()),
    "Philox": (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda generator: generator.normal()),
    "RandomState": (np.random.RandomState, lambda generator: generator.normal()),
    "random": (random.Random, lambda generator: generator.gauss(0, 1)),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda generator: torch.randn((), generator=generator).item(),
    ),
}
GLOBAL = np.random.default_rng(5)


class Noisy(Dataset):
    def __init__(self, kind="NumPy", seed=0, seconds=0.0):
        self.kind, self.parts, self.seconds = kind, [{"generator": KINDS[kind][0](seed)}], seconds

    def __len__(self):
        return 48

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return X[index] + KINDS[self.kind][1](self.parts[0]["generator"]), Y[index]


def noisy_tower(kind):
    generator, draw = KINDS[kind][0](0), KINDS[kind][1]
    return lambda model, x, y: mse(model, x + draw(generator), y)


def from_a_global(model, x, y):
    return mse(model, x + GLOBAL.normal(), y)


class Shuffled(IterableDataset):
    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        return ((X[at], Y[at]) for at in self.generator.sample(range(48), 48))


SCRIPTS = {f"a dataset's, {kind}": lambda kind=kind: {"data": Noisy(kind)} for kind in KINDS}
SCRIPTS |= {f"a tower's, {kind}": lambda kind=kind: {"tower": noisy_tower(kind)} for kind in KINDS}


class MadeOnFirstUse(torch.nn.Linear):
    generator = None

    def forward(self, x):
        self.generator = self.generator or torch.Generator().manual_seed(1)
        return super().forward(x + torch.randn(x.shape, generator=self.generator))


class Masking:
    """As transformers' collator for masked language models, when it is given a seed."""

    generator = None

    def __call__(self, examples):
        self.generator = self.generator or np.random.default_rng(3)
        x, y = default_collate(examples)
        return x * self.generator.random(), y


class MadeForEachEpoch(Noisy):
    def set_epoch(self, epoch):
        self.parts[0]["generator"] = np.random.default_rng(epoch)


SCRIPTS |= {
    "made on first use": lambda: {"model": torch.manual_seed(0) and MadeOnFirstUse(4, 1)},
    "a collator's, made on first use": lambda: {"data": DataLoader(TensorDataset(X, Y), 8, collate_fn=Masking())},
    "made for each epoch": lambda: {"data": MadeForEachEpoch()},
    "a module's global": lambda: {"tower": from_a_global},
    "in a loader process": lambda: {"data": DataLoader(Noisy(), 8, num_workers=1)},
    "a stream's": lambda: {"data": Shuffled()},
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_its_draws_depend_neither_on_the_devices_nor_on_a_resume(name, tmp_path, warned):
    assert_devices_do_not_matter(SCRIPTS[name])
    assert_resumes(SCRIPTS[name], tmp_path / "one")
    assert_resumes(SCRIPTS[name], tmp_path / "two", towers=2)
    assert warned() == []


def noise_of(data, steps=18):
    seen = []
    trainer(net(), lambda model, x, y: seen.append(x) or mse(model, x, y), data, towers=1).fit(steps)
    return (torch.cat(seen) - X.repeat(steps // 6, 1))[:, 0]


@pytest.mark.parametrize("kind", KINDS)
def test_each_example_gets_fresh_noise_which_the_users_seed_changes(kind):
    one, other = (noise_of(DataLoader(Noisy(kind, seed), 8)) for seed in (0, 1))
    assert len(torch.cat([one, other]).unique()) == 2 * len(one)
    assert abs(one.mean()) < 0.3 and 0.75 < one.std() < 1.25


def test_persistent_loader_processes_give_new_noise_in_each_epoch():
    noise = noise_of(DataLoader(Noisy(), 8, num_workers=1, persistent_workers=True))
    assert len(noise.unique()) == len(noise)


def test_the_disks_speed_and_the_checks_change_nothing():
    expected = run(lambda: {"data": Noisy()}, 12)
    assert_identical(run(lambda: {"data": Noisy(seconds=0.001)}, 12), expected)
    assert_identical(run(lambda: {"data": Noisy()}, 12, self_check=False), expected)


def test_generators_that_begin_alike_draw_alike():
    image, mask = np.random.default_rng(3), np.random.default_rng(3)
    script = lambda: {"tower": lambda model, x, y: mse(model, x + 9 * (image.random() - mask.random()), y)}  # noqa: E731
    assert_devices_do_not_matter(script, 6, expected=by_hand(net()))


def test_one_without_a_seed_goes_on_in_a_resume_as_it_began(tmp_path):
    first = np.random.default_rng().bit_generator.state

    def script(state=first):
        (data := Noisy()).parts[0]["generator"].bit_generator.state = state
        return {"data": data}

    run(script, 8, run_dir=tmp_path)
    assert_identical(
        run(lambda: script(np.random.default_rng().bit_generator.state), 14, run_dir=tmp_path), run(script, 14)
    )


def test_one_that_a_callback_brings_counts_too(tmp_path):
    def script():
        data = Noisy()
        return {
            "data": data,
            "callbacks": [turret.at(3, lambda _: data.parts[0].update(generator=np.random.default_rng(9)))],
        }

    assert_devices_do_not_matter(script)
    assert_resumes(script, tmp_path)


def test_a_callbacks_own_draws_what_it_would_in_a_plain_loop(tmp_path):
    def shake(model, generator):
        model[2].bias.data += generator.normal()

    def script():
        generator = np.random.default_rng(0)
        return {"callbacks": [turret.every(1, lambda run: shake(run.model, generator))]}

    generator = np.random.default_rng(0)
    assert_resumes(script, tmp_path, 3, 6, expected=by_hand(net(), after=lambda _, model, __: shake(model, generator)))


def test_an_evaluation_gives_the_same_on_any_devices():
    losses = []
    for devices in (1, 2):
        with trainer(net(), devices=devices) as each:
            data = Noisy()
            losses += [each.evaluate(data, 8)["loss"] for _ in range(2)]
    assert losses == pytest.approx([losses[0]] * 4)


class Fresh(Noisy):
    def __getitem__(self, index):
        return X[index] + np.random.default_rng().normal(), Y[index]


@pytest.mark.parametrize(
    "script",
    [lambda: {"data": Fresh()}, lambda: {"tower": lambda model, x, y: mse(model, x + random.Random().random(), y)}],
)
def test_fresh_entropy_gets_advice_and_is_refused_only_under_exact(script, tmp_path, warned):
    resumed(script, tmp_path, towers=2, exact=False)
    run(script, 4, towers=2, devices=2, exact=False)
    one_warning(warned, "another result each time")
    with refused("replay", "rules out `exact`"):
        run(script, 4, towers=2, devices=2)


def test_trainers_on_two_threads_take_turns():
    def script():
        return {"tower": lambda model, x, y: time.sleep(0.005) or mse(model, F.dropout(x), y), "model": models.pop()}

    models = [net() for _ in range(3)]
    with ThreadPoolExecutor(2) as pool:
        pair = list(pool.map(lambda _: run(script, 12), range(2)))
    alone = run(script, 12)
    for model in pair:
        assert_identical(model, alone)


def test_a_callback_that_waits_for_a_trainer_on_another_thread_is_refused_and_does_not_hang(monkeypatch):
    def wait_for(**options):
        with ThreadPoolExecutor(1) as pool:
            return run(dict, 1, callbacks=[turret.at(1, lambda _: pool.submit(run, dict, 1, **options).result())])

    monkeypatch.setenv("TURRET_STALL_WARNING", "0.3")
    with refused("threads", "waiting too"):
        wait_for()
    assert_identical(wait_for(allow=("threads",)), run(dict, 1))
