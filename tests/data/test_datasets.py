import os
import random
import signal
import time

import numpy as np
import psutil
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Subset, WeightedRandomSampler, get_worker_info

import turret
from tests.data.watching import Draws, Ids, batches_of, chunks, flat, joined, parts_of, watched
from tests.helpers import on_1_2_3
from turret.distributed.processes import loaders


class Pids(Ids):
    def __getitem__(self, index):
        return os.getpid()


class Epochs(Ids):
    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


class Slow(Ids):
    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.tensor([index, os.getpid(), random.getrandbits(30)])


class Unseeded:
    def __iter__(self):
        return iter(np.random.default_rng().permutation(40))

    def __len__(self):
        return 40


def test_each_worker_loads_only_its_own_towers_examples():
    class Counting(Ids):
        loads = 0

        def __getitem__(self, index):
            self.loads += 1
            return self.loads

    assert batches_of(Counting(12), batch_size=6, devices=3) == [[1, 2] * 3, [3, 4] * 3]


def test_draws_are_the_same_for_any_loader_workers_and_towers_and_none_repeats():
    def draws(loader_workers, **options):
        return batches_of(DataLoader(Draws(14), 6, shuffle=True, num_workers=loader_workers), epochs=2, **options)

    expected = draws(0)
    assert draws(2, devices=2) == draws(0, devices=3, towers=4) == expected
    values = flat(row[1:] for row in flat(expected))
    assert len(set(values)) == len(values) == 2 * 14 * 3


@on_1_2_3
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_loaders_batch_is_the_global_batch(devices, drop_last):
    loader = DataLoader(Ids(23), 10, drop_last=drop_last)
    assert batches_of(loader, epochs=2, devices=devices) == [batch.tolist() for batch in loader] * 2


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_a_weighted_sampler_is_honoured_and_seeded_by_the_epoch(generator):
    sampler = WeightedRandomSampler([0, 9, 0, 1], 200, generator=generator)
    batches = batches_of(DataLoader(Ids(4), 200, sampler=sampler), epochs=2, devices=2)
    assert all(set(batch) == {1, 3} and 160 < batch.count(1) < 196 for batch in batches)
    assert batches[0] != batches[1]
    assert batches_of(DataLoader(Ids(4), 200, sampler=sampler), epochs=2) == batches


@on_1_2_3
def test_a_batch_sampler_by_token_budget_and_a_padding_collate_fn_are_honoured(devices):
    sentences = [torch.full((n,), n) for n in range(1, 11)]
    budgeted = [[0, 1, 2, 3, 4], [5, 6], [7, 8], [9]]
    loader = DataLoader(sentences, batch_sampler=budgeted, collate_fn=lambda rows: pad_sequence(rows, True))
    for parts, indices in zip(parts_of(loader, devices=devices, towers=3), budgeted, strict=True):
        slices = [rows for rows in torch.tensor(indices).tensor_split(3) if len(rows)]
        torch.testing.assert_close(parts, [pad_sequence([sentences[i] for i in rows], True) for rows in slices])


def test_set_epoch_reaches_a_sampler_inside_a_batch_sampler_with_no_length():
    class Rotating:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return ((self.epoch + at) % 5 for at in range(5))

    loader = DataLoader(Ids(5), batch_sampler=BatchSampler(Rotating(), 3, False))
    assert batches_of(loader, epochs=2, devices=2) == [[0, 1, 2], [3, 4], [1, 2, 3], [4, 0]]


def test_a_sampler_that_draws_as_it_goes_is_not_disturbed_by_the_towers():
    class Lazy:
        def __iter__(self):
            return (random.randrange(10**6) for _ in range(300))

    loader = DataLoader(Ids(10**6), 2, sampler=Lazy())
    batches = batches_of(loader, devices=2)
    assert batches == batches_of(loader, towers=1)
    assert len(set(flat(batches))) > 295


