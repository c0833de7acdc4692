"""When callbacks run, and what they can see and do."""

import logging
import os
import random
import time

import pytest
import torch
import torch.nn.functional as F

import turret
from tests import oracle
from tests.helpers import (
    assert_close,
    assert_identical,
    classify,
    examples,
    mlp,
    noisy_mlp,
    on_1_2_3,
    on_every_layout,
    sgd,
    trainer,
)
from turret.chief.workers import Workers


class Recorder(turret.Callback):
    def __init__(self, events=None, label=""):
        self.events = [] if events is None else events
        self.label = label

    def note(self, event, run):
        self.events.append((self.label + event, run.step, run.epoch))

    def on_train_start(self, run):
        self.note("train_start", run)

    def on_step_start(self, run):
        self.note("step_start", run)

    def on_step_end(self, run):
        self.note("step_end", run)

    def on_epoch_end(self, run):
        self.note("epoch_end", run)

    def on_train_end(self, run):
        self.note("train_end", run)

    def on_exception(self, run, error):
        self.events.append((self.label + "exception", error))


def one_step(step, epoch):
    return [("step_start", step, epoch), ("step_end", step, epoch)]


def trained(steps, towers, build=mlp):
    model = build()
    oracle.train(model, classify, sgd(model), examples(), batch_size=32, towers=towers, steps=steps)
    return model


@on_1_2_3
def test_hooks_fire_once_in_order_with_step_and_epoch_counted_from_one(devices):
    recorder = Recorder()
    with trainer(devices=devices, batch_size=60, callbacks=[recorder]) as run:
        run.fit(steps=3)
        run.fit(epochs=2)
    assert recorder.events == [
        ("train_start", 0, 0),
        *one_step(1, 1),
        *one_step(2, 1),
        ("epoch_end", 2, 1),
        *one_step(3, 2),
        ("train_end", 3, 1),
        ("train_start", 3, 1),
        *one_step(4, 2),
        ("epoch_end", 4, 2),
        ("train_end", 4, 2),
    ]


def test_callbacks_run_in_the_order_given():
    events = []
    with trainer(callbacks=[Recorder(events, "b "), Recorder(events, "a ")]) as run:
        run.fit(steps=1)
    hooks = ("train_start", "step_start", "step_end", "train_end")
    assert [event[0] for event in events] == [f"{label} {hook}" for hook in hooks for label in "ba"]


@on_1_2_3
def test_every_at_and_on_fire_at_their_steps_and_epochs(devices):
    seen = {}

    def noting(name):
        return lambda run: seen.setdefault(name, []).append(run.step)

    callbacks = [
        turret.every(5, noting("every")),
        turret.every(2, noting("every epoch"), event="epoch_end"),
        turret.at([7, 2, 99], noting("at")),
        turret.at([1, 10], noting("at start"), event="step_start"),
        turret.at(3, noting("at epoch"), event="epoch_end"),
        turret.on("train_end", noting("on")),
    ]
    with trainer(devices=devices, callbacks=callbacks) as run:
        run.fit(steps=17)
    assert seen == {
        "every": [5, 10, 15],
        "every epoch": [8, 16],
        "at": [2, 7],
        "at start": [1, 10],
        "at epoch": [12],
        "on": [17],
    }


def test_workers_pause_only_for_hooks_that_are_due(monkeypatch):
    starts, train = [], Workers.train
    monkeypatch.setattr(Workers, "train", lambda self, step, *rest: starts.append(step) or train(self, step, *rest))
    callbacks = [turret.every(10, lambda run: None), turret.at(25, lambda run: None, event="step_start")]
    with trainer(devices=2, batch_size=2, callbacks=callbacks) as run:
        run.fit(steps=30)
    assert starts == [1, 11, 21, 25]


