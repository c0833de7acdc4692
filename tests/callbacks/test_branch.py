"""Going on from another run's checkpoint, with other settings."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR
from torch.utils.data import DataLoader, TensorDataset

import turret
from tests import oracle
from tests.helpers import assert_close, assert_identical, classify, examples, mlp, noisy_mlp, on_every_layout, trainer
from turret.callbacks import EMA, Branch, Checkpoint, EarlyStopping, Evaluate
from turret.data.order import permutation


def fit(steps, *callbacks, lr=0.01, length=10, build=noisy_mlp, **options):
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    scheduler = CosineAnnealingLR(optimizer, length) if length else None
    saving = [Checkpoint(every=1, keep=None)] if "run_dir" in options else []
    options = {"towers": 3, "exact": True, "callbacks": [*callbacks, *saving], **options}
    with trainer(model, optimizer=optimizer, scheduler=scheduler, **options) as run:
        run.fit(steps)
    return run


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@on_every_layout
def test_with_no_change_it_is_the_old_run_which_is_not_touched(devices, strategy, tmp_path, warned):
    thaw = turret.at(1, lambda run: run.model[0].requires_grad_(False))
    old = fit(7, thaw, first := EMA(0.9), run_dir=tmp_path / "old")
    before, layout = contents(tmp_path / "old"), {"devices": devices, "strategy": strategy, "run_dir": tmp_path / "new"}
    fit(5, EMA(0.9), Branch(tmp_path / "old", 3), **layout)
    new = fit(7, second := EMA(0.9), Branch(tmp_path / "gone", 1), **layout)
    assert_identical(new.model, old.model)
    assert_identical(new.optimizer, old.optimizer)
    assert_identical(second, first)
    assert dict(new.history) == dict(old.history)
    assert (tmp_path / "new/metrics.jsonl").read_text() == (tmp_path / "old/metrics.jsonl").read_text()
    assert contents(tmp_path / "old") == before and warned() == []


@on_every_layout
def test_the_scripts_towers_batch_rate_and_schedule_win(devices, strategy, tmp_path):
    fit(4, build=mlp, run_dir=tmp_path)
    changes = {"lr": 0.003, "length": 20, "towers": 5, "batch_size": 15, "devices": devices, "strategy": strategy}
    run = fit(6, Branch(tmp_path, 2), build=mlp, **changes)

    model, data = mlp(), examples()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = CosineAnnealingLR(optimizer, 10)
    oracle.train(model, classify, optimizer, data, batch_size=32, towers=3, steps=2, scheduler=scheduler)
    rows = [*permutation(0, 0, 103)[64:].split(15), permutation(0, 1, 103)[:15]]
    for step, each in enumerate(rows, 3):
        optimizer.param_groups[0]["lr"] = 0.003 * (1 + torch.tensor(torch.pi * (step - 1) / 20).cos().item()) / 2
        oracle.update(model, classify, optimizer, [field[each] for field in data], towers=5, step=step)
    assert_close(run.model, model)
    assert (run.epoch, run.examples, len(run.history["loss"])) == (1, 103 + 15, 6)


@pytest.mark.parametrize("fused", [None, False])
def test_it_can_turn_amsgrad_on(fused, tmp_path):
    fit(2, build=mlp, length=0, run_dir=tmp_path)
    optimizer = torch.optim.AdamW((model := mlp()).parameters(), lr=0.01, amsgrad=True, fused=fused)
    trainer(model, optimizer=optimizer, towers=3, callbacks=[Branch(tmp_path)]).fit(3)

    plain, data = torch.optim.AdamW((twin := mlp()).parameters(), lr=0.01), examples()
    oracle.train(twin, classify, plain, data, batch_size=32, towers=3, steps=2)
    plain.param_groups[0]["amsgrad"] = True
    for state in plain.state.values():
        state["max_exp_avg_sq"] = torch.zeros_like(state["exp_avg_sq"])
    oracle.update(twin, classify, plain, [field[permutation(0, 0, 103)[64:96]] for field in data], towers=3, step=3)
    assert_close(model, twin)


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.arange(30))


KINDS = {
    "tensors": lambda size: {"data": torch.arange(30), "batch_size": size},
    "dataset": lambda size: {"data": TensorDataset(torch.arange(30)), "batch_size": size},
    "loader": lambda size: {"data": DataLoader(TensorDataset(torch.arange(30)), size, shuffle=True)},
    "stream": lambda size: {"data": Numbers(), "batch_size": size},
}


def seen_in(folder, *callbacks, limit, **options):
    def tower(model, numbers):
        extend(numbers.tolist())
        return model[0].bias.sum()

    seen = []
    extend = seen.extend  # which no checkpoint looks into
    trainer(tower=tower, run_dir=folder, callbacks=list(callbacks), self_check=False, **options).fit(**limit)
    return seen


@pytest.mark.parametrize("kind", KINDS)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 9))
def test_each_example_of_the_pass_comes_once_through_two_branches_and_a_resume(kind, tmp_path_factory, a, b, c):
    folder, data = tmp_path_factory.mktemp("runs"), KINDS[kind]
    seen = seen_in(folder / "a", limit={"steps": 1}, **data(a))
    seen += seen_in(folder / "b", Branch(folder / "a"), limit={"steps": 2}, **data(b))
    seen += seen_in(folder / "c", Branch(folder / "b"), limit={"steps": 3}, **data(c))
    seen += seen_in(folder / "c", limit={"epochs": 2}, **data(c))
    assert seen == seen_in(None, limit={"epochs": 2}, **data(5))


def test_other_data_starts_at_its_beginning_and_a_dropped_rest_ends_the_pass(tmp_path):
    seen_in(tmp_path, limit={"steps": 3}, **KINDS["loader"](9))
    other = DataLoader(TensorDataset(torch.arange(7)), 4)
    assert seen_in(None, Branch(tmp_path), limit={"epochs": 1}, data=other) == list(range(7))
    dropping = DataLoader(TensorDataset(torch.arange(30)), 8, drop_last=True)
    assert seen_in(None, Branch(tmp_path), limit={"epochs": 2}, data=dropping) == list(range(24))


def test_callbacks_start_afresh_and_towers_default_to_the_checkpoints(tmp_path):
    def stopping():
        return Evaluate(examples(8), 1), EarlyStopping(patience=2, min_delta=9)

    assert fit(9, *stopping(), run_dir=tmp_path / "old").step == 3
    run = fit(9, *stopping(), Branch(tmp_path / "old"), towers=None, run_dir=tmp_path / "new")
    assert (run.step, run.towers) == (6, 3)
    assert json.loads((tmp_path / "new/run.json").read_text())["branch of"] == str(tmp_path / "old")


def test_the_groups_are_the_scripts_but_for_one_that_a_callback_added(tmp_path):
    def add(run):
        run.optimizer.add_param_group({"params": [run.model[2].bias], "lr": 0.5})

    model = mlp()
    optimizer = torch.optim.Adam(model[0].parameters())
    trainer(model, optimizer=optimizer, run_dir=tmp_path, callbacks=[turret.at(1, add)]).fit(3)
    model = mlp()
    groups = [{"params": [model[0].bias], "betas": (0.5, 0.6)}, {"params": [model[0].weight, model[2].weight]}]
    trainer(model, optimizer=(optimizer := torch.optim.Adam(groups, 0.2)), callbacks=[Branch(tmp_path)]).fit(4)
    assert [(group["lr"], group["betas"][0]) for group in optimizer.param_groups] == [
        (0.2, 0.5),
        (0.2, 0.9),
        (0.5, 0.9),
    ]
    assert [int(optimizer.state[parameter]["step"]) for parameter in model.parameters()] == [4, 4, 1, 3]


def test_mistakes_name_their_repair(tmp_path):
    fit(3, run_dir=tmp_path)
    for message, attempt in {
        "one of: 1, 2, 3": lambda: fit(4, Branch(tmp_path, 7)),
        "one of: 2": lambda: fit(4, Branch(tmp_path / "checkpoints/step-000000002", 3)),
        "no checkpoint in": lambda: fit(4, Branch(tmp_path / "typo")),
        "another `run_dir`": lambda: fit(4, Branch(tmp_path, 1), run_dir=tmp_path),
        "one Branch": lambda: fit(4, Branch(tmp_path), Branch(tmp_path)),
        "'AdamW'.*'SGD'.*callbacks.Restore": lambda: trainer(noisy_mlp(), callbacks=[Branch(tmp_path)]).fit(4),
        "towers = 3.*callbacks.Branch": lambda: fit(4, towers=4, run_dir=tmp_path),
    }.items():
        with pytest.raises(turret.TurretError, match=message):
            attempt()
    optimizer = torch.optim.AdamW((model := noisy_mlp()).parameters())
    short = OneCycleLR(optimizer, 0.1, total_steps=2)
    with pytest.raises(turret.TurretError, match="length of the whole run"):
        trainer(model, optimizer=optimizer, scheduler=short, callbacks=[Branch(tmp_path)]).fit(4)


class Counting(torch.utils.data.IterableDataset):
    def __init__(self, first):
        self.first, self.at = first, 0

    def __iter__(self):
        while self.at < 12:
            self.at += 1
            yield torch.tensor(self.first + self.at - 1)
        self.at = 0


class Stateful(Counting):
    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize(
    "data",
    [
        lambda first: {"data": list(map(torch.tensor, range(first, first + 12))).__iter__(), "batch_size": 2},
        lambda first: {"data": Stateful(first), "batch_size": 2},
        lambda first: {"data": turret.PerTower(lambda *_: torch.arange(first, first + 12).split(2))},
    ],
)
def test_the_same_stream_goes_on_and_another_starts_at_its_beginning(data, tmp_path, warned):
    seen_in(tmp_path, limit={"steps": 2}, **data(0))
    assert seen_in(None, Branch(tmp_path), limit={"epochs": 1}, **data(0)) == list(range(4, 12))
    assert "starts again" not in str(warned())
    assert seen_in(None, Branch(tmp_path), limit={"epochs": 1}, **data(50)) == list(range(50, 62))
    assert "starts again" in str(warned())


@pytest.mark.parametrize(
    "loader",
    [
        lambda size: DataLoader(Numbers(), size),
        lambda size: DataLoader(range(30), batch_sampler=[each.tolist() for each in torch.arange(30).split(size)]),
    ],
)
def test_ready_made_batches_of_another_size_start_again(loader, tmp_path):
    seen_in(tmp_path, limit={"steps": 2}, data=loader(6))
    assert seen_in(None, Branch(tmp_path), limit={"epochs": 1}, data=loader(3)) == list(range(30))


def test_an_edited_setting_wins_and_another_is_as_callbacks_left_it(tmp_path):
    def train(steps, margin, *callbacks, **options):
        run = trainer(
            callbacks=[turret.at(1, lambda run: run.settings.update(margin=9, phase=2)), *callbacks], **options
        )
        run.settings.update(margin=margin, phase=1)
        run.fit(steps)
        return run.settings

    train(2, 0.5, run_dir=tmp_path)
    assert train(3, 0.25, Branch(tmp_path)) == {"margin": 0.25, "phase": 2}


def test_no_metric_of_the_other_run_is_judged(tmp_path):
    def score(run):
        run.metrics["val/loss"] = run.step - 99 if run.step <= 2 else 10 - run.step

    trainer(run_dir=tmp_path / "old", callbacks=[turret.every(1, score)]).fit(2)
    for steps in (2, 6):
        callbacks = [Branch(tmp_path / "old"), EarlyStopping(patience=1), turret.every(1, score)]
        trainer(run_dir=tmp_path / "new", restarts=1, callbacks=[*callbacks, Checkpoint(best="val/loss")]).fit(steps)
    assert turret.load_weights(tmp_path / "new", mlp(), best=True) == 6
    with pytest.raises(turret.TurretError, match="nothing has logged"):
        trainer(callbacks=[Branch(tmp_path / "old"), Evaluate(examples(8), 1, "test"), EarlyStopping()]).fit(5)


def test_a_used_scheduler_is_refused_and_a_spent_one_or_a_passed_limit_gets_a_warning(tmp_path, warned):
    old = fit(4, run_dir=tmp_path)
    with pytest.raises(turret.TurretError, match="Build both anew"):
        trainer(old.model, optimizer=old.optimizer, scheduler=old.scheduler, callbacks=[Branch(tmp_path, 2)]).fit(4)
    fit(3, Branch(tmp_path), length=4)
    assert "rate to 0" in warned()[0] and "trains nothing" in warned()[1]


@pytest.mark.parametrize(("options", "rate"), [({}, 0.002), ({"lr": 0.03}, 0.03)])
def test_a_callbacks_rate_is_kept_unless_the_script_gives_another(options, rate, tmp_path):
    fit(3, turret.at(1, lambda run: run.optimizer.param_groups[0].update(lr=0.002)), length=None, run_dir=tmp_path)
    assert fit(4, Branch(tmp_path), length=None, **options).history["lr"][-1] == rate
