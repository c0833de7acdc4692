"""Two ranks try streams of many kinds, and an unshared run directory. Rank 0 prints each outcome."""

import json
import os
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import psutil
import torch
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, IterableDataset

import turret
from tests.helpers import examples, mlp, trainer
from turret.callbacks import Evaluate

me, parts = int(os.environ["RANK"]), 2
X, Y = examples(32)
outcomes = {}


def rows(start=0, stride=1):
    yield from zip(X[start::stride], Y[start::stride], strict=True)


def through_a_helper():
    yield from rows(me, parts)


def asking():
    yield from rows(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


def unseeded():
    chance = np.random.default_rng()
    for at in chance.permutation(32):
        yield X[at] + chance.random(), Y[at]


def only_on_rank_0():
    yield from rows() if me == 0 else Path("missing").read_text()


class Random(IterableDataset):
    def __iter__(self):
        return iter(list(unseeded()))


class RandomShard(IterableDataset):
    def __iter__(self):
        return islice(unseeded(), me, None, parts)


class Changed(IterableDataset):
    scale = 1

    def __iter__(self):
        return ((x * self.scale, y) for x, y in rows())


class Shuffled(IterableDataset):
    def __init__(self, *share):
        self.share = share

    def __iter__(self):
        found = list(rows(*self.share))
        return (found[at] for at in torch.randperm(len(found)))


def self_play(model):
    for x, _ in rows():
        yield x + model[0].bias.sum().item(), 0


def attempt(name, data, act=lambda run: run.fit(epochs=1), **options):
    try:
        with trainer(data=data, **{"batch_size": 8, **options}) as run:
            act(run)
        outcomes[name] = run.examples
    except turret.TurretError as error:
        outcomes[name] = next((word for word in ("shard itself", "hosts share") if word in str(error)), str(error))


table = datasets.Dataset.from_dict({"x": X.tolist(), "y": Y.tolist()})
attempt("whole", rows())
attempt("asking", asking())
attempt("unseeded", unseeded())
attempt("random", Random())
attempt("only on rank 0", only_on_rank_0())
attempt("loader", DataLoader(Shuffled(), 8, num_workers=1))
attempt("hugging face", table.to_iterable_dataset().shuffle(buffer_size=8))
attempt("changed", changed := Changed(), callbacks=[turret.on("train_start", lambda _: setattr(changed, "scale", 2))])
(model := mlp())[0].bias.data += me
attempt("self-play", self_play(model), model=model)
attempt("in two stages", stages := rows(), lambda run: run.fit(1))
attempt("in two stages", islice(stages, 99))
attempt("resumed", Shuffled(), lambda run: run.fit(4), run_dir="resumed", steps_per_epoch=2, batch_size=16)
attempt("resumed", Shuffled(), lambda run: run.fit(5), run_dir="resumed", steps_per_epoch=2, batch_size=16)

attempt("sharded", through_a_helper())
attempt("sharded list", list(zip(X.split(8), Y.split(8), strict=True))[me::parts], batch_size=None)
attempt("sharded and random", RandomShard())
attempt("sharded by hugging face", split_dataset_by_node(table.to_iterable_dataset(), me, parts))
attempt("sharded in evaluate", (X, Y), lambda run: run.evaluate(through_a_helper()))
attempt("sharded in a callback", (X, Y), callbacks=[Evaluate(Shuffled(me, parts))])
attempt(
    "sharded on a resume",
    Shuffled(me, parts),
    lambda run: run.fit(6),
    run_dir="resumed",
    allow=("edit",),  # or it would be refused sooner, as other data
    steps_per_epoch=2,
    batch_size=16,
)
attempt("unshared", (X, Y), run_dir="resumed" if me else "new host")

if me == 0:
    port = int(os.environ["MASTER_PORT"])
    sockets = [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    outcomes["store"] = [each.laddr.ip for each in sockets if each.laddr.port == port]
    Path("outcomes.json").write_text(json.dumps(outcomes))