@on_every_layout
@pytest.mark.parametrize(("event", "steps"), [("step_end", 3), ("step_start", 2)])
def test_stop_ends_every_worker_at_that_step_and_the_next_fit_goes_on(devices, strategy, event, steps):
    recorder, stops = Recorder(), [3]
    stop = turret.at(3, lambda run: stops and (stops.pop(), run.stop()), event=event)
    with trainer(devices=devices, strategy=strategy, towers=3, callbacks=[stop, recorder]) as run:
        run.fit()
        assert recorder.events[-2:] == [(event, 3, 1), ("train_end", steps, 0)]
        assert_close(run.model, trained(steps, 3))
        run.fit(steps=6)
    assert_close(run.model, trained(6, 3))


@on_1_2_3
@pytest.mark.parametrize(("event", "steps"), [("step_start", 0), ("step_end", 1), ("epoch_end", 4)])
def test_an_exception_passes_through_as_it_is_and_leaves_a_usable_trainer(devices, event, steps):
    error, recorder = KeyError("mine"), Recorder()
    errors = [error]

    def fail(run):
        if errors:
            raise errors.pop()

    with trainer(devices=devices, towers=3, callbacks=[turret.on(event, fail), recorder]) as run:
        with pytest.raises(KeyError) as caught:
            run.fit(steps=6)
        assert caught.value is error
        assert recorder.events[-1] == ("exception", error)
        assert run.step == steps
        run.fit(steps=6)
    assert_close(run.model, trained(6, 3))


def test_a_failing_on_exception_hides_neither_the_first_error_nor_later_callbacks(caplog):
    recorder = Recorder()
    callbacks = [turret.at(1, lambda run: 1 / 0), turret.on("exception", lambda run, error: [][0]), recorder]
    with trainer(callbacks=callbacks) as run, pytest.raises(ZeroDivisionError) as caught:
        run.fit(steps=2)
    assert "IndexError" in caplog.text
    assert recorder.events[-1] == ("exception", caught.value)


def test_a_callback_added_during_fit_is_started_before_its_other_hooks():
    recorder = Recorder()
    with trainer(devices=2, callbacks=[turret.at(2, lambda run: run.add_callback(recorder))]) as run:
        run.fit(steps=3)
    assert recorder.events == [("train_start", 2, 0), *one_step(3, 1), ("train_end", 3, 0)]


def test_workers_wait_for_a_slow_callback():
    with trainer(devices=2, strategy="replicated", callbacks=[turret.at(2, lambda run: time.sleep(1.5))]) as run:
        run.fit(steps=4)
    assert_close(run.model, trained(4, 2))


@on_1_2_3
def test_a_logger_in_a_callback_speaks_once_and_in_the_calling_process(devices, tmp_path, caplog):
    def track(run):
        logging.getLogger("mine").warning("step %d", run.step)
        with (tmp_path / "tracker").open("a") as file:
            file.write(f"{os.getpid()} {run.step}\n")

    with trainer(devices=devices, callbacks=[turret.every(2, track, readonly=True)]) as run:
        run.fit(steps=4)
    assert (tmp_path / "tracker").read_text() == f"{os.getpid()} 2\n{os.getpid()} 4\n"
    assert [record.getMessage() for record in caplog.records if record.name == "mine"] == ["step 2", "step 4"]


def test_random_draws_in_a_callback_do_not_depend_on_the_devices():
    def draws(devices):
        seen = []
        draw = turret.every(1, lambda run: seen.append((torch.rand(()).item(), random.random())))
        with trainer(noisy_mlp(), devices=devices, towers=3, callbacks=[draw]) as run:
            run.fit(steps=3)
        return seen

    assert draws(1) == draws(3)
    assert len(set(draws(1))) == 3


def test_numbers_that_a_callback_adds_join_the_history():
    add = turret.every(2, lambda run: run.metrics.update(twice=torch.tensor(2 * run.step)))
    with trainer(callbacks=[add]) as run:
        history = run.fit(steps=5)
    assert (history.steps("twice"), history["twice"]) == ([2, 4], [4.0, 8.0])
    with trainer(callbacks=[turret.at(1, lambda run: run.metrics.update(note="fine"))]) as run:
        with pytest.raises(turret.TurretError, match="takes numbers"):
            run.fit(steps=1)
        assert "note" not in run.history


