"""The Async strategy."""

import math
import os
import time

import pytest
import torch
from torch import nn

import turret
from tests import oracle
from tests.helpers import adamw, assert_close, classify, examples, mlp, noisy_mlp, on_1_2_3, trainer
from turret.distributed.group import WorkerGroup
from turret.strategies.asynchronous.server import Server


def one_by_one(model, optimizer, data, steps, towers):
    """What no staleness means: each tower in turn, its gradient scaled by its share of the batch."""
    for step, batch in zip(range(1, steps + 1), oracle.batches(data, 32), strict=False):
        for tower, part in enumerate(zip(*(field.tensor_split(towers) for field in batch), strict=True)):
            oracle.seed_all(oracle.tower_key(0, step, "", 0, towers) + tower)
            optimizer.zero_grad()
            (classify(model, *part) * len(part[0]) / len(batch[0])).backward()
            optimizer.step()


@on_1_2_3
@pytest.mark.parametrize("shared", [True, False])
def test_without_staleness_it_is_the_sequential_loop(devices, shared, monkeypatch, tmp_path):
    model, twin = noisy_mlp(), noisy_mlp()
    optimizer, plain = adamw(model), adamw(twin)
    options = {"towers": 3, "devices": devices, "strategy": turret.Async(0), "run_dir": tmp_path}
    with trainer(model, optimizer=optimizer, **options) as run:
        run.fit(steps=2)
    model = noisy_mlp()
    with trainer(model, optimizer=adamw(model), **options) as run:
        run.evaluate(examples(3))
        if not shared:
            monkeypatch.setattr(
                WorkerGroup, "shared_memory", lambda group, size: group.exchange("") and group.exchange(False) and None
            )
        history = run.fit(steps=6)
        result = run.evaluate(examples(9))
    one_by_one(twin, plain, examples(), 6, 3)
    assert_close(model, twin, 1e-4)
    assert_close(run.optimizer, plain, 1e-4)
    assert history["staleness"] == [0] * 6
    assert result["loss"] == pytest.approx(classify(twin.eval(), *examples(9)).item(), rel=1e-3)


@pytest.mark.parametrize("stream", [False, True])
def test_staleness_is_bounded_and_every_example_is_used_once(stream):
    def tower(model, ids):
        time.sleep(0.03 if ids[0] % 5 == 0 else 0.001)
        turret.log("count", len(ids), reduce="sum")
        return model(ids).sum() / 4

    model = nn.Embedding.from_pretrained(torch.zeros(240, 1), freeze=False)
    data = iter(torch.arange(240)) if stream else torch.arange(240)
    optimizer = torch.optim.SGD(model.parameters(), lr=12)
    with trainer(model, tower, optimizer, data, batch_size=12, devices=3, strategy=turret.Async(2)) as run:
        history = run.fit(epochs=1)
    torch.testing.assert_close(model.weight.detach(), -torch.ones(240, 1))
    assert history["count"] == [12] * 20
    assert 1 <= max(history["staleness"]) <= 2


def test_callbacks_stop_it_and_their_changes_hold():
    def freeze(run):
        run.model[2].weight.data.zero_()
        run.optimizer.param_groups[0]["lr"] = 0.0

    seen = []
    callbacks = [
        turret.at(3, freeze),
        turret.at(5, lambda run: seen.append(run.exposed["logits"]), wants=["logits"]),
        turret.at(7, lambda run: run.stop()),
    ]
    with trainer(devices=2, strategy="async", callbacks=callbacks) as run:
        assert run.fit().steps("loss") == list(range(1, 8))
    torch.testing.assert_close(torch.cat(seen[0]), run.model[2].bias.detach().expand(32, 3))


@pytest.mark.parametrize("nonfinite", ["raise", "skip"])
def test_nan_is_never_applied(nonfinite):
    def tower(model, x, y):
        here = turret.context()
        return classify(model, x, y) * (math.nan if (here.step, here.tower) == (3, 1) else 1)

    with trainer(tower=tower, devices=2, strategy="async", nonfinite=nonfinite) as run:
        if nonfinite == "skip":
            assert run.fit(steps=6).steps("skipped") == [3]
        else:
            with pytest.raises(turret.NonFiniteError, match="tower 1 at step 3"):
                run.fit(steps=6)
    assert all(parameter.isfinite().all() for parameter in run.model.parameters())


