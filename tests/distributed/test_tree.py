"""Many workers merge their reports on the way, and come to the bits of one."""

import marshal
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import turret
from benchmarks import control_bytes
from tests.distributed import jobs
from tests.helpers import classify, slow
from turret.distributed.transport import tree
from turret.step.metrics import TowerMetrics, add_totals, metrics_of, totals_of


@given(st.integers(1, 600))
def test_the_tree_holds_each_worker_once_in_order_and_is_shallow(size):
    def below(worker, depth):
        children = tree.branch_of(worker, size).children
        assert len(children) <= tree.FAN_OUT and depth <= math.log(size, tree.FAN_OUT) + 1
        assert all(tree.branch_of(child, size).parent == worker for child in children)
        return [worker, *(each for child in children for each in below(child, depth + 1))]

    assert below(0, 0) == list(range(size))


def test_a_message_that_is_too_long_is_left_to_the_flat_exchange():
    assert tree.gathered(lambda own, merge: merge([own, own]), marshal.dumps("a"), None) == ["a", "a"]
    assert tree.gathered(lambda own, merge: merge([own, own]), bytes(tree.CAPACITY), None) is None


NUMBERS = st.floats(-1e30, 1e30) | st.sampled_from([math.inf, math.nan])


@given(st.lists(st.tuples(st.floats(0, 1e6), NUMBERS), min_size=1, max_size=20), st.data())
def test_totals_do_not_depend_on_how_towers_are_grouped(towers, data):
    def added(rows):
        cut = data.draw(st.integers(0, len(rows) - 1))
        return add_totals([added(rows[:cut]), added(rows[cut:])]) if cut else totals_of(rows)

    logs = lambda w, value: [(kind, kind, value, w) for kind in ("mean", "sum", "min", "max")]  # noqa: E731
    rows = [TowerMetrics(at, w, value, 0.0, 0, logs(w, value)) for at, (w, value) in enumerate(towers)]
    assert repr(metrics_of(added(rows))) == repr(metrics_of(totals_of(rows)))


@pytest.mark.parametrize(("one_host", "sizes"), [(False, (3, 10)), slow(True, (3, 10)), slow(False, (4, 16))])
@pytest.mark.timeout(300)
def test_what_a_worker_reads_does_not_grow_with_their_number(one_host, sizes):
    few, many = (control_bytes.measure(size, one_host) for size in sizes)
    assert min(many[1:]).bytes < 1.1 * min(few[1:]).bytes  # a worker without children
    assert max(many).bytes < (tree.FAN_OUT + 1) * min(few[1:]).bytes
    assert max(many).rounds == max(few).rounds


def odd(model, x, y):
    """With weights that are no whole numbers, a tower that weighs nothing, and a step that is skipped."""
    context = turret.context()
    turret.log("most", x.max(), reduce="max")
    turret.log(f"tower {context.tower % 2}", x.sum(), reduce="sum")
    loss = classify(model, x, y) * (math.nan if (context.step, context.tower) == (5, 5) else 1)
    return turret.Loss(loss, x.abs().sum() * (context.tower != 2) if context.step % 2 else 0.1 * (1 + context.tower))


@pytest.mark.parametrize(
    ("devices", "strategy"),
    [(3, "auto"), slow(7, "auto"), slow(7, "fully_sharded"), pytest.param(3, "auto", marks=pytest.mark.cuda)],
)
@pytest.mark.timeout(400)
def test_many_workers_have_the_bits_of_one(devices, strategy):
    def fit(**options):
        with jobs.exact(odd, towers=7, batch_size=35, nonfinite="skip", **options) as run:
            return {"history": dict(run.fit(8))} | jobs.outcome(run)

    many = fit(devices=devices, strategy=strategy)
    assert many["history"]["skipped"] == [1]
    torch.testing.assert_close(many, fit(devices=1), rtol=0, atol=0, equal_nan=True)
