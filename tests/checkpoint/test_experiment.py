"""A run directory holds one experiment: an edited script is refused, and an ordinary rerun is not."""

import logging
import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler, TensorDataset

import turret
from tests.lost import BATCHES, X, Y, mse, net, plain, saved_steps, train, trainer_of
from turret import callbacks
from turret.data import fingerprints


class Rows(Dataset):
    def __init__(self, y=Y, noise=lambda: 0, folder="here"):
        self.y, self.noise, self.folder = y, noise, folder

    def __len__(self):
        return 32

    def __getitem__(self, at):
        return {"x": X[at] + self.noise(), "y": self.y[at], "path": f"{self.folder}/{at}"}


class OwnNoise(Rows):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng()

    def __getitem__(self, at):
        return X[at] + self.generator.normal(), Y[at]


class Streamed(IterableDataset):
    def __init__(self, y):
        self.y = y

    def __iter__(self):
        return zip(X, self.y, strict=True)


def fold(indices):
    return DataLoader(TensorDataset(X, Y), 8, sampler=SubsetRandomSampler(indices))


def decaying(total):
    return lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(step + 1, 2) / 2 * (1 - step / total))


def in_turn(total):
    def build(optimizer):
        parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, total)]
        return lr_scheduler.SequentialLR(optimizer, parts, [2])

    return build


def two_groups(first):
    return lambda model: SGD([{"params": (own := list(model.parameters()))[:first]}, {"params": own[first:]}], lr=0.1)


ONE_LABEL = torch.cat([Y[:13], -3 - Y[13:14], Y[14:]])
EDITS = {
    "rate": ({}, {"lr": 0.01}, "lr of the optimizer group 0 was 0.1, and is now 0.01"),
    "betas": (
        {"optimizer": lambda model: Adam(model.parameters())},
        {"optimizer": lambda model: Adam(model.parameters(), betas=(0.9, 0.95))},
        "betas",
    ),
    "groups": ({"optimizer": two_groups(1)}, {"optimizer": two_groups(2)}, "differ in `0.bias`"),
    "new scheduler": ({}, {"schedule": lambda own: lr_scheduler.StepLR(own, 2)}, "StepLR"),
    "inner scheduler": ({"schedule": in_turn(8)}, {"schedule": in_turn(16)}, "T_max of the scheduler was 8"),
    "milestones": (
        {"schedule": lambda own: lr_scheduler.MultiStepLR(own, [2])},
        {"schedule": lambda own: lr_scheduler.MultiStepLR(own, [3])},
        "milestones",
    ),
    "function": ({"schedule": decaying(8)}, {"schedule": decaying(16)}, "schedule's factor at step 1"),
    "module": ({}, {"model": net(nn.ReLU)}, "`model.1` was Tanh, and is now ReLU"),
    "tensors": ({"data": (X[:16], Y[:16])}, {"data": (X[16:], Y[16:])}, "other examples"),
    "one label": ({"data": (X, Y)}, {"data": (X, ONE_LABEL)}, "other examples"),
    "batches": ({}, {"data": BATCHES[::-1]}, "other examples"),
    "dataset": ({"data": Rows()}, {"data": Rows(-Y)}, "other examples"),
    "sampler": ({"data": fold(range(16))}, {"data": fold(range(16, 32))}, "other examples"),
    "stream": ({"data": Streamed(Y)}, {"data": Streamed(-Y)}, "other examples"),
    "callback": ({"callbacks": [callbacks.EMA()]}, {}, "callback EMA, whose state would be lost"),
}


@pytest.mark.parametrize(("first", "second", "cause"), EDITS.values(), ids=EDITS)
def test_an_edited_script_is_refused_and_nothing_changes(first, second, cause, tmp_path):
    trained = train(tmp_path, 4, **first)
    trainer = trainer_of(tmp_path, **second)
    with pytest.raises(turret.CheckpointError, match=cause):
        trainer.fit(8)
    assert_close(trainer.model.state_dict(), net().state_dict())
    trainer.fit(0)  # which only loads
    assert_close(trainer.model.state_dict(), trained)
    with pytest.raises(turret.CheckpointError, match=cause):
        trainer.fit(8)
    assert saved_steps(tmp_path) == [4]


RERUNS = {
    "rounding": lambda again: {"data": (X + 1e-3 * again, Y)},
    "other paths": lambda again: {"data": Rows(folder=f"machine-{again}")},
    "augmentation": lambda again: {"data": Rows(noise=np.random.normal)},
    "fresh entropy": lambda again: {"data": Rows(noise=lambda: np.random.default_rng().normal())},
    "an unseeded generator": lambda again: {"data": OwnNoise()},
    "stream": lambda again: {"data": Streamed(Y)},
    "kernels": lambda again: {"optimizer": lambda model: Adam(model.parameters(), foreach=again)},
    "one more callback": lambda again: {"callbacks": [callbacks.EMA()] * again},
    "one callback less": lambda again: {"callbacks": [callbacks.EarlyStopping("loss", 99)] * (not again)},
}


