"""With exact=True, every layout gives the bits of one worker."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import turret
from tests import oracle
from tests.helpers import LAYOUTS, adamw, assert_close, assert_identical, classify, examples, noisy_mlp, sgd, trainer


def large():
    """Sizes that no vector width divides, and a head that only some towers reach."""
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(6, 301), nn.BatchNorm1d(301), nn.Dropout(0.2), nn.Linear(301, 1013), nn.ReLU())
    return nn.ModuleDict({"body": body, "head": nn.Linear(1013, 3), "extra": nn.Linear(1013, 3)})


def branching(model, x, y):
    hidden = model["body"](x)
    logits = model["head"](hidden) + (model["extra"](hidden) if y[0] == 0 else 0)
    turret.log("size", logits.abs().mean())
    return turret.Loss(F.cross_entropy(logits, y), weight=1 + y.sum())


def sparse_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(3, 6, sparse=True), nn.Linear(6, 3))


def gathering(model, x, y):
    return (model(x) @ turret.gather(model(x)).T).logsumexp(1).mean()


CASES = {
    "adamw": (large, branching, adamw, {}),
    "clipped sgd": (large, branching, sgd, {"grad_transforms": [turret.clip_norm(0.5)]}),
    "rmsprop": (large, branching, lambda m: torch.optim.RMSprop(m.parameters(), 1e-4), {}),
    "sparse": (sparse_model, lambda m, x, y: F.mse_loss(m(y), x[:, :3]), sgd, {}),
    "gather": (lambda: turret.sync_batch_norm(noisy_mlp()), gathering, adamw, {}),
    "gather in bf16": (noisy_mlp, lambda *b: gathering(*b) + classify(*b), adamw, {"precision": "bf16"}),
    "bf16": (noisy_mlp, classify, adamw, {"precision": "bf16"}),
    "fp16": (noisy_mlp, classify, adamw, {"precision": "fp16"}),
}


def outcome(case, towers, devices, strategy):
    build, tower, optimize, options = CASES[case]
    model = build()
    layout = {"towers": towers, "devices": devices, "strategy": strategy, **options}
    with trainer(model, tower, optimize(model), examples(94), batch_size=40, exact=True, **layout) as run:
        history = dict(run.fit(steps=4))
        return model, run.optimizer, history, run.evaluate(examples(40))


def assert_same(actual, expected):
    assert_identical(actual[0], expected[0])
    assert_identical(actual[1], expected[1])
    assert actual[2:] == expected[2:]


@pytest.mark.parametrize("case", CASES)
def test_every_layout_gives_the_same_bits(case):
    alone = outcome(case, 7, 1, "auto")
    for layout in LAYOUTS[1:]:
        assert_same(outcome(case, 7, *layout), alone)


@settings(max_examples=12)
@given(towers=st.integers(1, 7), layout=st.sampled_from(LAYOUTS[1:]))
def test_any_number_of_towers_gives_the_same_bits(towers, layout):
    assert_same(outcome("adamw", towers, *layout), outcome("adamw", towers, 1, "auto"))


def test_the_callers_thread_count_does_not_change_the_bits():
    alone = outcome("adamw", 2, 1, "auto")
    torch.set_num_threads(2)
    assert_same(outcome("adamw", 2, 1, "auto"), alone)
    assert (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()) == (2, False)


def test_exact_is_the_same_update():
    model, twin = noisy_mlp(), noisy_mlp()
    with trainer(model, data=examples(110), batch_size=32, towers=5, devices=2, exact=True) as run:
        run.fit(steps=6)
    oracle.train(twin, classify, sgd(twin), examples(110), batch_size=32, towers=5, steps=6)
    assert_close(model, twin)


def test_an_operation_without_a_deterministic_kernel_is_named():
    def tower(model, x, y):
        torch.zeros(4).put_(torch.tensor([0, 0]), torch.ones(2))
        return classify(model, x, y)

    with pytest.raises(turret.TowerError, match=r"(?s)exact=True.*put_"):
        trainer(tower=tower, exact=True).fit(steps=1)
