"""run.json has the hyper-parameters and settings as the script gave them."""

import json
import math

import torch

import turret
from tests.helpers import classify, mlp, trainer
from turret.callbacks import Branch, Schedule


def described(folder):
    return json.loads((folder / "run.json").read_text(), parse_constant=lambda name: 1 / 0)


def scheduled(folder, rate, *callbacks):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=9)
    changes = [Schedule(optimizer, "momentum", {2: 0.9}), Schedule("settings", "margin", {2: 7})]
    run = trainer(model, optimizer=optimizer, scheduler=scheduler, run_dir=folder, callbacks=[*changes, *callbacks])
    run.settings["margin"] = 1
    return run


def test_schedules_and_resumes_leave_them_and_a_branch_has_its_own(tmp_path):
    def values(folder):
        return [described(folder)[name] for name in ("optimizer/lr", "optimizer/momentum", "settings/margin")]

    run = scheduled(tmp_path / "a", 0.2)
    for steps in (3, 4):
        run.fit(steps)
        assert values(tmp_path / "a") == [0.2, 0.5, 1]
    scheduled(tmp_path / "a", 0.2).fit(5)
    assert values(tmp_path / "a") == [0.2, 0.5, 1]
    scheduled(tmp_path / "b", 0.3, Branch(tmp_path / "a")).fit(6)
    assert values(tmp_path / "b")[0] == 0.3


def test_groups_optimizers_and_odd_settings_get_names_of_their_own(tmp_path):
    model = torch.nn.Sequential(*mlp(), torch.nn.Linear(3, 3))
    first = torch.optim.AdamW([{"params": model[0].weight}, {"params": model[0].bias, "weight_decay": 0.0}], 0.1)
    critic = turret.Objective(classify, torch.optim.SGD(model[3].parameters(), 0.3), name="critic")
    optimizers = [first, torch.optim.SGD(model[2].parameters(), 0.2)]
    run = trainer(model, optimizer=optimizers, secondary=[critic], run_dir=tmp_path)
    run.settings.update(limit=math.inf, loss={"kind": "focal"}, words=["word"] * 10**6)
    run.fit(1)
    expected = {
        "optimizer/lr": 0.1,
        "optimizer/betas": [0.9, 0.999],
        "optimizer/0/weight_decay": 0.01,
        "optimizer/1/weight_decay": 0.0,
        "optimizer2/lr": 0.2,
        "critic/optimizer/lr": 0.3,
        "settings/limit": "inf",
        "settings/loss/kind": "focal",
    }
    assert {name: described(tmp_path)[name] for name in expected} == expected
    assert described(tmp_path)["settings/words"].startswith("list of length 1000000")