@pytest.mark.parametrize("script", RERUNS.values(), ids=RERUNS)
def test_an_ordinary_rerun_goes_on(script, tmp_path):
    first = trainer_of(tmp_path, **script(False)).fit(4)["loss"]
    losses = trainer_of(tmp_path, **script(True)).fit(8)["loss"]
    assert len(losses) == 8 and losses[:4] == first


def test_a_function_may_change_beyond_the_checkpoint(tmp_path):
    def falling_at(last):
        return lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 if step < last else 0.5)

    train(tmp_path, 4, schedule=falling_at(6))
    assert_close(train(tmp_path, 12, schedule=falling_at(10)), plain([0.1] * 10 + [0.05] * 2))


def test_the_script_may_give_the_rate_that_the_run_has_come_to(tmp_path):
    halve = turret.at(2, lambda trainer: trainer.optimizer.param_groups[0].update(lr=0.05))
    train(tmp_path, 4, callbacks=[halve])
    train(tmp_path, 6, lr=0.05)
    assert_close(train(tmp_path, 8), plain([0.1] * 2 + [0.05] * 6))


def test_with_allow_the_script_wins_and_is_the_experiment_from_then_on(tmp_path):
    def cosine(total):
        return lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, total)

    train(tmp_path, 4, schedule=cosine(4))
    train(tmp_path, 6, lr=0.2, schedule=cosine(8), allow=("edit",))
    rates = [0.05 * (1 + math.cos(math.pi * at / 4)) for at in range(4)]
    rates += [0.1 * (1 + math.cos(math.pi * at / 8)) for at in range(4, 8)]
    assert_close(train(tmp_path, 8, lr=0.2, schedule=cosine(8)), plain(rates))


def test_an_edit_that_would_hold_from_the_next_step_is_refused_if_there_is_none(tmp_path, caplog):
    def dropping(rate):
        return nn.Sequential(net(), nn.Dropout(rate))

    train(tmp_path, 4, model=dropping(0.1))
    with pytest.raises(turret.CheckpointError, match=r"model.1.p was 0.1, and is now 0.2"):
        train(tmp_path, 4, model=dropping(0.2))
    with caplog.at_level(logging.WARNING, "turret"):
        train(tmp_path, 4, model=dropping(0.1))
    assert "at step 4 and epoch 1 already, so this `fit` trains nothing" in caplog.text
    train(tmp_path, 6, model=dropping(0.2))
    assert saved_steps(tmp_path) == [4, 6]


class Fourier(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.net = net()
        self.projection = torch.randn(4, 4, generator=torch.Generator().manual_seed(seed))
        self.phases = [np.random.default_rng(seed).normal(size=4).astype("float32")]

    def forward(self, x):
        return self.net(torch.sin(x @ self.projection + torch.from_numpy(self.phases[0])))


def test_a_models_plain_tensors_come_from_the_checkpoint(tmp_path):
    train(tmp_path, 3, model=Fourier(1), towers=2)
    train(tmp_path, 5, model=Fourier(2), devices=["cpu", "cpu"])
    assert_close(train(tmp_path, 8, model=Fourier(3)), plain([0.1] * 8, model=Fourier(1)))


class WarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.then = lr_scheduler.ExponentialLR(optimizer, 0.5)
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * (self.last_epoch + 1) / 2 for rate in self.base_lrs]

    def step(self):
        super().step() if self.last_epoch < 1 else self.then.step()


def test_a_scheduler_that_holds_another_resumes(tmp_path):
    train(tmp_path, 3, schedule=WarmUp)
    assert_close(train(tmp_path, 5, schedule=WarmUp), plain([0.05, 0.1, 0.05, 0.025, 0.0125]))


def test_a_branch_with_the_same_script_keeps_a_plateaus_cuts(tmp_path):
    def rates(name, steps, *more):
        schedule = partial(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.99)
        return trainer_of(tmp_path / name, schedule=schedule, callbacks=[callbacks.Evaluate(BATCHES), *more]).fit(steps)

    rates("first", 12)
    assert rates("branch", 17, callbacks.Branch(tmp_path / "first"))["lr"][12::4] == pytest.approx([1e-3, 1e-4])


def test_taking_a_fingerprint_leaves_a_dataset_as_it_was(tmp_path):
    class Counting(Rows):
        loads = 0

        def __getitem__(self, at):
            self.loads += 1
            return X[at] * self.loads / 32, Y[at]

    assert_close(train(tmp_path, 4, data=Counting(), tower=mse), train(None, 4, data=Counting(), tower=mse))


@given(st.integers(0, 2**32 - 1), st.integers(8, 3000), st.floats(-1e4, 1e4), st.floats(1, 100))
def test_a_fingerprint_passes_over_rounding_but_not_over_other_values(seed, size, mean, scale):
    random = np.random.default_rng(seed)
    values, labels = mean + scale * random.normal(size=(size, 3)), random.integers(5, size=size)
    first = fingerprints.of((values, labels))
    assert not fingerprints.differing(first, fingerprints.of((torch.tensor(values).float(), labels.astype("int32"))))
    labels[random.integers(size)] += 1
    assert fingerprints.differing(first, fingerprints.of((random.permuted(values), labels))) == {"[0]", "[1]"}
