"""The comparison runs, and notices a contender that does other work. No test here looks at a speed."""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks import callback_cost, growth, replay, same_work
from benchmarks.contenders import CONTENDERS, fsdp2, pytorch
from benchmarks.gpu import __main__ as gpu
from benchmarks.gpu.workloads import padded_text
from benchmarks.job import Job, any_order, latest
from benchmarks.large import __main__ as large
from benchmarks.uneven import race
from benchmarks.uneven.workloads import Encoder, log_normal_text
from benchmarks.workloads import GPT, WORKLOADS
from tests.helpers import ON_STANDIN, slow

JOB = Job(WORKLOADS["tiny"], "cpu", stops=[8, 16, 100])


def compare(options):
    """The rows of the tables that `benchmarks.compare` prints."""
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.compare", *options.split()],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stdout + done.stderr
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in done.stdout.splitlines()]


@pytest.mark.slow
def test_compare_finds_that_turret_and_its_peers_do_the_same_work():
    rows = compare("--workloads tiny --contenders plain tuned-ddp turret --rounds 2 --seconds 0.01")

    assert [row[0].split(" (")[0] for row in rows if row[-1] == "yes"] == [
        "Plain loop",
        "Tuned DDP",
        "Turret",
    ]
    assert any(row[0] == "Two workers against tuned DDP" and "goal" in row[1] for row in rows)


@pytest.mark.parametrize(
    ("contenders", "ratio"),
    [
        ("turret-sharded zero", "`ShardedOptimizer` against ZeRO"),
        ("turret-fully-sharded fsdp2", "`FullySharded` against FSDP2"),
    ],
    ids=["zero", "fsdp2"],
)
@pytest.mark.slow
def test_compare_finds_that_sharding_and_its_peer_do_the_same_work(contenders, ratio):
    rows = compare(f"--workloads tiny --contenders {contenders} --rounds 1 --seconds 0.001")

    assert sum(row[-1] == "yes" for row in rows) == 2
    assert any(row[0] == ratio and "goal" in row[1] for row in rows)


@pytest.mark.parametrize(("workload", "units"), [("tiny", 0), ("wide", 3), ("cnn", 1), ("gpt", 4), ("deep", 24)])
def test_fsdp2_gets_a_unit_for_each_large_block(workload, units):
    with torch.device("meta"):
        model = WORKLOADS[workload].architecture()
    assert len(list(fsdp2.blocks(model))) == units


@pytest.mark.slow
def test_compare_reports_peak_memory():
    rows = compare("--contenders plain --rounds 0 --memory tiny")

    (row,) = (row for row in rows if row[0] == "Plain loop")
    total, largest, whole_run = (int(cell.removesuffix(" MB").replace(",", "")) for cell in row[1:])
    assert min(total, largest) > 0
    assert total <= whole_run


@pytest.mark.parametrize("case", growth.COUPLED)
def test_towers_that_wait_for_each_other_do_the_work_of_the_plain_loop(case, monkeypatch):
    monkeypatch.setattr(growth, "LAPS", 1)
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    with torch.random.fork_rng():
        ours, plain = (growth.train_coupled(case, towers=2, lap_steps=1, plain=plain) for plain in (False, True))
    assert ours.loss == pytest.approx(plain.loss, rel=1e-3)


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


def gpu_rows(capsys, options):
    contenders = ["--contenders", "one-graph", "turret", "turret-graphs"]
    status = gpu.main([*contenders, "--rounds=1", "--seconds=1e-9", *options])
    lines = capsys.readouterr().out.splitlines()
    return status, [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


@pytest.fixture
def small_gpt(monkeypatch):
    """`gpt124m` in all but size."""
    model = partial(GPT, layers=1, width=16, heads=2, tokens=8, vocabulary=64, tied=True)
    small = replace(gpu.WORKLOADS["gpt124m"], architecture=model, data=partial(padded_text, 8, 64, 256))
    monkeypatch.setitem(gpu.WORKLOADS, "gpt124m", small)
    if ON_STANDIN:  # where convolutions in bf16 can take seconds each
        monkeypatch.setitem(gpu.WORKLOADS, "resnet18", replace(gpu.WORKLOADS["resnet18"], bf16=False))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # to be put back


@pytest.mark.cuda
@pytest.mark.parametrize("workload", ["tiny", "gpt124m", slow("resnet18")])
def test_the_gpu_benchmark_finds_that_all_do_the_same_work(workload, small_gpt, capsys, warned):
    status, rows = gpu_rows(capsys, ["--workloads", workload, "--batch-size", "8"])
    assert [row[0] for row in rows if row[-1] == "yes"] == ["loop", "one-graph", "turret", "turret-graphs"]
    assert (status, warned()) == (0, [])


@pytest.mark.cuda
def test_the_gpu_benchmark_cuts_ragged_batches(small_gpt, capsys, monkeypatch):
    model = partial(Encoder, layers=1, width=8, heads=2, vocabulary=64)
    small = replace(gpu.WORKLOADS["ragged"], architecture=model, data=partial(log_normal_text, 64, 256), bf16=False)
    monkeypatch.setitem(gpu.WORKLOADS, "ragged", small)
    status, rows = gpu_rows(capsys, ["--workloads", "ragged", "--batch-size", "8"])
    assert (status, [row[0] for row in rows if row[-1] == "yes"]) == (0, ["loop", "turret"])


@pytest.mark.slow
def test_the_race_on_uneven_examples_finds_that_all_do_the_same_work(capsys, monkeypatch):
    model = partial(Encoder, layers=1, width=8, heads=2, vocabulary=256)
    monkeypatch.setitem(race.UNEVEN, "ragged", replace(race.UNEVEN["ragged"], architecture=model))
    monkeypatch.setitem(race.RIVALS, "ragged", race.RIVALS["ragged"][:1])
    assert race.run("ragged", rounds=1)
    assert capsys.readouterr().out.count("| yes") == 3


@pytest.mark.cuda
def test_and_notices_one_that_does_not(small_gpt, capsys, monkeypatch):
    monkeypatch.setitem(
        gpu.CONTENDERS,
        "turret",
        lambda turn: gpu.CONTENDERS["loop"](replace(turn, data=[each.flip(0) for each in turn.data])),
    )
    status, rows = gpu_rows(capsys, ["--workloads", "tiny"])
    assert (status, [row[0] for row in rows if row[-1] == "**no**"]) == (1, ["turret"])


@pytest.mark.parametrize("seed", range(3))
def test_the_replay_benchmark_has_its_faults_named(seed):
    assert replay.is_named(seed)


def test_the_cost_of_an_idle_callback_can_be_measured():
    assert callback_cost.seconds(5, callback_cost.Tokenised(300), "epoch_end", 1) > 0


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_large_models_contenders_train_resume_and_agree(disk):
    size = large.Size(128, 2, words=50)
    names = [name for name in large.CONTENDERS if name != "FSDP2, tuned for memory"]
    results = [large.start_and_resume(name, size, disk, [2, 3]) for name in names]
    ours, *others = ([loss for leg in legs for loss in leg.times.losses] for legs in results)
    assert len(ours) == 3 and all(theirs == pytest.approx(ours, rel=1e-4) for theirs in others)
    assert size.parameters == large.runs.llama(size).num_parameters()
