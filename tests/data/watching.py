"""Trainers that report what their towers were given, and data of every kind for them."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

import turret
from tests.helpers import trainer


def show(model, *args, **named):
    turret.expose("batch", named or (args[0] if len(args) == 1 else args))
    return model.weight.square().sum()


def watched(data, *, tower=show, callbacks=(), **options):
    """A trainer whose `seen[step][tower]` is what each tower with examples got."""
    seen = []
    add = seen.append  # which no checkpoint looks into, so `seen` has only this trainer's steps

    def note(run):
        add([part for part in run.exposed["batch"] if part is not None])

    looker = turret.every(1, note, wants=["batch"], readonly=True)
    run = trainer(nn.Linear(1, 1, bias=False), tower, data=data, callbacks=[looker, *callbacks], **options)
    run.seen = seen
    return run


def parts_of(data, steps=None, epochs=None, **options):
    with watched(data, **options) as run:
        run.fit(steps, epochs or (None if steps else 1))
    return run.seen


def joined(seen):
    """Each step's whole batch, as a list."""
    return [torch.cat(parts).tolist() for parts in seen]


def batches_of(data, steps=None, epochs=None, **options):
    return joined(parts_of(data, steps, epochs, **options))


def flat(batches):
    return [item for batch in batches for item in batch]


def chunks(items, size):
    items = list(items)
    return [items[at : at + size] for at in range(0, len(items), size)]


class Ids(Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return int(index)


class Draws(Ids):
    def __getitem__(self, index):
        draws = [random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()]
        return torch.tensor([index, *draws], dtype=torch.float64)


class Shuffled(IterableDataset):
    """Starts over for each pass, in an order that it draws."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        yield from torch.randperm(self.length).tolist()


class Counter:
    """Goes on from wherever its state says, in passes of `length`, and never repeats a number."""

    def __init__(self, length):
        self.length, self.at, self.made = length, 0, []

    def __iter__(self):
        for _ in range(self.length - self.at % self.length):
            self.made.append(self.at)
            self.at += 1
            yield self.at - 1

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Resumable:
    """As torchdata's loaders: each pass starts over, but for the one after `load_state_dict`."""

    def __init__(self, length):
        self.length, self.at, self.start, self.made = length, 0, 0, []

    def __iter__(self):
        self.at, self.start = self.start, 0
        while self.at < self.length:
            self.made.append(self.at)
            self.at += 1
            yield self.at - 1

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = self.start = state["at"]


class Rewinding:
    """An iterator whose `__iter__` starts it over, in a new order."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        self.left = torch.randperm(self.length).tolist()
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()


class StatefulRewinding(Rewinding):
    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]
