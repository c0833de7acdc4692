"""Datasets and streams as people write them."""

import io
import random
import sqlite3
import sys
import time
from contextlib import nullcontext
from functools import cached_property
from itertools import chain
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

import turret
from tests.helpers import assert_close, assert_identical
from tests.promise.plain import BATCHES, Stream, X, Y, adam, by_hand, fit, mse, net, on_1_and_2, script, trainer
from tests.state.scripts import refused
from turret.data import order


class OnDisk(Dataset):
    def __init__(self, path, way):
        self.path, self.way, self.file, self.opened, self.shards = path, way, None, False, {}
        path.write_bytes(bytes(range(48)))

    @cached_property
    def database(self):
        return sqlite3.connect(":memory:")

    def __len__(self):
        return 48

    def __getitem__(self, index):
        if self.way == "a connection":
            return X[self.database.execute("select ?", (index,)).fetchone()[0]], Y[index]
        if self.way == "shards":
            file = self.shards.get(index // 16) or self.shards.setdefault(index // 16, self.path.open("rb", 0))
        else:
            if not self.opened:
                self.file, self.opened = self.path.open("r+b", 0), True
            file = self.file
        file.seek(index)
        return X[file.read(1)[0]], Y[index]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("way", ["a file and a flag", "shards", "a connection"])
def test_a_dataset_that_opens_something_on_first_use_can_be_shipped_again(way, tmp_path, warned):
    dataset, model = OnDisk(tmp_path / "rows", way), net()
    thaw = turret.at(8, lambda run: run.model[0].requires_grad_(True))
    with trainer(model, data=DataLoader(dataset, 8), devices=2, callbacks=[thaw]) as run:
        run.fit(epochs=1)
        run.evaluate(dataset)
        run.fit(epochs=2)
    fit(model, data=DataLoader(Subset(dataset, range(48)), 8), devices=2)
    assert_close(model, by_hand(net(), data=BATCHES * 3))
    assert warned() == []


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_what_the_script_puts_in_place_of_an_open_file_reaches_the_workers(tmp_path):
    dataset, model, backward = OnDisk(tmp_path / "rows", "a file and a flag"), net(), bytes(range(47, -1, -1))
    with trainer(model, data=DataLoader(dataset, 8), devices=2) as run:
        run.fit(epochs=1)
        dataset.file = io.BytesIO(backward)
        run.fit(epochs=2)
    assert_close(model, by_hand(net(), data=[*BATCHES, *zip(X.flip(0).split(8), Y.split(8), strict=True)]))


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("changed", ["file", "path"])
@pytest.mark.parametrize("method", ["fit", "evaluate"])
def test_an_open_file_that_workers_would_not_open_is_refused(changed, method, tmp_path):
    dataset, model, other = OnDisk(tmp_path / "rows", "a file and a flag"), net(), tmp_path / "other"
    other.write_bytes(bytes(range(47, -1, -1)))
    with trainer(model, data=DataLoader(dataset, 8), devices=2) as run:
        run.fit(epochs=1)
        setattr(dataset, changed, other if changed == "path" else other.open("r+b", 0))
        with pytest.raises(turret.TurretError, match="each worker opens anew"):
            run.fit(epochs=2) if method == "fit" else run.evaluate(dataset)
        dataset.path, dataset.file, dataset.opened = other, None, False
        run.fit(epochs=2)
    assert_close(model, by_hand(net(), data=[*BATCHES, *zip(X.flip(0).split(8), Y.split(8), strict=True)]))


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_callback_may_be_the_first_to_use_it(tmp_path, warned):
    dataset = OnDisk(tmp_path / "rows", "a file and a flag")
    look = turret.on("train_start", lambda _: dataset[0])
    assert_close(fit(net(), data=DataLoader(dataset, 8), devices=2, callbacks=[look]), by_hand(net()))
    assert warned() == []


def test_objectives_that_share_a_dataset_each_see_their_own_epoch():
    class Epochs(Dataset):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 16

        def __getitem__(self, index):
            return X[index], torch.tensor([float(self.epoch)])

    def tower(model, x, y):
        turret.log("epoch", y.mean())
        return mse(model, x, y)

    model = net()
    second = turret.Objective(tower, adam(model), name="second", repeat=2)
    history = trainer(model, tower, Epochs(), batch_size=8, secondary=[second]).fit(steps=4)
    assert (history["epoch"], history["second/epoch"]) == ([0, 0, 1, 1], [0, 1, 2, 3])


@on_1_and_2
@pytest.mark.parametrize("count", [3, 16, 19])
def test_evaluating_a_stream_counts_each_example_once(devices, count):
    def tower(model, x, y):
        return (turret.expose("out", model(x)) - y).square().mean()

    data = Stream(list(zip(X[:count], Y, strict=False)))
    with trainer(net(), tower, data, batch_size=8, devices=devices) as run:
        assert run.evaluate(data)["loss"] == pytest.approx(mse(net(), X[:count], Y[:count]).item())
        torch.testing.assert_close(run.predict(data, "out")["out"], net()(X[:count]).detach())


def ragged(count, lengths):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(lengths[at % len(lengths)], 4, generator=generator), Y[at]) for at in range(count)]


