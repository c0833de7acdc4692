"""Experiments that differ only a little from the one in the run directory, and reruns that only seem to."""

import os
from itertools import count

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Sampler, TensorDataset

import turret
from tests import lost
from tests.lost import X, Y
from turret.callbacks import EMA, Restore, Schedule

LABELS = (torch.arange(32) >= 16).float()[:, None]


def fold(number):
    """Stratified, so each fold has the same labels."""
    return [at for at in range(32) if at % 16 // 4 != number]


class Own(Sampler):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def reading(model, text, label):
    return lost.mse(model, torch.ones(len(text), 4), label)


def scaled(number):
    model = lost.net()
    model[0].scaling = {"default": 1.0 + number}
    return model


def scheduled(points):
    model = lost.net()
    optimizer = torch.optim.SGD(model.parameters())
    return {"model": model, "optimizer": lambda _: optimizer, "callbacks": [Schedule(optimizer, "lr", points)]}


EXPERIMENTS = {
    "a list as the sampler": lambda n: {"data": DataLoader(TensorDataset(X, Y), 8, sampler=fold(n))},
    "a sampler of one's own": lambda n: {"data": DataLoader(TensorDataset(X, Y), 8, sampler=Own(fold(n)))},
    "text beside labels": lambda n: {
        "data": DataLoader([{"text": f"review {at}", "label": LABELS[at]} for at in fold(n)], 8),
        "tower": reading,
    },
    "a column far from zero": lambda n: {"data": ((X + torch.tensor([2000, 0, 0, 0]))[fold(n)], LABELS[fold(n)])},
    "a Schedule": lambda n: scheduled({0: 0.1 / (1 + n)}),
    "an EMA": lambda n: {"callbacks": [EMA(0.9 + n / 20)]},
    "an adapter's scale": lambda n: {"model": scaled(n)},
}


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_another_experiment_is_refused_and_the_same_is_not(name, tmp_path):
    first = lost.train(tmp_path, 3, **EXPERIMENTS[name](0))
    with pytest.raises(turret.CheckpointError, match="another experiment"):
        lost.train(tmp_path, 3, **EXPERIMENTS[name](1))
    torch.testing.assert_close(lost.train(tmp_path, 3, **EXPERIMENTS[name](0)), first)


def test_a_schedule_may_change_beyond_the_checkpoint(tmp_path):
    lost.train(tmp_path, 3, **scheduled({0: 0.1, 4: 0.5}))
    found = lost.train(tmp_path, 5, **scheduled({0: 0.1, 4: 0.01}))
    torch.testing.assert_close(found, lost.plain([0.1] * 3 + [0.01] * 2))


def test_other_first_weights_are_refused_but_not_moved_or_missing_ones(tmp_path):
    def train(steps, name):
        return lost.train(tmp_path / "run", steps, callbacks=[Restore(tmp_path / name)])

    other = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    for name, model in [("first", lost.net()), ("moved", lost.net()), ("other", other)]:
        torch.save({key: value + (name == "other") for key, value in model.state_dict().items()}, tmp_path / name)
    train(1, "first")
    with pytest.raises(turret.CheckpointError, match="began with other weights"):
        train(2, "other")
    train(2, "moved")
    torch.testing.assert_close(train(3, "missing"), lost.plain([0.1] * 3))


def test_paths_in_the_data_may_move(tmp_path):
    def data(folder):
        return DataLoader([{"text": f"{folder}/{at}.png", "label": LABELS[at]} for at in range(32)], 8)

    lost.train(tmp_path, 1, data=data("/my data"), tower=reading)
    lost.train(tmp_path, 2, data=data("s3://bucket/data"), tower=reading)
    assert lost.saved_steps(tmp_path) == [1, 2]


def test_a_rare_unseeded_augmentation_in_the_first_run_is_no_edit(tmp_path, monkeypatch):
    calls = count()

    class Rare(torch.utils.data.Dataset):
        def __len__(self):
            return 32

        def __getitem__(self, index):
            return -X[index] if os.getlogin() == 2 else X[index], Y[index]

    monkeypatch.setattr(os, "getlogin", lambda: next(calls))  # where Turret neither seeds nor looks
    lost.train(tmp_path, 1, data=Rare())
    lost.train(tmp_path, 2, data=Rare())
    assert lost.saved_steps(tmp_path) == [1, 2]
