"""A large buffer costs nothing while it is constant, and a late write to it still follows the first tower."""

import ctypes

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import turret
from tests import oracle
from tests.helpers import assert_close, classify, counters, examples, mlp, on_1_2_3, on_every_layout, sgd, trainer
from tests.state.scripts import refused

SIZE = 300_000


def with_table():
    model = mlp()
    model.register_buffer("table", torch.zeros(SIZE))
    return model


def reading(model, x, y):
    return classify(model, x + model.table[:6], y)


class Elements(TorchDispatchMode):
    """Counts the operators that are given a tensor as large as the table, views aside."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [each for arg in args for each in (arg if isinstance(arg, list) else [arg]) if torch.is_tensor(each)]
        self.count += not func.is_view and any(tensor.numel() >= SIZE for tensor in tensors)
        return func(*args, **(kwargs or {}))


LAYOUTS = [(1, "auto"), (2, "auto"), (2, "replicated")]


@pytest.mark.parametrize(
    ("devices", "strategy", "filled_first"),
    [(2, "async", False), *((*layout, filled) for layout in LAYOUTS for filled in (False, True))],
)
def test_no_operator_touches_it_once_it_has_proved_constant(devices, strategy, filled_first):
    def tower(model, x, y):
        if filled_first and turret.context().step == 1:
            model.table.add_(1)
        return reading(model, x, y)

    counts, elements = [], Elements()
    callbacks = [turret.every(1, lambda run: counts.append(elements.count)), turret.callbacks.Evaluate(examples(70))]
    with (
        trainer(with_table(), tower, towers=4, devices=devices, strategy=strategy, callbacks=callbacks) as run,
        elements,
    ):
        run.fit(steps=20)
    assert 0 < counts[11] == counts[-1]
    assert "data" not in vars(torch.Tensor)


@pytest.mark.cuda
@pytest.mark.standin
@pytest.mark.own_workers  # those of the pool may hold the garbage of earlier tests
@pytest.mark.parametrize("devices", [1, 2])
def test_it_takes_its_own_size_on_a_gpu(devices):
    def tower(model, x, y):
        turret.log("bytes", counters().used - before * (turret.context().device.index == 0), reduce="max")
        return reading(model, x, y)

    before = counters().used
    with trainer(with_table(), tower, towers=4, devices=devices) as run:
        assert max(run.fit(steps=6)["bytes"]) < 1.5 * 4 * SIZE


def through_numpy(model, values):
    if model.table.is_cpu:
        model.table.numpy()[:6] += values.numpy()


WRITES = {
    "in place": lambda model, values: model.table[:6].add_(values),
    "through .data": lambda model, values: model.table.data[:6].add_(values),
    "through numpy": through_numpy,
    "by rebinding": lambda model, values: setattr(model, "table", model.table + values[0]),
    "by setting .data": lambda model, values: setattr(model.table, "data", model.table + values[0]),
    "by growing": lambda model, values: setattr(model, "table", torch.cat([values, model.table])),
}


@on_every_layout
@pytest.mark.parametrize("write", WRITES)
def test_a_late_write_follows_the_first_tower(devices, strategy, write):
    def tower(model, x, y):
        if x[0, 0] > 1.2:  # now and then, on any tower
            WRITES[write](model, x[0])
        return reading(model, x, y)

    model, twin, sizes = with_table(), with_table(), {"batch_size": 12, "towers": 3}
    with trainer(model, tower, data=examples(360), devices=devices, strategy=strategy, **sizes) as run:
        run.fit(steps=30)
    oracle.train(twin, tower, sgd(twin), examples(360), steps=30, **sizes)
    assert twin.table.any() or (write == "through numpy" and torch.cuda.device_count())
    assert_close(model, twin, 1e-4)


@on_1_2_3
@pytest.mark.parametrize("write", WRITES)
def test_a_late_write_by_a_callback_reaches_every_worker(devices, write):
    def change(model):
        WRITES[write](model, torch.ones(6, device=model.table.device))

    model, twin = with_table(), with_table()
    with trainer(model, reading, towers=3, devices=devices, callbacks=[turret.at(5, lambda _: change(model))]) as run:
        run.fit(steps=8)
    after = lambda step: step == 5 and change(twin.to(model.table.device))  # noqa: E731
    oracle.train(twin, reading, sgd(twin), examples(), batch_size=32, towers=3, steps=8, after=after)
    assert_close(model, twin)


@on_1_2_3
def test_a_late_write_by_a_tower_that_gathers_is_its_own(devices):
    def tower(model, x, y):
        turret.gather(x)
        if x[0, 0] > 1:
            model.table[:6] += x[0]
        turret.gather(x)
        return reading(model, x, y)

    model, twin, sizes = with_table(), with_table(), {"batch_size": 12, "towers": 3}
    with trainer(model, tower, data=examples(360), devices=devices, **sizes) as run:
        run.fit(steps=20)
    oracle.train(twin, tower, sgd(twin), examples(360), steps=20, **sizes)
    assert_close(model, twin, 1e-4)


def raw(model, value):
    ctypes.c_float.from_address(model.table.data_ptr()).value += value


def test_a_kernel_that_writes_it_unseen_from_the_start_is_found_out(warned):
    def tower(model, x, y):
        raw(model, x[0, 0].item())
        return reading(model, x, y)

    model, twin = with_table(), with_table()
    with trainer(model, tower, towers=3, devices=2) as run:
        run.fit(steps=8)
    oracle.train(twin, tower, sgd(twin), examples(), batch_size=32, towers=3, steps=8)
    assert_close(model, twin)
    assert warned() == []


@pytest.mark.parametrize("devices", [1, 2])
def test_a_late_write_that_torch_cannot_see_is_refused(devices):
    def tower(model, x, y):
        raw(model, (turret.context().step, turret.context().tower) == (6, 1))
        return reading(model, x, y)

    with (
        trainer(with_table(), tower, towers=2, devices=devices) as run,
        refused("buffer", "`table` had seemed constant"),
    ):
        run.fit(steps=8)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("alias", [lambda table: table.numpy(), lambda table: table.data])
@pytest.mark.parametrize("made_in_a_tower", [False, True])
def test_a_write_through_an_alias_that_was_kept_follows_the_first_tower(devices, alias, made_in_a_tower, warned):
    def tower(model, x, y):
        model.alias = alias(model.table) if model.alias is None else model.alias
        model.alias[0] += turret.context().step > 8
        return reading(model, x, y)

    model = with_table()
    model.alias = None if made_in_a_tower else model.table.data
    with trainer(model, tower, towers=4, devices=devices) as run:
        run.fit(steps=14)
    assert (model.table[0], warned()) == (6, [])


@pytest.mark.parametrize("devices", [1, 2])
def test_a_callback_may_write_to_the_array_that_it_was_made_from(devices, warned):
    def tower(model, x, y):
        turret.log("least", model.table.data[0] if turret.context().step > 7 else model.table[0], reduce="min")
        return reading(model, x, y)

    model, array = mlp(), torch.zeros(SIZE).numpy()
    model.register_buffer("table", torch.from_numpy(array))
    with trainer(model, tower, towers=2, devices=devices, callbacks=[turret.at(5, lambda _: array.fill(7))]) as run:
        assert run.fit(steps=9)["least"] == [0] * 5 + [7] * 4
    assert (array[0], warned()) == (7, [])


def test_wide_statistics_of_a_functional_batch_norm_follow_the_first_tower():
    def tower(model, x, y):
        wide = x.repeat(1, 1000)
        torch.nn.functional.batch_norm(wide, model.mean, model.variance, training=len(x) < 16)
        return classify(model, x, y)

    model, twin = mlp(), mlp()
    for each in model, twin:
        each.register_buffer("mean", torch.zeros(6000))
        each.register_buffer("variance", torch.ones(6000))
    trainer(model, tower, towers=2).fit(steps=8)
    oracle.train(twin, tower, sgd(twin), examples(), batch_size=32, towers=2, steps=8)
    assert_close(model, twin)


def test_one_that_was_made_in_inference_mode_can_be_read():
    model, twin = mlp(), with_table()
    with torch.inference_mode():
        model.register_buffer("table", torch.zeros(SIZE))
    trainer(model, reading, towers=2).fit(steps=4)
    oracle.train(twin, reading, sgd(twin), examples(), batch_size=32, towers=2, steps=4)
    assert_close(model, twin)
