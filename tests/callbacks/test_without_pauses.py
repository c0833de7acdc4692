"""The parts of the protocol that the built-ins need, as a user's callback uses them."""

import copy

import pytest
import torch
from torch import nn

import turret
from tests import oracle
from tests.helpers import (
    assert_close,
    assert_identical,
    classify,
    examples,
    mlp,
    on_1_2_3,
    on_every_layout,
    sgd,
    trainer,
)
from turret.callbacks import EMA, CopyWeights
from turret.chief.workers import Workers

DATA = {"data": examples(320), "batch_size": 32, "towers": 3}


@pytest.fixture
def starts(monkeypatch):
    """The steps before which the workers have paused."""
    found, train = [], Workers.train
    monkeypatch.setattr(Workers, "train", lambda self, step, *rest: found.append(step) or train(self, step, *rest))
    return found


def by_hand(steps, after):
    model = mlp()
    oracle.train(model, classify, sgd(model), steps=steps, after=lambda step: after(step, model), **DATA)
    return model


class Watcher(turret.Callback):
    readonly, pauses = True, False

    def __init__(self, hook):
        self.on_step_end = hook


@on_every_layout
def test_a_hook_that_pauses_nobody_sees_each_steps_weights_and_metrics(devices, strategy, starts):
    seen, expected = [], []
    watcher = Watcher(lambda run: seen.append((run.step, run.metrics["loss"], run.model[2].bias.detach().clone())))
    with trainer(devices=devices, strategy=strategy, callbacks=[watcher], **DATA) as run:
        if run.shards_weights:
            with pytest.raises(turret.TurretError, match="is sharded"):
                run.fit(steps=6)
            return
        history = run.fit(steps=6)
    by_hand(6, lambda step, model: expected.append((step, history["loss"][step - 1], model[2].bias.detach().clone())))
    torch.testing.assert_close(seen, expected, check_device=False)
    assert starts == [1]


@on_1_2_3
def test_such_a_hook_may_stop_the_run_at_its_step(devices):
    with trainer(devices=devices, callbacks=[Watcher(lambda run: run.step == 3 and run.stop())], **DATA) as run:
        assert run.fit(steps=6).steps("loss") == [1, 2, 3]
        assert_close(run.model, by_hand(3, lambda *_: None))
        run.fit(steps=6)
    assert_close(run.model, by_hand(6, lambda *_: None))


@on_1_2_3
def test_such_a_hook_may_not_evaluate(devices):
    with trainer(devices=devices, callbacks=[Watcher(lambda run: run.evaluate(examples(3)))], **DATA) as run:
        with pytest.raises(turret.TurretError, match="while the workers run on"):
            run.fit(steps=6)
        assert run.step == 1


def test_such_a_hook_must_be_readonly():
    watcher = Watcher(lambda run: None)
    watcher.readonly = False
    with pytest.raises(turret.TurretError, match="`readonly = True` too"):
        trainer(callbacks=[watcher])


class Clamp(turret.Callback):
    limit = 0.2

    def due(self, event, number):
        return number % 2 == 0

    def worker_edit(self, trainer):
        layer, limit = trainer.model[2], self.limit
        return lambda step: [(layer.weight, layer.weight.clamp(-limit, limit))]


@on_every_layout
def test_workers_make_an_edit_themselves_and_take_it_anew_after_a_change(devices, strategy, starts):
    clamp = Clamp()
    tighten = turret.at(4, lambda run: setattr(clamp, "limit", 0.1))
    with trainer(devices=devices, strategy=strategy, callbacks=[tighten, clamp], **DATA) as run:
        run.fit(steps=7)
    limits = {2: 0.2, 4: 0.2, 6: 0.1}
    after = lambda step, model: step in limits and model[2].weight.data.clamp_(-limits[step], limits[step])  # noqa: E731
    assert_close(run.model, by_hand(7, after))
    assert starts == [1, 5]


@pytest.mark.parametrize("strategy", ["auto", "async"])
def test_an_edit_that_raises_is_named_and_its_step_stands(strategy):
    class Broken(turret.Callback):
        def worker_edit(self, trainer):
            return lambda step: [] if step < 3 else 1 / 0

    with trainer(devices=2, strategy=strategy, callbacks=[Broken()]) as run:
        with pytest.raises(turret.TurretError, match="`worker_edit` raised at step 3: ZeroDivisionError"):
            run.fit(steps=6)
        assert run.step == 3


def following(callbacks, **options):
    model, ema = nn.ModuleDict({"online": mlp(), "target": mlp().requires_grad_(False)}), EMA(0.9)
    callbacks = [*callbacks, ema, CopyWeights(model.online, model.target, tau=0.3)]
    tower = lambda model, x, y: classify(model.online, x + model.target(x).mean(), y)  # noqa: E731
    with trainer(model, tower, sgd(model.online), callbacks=callbacks, **DATA, **options) as run:
        run.fit(steps=8)
    with ema.swapped():
        return copy.deepcopy(model)


@on_every_layout
def test_ema_and_copy_weights_pause_nobody_and_pauses_do_not_change_them(devices, strategy, starts):
    free = following([], exact=True, devices=devices, strategy=strategy)
    assert starts == [1] or strategy == "fully_sharded"  # where EMA needs the whole model
    assert_identical(free, following([turret.every(3, lambda run: None)], exact=True))


