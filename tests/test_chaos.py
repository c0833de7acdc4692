"""A short form of the chaos benchmark."""

from benchmarks import chaos


def test_killed_and_resized_run_equals_the_calm_one_bit_for_bit(tmp_path):
    outcome = chaos.run(tmp_path, kills=6, seed=0, most_workers=3)

    assert outcome.equal == {"Weights and buffers": True, "Optimizer state": True, "metrics.jsonl": True}
    assert {kill.victim for kill in outcome.kills} == {"chief", "worker"}
    assert len({kill.workers for kill in outcome.kills}) > 1
    assert outcome.calm_losses[-1] < outcome.calm_losses[0]
