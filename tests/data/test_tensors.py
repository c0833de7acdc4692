import gc
import re
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler

import turret
from tests import oracle
from tests.data.watching import Ids, batches_of, flat, parts_of, watched
from tests.helpers import assert_close, classify, examples, mlp, on_1_2_3, sgd, trainer
from turret.data.cutting import evenly
from turret.data.fields import Fields
from turret.data.order import permutation

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Box:
    corner: torch.Tensor
    unit: str


@given(st.integers(0, 200), st.integers(1, 20))
def test_towers_are_cut_as_tensor_split_cuts(size, towers):
    expected = [part.tolist() for part in torch.arange(size).tensor_split(towers)]
    assert [list(each.rows) for each in evenly(size, towers)] == expected


@given(st.integers(0, 2**64), st.integers(0, 10**6), st.integers(20, 200))
def test_an_order_is_a_permutation_that_depends_on_seed_and_epoch_alone(seed, epoch, length):
    order = permutation(seed, epoch, length).tolist()
    torch.rand(3)
    assert sorted(order) == list(range(length))
    assert order == permutation(seed, epoch, length).tolist()
    assert order not in (permutation(seed + 1, epoch, length).tolist(), permutation(seed, epoch + 1, length).tolist())


@given(st.integers(1, 12), st.integers(1, 5))
def test_the_slices_of_a_batch_make_up_the_batch(size, towers):
    batch = {"x": torch.randn(size, 2), "names": [f"n{i}" for i in range(size)], "inner": (np.arange(size), 0.5)}
    cuts = [Fields(batch, "batch").cut(rows.start, rows.stop) for _, rows in evenly(size, towers)]
    assert torch.equal(torch.cat([cut["x"] for cut in cuts]), batch["x"])
    assert flat(cut["names"] for cut in cuts) == batch["names"]
    assert flat(cut["inner"][0].tolist() for cut in cuts) == list(range(size))
    assert {cut["inner"][1] for cut in cuts} == {0.5}


def test_two_epochs_are_different_permutations_on_any_devices_and_towers():
    batches = batches_of(torch.arange(103), epochs=2, batch_size=25)
    first, second = flat(batches[:5]), flat(batches[5:])
    assert [len(batch) for batch in batches] == [25, 25, 25, 25, 3] * 2
    assert sorted(first) == sorted(second) == list(range(103))
    assert first != second and first != sorted(first)
    assert batches_of(torch.arange(103), epochs=2, batch_size=25, devices=3, towers=4) == batches
    assert batches_of(torch.arange(103), epochs=2, batch_size=25, seed=1) != batches


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        lambda ids: ids.astype(">i4"),
        lambda ids: ids[::-1].copy()[::-1],
        np.ndarray.tolist,
        lambda _: Ids(23),
    ],
    ids=["array", "big-endian", "negative strides", "list", "dataset"],
)
def test_every_container_of_examples_gives_the_batches_that_a_tensor_does(convert):
    expected = batches_of(torch.arange(23), batch_size=10)
    assert batches_of(convert(np.arange(23)), batch_size=10, devices=2) == expected