def each_alone(model, rows, labels):
    return sum((model(x).mean(0) - y).square().mean() for x, y in zip(rows, labels, strict=True)) / len(labels)


# Each has a `collate_fn`, and a tower for what that gives.
COLLATING = {
    "tuples of examples": (lambda batch: tuple(zip(*batch, strict=True)), each_alone),
    "a list of examples": (list, lambda model, *pairs: each_alone(model, *zip(*pairs, strict=True))),
    "time first": (
        lambda batch: (pad_sequence([x for x, _ in batch]), [len(x) for x, _ in batch], [y for _, y in batch]),
        lambda model, x, lengths, y: each_alone(model, [x[:n, at] for at, n in enumerate(lengths)], y),
    ),
    "joined, with lengths": (
        lambda batch: (torch.cat([x for x, _ in batch]), [len(x) for x, _ in batch], [y for _, y in batch]),
        lambda model, x, lengths, y: each_alone(model, x.split(lengths), y),
    ),
    "a count": (
        lambda batch: {"x": torch.stack([x[0] for x, _ in batch]), "n": len(batch)},
        lambda model, x, n: model(x).square().sum() / n,
    ),
    "dropping examples": (
        lambda batch: torch.cat([x[:1][y > -0.5] for x, y in batch]),
        lambda model, x: model(x).square().mean(),
    ),
}


@pytest.mark.parametrize(("devices", "workers"), [(1, 0), (2, 0), (2, 1)])
@pytest.mark.parametrize("lengths", [pytest.param((4,), marks=pytest.mark.slow), (2, 3, 5)])
@pytest.mark.parametrize("kind", COLLATING)
def test_a_loader_of_a_stream_gives_the_gradient_of_its_whole_batches(devices, workers, lengths, kind):
    collate, tower = COLLATING[kind]

    def loss(model, batch):
        return (
            tower(model, **batch)
            if isinstance(batch, dict)
            else tower(model, *batch[None] if torch.is_tensor(batch) else batch)
        )

    data = DataLoader(Stream(ragged(23, lengths)), 4, collate_fn=collate, num_workers=workers)
    assert_close(fit(net(), tower, data, devices=devices), by_hand(net(), loss, zip(data)))
    assert data.collate_fn is collate


def test_a_batch_with_a_row_per_example_is_still_cut_whole():
    def collate(batch):
        return {"x": pad_sequence([x for x, _ in batch], batch_first=True), "task": "padded"}

    def tower(model, x, task):
        turret.log("length", x.shape[1], reduce="min")
        return model(x).mean()

    data = DataLoader(Stream(ragged(48, (2, 2, 2, 7))), 4, collate_fn=collate)
    assert trainer(net(), tower, data).fit(epochs=1)["length"] == [7] * 12


