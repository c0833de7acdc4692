"""A request that cannot be honoured is an error, and its likes that can are not."""

import pytest
from torch.optim.lr_scheduler import ReduceLROnPlateau

import turret
from tests.lost import BATCHES, mse, saved_steps, trainer_of
from turret import callbacks


def plateau(optimizer):
    return ReduceLROnPlateau(optimizer, patience=0, threshold=0.99)


@pytest.mark.parametrize(("others", "step"), [([], 0), ([turret.every(1, lambda _: None)], 8)])
def test_a_plateau_scheduler_that_nothing_steps_is_refused(others, step):
    trainer = trainer_of(schedule=plateau, callbacks=others)
    with pytest.raises(turret.TurretError, match="Nothing steps the ReduceLROnPlateau"):
        trainer.fit(epochs=4)
    assert trainer.step == step


def test_a_script_or_its_callback_may_step_a_plateau_scheduler():
    stepping = turret.on("epoch_end", lambda trainer: trainer.scheduler.step(1.0))
    assert trainer_of(schedule=plateau, callbacks=[stepping]).fit(epochs=3)["lr"][-1] == pytest.approx(0.01)
    trainer = trainer_of(schedule=plateau)
    for epochs in (1, 2, 3):
        trainer.fit(epochs=epochs)
        trainer.scheduler.step(1.0)
    assert trainer.history["lr"][-1] == pytest.approx(0.01)


def test_a_plateau_scheduler_that_would_punish_progress_is_refused():
    with pytest.raises(turret.TurretError, match='mode="max"'):
        trainer_of(schedule=plateau, callbacks=[callbacks.Evaluate(BATCHES, monitor="accuracy")]).fit(1)


def test_more_epochs_than_a_generator_has_are_refused_at_once():
    trainer = trainer_of(data=(batch for batch in BATCHES))
    with pytest.raises(turret.TurretError, match="only one pass"):
        trainer.fit(epochs=3)
    assert trainer.fit(epochs=1).last_step == 4


@pytest.mark.parametrize("limit", [{"steps": 9}, {"epochs": 2}])
def test_data_that_ends_before_the_limit_is_an_error_after_a_save(limit, tmp_path):
    with pytest.raises(turret.TurretError, match="ran dry after step 4"):
        trainer_of(tmp_path, data=iter(BATCHES)).fit(**limit)
    assert saved_steps(tmp_path) == [4]
    assert trainer_of(data=iter(BATCHES)).fit().last_step == 4


def test_a_hook_that_nothing_would_call_is_refused():
    class Export(turret.Callback):
        on_gpu = False

        def on_train_epoch_end(self, trainer):
            trainer.metrics["exported"] = 1

    class Adapted(Export):
        def on_epoch_end(self, trainer):
            self.on_train_epoch_end(trainer)

    with pytest.raises(turret.TurretError, match="Nothing would call `on_train_epoch_end` of Export"):
        trainer_of(callbacks=[Export()])
    assert trainer_of(callbacks=[Adapted()]).fit(epochs=2).steps("exported") == [4, 8]


def test_an_evaluation_before_its_ema_is_refused_where_it_would_lag():
    def losses(order, **options):
        ema = callbacks.EMA()
        return trainer_of(callbacks=[ema, callbacks.Evaluate(BATCHES, ema=ema, **options)][::order]).fit(8)["val/loss"]

    with pytest.raises(turret.TurretError, match="Put it before the Evaluate"):
        losses(-1, every=4)
    assert losses(-1) == losses(1, every=4)


def test_an_evaluation_that_gives_no_metric_is_refused():
    with pytest.raises(turret.TurretError, match="gave no metric"):
        trainer_of(callbacks=[callbacks.Evaluate(BATCHES, tower=lambda m, x, y: [mse(m, x, y), None][1])]).fit(4)


def test_a_scheduler_whose_step_needs_an_argument_is_refused():
    class ToldItsEpoch:
        def __init__(self, optimizer):
            self.step, self.state_dict, self.load_state_dict = (lambda epoch: None), dict, print

    with pytest.raises(turret.TurretError, match="ToldItsEpoch, needs an argument"):
        trainer_of(schedule=ToldItsEpoch)
