"""Whatever a callback changes reaches every worker and a resume, or is refused by name."""

import os
import sys
import tempfile
import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, Subset

import turret
from tests.helpers import assert_close
from tests.promise.plain import (
    BATCHES,
    LAYOUTS,
    X,
    Y,
    adam,
    by_hand,
    fit,
    mse,
    net,
    on_cpu_layouts,
    trainer,
)
from tests.state.scripts import refused
from turret.objects import contents
from turret.objects.record import Record


class Shift:
    def __init__(self, by):
        self.by = by

    def __call__(self, x):
        return x + self.by


class Augmented(Dataset):
    gain = 1.0

    def __init__(self):
        self.transforms, self.labels, self.options = [Shift(2.0)], Y.numpy().copy(), {"flip": False}
        self.padding = np.zeros(300_000)  # too large for a quick look

    def __len__(self):
        return 48

    def __getitem__(self, index):
        x = self.gain * self.transforms[0](X[index]) + float(self.padding[index * 1000])
        return -x if self.options["flip"] else x, torch.tensor(self.labels[index])


class Rows:
    def __init__(self):
        self.backwards = False

    def __iter__(self):
        return iter(range(47, -1, -1) if self.backwards else range(48))


DATA_EDITS = {
    "an attribute": lambda data: setattr(data.dataset.dataset, "gain", 0.5),
    "a transform's attribute": lambda data: setattr(data.dataset.dataset.transforms[0], "by", 0.0),
    "an item of a dict": lambda data: data.dataset.dataset.options.update(flip=True),
    "labels in place": lambda data: data.dataset.dataset.labels.__imul__(-1),
    "one value of a large array": lambda data: data.dataset.dataset.padding.__setitem__(47_000, 3.0),
    "a subset's indices": lambda data: data.dataset.indices.reverse(),
    "the sampler": lambda data: setattr(data.sampler, "backwards", True),
}


def loader(workers=0):
    return DataLoader(Subset(Augmented(), list(range(48))), 8, sampler=Rows(), num_workers=workers)


def edited_by_hand(edit, step):
    data = loader()
    before = list(data)
    edit(data)
    return by_hand(net(), data=(before[:step] + list(data)[step:] + list(data))[:10])


@pytest.mark.parametrize(("devices", "workers"), [(1, 0), (2, 0), (2, 1)])
@pytest.mark.parametrize("step", [2, 6])
@pytest.mark.parametrize("edit", DATA_EDITS)
def test_a_change_to_the_data_holds_from_the_next_step_and_after_a_resume(
    devices, workers, step, edit, tmp_path, warned
):
    for steps in 7, 10:
        data = loader(workers)
        change = turret.at(step, lambda _, data=data: DATA_EDITS[edit](data))
        model = fit(net(), data=data, steps=steps, devices=devices, run_dir=tmp_path, callbacks=[change])
    assert_close(model, edited_by_hand(DATA_EDITS[edit], step))
    assert warned() == []


def scaled(model, x, y):
    return getattr(model, "scale", 0.3) * mse(model, x + sum(model.shifts) + model.options.by, y)


def with_attributes():
    model = net()
    model.scale, model.shifts, model.options, model.weights = 2.0, [0.1], Shift(0.0), torch.ones(())
    return model


def through_data(model, optimizer):
    optimizer.state_dict()
    for state in optimizer.state.values():
        state["exp_avg"].data.zero_()


def forget_a_layer(model, optimizer):
    for parameter in model[2].parameters():
        optimizer.state.pop(parameter, None)


EDITS = {
    "a number to a tensor": lambda model, _: setattr(model, "scale", torch.tensor(0.5)),
    "a deleted attribute": lambda model, _: delattr(model, "scale"),
    "a list": lambda model, _: model.shifts.append(0.4),
    "an object": lambda model, _: setattr(model, "options", Shift(0.7)),
    "an object's attribute": lambda model, _: setattr(model.options, "by", 0.7),
    "a tensor through .data": lambda model, _: model.weights.data.mul_(0.2),
    "moments through .data": through_data,
    "step counts through .data": lambda model, optimizer: [
        optimizer.state[p]["step"].data.add_(9) for p in model.parameters()
    ],
    "a layer's state forgotten": forget_a_layer,
    "a layer's state emptied": lambda model, optimizer: optimizer.state.update({p: {} for p in model[0].parameters()}),
}