@pytest.mark.parametrize("wrap", [lambda stream: (stream, 8), lambda stream: (DataLoader(stream, 8), None)])
def test_a_shuffled_hugging_face_stream_resumes_with_every_example(wrap, tmp_path, warned):
    datasets = pytest.importorskip("datasets")
    seen = []

    def tower(model, id):
        seen.extend(id.tolist())
        return model(X[:1]).sum()

    for steps in 3, 11, 16:
        stream = datasets.Dataset.from_dict({"id": range(64)}).to_iterable_dataset(4).shuffle(seed=0, buffer_size=16)
        data, batch_size = wrap(stream.map(lambda row: row))
        fit(net(), tower, data, batch_size=batch_size, towers=1, steps=steps, run_dir=tmp_path)
    assert sorted(seen[:64]) == sorted(seen[64:]) == list(range(64))
    assert warned() == []


class Shuffling(IterableDataset):
    def __init__(self, generator, count=6):
        self.generator, self.count = generator, count

    def __iter__(self):
        return iter((self.generator or random).sample(BATCHES[: self.count], self.count))


@pytest.mark.parametrize("per_tower", [False, True])
@pytest.mark.parametrize(
    ("streams", "count"),
    [
        ([Shuffling(None), Shuffling(None)], 0),
        ([Shuffling(random.Random(1)), Shuffling(random.Random(2))], 0),
        ([Stream(BATCHES), Stream(BATCHES[::-1])], 1),
        ([Shuffling(None), Shuffling(None, 2)], 1),
    ],
)
def test_a_stream_that_replays_in_another_way_is_refused(per_tower, streams, count, tmp_path):
    for steps, stream in zip((4, 8), streams, strict=True):
        data = turret.PerTower(lambda *_, stream=stream: stream) if per_tower else DataLoader(stream, None)
        with refused("(stream|edit)", "other (items|examples)") if count and steps == 8 else nullcontext():
            fit(net(), data=data, steps=steps, devices=2, run_dir=tmp_path)


@given(st.integers(1, 5000), st.integers(0, 2**32), st.integers(1, 700))
def test_a_computed_order_is_a_permutation_however_it_is_cut(length, key, size):
    computed = order.Computed(length, key)
    rows = torch.cat([computed[at : at + size] for at in range(0, length, size)]).tolist()
    assert rows == list(computed)
    assert sorted(rows) == list(range(length))


def test_a_computed_order_is_well_shuffled():
    first, second = (order.Computed(10**9, key)[:20_000].double() / 10**9 for key in (1, 2))
    assert (first.histc(10, 0, 1) - 2000).abs().max() < 200
    assert torch.stack([first[1:], first[:-1], second[1:]]).corrcoef().triu(1).abs().max() < 0.03


@pytest.mark.parametrize("recorded", [True, False])
def test_a_run_keeps_the_order_that_it_began_with(recorded, tmp_path, monkeypatch):
    def run(steps, run_dir):
        return fit(net(), data=(X, Y), batch_size=8, steps=steps, run_dir=run_dir)

    stored = run(9, None)
    with monkeypatch.context() as patch:
        if recorded:
            patch.setattr(order, "STORED", 10)
        else:  # as the first release wrote it
            position = turret.data.feed.Feed.position
            patch.setattr(
                "turret.data.feed.Feed.position", lambda f: {k: v for k, v in position(f).items() if k != "order"}
            )
        run(3, tmp_path)
    monkeypatch.setattr(order, "STORED", 10)
    computed = run(9, None)
    assert not torch.equal(computed[0].weight, stored[0].weight)
    assert_identical(run(9, tmp_path), computed if recorded else stored)