def test_under_async_they_pause_and_follow_the_servers_weights():
    free, paused = (following(c, devices=2, strategy=turret.Async(0)) for c in ([], [turret.every(1, lambda _: None)]))
    assert_close(free, paused)
    assert not torch.equal(free.target[0].weight, mlp()[0].weight)


def test_copy_weights_keeps_its_place_after_a_callback_that_changes_the_source():
    def zero(run):
        run.model.online[2].bias.data.zero_()

    model = nn.ModuleDict({"online": mlp(), "target": mlp().requires_grad_(False)})
    callbacks = [turret.at(3, zero), CopyWeights(model.online, model.target)]
    with trainer(model, lambda m, x, y: classify(m.online, x, y), devices=2, callbacks=callbacks) as run:
        run.fit(steps=3)
    assert not model.target[2].bias.any()


@on_1_2_3
def test_a_readonly_callback_edits_within_editing(devices):
    def halve(run):
        with run.editing():
            run.model[0].weight.data.mul_(0.5)
        with run.editing(tensors=False):
            run.optimizer.param_groups[0]["momentum"] = 0.9

    callbacks = [turret.at(2, halve, readonly=True)]
    with trainer(devices=devices, strategy="replicated", callbacks=callbacks, **DATA) as run:
        run.fit(steps=4)
    assert_close(run.model, by_hand(4, lambda step, model: step == 2 and model[0].weight.data.mul_(0.5)))


def test_a_callback_asks_for_checkpoints_and_names_the_best(tmp_path):
    asking = [turret.at(2, lambda run: run.save(best=2)), turret.at(5, lambda run: run.save(), event="step_start")]
    run = trainer(run_dir=tmp_path, callbacks=[*asking, turret.callbacks.Checkpoint(keep=2)], **DATA)
    run.fit(steps=7)
    assert [int(path.name[5:]) for path in sorted((tmp_path / "checkpoints").iterdir())] == [2, 5, 7]
    model = mlp()
    assert turret.load_weights(tmp_path, model, best=True) == 2
    assert_close(model, by_hand(2, lambda *_: None))
    with pytest.raises(turret.TurretError, match="works in a callback"):
        run.save()


def test_attach_comes_at_once_and_pause_after_the_other_hooks_of_a_pause():
    events = []
    callbacks = [
        turret.on(event, lambda run, event=event: events.append((event, run.step))) for event in ("attach", "pause")
    ]
    callbacks.append(turret.on("epoch_end", lambda run: events.append(("epoch_end", run.step))))
    run = trainer(callbacks=callbacks)
    assert (events, run.callbacks) == ([("attach", 0)], tuple(callbacks))
    run.fit(steps=6)
    assert list(dict.fromkeys(events[1:])) == [("epoch_end", 4), ("pause", 4), ("pause", 6)]


class Counted(list):
    sent = 0

    def __reduce__(self):
        Counted.sent += 1
        return list, (list(self),)


@pytest.mark.parametrize("kept", [False, True])
def test_kept_data_is_sent_once(kept):
    data, Counted.sent = Counted(zip(*examples(9), strict=True)), 0
    with trainer(devices=2, callbacks=[turret.every(1, lambda run: run.evaluate(data, 4))]) as run:
        if kept:
            run.keep_data(data, 4)
        run.fit(steps=3)
    assert Counted.sent == (1 if kept else 3)


@on_every_layout
def test_an_edit_may_swap_two_tensors(devices, strategy):
    def swaps(model):
        return [(model.spare, model[2].bias), (model[2].bias, model.spare)]

    def swap(step, model):
        model.spare.data, model[2].bias.data = model[2].bias.data, model.spare.data

    model, twin = mlp(), mlp()
    for each in model, twin:
        each.spare = nn.Parameter(torch.ones(3), requires_grad=False)
    swapping = turret.Callback()
    swapping.worker_edit = lambda _: lambda step: swaps(model)
    with trainer(model, devices=devices, strategy=strategy, callbacks=[swapping], **DATA) as run:
        run.fit(steps=3)
    oracle.train(twin, classify, sgd(twin), steps=3, after=lambda step: swap(step, twin), **DATA)
    assert_close(model, twin)


@on_1_2_3
def test_a_save_from_a_callback_that_pauses_nobody_is_of_its_step(devices, tmp_path):
    class Saving(turret.Callback):
        readonly, pauses = True, False

        def on_step_end(self, trainer):
            if trainer.step in (2, 3, 5, 6):
                trainer.save(keep=10, best=2)

    with trainer(devices=devices, run_dir=tmp_path, callbacks=[Saving()], **DATA) as run:
        run.fit(steps=8)
    assert sorted(int(path.name[5:]) for path in (tmp_path / "checkpoints").iterdir()) == [2, 3, 5, 6, 8]
    assert_close(run.model, by_hand(8, lambda *_: None))
    best = mlp()
    assert turret.load_weights(tmp_path, best, best=True) == 2
    assert_close(best, by_hand(2, lambda *_: None))


def test_an_edit_runs_without_gradients():
    class Clamp(turret.Callback):
        readonly = True

        def worker_edit(self, trainer):
            weight = trainer.model.weight
            return lambda step: [(weight, torch.from_numpy(weight.clone().numpy().clip(0, 0.01)))]

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = torch.ones(8, 4)
    turret.Trainer(model, lambda m, x: -m(x).mean(), optimizer, data, batch_size=4, callbacks=[Clamp()], devices=1).fit(
        1
    )
    assert 0 <= model.weight.min() <= model.weight.max() <= 0.01