@on_every_layout
def test_a_callback_sees_the_exposed_tensors_and_gradients_that_it_wants(devices, strategy):
    class Look(turret.Callback):
        readonly = wants_gradients = wants_tower_gradients = True
        wants = ("logits",)

        def due(self, event, number):
            return number == 3

        def on_step_end(self, run):
            self.seen = (run.exposed, run.gradients, run.tower_gradients)

    look, later = Look(), []
    after = turret.at(4, lambda run: later.append((run.exposed, run.gradients, run.tower_gradients)))
    with trainer(devices=devices, strategy=strategy, towers=3, callbacks=[look, after]) as run:
        run.fit(steps=4)

    model, batches = trained(2, 3), oracle.batches(examples(), 32)
    x, y = [next(batches) for _ in range(3)][-1]

    def gradients(x, y):
        named = dict(model.named_parameters())
        return dict(zip(named, torch.autograd.grad(F.cross_entropy(model(x), y), list(named.values())), strict=True))

    expected = (
        {"logits": [model(part) for part in x.tensor_split(3)]},
        gradients(x, y),
        list(map(gradients, x.tensor_split(3), y.tensor_split(3))),
    )
    torch.testing.assert_close(look.seen, expected, check_device=False)
    assert later == [({}, {}, [])]


def test_wanting_an_unknown_name_lists_the_known_ones():
    curious = turret.every(1, lambda run: None, wants=["logit"])
    with trainer(callbacks=[curious]) as run, pytest.raises(turret.TurretError, match=r"wants `logit`.*`logits`"):
        run.fit(steps=1)


@on_every_layout
def test_evaluate_and_predict_in_a_callback_see_its_changes_and_leave_training_alone(devices, strategy):
    (x, y), seen = examples(21), []

    def shrink(model):
        model[0].weight.data.mul_(0.5)

    def look(run):
        with run.whole_model():
            shrink(run.model)
            seen.append((run.evaluate((x, y))["loss"], run.predict((x, y), "logits")["logits"]))
            shrink(run.model)

    with trainer(noisy_mlp(), devices=devices, strategy=strategy, towers=3, callbacks=[turret.every(2, look)]) as run:
        run.fit(steps=5)

    model, expected = noisy_mlp(), []

    def after(step):
        if step % 2 == 0:
            shrink(model)
            logits = model.eval()(x)
            expected.append((F.cross_entropy(logits, y).item(), logits))
            shrink(model.train())

    oracle.train(model, classify, sgd(model), examples(), batch_size=32, towers=3, steps=5, after=after)
    torch.testing.assert_close(seen, expected, rtol=1e-4, atol=1e-4)
    assert_close(run.model, model)


def test_pausing_at_every_step_changes_no_bit():
    models = []
    for callbacks in ([], [Recorder()]):
        with trainer(noisy_mlp(), devices=2, callbacks=callbacks) as run:
            run.fit(steps=6)
        models.append(run.model)
    assert_identical(*models)


def test_state_is_taken_back_before_on_train_start(tmp_path):
    class Counter(turret.Callback):
        count = 0

        def on_train_start(self, run):
            self.at_start = self.count

        def on_step_end(self, run):
            self.count += 1

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    for steps in (3, 5):
        counter = Counter()
        with trainer(run_dir=tmp_path, callbacks=[counter]) as run:
            run.fit(steps=steps)
    assert (counter.at_start, counter.count) == (3, 5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: trainer(callbacks=[print]), "turret.every"),
        (lambda: trainer(callbacks=[Recorder]), "instances"),
        (lambda: turret.every(0, print), "`n`"),
        (lambda: turret.every(1, lambda: None), r"must take \(trainer\)"),
        (lambda: turret.on("exception", lambda run: None), r"must take \(trainer, error\)"),
        (lambda: turret.at([0], print), "`steps`"),
        (lambda: turret.on("end", print), "'train_end'"),
        (lambda: turret.every(1, print, event="train_end"), "'epoch_end'"),
        (lambda: turret.every(1, print, wants="logits"), "list of names"),
    ],
)
def test_a_bad_callback_is_refused_at_the_door(make, message):
    with pytest.raises(turret.TurretError, match=message):
        make()