def test_a_billion_examples_need_little_memory(tmp_path):
    status, output = script(
        tmp_path,
        """
        class Windows(torch.utils.data.Dataset):
            def __len__(self): return 10**9
            def __getitem__(self, index): return torch.full((2,), index % 7.0)
        net = torch.nn.Linear(2, 3)
        torch.set_num_threads(1)
        for data in Windows(), torch.utils.data.DataLoader(Windows(), 4, shuffle=True):
            optimizer = torch.optim.SGD(net.parameters())
            turret.Trainer(net, lambda m, x: m(x).mean(), optimizer, data, batch_size=4, devices=["cpu"]).fit(3)
        peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]  # `ru_maxrss` counts the parent's
        assert int(peak) < 2 << 20
        """,
    )
    assert status == 0, output


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_parts_that_open_their_files_late_in_a_pass_can_be_shipped_again(tmp_path):
    parts = [Subset(OnDisk(tmp_path / str(at), "a file and a flag"), range(at, at + 16)) for at in (0, 16, 32)]
    data = DataLoader(ConcatDataset(parts), 8)
    callbacks = [turret.at(5, lambda run: run.evaluate(data), readonly=True)]
    with trainer(net(), data=data, devices=2, callbacks=callbacks) as run:
        run.fit(epochs=1)
        run.fit(epochs=2)
    assert_close(run.model, by_hand(net(), data=BATCHES * 2))


class Copies(IterableDataset):
    def __iter__(self):
        return (SimpleNamespace(x=x.clone(), y=y) for x, y in zip(X, Y, strict=True))


def scaling_in_place(batch):
    for example in batch:
        example.x.div_(4)
        example.y = example.y + 1
    return torch.stack([each.x for each in batch]), torch.stack([each.y for each in batch])


@pytest.mark.parametrize("cuttable", [True, False])
def test_a_collate_fn_that_changes_its_examples_does_so_once(cuttable):
    data = DataLoader(Copies(), 4, collate_fn=lambda batch: (*scaling_in_place(batch), 0 if cuttable else len(batch)))
    tower = lambda model, x, y, _: mse(model, x, y)  # noqa: E731
    assert_close(fit(net(), tower, data, steps=12), by_hand(net(), tower, data))


def test_positions_within_the_batch_are_each_towers_own():
    def tower(model, x, y, rows):
        return mse(model, x[rows], y)

    data = DataLoader(Copies(), 8, collate_fn=lambda batch: (*scaling_in_place(batch), torch.arange(len(batch))))
    assert_close(fit(net(), tower, data), by_hand(net(), tower, data))


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("way", ["a file and a flag", "a connection"])
def test_the_script_may_be_the_first_to_use_it(way, tmp_path):
    dataset = OnDisk(tmp_path / "rows", way)
    dataset[0]
    assert_close(fit(net(), data=DataLoader(dataset, 8), devices=2), by_hand(net()))


def test_a_stream_of_objects_that_replays_in_another_order_is_refused(tmp_path):
    for steps in 3, 6:
        examples = random.Random(steps).sample(list(Copies()), 48)
        tower = lambda model, *batch: mse(model, *scaling_in_place(batch))  # noqa: E731
        with refused("edit", "other examples") if steps == 6 else nullcontext():
            fit(net(), tower, DataLoader(Stream(examples), 8, collate_fn=list), steps=steps, run_dir=tmp_path)