@pytest.mark.parametrize("holder", ["parameter", "buffer", "tensor"])
def test_an_attribute_on_any_tensor_holds_too(holder, tmp_path, warned):
    def build():
        (model := net()).register_buffer("buffer", torch.ones(()))
        model.parameter, model.tensor = nn.Parameter(torch.ones(())), torch.ones(())
        return model

    def tower(model, x, y):
        return model.parameter * mse(model, x, y) * getattr(getattr(model, holder), "gain", 1.0)

    def turn_down(model):
        getattr(model, holder).gain = 0.5

    for steps in 4, 6:
        change = turret.at(2, lambda run: turn_down(run.model))
        model = fit(build(), tower, steps=steps, devices=2, run_dir=tmp_path, callbacks=[change])
    assert_close(model, by_hand(build(), tower, after=lambda step, model, _: step == 2 and turn_down(model)))
    assert warned() == []


@on_cpu_layouts
@pytest.mark.parametrize("edit", EDITS)
def test_a_change_to_the_model_or_the_optimizer_holds_too(devices, strategy, edit, tmp_path, warned):
    def tower(model, x, y):
        return model.weights * scaled(model, x, y)

    options = {"make": adam, "devices": devices, "strategy": strategy, "run_dir": tmp_path}
    for steps in 4, 6:
        change = turret.at(2, lambda run: EDITS[edit](run.model, run.optimizer))
        model = fit(with_attributes(), tower, steps=steps, callbacks=[change], **options)
    after = lambda step, *both: step == 2 and EDITS[edit](*both)  # noqa: E731
    assert_close(model, by_hand(with_attributes(), tower, make=adam, after=after))
    assert warned() == []


def doubling(module, inputs, output):
    return 2 * output


CODE_EDITS = {
    "a new parameter": lambda model: setattr(model.options, "by", torch.nn.Parameter(torch.tensor(0.7))),
    "a hook on a module": lambda model: model[0].register_forward_hook(doubling),
}


@on_cpu_layouts
@pytest.mark.parametrize("edit", CODE_EDITS)
@pytest.mark.parametrize("repaired", [False, True])
def test_what_a_checkpoint_cannot_hold_reaches_the_workers_and_is_named_on_a_resume(
    devices, strategy, edit, repaired, tmp_path, warned
):
    def run(steps):
        callbacks = [turret.at(2, lambda run: CODE_EDITS[edit](run.model))]
        callbacks += [turret.on("train_start", lambda run: repaired and run.step >= 2 and CODE_EDITS[edit](run.model))]
        options = {"devices": devices, "strategy": strategy, "run_dir": tmp_path, "callbacks": callbacks}
        return fit(with_attributes(), scaled, steps=steps, **options)

    def expected(steps):
        after = lambda step, model, _: step == 2 and CODE_EDITS[edit](model)  # noqa: E731
        return by_hand(with_attributes(), scaled, BATCHES[:steps], after=after)

    assert_close(run(4), expected(4))
    assert warned() == []
    if repaired:
        assert_close(run(6), expected(6))
    else:
        with refused("change", "`model.0._forward_hooks`" if "hook" in edit else "`model.options.by`.*train_start"):
            run(6)


@on_cpu_layouts
def test_a_hook_on_a_parameter_reaches_every_worker(devices, strategy):
    def hook(model):
        model[0].weight.register_hook(lambda gradient: 3 * gradient)

    model = fit(net(), devices=devices, strategy=strategy, callbacks=[turret.at(2, lambda run: hook(run.model))])
    assert_close(model, by_hand(net(), after=lambda step, model, _: step == 2 and hook(model)))