def test_after_an_error_only_the_failed_tower_is_lost_and_it_is_counted():
    def tower(model, ids):
        here = turret.context()
        if (here.step, here.tower) == (4, 1) and not here.settings.get("mended"):
            raise ValueError("not yet")
        return model(ids).sum() / 4

    model = nn.Embedding.from_pretrained(torch.zeros(120, 1), freeze=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=12)
    with trainer(model, tower, optimizer, torch.arange(120), batch_size=12, devices=3, strategy="async") as run:
        with pytest.raises(turret.TowerError, match="not yet"):
            run.fit(epochs=1)
        run.settings["mended"] = True
        assert run.fit(epochs=1).steps("loss") == list(range(1, 11))
    expected = -torch.ones(120, 1)
    expected[oracle.permutation(0, 0, 120)[40:44]] = 0
    torch.testing.assert_close(model.weight.detach(), expected)
    assert run.history.steps("skipped") == [4]


def test_fp16_overflow_is_tried_again():
    model, twin = mlp(), mlp()
    scaled = {"tower": lambda *batch: 300 * classify(*batch), "optimizer": torch.optim.SGD(model.parameters(), 1 / 300)}
    with trainer(model, **scaled, precision="fp16", devices=2, strategy=turret.Async(0)) as run:
        run.fit(steps=2)
    one_by_one(twin, torch.optim.SGD(twin.parameters(), 1), examples(), 2, 2)
    assert_close(model, twin, 3e-3)


def test_gather_is_refused():
    with pytest.raises(turret.TowerError, match="cannot be used with the Async strategy"):
        trainer(turret.sync_batch_norm(noisy_mlp()), strategy="async").fit(steps=1)


def test_the_server_leaves_the_chiefs_random_numbers_alone():
    def tower(model, x, y):
        state = torch.get_rng_state()
        time.sleep(0.005)
        turret.log("disturbed", not torch.equal(state, torch.get_rng_state()), reduce="max")
        return classify(model, x, y)

    model, data = mlp(), zip(*examples(320), strict=True)  # a stream is seeded for each example
    with trainer(
        model, tower, torch.optim.RMSprop(model.parameters()), data, batch_size=16, devices=3, strategy="async"
    ) as run:
        assert run.fit(epochs=1)["disturbed"] == [0] * 20


class Optimistic(torch.optim.Optimizer):
    """It keeps each gradient until the next update, without a copy."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.1 * (2 * parameter.grad - self.state[parameter].get("last", parameter.grad))
            self.state[parameter]["last"] = parameter.grad


def test_an_optimizer_may_keep_a_gradient_that_came_from_another_worker(monkeypatch):
    def slow_chief(server, worker, receive):
        time.sleep(0.005 * (worker == 0))
        return take(server, worker, receive)

    def tower(model, x, y):
        turret.log("remote", float(os.getpid() != chief), reduce="sum")
        return classify(model, x, y)

    model, twin, chief, take = mlp(), mlp(), os.getpid(), Server.take
    monkeypatch.setattr(Server, "take", slow_chief)
    with trainer(model, tower, Optimistic(model.parameters()), towers=4, devices=3, strategy=turret.Async(0)) as run:
        history = run.fit(steps=12)
    one_by_one(twin, Optimistic(twin.parameters()), examples(), 12, 4)
    assert sum(history["remote"]) > 0
    assert_close(model, twin, 1e-4)


def test_a_huge_bound_does_not_load_the_whole_run_ahead():
    def numbers():
        for number in range(4000):
            loaded.append(number)
            yield torch.ones(6)

    def tower(model, x):
        turret.log("loaded", len(loaded), reduce="max")
        return model(x).sum() * 0

    loaded = []
    history = trainer(tower=tower, data=numbers(), batch_size=2, strategy=turret.Async(10**9)).fit(steps=200)
    assert history["loaded"][0] < 100