class Sharded(Dataset):
    """It keeps one of three shards, open or in memory."""

    def __init__(self, folder, in_memory):
        self.folder, self.in_memory, self.number, self.shard = folder, in_memory, -1, None
        self.prefix = "forward"
        self.sign = None
        for at in range(3):
            (folder / f"forward{at}").write_bytes(bytes(range(16 * at, 16 * at + 16)))
            (folder / f"backward{at}").write_bytes(bytes(range(47 - 16 * at, 31 - 16 * at, -1)))

    def __len__(self):
        return 48

    def _open(self, number):
        file = (self.folder / f"{self.prefix}{number}").open("rb", 0)
        self.shard = torch.tensor(list(file.read())) if self.in_memory else file

    def __getitem__(self, index):
        if self.sign is None:
            self.sign = 1
        if index // 16 != self.number:
            self._open(index // 16)
            self.number = index // 16
        if self.in_memory:
            return self.sign * X[self.shard[index % 16]], Y[index]
        self.shard.seek(index % 16)
        return self.sign * X[self.shard.read(1)[0]], Y[index]


def switch_and_read(data):
    data.prefix, data.number = "backward", -1
    data[20]


SHARD_EDITS = {
    "another shard": lambda data: data[47],
    "there and back": lambda data: (number := data.number, data[47], data[0], data[16 * number]),
    "a switch of files": switch_and_read,
    "a setting": lambda data: (setattr(data, "sign", -1), data[47]),
}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("edit", SHARD_EDITS)
def test_a_callback_and_the_script_may_read_a_dataset_that_keeps_one_shard(edit, in_memory, tmp_path, warned):
    def loader(data):
        return DataLoader(data, 16, sampler=[*range(8, 48), *range(8)])  # the workers are in different shards

    for steps in 3, 6:
        data = Sharded(tmp_path, in_memory)
        data[0]
        callbacks = [turret.every(2, lambda _, data=data: SHARD_EDITS[edit](data))]
        model = fit(net(), data=loader(data), steps=steps, devices=2, run_dir=tmp_path / "run", callbacks=callbacks)
    data = Sharded(tmp_path, in_memory)
    batches, after = chain(loader(data), loader(data)), lambda step, *_: step % 2 or SHARD_EDITS[edit](data)
    assert_close(model, by_hand(net(), data=batches, after=after))
    assert warned() == []


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_shard_that_no_checkpoint_holds_is_loaded_again(tmp_path, warned):
    class Unsaveable(Sharded):
        def _open(self, number):
            super()._open(number)
            self.shard.source = "a tensor with attributes"

    for steps in 3, 6:
        data = Unsaveable(tmp_path, True)
        callbacks = [turret.at(1, lambda _, data=data: data[47])]
        model = fit(net(), data=DataLoader(data, 8), steps=steps, run_dir=tmp_path / "run", callbacks=callbacks)
    assert_close(model, by_hand(net()))
    assert warned() == []


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_callback_may_change_a_flag_and_be_the_first_to_read(tmp_path, warned):
    data = Sharded(tmp_path, False)
    callbacks = [turret.on("train_start", lambda _: SHARD_EDITS["a setting"](data))]
    model = fit(net(), data=DataLoader(data, 8), devices=2, callbacks=callbacks)
    assert_close(model, by_hand(net(), data=[(-x, y) for x, y in BATCHES]))
    assert warned() == []


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_file_that_only_a_callback_would_open_is_refused(tmp_path):
    data = OnDisk(tmp_path / "rows", "a file and a flag")
    (tmp_path / "other").write_bytes(bytes(48))
    swap = turret.at(2, lambda _: setattr(data, "file", (tmp_path / "other").open("rb", 0)))
    with refused("change", "`data.dataset.file`"):
        fit(net(), data=DataLoader(data, 8), devices=2, callbacks=[swap])


class SlowToRead(Dataset):
    def __init__(self, path, mode, at_once):
        path.write_bytes(bytes(range(48)) * 2)
        self.path, self.mode, self.file = path, mode, path.open(mode, 0) if at_once else None

    def __len__(self):
        return 48

    def __getitem__(self, index):
        self.file.seek(index)
        time.sleep(0.002)
        return X[self.file.read(1)[0]], Y[index]


class OpeningLate(SlowToRead):
    def __getitem__(self, index):
        self.file = self.file or self.path.open(self.mode, 0)
        return super().__getitem__(index)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("first", ["the constructor", "the script", "an evaluation"])
def test_loader_processes_do_not_share_an_open_file(first, tmp_path):
    at_once = first == "the constructor"
    data = SlowToRead(tmp_path / "rows", "rb", True) if at_once else OpeningLate(tmp_path / "rows", "r+b", False)
    with trainer(net(), data=DataLoader(data, 8, num_workers=2)) as run:
        run.evaluate(data) if first == "an evaluation" else data[0]
        run.fit(epochs=1)
    assert_close(run.model, by_hand(net()))
