"""All workers start collectives and trade messages in one order, so none hangs where a start blocks the host.

That shows under NCCL, and on the stand-in with STANDIN_BLOCKING=1.
"""

import pytest
import torch
from torch import nn

import turret
from tests import oracle
from tests.helpers import assert_close, classify, examples, sgd, trainer

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.timeout(120),
    pytest.mark.parametrize("strategy", ["replicated", "sharded_optimizer", "fully_sharded"]),
]
DATA = examples(33)  # in batches of 16, every third has one example, which leaves the second worker idle


def deep():
    """Its gradients fill several buckets, of which the first start during the backward pass."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 192), *(nn.Linear(192, 192) for _ in range(3)), nn.Linear(192, 3))


@pytest.mark.parametrize("towers", [2, 4])
def test_a_worker_without_an_example(strategy, towers):
    model, twin = deep(), deep()
    with trainer(model, data=DATA, batch_size=16, towers=towers, devices=2, strategy=strategy) as run:
        run.fit(steps=7)
    oracle.train(twin, classify, sgd(twin), DATA, batch_size=16, towers=towers, steps=7)
    assert_close(model, twin, 1e-4)


def test_a_worker_without_an_example_when_the_towers_begin_to_gather(strategy):
    def tower(model, x, y):
        return classify(model, x - turret.gather(x).mean() if turret.context().step == 6 else x, y)

    def fit(devices):
        with trainer(deep(), tower, data=DATA, batch_size=16, towers=2, devices=devices, strategy=strategy) as run:
            run.fit(steps=7)
        return run.model

    assert_close(fit(2), fit(1), 1e-4)


@pytest.mark.parametrize("odd", [0, 1])
@pytest.mark.parametrize(("deed", "words"), [("raises", "odd one"), ("gathers", "same calls"), ("both", "odd one")])
def test_a_tower_that_leaves_the_common_path_is_an_error(strategy, odd, deed, words):
    def tower(model, x, y):
        context = turret.context()
        if context.step == 4 and deed != "gathers" and context.tower == odd:
            raise ValueError("the odd one")
        if context.step == 4 and (deed == "both" or context.tower == odd):
            turret.gather(x)
        return classify(model, x, y)

    with trainer(deep(), tower, devices=2, strategy=strategy) as run, pytest.raises(turret.TowerError, match=words):
        run.fit(steps=7)
    assert run.step == 3
