"""Easy mistakes around resuming and callbacks get a word, and lose nothing."""

import os
import signal

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import turret
from tests.helpers import assert_identical, classify, examples, mlp, trainer
from turret.callbacks import EMA, Checkpoint, EarlyStopping, Evaluate


class Noisy(IterableDataset):
    def __iter__(self):
        return ((x + torch.randn(6), y) for x, y in zip(*examples(64), strict=True))


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_that_also_reaches_a_streams_loaders_still_saves(number, raised, tmp_path):
    def send(_):
        for pid in [os.getpid(), *(int(path.name) for path in tmp_path.glob("[0-9]*"))]:
            os.kill(pid, number)

    loader = DataLoader(Noisy(), 8, num_workers=1, worker_init_fn=lambda _: (tmp_path / str(os.getpid())).touch())
    with pytest.raises(raised):
        trainer(data=loader, run_dir=tmp_path / "run", callbacks=[turret.at(3, send, event="step_start")]).fit(epochs=1)
    assert turret.load_weights(tmp_path / "run", mlp()) == 3


@pytest.mark.slow
def test_a_stream_with_persistent_loaders_resumes_to_the_same_bits(tmp_path):
    def fit(steps, **options):
        run = trainer(data=DataLoader(Noisy(), 16, num_workers=1, persistent_workers=True), exact=True, **options)
        run.fit(steps=steps)
        return run.model

    fit(6, run_dir=tmp_path)
    assert_identical(fit(10, run_dir=tmp_path), fit(10))


def test_the_best_checkpoint_outlives_a_resume_that_names_none(tmp_path):
    score = turret.every(1, lambda run: run.metrics.update({"val/loss": abs(run.step - 2)}))
    trainer(run_dir=tmp_path, callbacks=[score, Checkpoint(best="val/loss", keep=1)]).fit(steps=4)
    trainer(run_dir=tmp_path, callbacks=[Checkpoint(every=1, keep=1)]).fit(steps=7)
    assert turret.load_weights(tmp_path, mlp(), best=True) == 2


def test_the_best_averaged_weights_can_be_loaded(tmp_path):
    ema, model = EMA(0.9), mlp()
    callbacks = [ema, Evaluate(examples(20), ema=ema), Checkpoint(best="val/loss")]
    history = trainer(run_dir=tmp_path, callbacks=callbacks).fit(epochs=4)
    turret.load_weights(tmp_path, model, best=True, ema=True)
    assert classify(model, *examples(20)).item() == pytest.approx(min(history["val/loss"]))


def test_a_checkpoint_is_no_run_directory(tmp_path):
    trainer(run_dir=tmp_path).fit(steps=1)
    with pytest.raises(turret.CheckpointError, match="which is one checkpoint"):
        trainer(run_dir=tmp_path / "checkpoints/step-000000001").fit(steps=2)


@pytest.mark.slow
def test_a_log_without_a_checkpoint_is_set_aside(tmp_path, warned):
    (tmp_path / "metrics.jsonl").write_text("mine\n")
    trainer(run_dir=tmp_path).fit(steps=1)
    assert [path.read_text() for path in tmp_path.glob("metrics.jsonl.*")] == ["mine\n"]
    assert "starts afresh" in warned()[0]


def test_evaluating_before_a_resume_warns_and_fit_of_no_steps_resumes(tmp_path, warned):
    first, second = trainer(run_dir=tmp_path), trainer(run_dir=tmp_path)
    first.fit(steps=3)
    assert second.evaluate(examples(9)) != first.evaluate(examples(9))
    second.fit(steps=0)
    assert second.evaluate(examples(9)) == first.evaluate(examples(9))
    assert ["only fit resumes" in text for text in warned()] == [True]


def test_callbacks_start_afresh_with_each_trainer_of_a_sweep():
    callbacks = [turret.every(1, lambda run: run.metrics.update({"val/loss": 1.0})), EarlyStopping(patience=2)]
    assert [len(trainer(callbacks=callbacks).fit(steps=9)["loss"]) for _ in range(2)] == [3, 3]


def test_what_would_never_take_effect_is_reported(warned):
    class Foreign(turret.Callback):
        def on_batch_end(self, trainer): ...

    with pytest.raises(turret.TurretError, match="Nothing would call `on_batch_end`"):
        trainer(callbacks=[Foreign()])
    trainer(data=Noisy())
    assert "taken for a whole batch" in warned()[-1]
    with pytest.raises(turret.TurretError, match="`wants` is filled only"):
        turret.on("train_end", print, wants=["logits"])
    with pytest.raises(turret.TurretError, match="another `name`"):
        trainer(callbacks=[Evaluate(examples(5)), Evaluate(examples(6))])


def test_a_list_of_batches_ends_its_epoch_with_its_last_step(tmp_path):
    run = trainer(data=[examples(8)] * 3, run_dir=tmp_path, callbacks=[Evaluate([examples(5)])])
    assert run.fit(steps=6).steps("val/loss") == [3, 6]
    run.add_callback(Checkpoint(every=7))  # in place of the default one
    run.fit(steps=8)
    assert (tmp_path / "checkpoints/step-000000007").exists()