def test_a_variable_that_the_tower_uses_holds_too(tmp_path):
    def run(steps):
        weights = {"loss": 1.0}
        options = {"devices": 2, "run_dir": tmp_path, "callbacks": [turret.at(2, lambda _: weights.update(loss=0.1))]}
        return fit(net(), lambda *batch: weights["loss"] * mse(*batch), steps=steps, **options)

    run(4)
    model = run(6)
    lower = lambda step, _, optimizer: step == 2 and optimizer.param_groups[0].update(lr=0.01)  # noqa: E731
    assert_close(model, by_hand(net(), after=lower))


def test_what_cannot_be_sent_is_refused_unless_it_is_only_a_handle():
    def run(value, **options):
        return fit(
            net(), devices=2, callbacks=[turret.every(1, lambda run: setattr(run.model[0], "guard", value))], **options
        )

    with refused("change", "`model.0.guard`"):
        run(Shift(threading.Lock()))
    assert_close(run(Shift(threading.Lock()), allow=("change",)), by_hand(net()))
    assert_close(run(threading.Lock()), by_hand(net()))


def test_a_module_that_a_callback_replaces_by_its_like_resumes(tmp_path):
    def replace(model):
        model[1] = nn.Softplus(beta=3.0)

    def build():
        return nn.Sequential(net()[0], nn.Softplus(), net()[2])

    for steps in 3, 6:
        model = fit(build(), steps=steps, run_dir=tmp_path, callbacks=[turret.at(2, lambda run: replace(run.model))])
    assert_close(model, by_hand(build(), after=lambda step, model, _: step == 2 and replace(model)))


def test_going_back_to_a_checkpoint_undoes_later_changes(tmp_path):
    def tower(model, x, y):
        if (turret.context().step, turret.context().tower) == (5, 1) and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return scaled(model, x, y)

    callbacks = [turret.every(1, lambda run: run.model.shifts.append(0.1)), turret.callbacks.Checkpoint(every=3)]
    model = fit(with_attributes(), tower, devices=2, run_dir=tmp_path, restarts=1, callbacks=callbacks)
    assert_close(model, by_hand(with_attributes(), scaled, after=lambda _, model, __: model.shifts.append(0.1)))


def test_a_run_that_a_callback_pruned_resumes_with_the_repair_that_the_error_names(tmp_path, warned):
    def cut(model):
        prune.l1_unstructured(model[0], "weight", 0.3)

    fit(net(), steps=3, devices=2, run_dir=tmp_path, callbacks=[turret.at(2, lambda run: cut(run.model))])
    with pytest.raises(turret.CheckpointError, match=r"callback.*before `fit`"):
        fit(net(), run_dir=tmp_path)
    model = net()
    cut(model)
    assert_close(fit(model, run_dir=tmp_path), by_hand(net(), after=lambda step, model, _: step == 2 and cut(model)))
    assert warned() == []


def lower(run):
    run.optimizer.param_groups[0]["lr"] = 0.001


def lower_both(run):
    lower(run)
    run.objectives[0].scheduler.base_lrs = [0.001]


@pytest.mark.parametrize(
    ("schedule", "callback", "count"),
    [
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1.0), turret.at(2, lower), 1),
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 10), turret.on("train_start", lower), 1),
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 100), turret.at(3, lower, event="step_start"), 1),
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1.0), turret.at(2, lower_both), 0),
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1.0), turret.every(1, lower), 0),
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.9), turret.at(2, lower), 0),
    ],
)
def test_a_rate_that_the_scheduler_will_overwrite_is_refused(schedule, callback, count):
    model = net()
    optimizer = adam(model)
    with pytest.raises(turret.TurretError, match="but the scheduler") if count else nullcontext():
        trainer(model, make=lambda _: optimizer, scheduler=schedule(optimizer), callbacks=[callback]).fit(steps=6)


def test_a_teacher_outside_the_model_that_a_callback_updates(warned):
    def run(devices):
        teacher = nn.Linear(4, 1)
        nn.init.zeros_(teacher.weight), nn.init.zeros_(teacher.bias)
        grow = turret.every(1, lambda _: teacher.weight.data.add_(0.1))
        return fit(net(), lambda model, x, y: mse(model, x, teacher(x).detach()), devices=devices, callbacks=[grow])

    targets = [(x, 0.1 * step * x.sum(1, keepdim=True)) for step, (x, _) in enumerate(BATCHES)]
    assert_close(run(2), by_hand(net(), data=targets))
    assert warned() == []


