"""A short form of the chaos benchmark."""

import pytest

from benchmarks import chaos, survival


@pytest.mark.slow
def test_killed_and_resized_run_equals_the_calm_one_bit_for_bit(tmp_path):
    outcome = chaos.run(tmp_path, kills=6, seed=0, most_workers=3)

    assert outcome.equal == {"Weights and buffers": True, "Optimizer state": True, "metrics.jsonl": True}
    assert {kill.victim for kill in outcome.kills} == {"chief", "worker"}
    assert len({kill.workers for kill in outcome.kills}) > 1
    assert outcome.calm_losses[-1] < outcome.calm_losses[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.timeout(400)
@pytest.mark.slow
def test_kills_and_resizes_within_one_fit_change_no_bit(device, tmp_path):
    outcome = survival.run(tmp_path, kills=3, resizes=1, seed=0, most=3 if device == "cpu" else 2, device=device)

    assert outcome.equal == dict.fromkeys(["Weights and buffers", "Optimizer state", "EMA", "metrics.jsonl"], True)
    assert len(outcome.losses) == 3 and outcome.sizes
    assert sum(loss.steps == 0 for loss in outcome.losses) >= 2  # a kill inside the optimizer's kernel may cost some
