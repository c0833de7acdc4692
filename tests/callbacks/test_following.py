"""A metric that `Checkpoint` or `EarlyStopping` follows has to be logged, but not at once."""

import pytest

import turret
from tests.checkpoint.test_directory import folders, named
from tests.helpers import classify, examples, mlp, trainer
from turret.callbacks import Checkpoint, EarlyStopping, Evaluate

FOLLOWERS = [lambda name: EarlyStopping(name, mode="min"), lambda name: Checkpoint(best=name, mode="min")]
OTHERS = {
    "alone": list,
    "an evaluation without it": lambda: [Evaluate(examples(8), 2)],
    "a callback that logs nothing": lambda: [turret.every(2, lambda _: None)],
}


@pytest.mark.parametrize("others", OTHERS)
@pytest.mark.parametrize("follower", FOLLOWERS)
def test_one_that_nothing_logs_is_an_error_after_the_last_checkpoint(follower, others, tmp_path):
    with pytest.raises(turret.TurretError, match=r"follows 'val/bleu', which nothing has logged.*`loss`"):
        trainer(run_dir=tmp_path, callbacks=[follower("val/bleu"), *OTHERS[others]()]).fit(5)
    assert turret.load_weights(tmp_path, mlp()) == 5


def test_no_checkpoint_is_pruned_until_it_appears(tmp_path):
    def late(model, x, y):
        if turret.context().step > 5:
            turret.log("error", turret.context().step)
        return classify(model, x, y)

    with pytest.raises(turret.TurretError, match="give `fit` more steps"):
        trainer(tower=late, run_dir=tmp_path, callbacks=[Checkpoint(1, keep=1, best="error")]).fit(4)
    assert folders(tmp_path) == named(1, 2, 3, 4)
    trainer(tower=late, run_dir=tmp_path, callbacks=[Checkpoint(1, keep=1, best="error")]).fit(8)
    assert folders(tmp_path) == named(6, 8)


def score(run):
    run.metrics["val/loss"] = 1.0


@pytest.mark.parametrize("follower", FOLLOWERS)
@pytest.mark.parametrize(
    "source", [lambda: Evaluate(examples(8)), lambda: turret.every(4, score), lambda: turret.on("epoch_end", score)]
)
def test_a_fit_may_end_before_its_first_evaluation(follower, source, tmp_path, warned):
    run = trainer(run_dir=tmp_path, callbacks=[source(), follower("val/loss")])
    assert "val/loss" not in run.fit(3)
    assert run.fit(4).steps("val/loss") == [4]
    assert not warned()


def test_checkpoints_before_the_first_evaluation_do_not_pile_up(tmp_path):
    trainer(run_dir=tmp_path, callbacks=[Evaluate(examples(8), 99), Checkpoint(1, keep=2, best="val/loss")]).fit(6)
    assert folders(tmp_path) == named(5, 6)