@on_1_2_3
def test_looking_at_a_dataset_in_mid_pass_does_not_change_its_epoch(devices):
    data = Epochs(6)
    look = turret.every(1, lambda run: (run.evaluate(data), run.signature))
    assert batches_of(data, epochs=2, batch_size=3, devices=devices, callbacks=[look]) == [[0] * 3] * 2 + [[1] * 3] * 2


def test_samplers_that_disagree_are_an_error():
    loader = DataLoader(Ids(40), 20, sampler=Unseeded())
    with watched(loader, devices=2) as run:
        for call in (lambda: run.fit(1), lambda: run.predict(loader, "batch")):
            with pytest.raises(turret.TowerError, match="samplers drew different batches"):
                call()


def test_loader_workers_load_and_are_gone_after_fit():
    pids = set(flat(batches_of(DataLoader(Pids(40), 4, num_workers=2), steps=4, devices=2)))
    assert len(pids) == 4 and os.getpid() not in pids
    deadline = time.monotonic() + 60  # the chief does not wait for the other worker to tidy up
    while any(map(psutil.pid_exists, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_worker_init_fn_finds_the_users_dataset():
    def initialise(index):
        get_worker_info().dataset.length = 100 + index

    class Lengths(Ids):
        def __getitem__(self, index):
            return self.length

    loader = DataLoader(Lengths(4), 2, num_workers=2, worker_init_fn=initialise)
    assert batches_of(loader) == [[100, 100], [101, 101]]


def test_loader_workers_outlive_the_threads_of_the_async_server():
    loader = DataLoader(Ids(12), 2, num_workers=1)
    with watched(loader, devices=2, strategy="async", steps_per_epoch=4) as run:
        run.fit(steps=40)
    assert run.step == 40


def test_a_loader_worker_goes_on_after_sigterm_as_the_step_in_hand_needs_it():
    terminate = turret.at(1, lambda run: os.kill(run.exposed["batch"][0].item(), signal.SIGTERM), wants=["batch"])
    assert len(batches_of(DataLoader(Pids(8), 1, num_workers=1), callbacks=[terminate])) == 8


def test_a_loader_worker_that_dies_is_a_tower_error():
    class Fatal(Ids):
        def __getitem__(self, index):
            return index if index < 2 else os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(turret.TowerError, match="Loading its data raised"):
        batches_of(DataLoader(Fatal(8), 1, num_workers=1))


@pytest.mark.parametrize("wrap", [lambda data: (DataLoader(data, 1, num_workers=1), None), lambda data: (data, 1)])
def test_the_next_batch_loads_while_a_tower_computes(tmp_path, wrap):
    class Noting(Slow):
        def __getitem__(self, index):
            (tmp_path / str(index)).touch()
            return super().__getitem__(index)

    def tower(model, x):
        deadline = time.monotonic() + 60
        while turret.context().step == 6 and len(list(tmp_path.iterdir())) <= 6:
            assert time.monotonic() < deadline, "nothing was loaded during the step"
            time.sleep(0.01)
        turret.expose("batch", x)
        return model.weight.sum()

    data, batch_size = wrap(Noting(10))
    assert len(batches_of(data, batch_size=batch_size, tower=tower)) == 10


def test_a_slow_dataset_moves_to_a_loader_process_if_there_is_room_and_draws_the_same(monkeypatch):
    moved = np.array(flat(batches_of(Slow(8), batch_size=1)))
    monkeypatch.setattr(loaders, "_AHEAD", 2**60)
    stayed = np.array(flat(batches_of(Slow(8), batch_size=1)))
    assert moved[-1, 1] != os.getpid() and set(stayed[:, 1]) == {os.getpid()}
    assert moved[:, ::2].tolist() == stayed[:, ::2].tolist()


class Awkward(Ids):
    """A loader process cannot hand its examples over, or fails to load them after a few."""

    loads = 0

    def __init__(self, size, how):
        super().__init__(size)
        self.how = how

    def __getitem__(self, index):
        time.sleep(0.01)
        self.loads += 1
        if self.how == "load" and self.loads > 8 and get_worker_info():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        return torch.tensor(index, device="cuda:0" if self.how == "gpu" else "cpu")


@pytest.mark.timeout(120)
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("how", ["load", pytest.param("gpu", marks=pytest.mark.cuda)])
def test_a_slow_dataset_that_fails_in_a_loader_process_moves_back(how, devices):
    batches = batches_of(Awkward(24, how), batch_size=2, epochs=2, devices=devices)
    assert batches == batches_of(Ids(24), batch_size=2, epochs=2)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("spoil", [lambda batch: batch * torch.ones((), requires_grad=True), lambda b: (b, lambda: 0)])
def test_a_batch_that_a_loader_process_cannot_hand_over_is_an_error(spoil, devices):
    data = DataLoader(Ids(8), 4, num_workers=1, collate_fn=lambda rows: spoil(torch.tensor(rows)))
    with (
        watched(data, devices=devices) as run,
        pytest.raises(turret.TurretError, match=r"(?s)hand over.*num_workers=0"),
    ):
        run.fit(epochs=1)


def test_a_slow_dataset_with_an_open_file_stays_in_its_process():
    data = Slow(6)
    with open(__file__) as data.file:
        assert {row[1] for row in flat(batches_of(data, batch_size=1))} == {os.getpid()}


@pytest.mark.parametrize(("devices", "loader_workers"), [(1, 0), (3, 0), (2, 1)])
def test_an_example_that_fails_is_named_and_tried_again_by_the_next_fit(tmp_path, devices, loader_workers):
    class Files(Ids):
        def __getitem__(self, index):
            return int((tmp_path / "eleven").read_text()) if index == 11 else index

    with watched(DataLoader(Files(18), 6, num_workers=loader_workers), devices=devices, towers=3) as run:
        with pytest.raises(turret.TowerError, match=r"(?s)FileNotFoundError.*in __getitem__") as caught:
            run.fit(epochs=1)
        assert (caught.value.step, caught.value.tower) == (2, 2)
        (tmp_path / "eleven").write_text("11")
        run.fit(epochs=1)
    assert joined(run.seen) == chunks(range(18), 6)


def test_a_dataset_that_loads_whole_batches_is_asked_for_them():
    class Batched(Ids):
        def __getitems__(self, indices):
            return torch.tensor(indices) * 2

    loader = DataLoader(Subset(Batched(9), range(2, 9)), 4, collate_fn=lambda batch: batch)
    assert batches_of(loader, devices=2) == [batch.tolist() for batch in loader]


def test_ragged_examples_get_advice():
    with pytest.raises(turret.TowerError, match="collate_fn"):
        batches_of([torch.ones(n) for n in (1, 2)], batch_size=2)


def test_a_loader_over_an_iterable_dataset_keeps_its_own_batches():
    class Sharded(IterableDataset):
        def __iter__(self):
            return iter(range(get_worker_info().id, 11, 2))

    loader = DataLoader(Sharded(), 4, num_workers=2)
    assert batches_of(loader, devices=2) == [batch.tolist() for batch in loader]


def test_hugging_face_datasets():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict(
        {"id": range(11), "row": [[i, i + 1] for i in range(11)], "text": list("abcdefghijk")}
    )
    order = flat(batches_of(torch.arange(11), batch_size=4))
    columns = {"id": table["id"], "row": torch.tensor(list(table["row"])), "text": table["text"]}
    for data, devices, expected in (
        (table, 2, order),
        (table.with_format("torch"), 1, order),
        (table.with_transform(lambda rows: rows), 1, order),
        (columns, 1, order),
        (table.to_iterable_dataset(), 2, list(range(11))),
    ):
        parts = flat(parts_of(data, batch_size=4, devices=devices))
        assert [int(i) for part in parts for i in part["id"]] == expected
        assert torch.cat([part["row"] for part in parts]).tolist() == [[i, i + 1] for i in expected]
        assert flat(part["text"] for part in parts) == ["abcdefghijk"[i] for i in expected]
    with pytest.raises(turret.TurretError, match=r"data\['train'\]"):
        watched(datasets.DatasetDict(train=table), batch_size=4)
