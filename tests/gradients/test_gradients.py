"""Averaging, summation order and transforms."""

import operator

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import turret
from tests.helpers import trainer
from turret.gradients.summation import Tree, tree_sum
from turret.strategies.plan import even_share


@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from(["dense", "sparse", None])), min_size=1, max_size=6))
def test_average_is_the_weighted_mean(towers):
    towers = [(1, "sparse"), *towers]
    dense = [torch.randn(5, 2) * torch.randint(2, (5, 1)) * (kind is not None) for _, kind in towers]
    weights = torch.tensor([float(weight) for weight, _ in towers])
    forms = {"dense": lambda g: {"w": g}, "sparse": lambda g: {"w": g.to_sparse(1)}, None: lambda g: {"w": None}}
    given_ = [forms[kind](g if weight else g * torch.nan) for g, (weight, kind) in zip(dense, towers, strict=True)]
    result = turret.average_gradients(given_, weights)["w"]
    torch.testing.assert_close(
        result.to_dense(), torch.einsum("t,tij->ij", weights, torch.stack(dense)) / weights.sum()
    )
    assert result.is_sparse == all(kind != "dense" for weight, kind in towers if weight)


@pytest.mark.parametrize("weights", [[0, 0], [1], [1, -1], [1, float("nan")]])
def test_impossible_weights_are_refused(weights):
    with pytest.raises(turret.TurretError, match="`weights`"):
        turret.average_gradients([{"w": torch.ones(1)}] * 2, weights)


def pairwise(items):
    while len(items) > 1:
        items = [tuple(items[at : at + 2]) if at + 1 < len(items) else items[at] for at in range(0, len(items), 2)]
    return items[0]


@given(towers=st.integers(1, 40), workers=st.integers(1, 9))
def test_the_order_of_additions_does_not_depend_on_the_workers(towers, workers):
    trees = [Tree(lambda left, right: (left, right)) for _ in range(workers)]
    for worker, tree in enumerate(trees):
        for tower in even_share(worker, workers, towers):
            tree.push((tower, 1), tower)
    spans, values = (sum(map(operator.attrgetter(name), trees), []) for name in ("spans", "values"))  # noqa: RUF017
    assert tree_sum(spans, values, lambda left, right: (left, right)) == pairwise(list(range(towers)))


@pytest.mark.parametrize("limit", [0.5, 100])
def test_clip_norm_is_torchs_and_takes_sparse_gradients(limit):
    repeated = torch.sparse_coo_tensor([[1, 1, 3]], torch.randn(3, 2), (4, 2), check_invariants=True)
    gradients = {"a": torch.randn(7), "b": repeated}
    parameters = [torch.zeros(g.shape, requires_grad=True) for g in gradients.values()]
    for parameter, gradient in zip(parameters, gradients.values(), strict=True):
        parameter.grad = gradient.to_dense().clone()
    torch.nn.utils.clip_grad_norm_(parameters, limit)
    turret.clip_norm(limit)(gradients)
    torch.testing.assert_close([g.to_dense() for g in gradients.values()], [p.grad for p in parameters])


def test_clip_value_clips_a_sparse_gradients_summed_rows():
    gradients = {"w": torch.sparse_coo_tensor([[0, 0]], [0.8, 0.8], (2,), check_invariants=True)}
    turret.clip_value(1)(gradients)
    assert gradients["w"].to_dense().tolist() == [1, 0]


def test_scale_gradients_matches_globs():
    gradients = {name: torch.ones(()) for name in ("head.weight", "head.bias", "body.bias", "body.weight")}
    turret.scale_gradients({"head.*": 10, "*.bias": 2})(gradients)
    assert [gradient.item() for gradient in gradients.values()] == [10, 20, 2, 1]


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("argument", ["grad_transforms", "tower_grad_transforms"])
@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda g: list(g.values()), "returned a list"),
        (lambda g: {"other": g["0.bias"]}, "'other'"),
        (lambda g: {"0.bias": g["2.bias"]}, r"\(3,\) as the shape for `0.bias`"),
        (lambda g: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_faulty_transform_is_named(devices, argument, transform, message):
    with trainer(devices=devices, **{argument: [transform]}) as run, pytest.raises(turret.TurretError, match=message):
        run.fit(steps=1)


@pytest.mark.parametrize(
    ("options", "rates"),
    [({}, [1, 0.5, 0.25, 0.125]), ({"staircase": True}, [1, 1, 0.25, 0.25]), ({"floor": 0.3}, [1, 0.5, 0.3, 0.3])],
)
def test_exponential_decay(options, rates):
    model = torch.nn.Linear(6, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scheduler = turret.exponential_decay(optimizer, 0.25, 2, **options)
    assert trainer(model, optimizer=optimizer, scheduler=scheduler).fit(steps=4)["lr"] == rates