def in_a_static_method(knob, model):
    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * knob["gain"]

    return lambda model, x, y: Reversal.apply(mse(model, x, y))


def in_a_property(knob, model):
    class Options:
        gain = property(lambda self: knob["gain"])

    options = Options()
    return lambda *batch: options.gain * mse(*batch)


def in_gradient_hooks(knob, model):
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient * knob["gain"])
    return mse


def under_a_module_as_the_key(knob, model):
    knobs = {model[0]: knob}
    return lambda model, x, y: knobs[model[0]]["gain"] * mse(model, x, y)


def in_a_default(knob, model):
    return lambda model, x, y, *, options=knob: options["gain"] * mse(model, x, y)


def under_a_tuple(knob, model):
    knobs = {("mse", 0): knob}
    return lambda *batch: knobs["mse", 0]["gain"] * mse(*batch)


@pytest.mark.parametrize(
    "hide",
    [in_a_static_method, in_a_property, in_gradient_hooks, under_a_module_as_the_key, in_a_default, under_a_tuple],
)
def test_a_value_is_found_wherever_the_code_keeps_it(hide, tmp_path):
    def run(steps):
        knob, model = {"gain": 1.0}, net()
        options = {"devices": 2, "run_dir": tmp_path, "callbacks": [turret.at(2, lambda _: knob.update(gain=0.1))]}
        return fit(model, hide(knob, model), steps=steps, **options)

    run(4)
    lower = lambda step, _, optimizer: step == 2 and optimizer.param_groups[0].update(lr=0.01)  # noqa: E731
    assert_close(run(6), by_hand(net(), after=lower))


def test_a_change_that_the_data_cannot_see_leaves_its_pass_alone():
    class Counted(Rows):
        def __iter__(self):
            passes.append(1)
            return super().__iter__()

    passes, knob = [], {"gain": 1.0}
    data, anneal = (
        DataLoader(Augmented(), 8, sampler=Counted()),
        turret.every(1, lambda run: knob.update(gain=1 / run.step)),
    )
    fit(net(), lambda *batch: knob["gain"] * mse(*batch), data, devices=2, callbacks=[anneal])
    assert passes == [1]


def test_a_late_write_to_large_data_at_an_epochs_end_is_found():
    def run(devices):
        data = Augmented()
        late = turret.on("epoch_end", lambda run: run.epoch == 5 and data.padding.fill(1))
        return fit(net(), data=data, batch_size=8, steps_per_epoch=1, steps=8, devices=devices, callbacks=[late])

    assert_close(run(2), run(1))


def test_what_a_forward_pass_in_a_callback_leaves_behind_is_no_setting(tmp_path, warned):
    def tower(model, x, y):
        model.belief = torch.distributions.Normal(model(x), 1.0)
        return -model.belief.log_prob(y).mean()

    for steps in 4, 6:
        fit(
            net(), tower, steps=steps, run_dir=tmp_path, callbacks=[turret.every(2, lambda run: tower(run.model, X, Y))]
        )
    assert warned() == []


def test_a_module_that_a_callback_replaced_has_to_be_replaced_again_in_a_resume(tmp_path):
    def replace(model):
        model[1] = nn.ReLU()

    fit(net(), steps=3, devices=2, run_dir=tmp_path, callbacks=[turret.at(2, lambda run: replace(run.model))])
    with refused("change", "`model.1`"):
        fit(net(), run_dir=tmp_path)
    model = fit(net(), run_dir=tmp_path, callbacks=[turret.on("train_start", lambda run: replace(run.model))])
    assert_close(model, by_hand(net(), after=lambda step, model, _: step == 2 and replace(model)))


