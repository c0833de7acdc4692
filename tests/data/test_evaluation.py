import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import turret
from tests.data.watching import Draws, watched
from tests.helpers import assert_identical, classify, examples, noisy_mlp, trainer

KINDS = {
    "tensors": lambda x, y: ((x, y), None),
    "dict of arrays": lambda x, y: ({"x": x.numpy(), "y": y.numpy()}, 7),
    "dataset": lambda x, y: (TensorDataset(x, y), None),
    "list of examples": lambda x, y: (list(zip(x, y, strict=True)), None),
    "list of batches": lambda x, y: (list(DataLoader(TensorDataset(x, y), 10)), None),
    "training loader": lambda x, y: (DataLoader(TensorDataset(x, y), 10, shuffle=True, drop_last=True), None),
    "subset": lambda x, y: (DataLoader(TensorDataset(x, y), 10, sampler=SubsetRandomSampler(range(len(x)))), None),
    "stream of examples": lambda x, y: (zip(x, y, strict=True), 10),
    "stream of batches": lambda x, y: (zip(x.split(9), y.split(9), strict=True), None),
    "per tower": lambda x, y: (
        turret.PerTower(lambda t, n: list(zip(x.split(5), y.split(5), strict=True))[t::n]),
        None,
    ),
}


def counting(model, x, y):
    loss = classify(model, x, y)
    turret.log("count", len(x), reduce="sum")
    turret.log("largest", x.max(), reduce="max")
    return loss


@pytest.mark.parametrize("devices", [4, *(pytest.param(count, marks=pytest.mark.cuda) for count in (1, 2))])
@pytest.mark.parametrize("count", [101, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_workers_count_each_example_once_and_predict_in_order(kind, count, devices):
    x, y = examples(count)
    with trainer(noisy_mlp(), counting, devices=devices) as run:
        metrics = run.evaluate(*KINDS[kind](x, y))
        data, size = KINDS[kind](x, y)
        predicted = run.predict(data, ["logits"], size)
    logits = noisy_mlp().eval()(x).detach()
    expected = {
        "loss": F.cross_entropy(logits, y),
        "accuracy": (logits.argmax(1) == y).float().mean(),
        "largest": x.max(),
    }
    assert metrics == pytest.approx({"count": count} | {name: value.item() for name, value in expected.items()})
    torch.testing.assert_close(predicted, {"logits": logits})


@pytest.mark.parametrize("kind", ["list of examples", "list of batches"])
@pytest.mark.parametrize("loading", [{"batch_size": 8}, {"batch_sampler": [[0, 1], [2]]}])
def test_a_list_is_recognised_beside_a_training_loader(kind, loading):
    x, y = examples(21)
    run = trainer(tower=counting, data=DataLoader(TensorDataset(x, y), **loading))
    assert run.evaluate(*KINDS[kind](x, y))["count"] == 21


def test_evaluation_weighs_by_the_towers_own_weights():
    def tower(model, x, y):
        return turret.Loss(F.cross_entropy(model(x), y), weight=turret.count_tokens(y))

    x, y = examples(40)
    y[3:25] = -100
    with trainer(tower=tower, devices=3) as run:
        assert run.evaluate((x, y))["loss"] == pytest.approx(F.cross_entropy(run.model(x), y).item())


def test_evaluation_draws_the_same_each_time_and_on_any_devices():
    def tower(model, row):
        turret.expose("drawn", torch.cat([row[:, 1:], torch.rand(len(row), 1)], 1))
        return model.weight.sum()

    found = []
    for devices in (1, 3):
        with watched(Draws(11), tower=tower, batch_size=4, devices=devices, towers=3) as run:
            found += [run.predict(Draws(11), "drawn")["drawn"].flatten().tolist() for _ in range(2)]
    assert all(each == found[0] for each in found) and len(set(found[0])) == 44


def test_evaluating_between_steps_changes_nothing():
    runs = []
    for callbacks in (
        [],
        [turret.every(1, lambda run: (run.evaluate(examples(9)), run.predict(examples(9), "logits")))],
    ):
        with trainer(noisy_mlp(), devices=2, callbacks=callbacks) as run:
            run.fit(6)
        runs.append(run)
    assert_identical(runs[1].model, runs[0].model)
    assert all(module.training for module in runs[1].model.modules())


def test_predict_needs_no_labels_and_joins_lists_arrays_and_trees():
    def tower(model, x, y):
        turret.expose("tree", {"rows": [row[:n] for row, n in zip(x, x[:, 0].long(), strict=True)], "array": x.numpy()})
        turret.expose("late", y + 1)

    x = torch.arange(7.0).remainder(4)[:, None].repeat(1, 6)
    with trainer(tower=tower, devices=2) as run:
        tree = run.predict(x, "tree", batch_size=3)["tree"]
        with pytest.raises(turret.TowerError, match="uses its input `y`"):
            run.predict(x, "late")
        with pytest.raises(turret.TowerError, match=r"`other`.*`tree`, `late`"):
            run.predict((x, x), "other")
    assert [len(row) for row in tree["rows"]] == [0, 1, 2, 3, 0, 1, 2]
    assert tree["array"].tolist() == x.tolist()


def test_the_workers_go_on_after_an_evaluation_has_failed():
    def tower(model, x, y):
        turret.expose("square", x @ x.T)
        return classify(model, x, y)

    with trainer(tower=tower, devices=2) as run:
        with pytest.raises(turret.TurretError, match="Cannot join the towers' `square`"):
            run.predict(examples(5), "square")
        with pytest.raises(turret.TurretError, match="is empty"):
            run.evaluate(iter(()))
        with pytest.raises(turret.TowerError, match=r"Tower 1 .* in evaluation"):
            run.evaluate((torch.ones(2, 6), torch.tensor([0, 7])))
        assert len(run.fit(2)["loss"]) == 2


@pytest.mark.parametrize("state", [lambda x: x.T, lambda x: {"hidden": torch.stack([x, x, x])}, lambda x: [x, x, x]])
def test_predict_refuses_examples_along_a_later_dimension(state):
    run = trainer(tower=lambda model, x: turret.expose("state", state(x)), towers=2)
    with pytest.raises(turret.TurretError, match="lie along dimension 1"):
        run.predict(examples(64)[0], "state")


@pytest.mark.parametrize("kind", ["list of examples", "list of batches", "stream of examples", "stream of batches"])
@pytest.mark.parametrize("training", ["tensors", "stream of examples", "stream of batches", "collated lists"])
def test_examples_and_batches_are_told_apart_by_a_training_batch(kind, training):
    x, y = examples(21)
    if training == "collated lists":
        rows = list(zip(x.tolist(), y.tolist(), strict=True))
        data, size = DataLoader(rows, 8, collate_fn=lambda rows: [*map(torch.tensor, zip(*rows, strict=True))]), None
    else:
        data, size = KINDS[training](x, y)
    run = trainer(tower=counting, data=data, batch_size=8 if training == "tensors" else size, towers=2)
    if "stream" in training:
        run.fit(1)
    metrics = run.evaluate(KINDS[kind](x, y)[0])
    assert (metrics["count"], metrics["loss"]) == (21, pytest.approx(F.cross_entropy(run.model(x), y).item()))
