"""What a callback changes holds on every worker, and after a resume."""

from contextlib import nullcontext
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import turret
from tests import oracle
from tests.helpers import assert_close, assert_identical, classify, examples, mlp, on_every_layout, trainer

STEPS = 8
DATA = examples(dtype=torch.float64)  # batch norm over two examples magnifies float32's rounding


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Linear(6, 8, bias=False).requires_grad_(False)
        self.norm, self.dropout = nn.BatchNorm1d(8), nn.Dropout(0.2)
        self.head, self.spare = nn.Linear(8, 3), nn.Linear(8, 3)
        self.register_buffer("offset", torch.zeros(8), persistent=False)
        self.gain, self.activation, self.doubled = 1.0, "tanh", False

    def forward(self, x):
        hidden = self.dropout(getattr(torch, self.activation)(self.norm(self.backbone(x)) + self.offset))
        return (self.head(hidden) + self.spare(hidden)) * self.gain * (1 + self.doubled)


def build():
    model = Net().double()
    groups = [*model.backbone.parameters(), *model.norm.parameters(), *model.head.parameters()]
    return model, torch.optim.SGD(groups, lr=0.1, momentum=0.9)


def smoothed(model, x, y, settings):
    return F.cross_entropy(model(x), y, label_smoothing=settings.get("smoothing", 0.0))


def tower(model, x, y):
    return smoothed(model, x, y, turret.context().settings)


def weights(model, optimizer, settings):
    model.head.weight.data.mul_(-0.5)
    model.backbone.weight.data.mul_(-1)


def replaced_data(model, optimizer, settings):
    model.head.weight.data = model.head.weight.data.flip(0)


def buffers(model, optimizer, settings):
    model.norm.running_mean.add_(1)
    model.offset = torch.linspace(-1, 1, 8, dtype=torch.float64, device=model.offset.device)


def thaw(model, optimizer, settings):
    model.backbone.requires_grad_(True)


def freeze(model, optimizer, settings):
    model.head.bias.requires_grad_(False)


def modes(model, optimizer, settings):
    model.norm.eval()


def attributes(model, optimizer, settings):
    model.dropout.p, model.gain, model.activation, model.doubled = 0.5, 0.3, "relu", True


def hyper_parameters(model, optimizer, settings):
    optimizer.param_groups[0].update(lr=0.02, momentum=0.5, weight_decay=0.3)


def added_group(model, optimizer, settings):
    optimizer.add_param_group({"params": list(model.spare.parameters()), "lr": 0.3})


def cleared_state(model, optimizer, settings):
    optimizer.state.clear()


def scaled_state(model, optimizer, settings):
    for state in optimizer.state_dict()["state"].values():  # which makes a sharded optimizer whole
        state["momentum_buffer"].mul_(-2)


def setting(model, optimizer, settings):
    settings["smoothing"] = 0.4


CHANGES = [
    weights,
    replaced_data,
    buffers,
    thaw,
    freeze,
    modes,
    attributes,
    hyper_parameters,
    added_group,
    cleared_state,
    scaled_state,
    setting,
]


def expected(change, after_step):
    return by_hand(change, after_step, torch.cuda.device_count())


@cache
def by_hand(change, after_step, gpus):
    (model, optimizer), settings = build(), {}
    oracle.train(
        model,
        lambda model, x, y: smoothed(model, x, y, settings),
        optimizer,
        DATA,
        batch_size=32,
        towers=3,
        steps=STEPS,
        after=lambda step: step == after_step and change(model, optimizer, settings),
    )
    return model, optimizer


def fit(change, step, steps=STEPS, event="step_end", **options):
    model, optimizer = build()

    def edit(run):  # only weights need the block
        with run.whole_model() if change in (weights, replaced_data, everything) else nullcontext():
            change(run.model, run.optimizer, run.settings)

    callback = turret.at(step, edit, event=event)
    with trainer(model, tower, optimizer, DATA, batch_size=32, towers=3, callbacks=[callback], **options) as run:
        run.fit(steps=steps)
    return model, optimizer


def everything(*targets):
    for change in CHANGES:
        change(*targets)


@on_every_layout
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_reaches_every_worker(change, devices, strategy):
    for actual, wanted in zip(fit(change, 3, devices=devices, strategy=strategy), expected(change, 3), strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_at_the_step_of_a_checkpoint_survives_a_resume(change, tmp_path):
    fit(change, 5, steps=5, run_dir=tmp_path, devices=2, strategy="sharded_optimizer")
    for actual, wanted in zip(fit(change, 5, run_dir=tmp_path, devices=3), expected(change, 5), strict=True):
        assert_close(actual, wanted)


@on_every_layout
def test_a_backbone_thawed_at_step_5_stays_thawed_after_a_resume(devices, strategy, tmp_path):
    for steps in (6, STEPS):
        model, _ = fit(thaw, 5, steps, run_dir=tmp_path, devices=devices, strategy=strategy)
    assert model.backbone.weight.requires_grad
    assert_close(model, expected(thaw, 5)[0])


@pytest.mark.parametrize(("event", "number", "after_step"), [("step_start", 3, 2), ("epoch_end", 1, 4)])
def test_a_change_holds_from_the_next_update_whichever_hook_makes_it(event, number, after_step):
    model, _ = fit(weights, number, event=event, devices=2, strategy="replicated")
    assert_close(model, expected(weights, after_step)[0])


@on_every_layout
def test_changes_keep_exact(devices, strategy):
    alone, several = (fit(everything, 3, exact=True, devices=n, strategy=strategy) for n in (1, devices))
    assert_close(several[0], expected(everything, 3)[0])
    assert_identical(several[0], alone[0])
    assert_identical(several[1], alone[1])


def tagged(tensor):
    tensor.gain = 0.5
    return tensor


def resize_and_tag(model):
    model.table.data = model.table.new_ones(5)
    tagged(model.table)


TAGS = {
    "in place": lambda model: tagged(model.table),
    "another tensor": lambda model: setattr(model, "table", tagged(torch.ones_like(model.table))),
    "another size": resize_and_tag,
    "from the host": lambda model: setattr(model, "table", tagged(torch.ones(4))),
}


@on_every_layout
@pytest.mark.parametrize("tag", TAGS)
def test_an_attribute_on_a_buffer_reaches_every_tower_and_a_resume(devices, strategy, tag, tmp_path, warned):
    def tower(model, x, y):
        turret.log("gain", getattr(model.table, "gain", 1.0))
        return classify(model, x, y)

    def edit(run):
        with run.whole_model():
            TAGS[tag](run.model)

    for steps in 3, 4:
        (model := mlp()).register_buffer("table", torch.ones(3))
        options = {"devices": devices, "strategy": strategy, "run_dir": tmp_path, "callbacks": [turret.at(2, edit)]}
        with trainer(model, tower, **options) as run:
            history = run.fit(steps)
    assert history["gain"] == pytest.approx([1, 1, 0.5, 0.5]) and warned() == []


def test_a_resume_that_lacks_a_new_tensor_with_attributes_is_refused(tmp_path):
    edit = turret.at(2, lambda run: setattr(run.model, "table", tagged(torch.ones(3))))
    trainer(run_dir=tmp_path, callbacks=[edit]).fit(3)
    with pytest.raises(turret.CheckpointError, match=r"had changed `model\.table`"):
        trainer(run_dir=tmp_path, callbacks=[edit]).fit(4)
