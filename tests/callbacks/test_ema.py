import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import turret
from tests import oracle
from tests.helpers import assert_close, assert_identical, classify, examples, mlp, on_every_layout, sgd, trainer
from turret.callbacks import EMA, Evaluate, Restore


def by_hand(steps, towers, decay):
    """The trained model, and its average after each step."""
    model, averages = mlp(), [mlp()]

    @torch.no_grad()
    def after(step):
        d, average = min(decay, (1 + step) / (10 + step)), copy.deepcopy(averages[-1])
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.copy_(d * old + (1 - d) * new)
        averages.append(average)

    oracle.train(model, classify, sgd(model), examples(), batch_size=32, towers=towers, steps=steps, after=after)
    return model, averages


@on_every_layout
def test_the_average_is_evaluated_on_every_worker_and_training_is_undisturbed(devices, strategy):
    ema, (x, y) = EMA(0.4), examples(21)
    callbacks = [ema, Evaluate((x, y), every=3, ema=ema)]
    with trainer(devices=devices, strategy=strategy, towers=3, callbacks=callbacks) as run:
        history = run.fit(steps=10)
    model, averages = by_hand(10, 3, 0.4)
    assert history["val/loss"] == pytest.approx([F.cross_entropy(averages[s](x), y).item() for s in (3, 6, 9)], 1e-5)
    with ema.swapped():
        assert_close(run.model, averages[10])
    assert_close(run.model, model)


@pytest.mark.parametrize("towers", [1, 4])
def test_the_average_advances_once_a_step_whatever_the_towers(towers):
    ema = EMA()
    with trainer(towers=towers, callbacks=[ema]) as run:
        run.fit(steps=3)
        run.fit(steps=6)
    with ema.swapped():
        assert_close(run.model, by_hand(6, towers, 0.999)[1][6])


def test_a_resume_on_other_devices_gives_the_same_bits(tmp_path):
    def average(legs, run_dir):
        for steps, devices, strategy in legs:
            ema = EMA(0.9)
            options = {"devices": devices, "strategy": strategy, "run_dir": run_dir}
            with trainer(towers=3, exact=True, callbacks=[ema], **options) as run:
                run.fit(steps=steps)
        with ema.swapped():
            return copy.deepcopy(run.model)

    legs = [(3, 2, "auto"), (7, 3, "sharded_optimizer"), (7, 1, "auto")]
    assert_identical(average(legs, tmp_path), average([(7, 1, "auto")], None))


def test_swapping_is_in_place_and_is_undone_after_an_error():
    ema = EMA()
    with trainer(callbacks=[ema]) as run:
        run.fit(steps=4)
    before, address = copy.deepcopy(run.model), run.model[0].weight.data_ptr()
    with pytest.raises(KeyError) as caught, ema.swapped():
        raise KeyError(run.model[0].weight.data_ptr())
    assert caught.value.args == (address,)
    assert_identical(run.model, before)


def test_the_average_starts_from_restored_weights_wherever_restore_stands(tmp_path):
    torch.save(mlp().state_dict(), tmp_path / "start.pt")
    model, ema = mlp(), EMA()
    model[0].weight.data.add_(5)
    with trainer(model, callbacks=[ema, Restore(tmp_path / "start.pt")]) as run:
        run.fit(steps=2)
    with ema.swapped():
        assert_close(model, by_hand(2, 1, 0.999)[1][2])


def test_half_precision_weights_are_averaged_in_float32_and_frozen_ones_not_until_thawed():
    model, ema, seen = mlp().bfloat16(), EMA(), []
    model[0].requires_grad_(False)
    x, y = examples()

    def thaw(run):
        seen.append({name: average.dtype for name, average in ema.state_dict()["averages"].items()})
        model[0].requires_grad_(True)

    with trainer(model, data=(x.bfloat16(), y), batch_size=32, callbacks=[ema, turret.every(1, thaw)]) as run:
        run.fit(steps=2)
    assert seen == [
        dict.fromkeys(["2.weight", "2.bias"], torch.float32),
        dict.fromkeys(model.state_dict(), torch.float32),
    ]


def test_misuse_is_explained():
    for decay in (1, -0.1, "0.9", float("nan")):
        with pytest.raises(turret.TurretError, match="`decay`"):
            EMA(decay)
    ema = EMA()
    with pytest.raises(turret.TurretError, match="Add it to `callbacks`"), ema.swapped():
        pass
    with pytest.raises(turret.TurretError, match="in `callbacks` too"):
        trainer(callbacks=[Evaluate(examples(), ema=ema)]).fit(steps=1)
    run = trainer(callbacks=[ema])
    run.fit(steps=1)
    with pytest.raises(turret.TurretError, match="Call fit outside"), ema.swapped():
        run.fit(steps=2)
    assert run.step == 1


@pytest.mark.slow
def test_under_a_launcher_every_rank_can_swap_the_average_in(tmp_path):
    script = """
import sys, torch, turret
from tests.helpers import examples, trainer

rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}/store", rank=rank, world_size=2)
ema = turret.callbacks.EMA()
with trainer(callbacks=[ema]) as run:
    run.fit(steps=4)
    with ema.swapped():
        run.evaluate(examples(8))
        average = {name: tensor.clone() for name, tensor in run.model.state_dict().items()}
torch.save([average, run.model.state_dict()], f"{sys.argv[2]}/{rank}.pt")
torch.distributed.destroy_process_group()
"""
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | loopback}
    ranks = [subprocess.Popen([sys.executable, "-c", script, rank, tmp_path], **options) for rank in "01"]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    model, averages = by_hand(4, 2, 0.999)
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), [averages[4].state_dict(), model.state_dict()])