def test_nested_fields_stay_aligned():
    ids = torch.arange(11)
    data = {
        "id": ids,
        "pair": Pair(ids.numpy() * 2, {"deep": ids * 3}),
        "box": Box(ids * 4, "cm"),
        "name": [f"n{i}" for i in range(11)],
        "text": np.array([f"t{i}" for i in range(11)]),
        "ragged": [torch.ones(i) for i in range(11)],
        "tuple": tuple(range(11)),
        "range": range(11),
        "rate": torch.tensor(0.5),
    }
    parts = flat(parts_of(data, batch_size=4, devices=2, towers=3))
    assert sorted(flat(part["id"].tolist() for part in parts)) == list(range(11))
    for part in parts:
        own = part["id"].tolist()
        found = [part["pair"].left // 2, part["pair"].right["deep"] // 3, part["box"].corner // 4]
        assert [field.tolist() for field in found] == [own] * 3
        assert part["tuple"] == part["range"] == [len(row) for row in part["ragged"]] == own
        assert (part["name"], part["text"]) == ([f"n{i}" for i in own], [f"t{i}" for i in own])
        assert (part["box"].unit, part["rate"].item()) == ("cm", 0.5)


@on_1_2_3
def test_a_tower_that_writes_its_input_leaves_the_data_alone(devices):
    def tower(model, x):
        turret.expose("batch", x)
        x.add_(100)
        return model.weight.sum()

    for data, size in ((torch.arange(6), 6), ([torch.arange(6)], None)):
        batches = batches_of(data, epochs=2, batch_size=size, devices=devices, tower=tower)
        assert [sorted(batch) for batch in batches] == [list(range(6))] * 2


def mapped_file(address):
    """The name of the file that this process maps at `address`."""
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
            if start <= address < end:
                return " ".join(line.split()[5:])
    return None


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_workers_open_a_memory_map_themselves(tmp_path, mode):
    np.save(tmp_path / "rows.npy", np.arange(400).repeat(1000).reshape(400, 1000))
    rows = np.load(tmp_path / "rows.npy", mmap_mode=mode)[100:]

    def tower(model, x):
        turret.log("mapped", float(mapped_file(rows.ctypes.data) == str(tmp_path / "rows.npy")), reduce="sum")
        turret.expose("batch", x[:, -1])
        return model.weight.sum()

    with watched(rows, tower=tower, batch_size=100, devices=2) as run:
        assert run.fit(epochs=1)["mapped"] == [2, 2, 2]
    assert sorted(torch.cat(flat(run.seen)).tolist()) == list(range(100, 400))


needs_moving = pytest.mark.skipif(
    not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="this torch cannot move a tensor's memory"
)


@needs_moving
def test_a_tensor_that_has_moved_to_shared_memory_is_still_the_callers_own(tmp_path):
    data = torch.ones(8, 100_000)
    view = data[:, 0]

    def tower(model, x):
        turret.expose("batch", x[:, 0])
        return model.weight.sum()

    with watched(data, tower=tower, batch_size=8, devices=2) as run:
        run.fit(epochs=1)
        assert "turret" in mapped_file(data.data_ptr())
        data.add_(1)
        run.fit(epochs=2)
        data.add_(1)
        run.fit(epochs=3)
    assert [torch.cat(parts).tolist() for parts in run.seen] == [[1] * 8, [2] * 8, [3] * 8]
    del run
    gc.collect()
    torch.save(data, tmp_path / "data.pt")
    assert torch.load(tmp_path / "data.pt").eq(3).all() and view.eq(3).all()


@pytest.mark.slow
@needs_moving
def test_a_gigabyte_on_four_workers_is_in_memory_about_once():
    def memory():
        return sum(each.memory_full_info().pss for each in (psutil.Process(), *psutil.Process().children()))

    def tower(model, x):
        turret.expose("batch", data[:, ::1024].sum().reshape(1))  # touches every page
        return model.weight.sum()

    batches_of(torch.arange(4), batch_size=4, devices=4)  # starts the workers
    before = memory()
    data = torch.ones(1024, 2**18)
    during = []
    look = turret.every(1, lambda _: during.append(memory()), readonly=True)
    assert batches_of(data, 1, batch_size=4, devices=4, tower=tower, callbacks=[look]) == [[2**18] * 4]
    batches_of(torch.arange(4), batch_size=4, devices=4)  # makes them let go of it
    assert 0.8 < (during[0] - before) / 2**30 < 1.3


@pytest.mark.parametrize(
    ("data", "batch_size", "message"),
    [
        (torch.zeros(0, 3), 4, "is empty"),
        ([], 4, "is empty"),
        ([], None, "is empty"),
        (Ids(0), 4, "is empty"),
        ((torch.zeros(5), torch.zeros(4)), 4, "data[0] has 5 examples, but data[1] has 4"),
        ({"x": torch.zeros(5), "name": ["a", "b"]}, 4, "data['name'] has 2"),
        ((torch.zeros(5), range(4)), 4, "data[1] has 4"),
        (torch.zeros(5), None, "Pass `batch_size`"),
        (torch.zeros(5), 0, "`batch_size` must be a whole number"),
        (None, 4, "is a NoneType"),
        ("train.csv", 4, "is a str"),
        (DataLoader(Ids(8), 4), 2, "has its own (4)"),
        (DataLoader(Ids(3), 4, drop_last=True), None, "no batch of its 3 examples"),
        (DataLoader(Ids(8), 4, sampler=DistributedSampler(Ids(8), 2, 0)), None, "split twice"),
        (turret.PerTower(lambda tower, towers: []), 4, "Leave out `batch_size`"),
    ],
)
def test_bad_data_is_refused_by_the_constructor(data, batch_size, message):
    with pytest.raises(turret.TurretError, match=re.escape(message)):
        turret.Trainer(
            model := torch.nn.Linear(1, 1),
            lambda m, x: x,
            torch.optim.SGD(model.parameters()),
            data,
            batch_size=batch_size,
        )


def test_a_pandas_column_is_refused_rather_than_repeated_on_every_tower():
    table = pytest.importorskip("pandas").DataFrame({"label": range(5)})
    with pytest.raises(turret.TurretError, match=r"data\[1\] is a Series"):
        watched((torch.zeros(5), table["label"]), batch_size=2)
    with pytest.raises(turret.TurretError, match="to_numpy"):
        watched(table, batch_size=2)


@pytest.mark.parametrize("devices", [1, 2])
def test_images_keep_their_channels_last(devices):
    def tower(model, images, y):
        assert images.is_contiguous(memory_format=torch.channels_last)
        return classify(model, images[:, :, 1, 1], y)

    (x, y), model, twin = examples(), mlp(), mlp()
    images = x[:, :, None, None].expand(-1, -1, 2, 2).contiguous(memory_format=torch.channels_last)
    with trainer(model, tower, data=(images, y), batch_size=32, towers=2, devices=devices) as run:
        run.fit(3)
    oracle.train(twin, classify, sgd(twin), (x, y), batch_size=32, towers=2, steps=3)
    assert_close(model, twin)