def test_a_key_that_is_deleted_from_a_group_stays_deleted(tmp_path):
    class Boosted(torch.optim.SGD):
        def __init__(self, model):
            super().__init__([{"params": model.parameters(), "boost": 2}], 0.05)

        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.grad *= self.param_groups[0].get("boost", 1)
            super().step()

    callbacks = [turret.at(2, lambda run: run.optimizer.param_groups[0].pop("boost"))]
    for steps in 4, 6:
        model = fit(
            net(), make=Boosted, steps=steps, devices=2, strategy="replicated", run_dir=tmp_path, callbacks=callbacks
        )
    after = lambda step, _, optimizer: step == 2 and optimizer.param_groups[0].pop("boost")  # noqa: E731
    assert_close(model, by_hand(net(), make=Boosted, after=after))


class Labelled(Dataset):
    def __init__(self, labels):
        self.labels = labels

    def __len__(self):
        return 48

    def __getitem__(self, index):
        label = self.labels["y"].iloc[index] if getattr(self.labels, "ndim", 1) == 2 else self.labels[index]
        return X[index], torch.tensor([float(np.sum(label))])


def table(rows=48):
    pandas = pytest.importorskip("pandas")
    columns = {"y": np.resize(Y.numpy(), rows), "path": ["a", None] * (rows // 2), "day": pandas.Timestamp(2020, 1, 1)}
    return pandas.DataFrame(columns).assign(kind=pandas.Categorical(["b", "a"] * (rows // 2), ordered=True))


def mapped(path, mode, length=48):
    np.resize(Y.numpy(), length).tofile(path)
    return np.memmap(path, np.float32, mode)


def fill(data):
    data.labels[8:] = 3.0


# Each has the labels, and an edit of them.
LABELS = {
    "a frame's column": (lambda _: table(), lambda data: data.labels.__setitem__("y", 3.0)),
    "a large frame's cell": (lambda _: table(10_000), lambda data: data.labels.loc.__setitem__((20, "y"), 9.0)),
    "another frame": (lambda _: table(), lambda data: setattr(data, "labels", data.labels[::-1])),
    "a series": (lambda _: table()["y"].copy(), fill),
    "an array of objects": (lambda _: Y[:, 0].numpy().astype(object), fill),
    "a list in an array": (lambda _: np.fromiter(Y.tolist(), object), lambda data: data.labels[20].append(9.0)),
    "a copy-on-write map": (lambda path: mapped(path, "c"), fill),
    "a writable map": (lambda path: mapped(path, "r+"), fill),
}


@pytest.mark.parametrize("kind", LABELS)
def test_an_edit_of_labels_holds_whatever_they_are_kept_in(kind, tmp_path, warned):
    labels, edit = LABELS[kind]
    for steps in 3, 6:
        data = Labelled(labels(tmp_path / "labels"))
        options = {"devices": 2, "run_dir": tmp_path / "run", "callbacks": [turret.at(1, lambda _, d=data: edit(d))]}
        model = fit(net(), data=DataLoader(data, 8), steps=steps, **options)
    data = Labelled(labels(tmp_path / "labels"))
    assert_close(model, by_hand(net(), data=DataLoader(data, 8), after=lambda step, *_: step == 1 and edit(data)))
    assert warned() == []


def test_a_frame_that_no_checkpoint_holds_is_named_on_a_resume(tmp_path):
    def run(steps):
        data = Labelled(table().assign(extra=Shift))
        shuffle = turret.at(1, lambda _, data=data: setattr(data, "labels", data.labels[::-1]))
        fit(net(), data=data, batch_size=8, steps=steps, run_dir=tmp_path, callbacks=[shuffle])

    run(3)
    with refused("change", "`data.labels`"):
        run(6)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_large_memory_map_is_not_read_until_it_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "MAPPED", 0)
    maps = {(mode,): mapped(tmp_path / mode, mode, 100_000) for mode in ("c", "r+")}
    os.utime(tmp_path / "r+", (0, 0))
    with monkeypatch.context() as patch:
        patch.delattr(contents, "checksum")
        record = Record(maps).take_digests()
        assert record.differences(thorough=True) == []
    for each in maps.values():
        each[50_000] = 3.0
    assert [each.path for each in record.differences(thorough=True)] == [(name,) for name in maps]


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs tmpfs")
def test_a_second_write_to_a_large_map_on_tmpfs_is_noticed(monkeypatch):
    monkeypatch.setattr(contents, "MAPPED", 0)
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        (labels := mapped(file.name, "r+", 100_000))[50_000] = 2.0
        record = Record({("labels",): labels}).take_digests()
        labels[50_000] = 3.0
        assert [each.path for each in record.differences(thorough=True)] == [(("labels",),)]


def decaying(model, x, y):
    return mse(model, x, y) + sum(getattr(p, "decay", 0.0) * p.square().sum() for p in model.parameters())


def first_weight(model, x, y):
    return next(iter(model.weights.values())) * mse(model, x, y)


def by_what_is_held(model, x, y):
    return model.options.by[0]["scale"].detach().sum() * mse(model, x, y)


def holding():
    model = net()
    model.weights, model.options, model.spare = {"a": 1.0, "b": 0.2}, Shift([{"scale": torch.ones(1)}]), torch.ones(1)
    model[2].register_buffer("scales", torch.ones(2) / 2)
    return model


def hold(model, tensor):
    model.options.by = [{"scale": tensor}]


# Each has a tower, and an edit for each of some steps.
STORIES = {
    "an attribute of a parameter": (decaying, {2: lambda model: setattr(model[0].weight, "decay", 1.0)}),
    "a dict's order": (first_weight, {2: lambda model: model.weights.update(a=model.weights.pop("a"))}),
    "a key that comes back": (
        first_weight,
        {1: lambda model: model.weights.pop("a"), 2: lambda model: model.weights.update(a=1.0)},
    ),
    "an alias of a buffer": (
        by_what_is_held,
        {2: lambda model: hold(model, model[2].scales), 4: lambda model: model[2].scales.fill_(0.1)},
    ),
    "a view of a buffer": (
        by_what_is_held,
        {2: lambda model: hold(model, model[2].scales[1:]), 4: lambda model: model[2].scales[1:].fill_(0.1)},
    ),
    "an alias of a parameter": (by_what_is_held, {2: lambda model: hold(model, model[2].bias)}),
    "an alias of an attribute": (
        by_what_is_held,
        {1: lambda model: hold(model, model.spare), 2: lambda m: m.spare.mul_(0.5), 4: lambda m: m.spare.mul_(0.5)},
    ),
    "one new tensor in two places": (
        by_what_is_held,
        {2: lambda m: (setattr(m, "spare", torch.ones(1)), hold(m, m.spare)), 4: lambda m: m.spare.fill_(0.1)},
    ),
}


@pytest.mark.parametrize(("devices", "strategy"), LAYOUTS[:3])
@pytest.mark.parametrize("story", STORIES)
def test_aliases_and_orders_hold_on_every_worker_and_after_a_resume(devices, strategy, story, tmp_path, warned):
    tower, edits = STORIES[story]
    callbacks = [turret.at(step, lambda run, edit=edit: edit(run.model)) for step, edit in edits.items()]
    for steps in 3, 6:
        options = {"devices": devices, "strategy": strategy, "run_dir": tmp_path, "callbacks": callbacks}
        model = fit(holding(), tower, steps=steps, **options)
    assert_close(model, by_hand(holding(), tower, after=lambda step, model, _: edits.get(step, id)(model)))
    assert warned() == []


@pytest.mark.parametrize("devices", [1, 2])
def test_a_view_of_a_parameter_follows_it(devices, tmp_path, warned):
    def view(model):
        hold(model, model[2].bias.detach())

    options = {"devices": devices, "run_dir": tmp_path, "callbacks": [turret.at(2, lambda run: view(run.model))]}
    fit(holding(), by_what_is_held, steps=3, **options)
    assert warned() == []
    model = fit(holding(), by_what_is_held, **options)
    assert_close(model, by_hand(holding(), by_what_is_held, after=lambda step, m, _: step == 2 and view(m)))
    assert warned() == []

    model = holding()
    with trainer(model, by_what_is_held, devices=devices, callbacks=options["callbacks"]) as run:
        run.fit(3)
        run.fit(6)
    assert_close(model, by_hand(holding(), by_what_is_held, after=lambda step, m, _: step == 2 and view(m)))
