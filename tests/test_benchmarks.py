"""The comparison runs, and notices a contender that does other work. No test here looks at a speed."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import same_work
from benchmarks.contenders import CONTENDERS, pytorch
from benchmarks.job import Job, any_order, latest
from benchmarks.workloads import WORKLOADS

JOB = Job(WORKLOADS["tiny"], "cpu", stops=[8, 16, 100])


def test_compare_finds_that_turret_and_its_peers_do_the_same_work():
    options = "--workloads tiny --contenders plain tuned-ddp turret --rounds 2 --seconds 0.01"
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.compare", *options.split()],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stdout + done.stderr
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in done.stdout.splitlines()]
    assert [row[0].split(" (")[0] for row in rows if row[-1] == "yes"] == [
        "Plain loop",
        "Tuned DDP",
        "Turret",
    ]
    assert any(row[0] == "Two workers against tuned DDP" and "goal" in row[1] for row in rows)


def plain_run(job):
    evidence, weights = same_work.Evidence(), []

    def pause(model):
        evidence.labels.append(latest["labels"].numpy())
        weights.append(same_work.weights_of(model))

    pytorch.train(job, pause)
    evidence.warm_weights, evidence.final_weights = weights[0], weights[-1]
    return evidence


def faults(evidence):
    """Of a contender that runs beside two honest ones."""
    with torch.random.fork_rng():
        honest = plain_run(JOB)
        findings = same_work.check(JOB, [(CONTENDERS["plain"], each) for each in (honest, honest, evidence)])
    assert findings[0].faults == findings[1].faults == []
    return findings[2].faults


@pytest.mark.parametrize(
    ("job", "fault"),
    [
        (replace(JOB, order=lambda seed, epoch, length: any_order(seed + 1, epoch, length)), "other batches"),
        (replace(JOB, stops=[8, 15, 100]), "other batches"),
        (replace(JOB, stops=[7, 16, 100]), "other weights"),
    ],
    ids=["another shuffle", "a step short in a turn", "a step short in the warm-up"],
)
def test_other_work_fails_the_check(job, fault):
    assert fault in faults(plain_run(job))


def test_another_learning_rate_fails_the_check(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pytorch, "LEARNING_RATE", 1.2e-3)
        evidence = plain_run(JOB)
    assert faults(evidence) == ["other weights"]


def test_a_contender_that_stops_learning_after_the_warm_up_fails_the_check():
    evidence = plain_run(JOB)
    evidence.final_weights = evidence.warm_weights
    assert faults(evidence) == ["other final loss"]
