import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader

import turret
from tests.data.watching import (
    Counter,
    Ids,
    Resumable,
    Rewinding,
    Shuffled,
    batches_of,
    chunks,
    flat,
    joined,
    parts_of,
    watched,
)
from tests.helpers import assert_close, classify, examples, mlp, on_1_2_3, sgd, trainer


@on_1_2_3
def test_a_stream_of_103_ids_gives_each_once(devices):
    expected = chunks(range(103), 25)
    assert batches_of((i for i in range(103)), batch_size=25, devices=devices, towers=4) == expected
    assert batches_of((torch.tensor(batch) for batch in expected), devices=devices, towers=4) == expected


@on_1_2_3
def test_per_tower_streams_of_3_and_7_batches_give_each_id_once(devices):
    def streams(tower, towers):
        return (torch.tensor([100 * tower + at] * (tower + 1)) for at in range((3, 7, 0)[tower]))

    expected = [[at] * (at < 3) + [100 + at] * 2 for at in range(7)]
    assert batches_of(turret.PerTower(streams), epochs=2, devices=devices, towers=3) == expected * 2


def test_per_tower_slices_weigh_by_their_size_and_an_ended_stream_weighs_nothing():
    x, y = examples(14)
    slices = [[slice(0, 2)], [slice(2, 9), slice(9, 14)]]
    with trainer(data=turret.PerTower(lambda t, _: [(x[s], y[s]) for s in slices[t]]), devices=2) as run:
        run.fit(epochs=1)
    optimizer = sgd(model := mlp())
    for rows in (slice(0, 9), slice(9, 14)):
        optimizer.zero_grad()
        classify(model, x[rows], y[rows]).backward()
        optimizer.step()
    assert_close(run.model, model)


def test_per_tower_draws_differ_by_tower_and_epoch_but_not_by_device():
    data = turret.PerTower(lambda tower, towers: (torch.tensor([random.random()]) for _ in range(2)))
    batches = batches_of(data, epochs=2, towers=3)
    assert len(set(flat(batches))) == 12
    assert batches_of(data, epochs=2, towers=3, devices=2) == batches


def test_a_ready_made_batch_is_cut_by_example_and_constants_are_repeated():
    def batch(size):
        ids = torch.arange(size)
        return {"id": ids, "views": [ids, ids], "lengths": tuple(range(size)), "size": (32, 32), "task": "a"}

    first, last = parts_of([batch(5), batch(2)], devices=2)
    assert [part["lengths"] for part in first + last] == [[0, 1, 2], [3, 4], [0], [1]]
    for part in first + last:
        assert [view.tolist() for view in part["views"]] == [part["id"].tolist()] * 2
        assert (part["size"], part["task"]) == ((32, 32), "a")


@on_1_2_3
def test_a_stream_is_not_read_ahead_and_sees_the_latest_weights(devices):
    def stream():
        while True:
            yield run.model.weight.detach().reshape(1).repeat(3)

    weights = []
    note = turret.on("step_start", lambda run: weights.append(run.model.weight.item()))
    with watched(stream(), devices=devices, callbacks=[note]) as run:
        run.fit(4)
    assert len(set(weights)) == 4
    assert joined(run.seen) == [[weight] * 3 for weight in weights]


def test_steps_per_epoch_cuts_epochs_out_of_endless_or_finite_data():
    for data, expected in ((itertools.count(), range(12)), (Resumable(4), [0, 1, 2, 3] * 3)):
        ends = []
        note = turret.on("epoch_end", lambda run, ends=ends: ends.append((run.epoch, run.step)))
        assert batches_of(data, epochs=2, batch_size=2, steps_per_epoch=3, devices=2, callbacks=[note]) == chunks(
            expected, 2
        )
        assert ends == [(1, 3), (2, 6)]


@pytest.mark.parametrize("length", [8, 7])
def test_data_that_runs_dry_before_the_limit_is_an_error(length):
    assert batches_of(iter(range(length)), epochs=1, batch_size=4, devices=2) == chunks(range(length), 4)
    with pytest.raises(turret.TurretError, match="ran dry after step 2"):
        batches_of(iter(range(length)), epochs=3, batch_size=4, devices=2)


@pytest.mark.parametrize("data", [iter(()), turret.PerTower(lambda tower, towers: ())])
def test_an_empty_stream_is_an_error(data):
    with pytest.raises(turret.TurretError, match="is empty"):
        batches_of(data, devices=2)


def test_examples_without_a_batch_size_get_advice():
    with pytest.raises(turret.TowerError, match="pass `batch_size`"):
        batches_of(iter(range(5)))


KINDS = {
    "tensor": lambda: (torch.arange(10), 4),
    "loader": lambda: (DataLoader(Ids(10), 4, shuffle=True), None),
    "generator": lambda: ((random.random() for _ in range(100)), 4),
    "iterable": lambda: (Shuffled(10), 4),
    "stateful": lambda: (Counter(10), 4),
    "resumable": lambda: (Resumable(10), 4),
    "rewinding": lambda: (Rewinding(10), 4),
    "short rewinding": lambda: (Rewinding(3), 4),
    "per tower": lambda: (turret.PerTower(lambda t, _: (torch.rand(2) for _ in range(2 + t))), None),
}


@pytest.mark.parametrize("kind", KINDS)
def test_further_fits_and_looks_at_the_data_change_no_batch(kind):
    data, size = KINDS[kind]()
    expected = batches_of(data, 8, batch_size=size, towers=2)
    data, size = KINDS[kind]()
    stops = [5]
    stop = turret.at(5, lambda run: stops and stops.pop() and run.stop(), event="step_start")
    look = turret.every(1, lambda run: run.signature)
    with watched(data, batch_size=size, devices=2, callbacks=[stop, look]) as run:
        assert run.signature
        for steps in (1, 3, 8, 8):
            run.fit(steps)
    assert joined(run.seen) == expected


@pytest.mark.parametrize("base", [Shuffled, Counter, Resumable, Rewinding])
@pytest.mark.parametrize("failing", [6, 16])
def test_a_stream_that_raises_loses_no_example_to_the_next_fit(base, failing):
    calls = itertools.count()

    def check():
        if next(calls) == failing:
            raise OSError("the connection dropped")

    class Flaky(base):
        def __iter__(self):
            for item in super().__iter__():
                check()
                yield item

    class FlakyIterator(Rewinding):
        def __next__(self):
            check()
            return super().__next__()

    with watched((FlakyIterator if base is Rewinding else Flaky)(10), batch_size=4, devices=2) as run:
        with pytest.raises(turret.TowerError, match="the connection dropped"):
            run.fit(epochs=2)
        run.fit(epochs=2)
    assert joined(run.seen) == batches_of(base(10), epochs=2, batch_size=4)
