"""Errors and deaths in generation and scoring lose nothing, and bad rounds and arguments get clear errors."""

import itertools
import os
import random
import signal
import sys
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import turret
from tests.distributed.jobs import assert_same
from tests.distributed.processes import TORCHRUN, on_own_host, run, started
from tests.helpers import classify, examples, slow, trainer
from tests.rollouts import job

SCRIPT = ["-m", "tests.rollouts.job"]


def failing(function, marker, step=9):
    """It raises after it has done its work, from this step on, while `marker` exists."""

    def fails(*arguments):
        result = function(*arguments)
        if turret.context().step >= step and marker.exists():
            raise KeyError("no such word")
        return result

    marker.touch()
    return fails


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("name", ["generate", "score"])
def test_an_error_names_the_round_and_loses_no_step(name, devices, tmp_path):
    def train():
        own = job.Score()
        functions = {"generate": job.generate, "score": own}
        functions[name] = failing(functions[name], tmp_path / "broken", 9 if is_broken else 99)
        with job.run(devices=devices, run_dir=tmp_path / "run", **functions) as trained:
            trained.fit(12)
        return trained.model.state_dict(), own.seen

    is_broken = True
    with pytest.raises(turret.TowerError, match=r"(?s)n round 3, before step 9.*KeyError: 'no such word'"):
        train()
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000000008"]
    is_broken, expected = False, job.outcome(12)
    assert_same(train(), (expected["weights"], expected["seen"]))


def test_a_towers_error_keeps_the_round_that_was_just_made(tmp_path):
    options = {"generate": job.noting(job.generate, tmp_path / "calls"), "run_dir": tmp_path / "run"}
    with pytest.raises(turret.TowerError, match="at step 9"):
        job.outcome(12, tower=failing(job.tower, tmp_path / "broken"), **options)
    calls = (tmp_path / "calls").read_text()
    assert_same(job.outcome(10, **options), job.outcome(10))
    assert (tmp_path / "calls").read_text() == calls


def logging(name, function):
    return lambda *arguments: turret.log(name, 1) or function(*arguments)


def holding_itself(own):
    own[0]["itself"] = own
    return own


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generate": lambda model, prompts: []}, "round 1.*`generate` returned no example"),
        ({"generate": lambda model, prompts: prompts}, r"round 1.*returned int64\[1\], but it must return a list"),
        ({"generate": lambda model, prompts: [threading.Lock()], "devices": 2}, "round 1.*cannot be pickled"),
        ({"generate": lambda model, prompts: [turret.context().state.update(a=1)]}, "does not last from round to"),
        ({"score": lambda own: []}, "round 1.*`score` kept no example"),
        ({"score": lambda own: None}, "round 1.*`score` failed. It returned None, but it must return a list"),
        ({"score": lambda own: [{"a": 1, "b": range(2)}]}, "round 1.*cannot be saved: `examples/0/b` is a range"),
        ({"score": lambda own: [1.0] * len(own)}, "round 1.*returned only numbers"),
        ({"score": holding_itself}, "round 1.*holds itself"),
        ({"score": logging("sampled", job.Score())}, "`sampled`, and so does `generate`"),
        ({"score": logging("loss", job.Score())}, "round 1.*a metric's name is a string other than"),
        ({"tower": logging("reward", job.tower)}, "The tower logs `reward`, and so does"),
        ({"own": {"collate_fn": None}, "towers": 1}, "field 'tokens' cannot be stacked.*`collate_fn`"),
    ],
)
def test_a_bad_round_gets_a_clear_error(options, message, tmp_path):
    with pytest.raises(turret.TurretError, match=f"(?s){message}"):
        job.run(run_dir=tmp_path, **options).fit(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"own": {"size": 0}}, "`size` must be a whole number"),
        ({"own": {"passes": 1.5}}, "`passes` must be a whole number"),
        ({"own": {"lengths": [1, 2]}}, "`lengths` of Rollouts must be a function"),
        ({"generate": None}, "`generate` of Rollouts must be a function"),
        ({"prompts": []}, "`prompts` of Rollouts: `data` is empty"),
        ({"prompts": DataLoader(job.PROMPTS)}, "`size` of Rollouts is 4, but the DataLoader"),
        ({"lengths": len}, "pass `lengths` to the Rollouts"),
        ({"towers": "auto"}, 'cannot be "auto"'),
        ({"strategy": turret.Async(), "exact": False, "devices": 2}, "does not take Rollouts"),
        ({"generate": (lambda lock: lambda model, x: lock)(threading.Lock()), "devices": 2}, "generate"),
    ],
)
def test_the_constructor_refuses_what_cannot_work(options, message):
    with pytest.raises(turret.TurretError, match=message):
        job.run(**options)


def test_rollouts_are_only_for_the_primary_objective():
    rollouts, model = turret.Rollouts(job.generate, job.PROMPTS, size=2), job.policy()
    with pytest.raises(turret.TurretError, match="only be the Trainer's own"):
        trainer().evaluate(rollouts)
    with pytest.raises(turret.TurretError, match="Objective data of its own"):
        job.run(model=model, secondary=[turret.Objective(job.tower, torch.optim.SGD(model.parameters()), name="other")])


@pytest.mark.parametrize("strategy", ["auto", "fully_sharded"])
def test_a_generate_whose_examples_would_depend_on_the_devices_is_refused(strategy):
    def train(noise, **options):
        def generate(model, x, y):
            return list(zip(model(x).sum(1, True) + x + noise(), y, strict=True))

        rollouts = turret.Rollouts(generate, examples(), size=8)
        with trainer(tower=classify, data=rollouts, devices=2, strategy=strategy, **options) as own:
            return own.fit(3)

    calls, notes = itertools.count(), []
    with pytest.raises(turret.TowerError, match=r"round 1, `generate` changes `.*calls.*depend on the devices"):
        train(lambda: next(calls))
    with pytest.raises(turret.TowerError, match="rules out `exact`"):
        train(lambda: np.random.default_rng().random(), exact=True)
    train(lambda: notes.append(1) or np.random.default_rng().random())
    train(lambda: notes.append(1) or random.random(), exact=True)


@pytest.mark.parametrize("start", [1, 9])
@pytest.mark.parametrize("kind", [float, torch.tensor, np.array])
def test_so_is_one_that_anneals_too_slowly_for_a_sample_to_show_it(kind, start):
    temperature = [kind(1.0)]

    def generate(model, prompts):
        if turret.context().step >= start:
            temperature[0] *= 0.999
        drawn = [torch.multinomial((model(each) / float(temperature[0])).softmax(0), 20, True) for each in prompts]
        return [{"tokens": tokens} for tokens in drawn for _ in range(2)]

    with pytest.raises(turret.TowerError, match=r"changes `.*temperature.*depend on the devices"):
        job.outcome(30, generate=generate, devices=2, exact=False)


class Critic:
    """A `score` that trains a baseline, too large for a plain copy, and loads its judge when it first needs that."""

    def __init__(self, fails_at=None):
        torch.manual_seed(1)
        self.value, self.judge, self.fails_at = torch.nn.Embedding(job.WORDS, 5000), None, fails_at
        self.optimizer = torch.optim.Adam(self.value.parameters(), 0.1)

    def __call__(self, examples):
        self.judge = self.judge or torch.nn.Threshold(3, 0).eval()
        tokens = torch.stack([each["tokens"][:2] for each in examples])
        errors = self.judge(tokens[:, 1].float()) - self.value(tokens[:, 0]).mean(1)
        errors.square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        assert turret.context().step != self.fails_at
        return [each | {"advantage": error} for each, error in zip(examples[1:], errors.tolist(), strict=False)]


def test_a_critic_in_score_comes_through_verify_an_error_and_resumes(tmp_path):
    def train(steps, score, **options):
        with job.run(score=score, **options) as own:
            assert not options or own.verify().ok
            own.fit(steps)
        return own.model.state_dict(), score.value.state_dict()

    train(2, Critic(), run_dir=tmp_path)
    with pytest.raises(turret.TowerError, match="round 3"):
        train(16, Critic(fails_at=9), run_dir=tmp_path, devices=2)
    assert (tmp_path / "checkpoints/step-000000008").exists()
    assert_same(train(16, Critic(), run_dir=tmp_path), train(16, Critic()))


def test_nothing_is_saved_if_a_failed_score_cannot_be_taken_back(tmp_path, warned):
    table, score = torch.zeros(1 << 15), job.Score()
    with pytest.raises(turret.TowerError, match="round 3"):
        job.run(
            score=failing(lambda own: [table.add_(1), score(own)][1], tmp_path / "x"), run_dir=tmp_path / "run"
        ).fit(12)
    assert not list(tmp_path.glob("run/checkpoints/*")) and "Step 8 could not be saved" in warned()[0]


def dying(function, folder, steps):
    """The last tower's process dies once in its first call at or after each of the `steps`."""
    chief = os.getpid()

    def dies(*arguments):
        due = [step for step in steps if step <= turret.context().step and not (folder / str(step)).exists()]
        if due and os.getpid() != chief and turret.context().tower in (2, 3):
            (folder / str(due[0])).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments)

    folder.mkdir()
    return dies


@pytest.mark.parametrize(
    ("strategy", "deaths"), [("auto", 2), ("fully_sharded", 2), slow("auto", 20), slow("fully_sharded", 20)]
)
def test_workers_that_die_in_generation_and_in_training_change_no_bit(strategy, deaths, tmp_path):
    steps, score = 4 * deaths + 12, job.Score()
    with job.run(
        dying(job.generate, tmp_path / "generating", range(5, 4 * deaths, 8)),
        score,
        dying(job.tower, tmp_path / "training", range(2, 4 * deaths, 8)),
        devices=2,
        strategy=strategy,
        run_dir=tmp_path / "run",
        restarts=deaths,
        callbacks=[turret.callbacks.Checkpoint(every=3), turret.every(1, lambda own: own.resize(2))],
    ) as rough:
        rough.fit(steps)
    assert [len(list((tmp_path / name).iterdir())) for name in ("generating", "training")] == [deaths // 2] * 2
    calm = job.outcome(steps)
    assert_same(
        (rough.model.state_dict(), dict(rough.history), score.seen), (calm["weights"], calm["history"], calm["seen"])
    )


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_job_that_is_killed_20_times_ends_with_the_same_samples_and_bits(tmp_path):
    chance, calls, places = random.Random(0), tmp_path / "calls", set()
    calls.touch()
    for _ in range(20):
        layout = chance.randint(1, 4), chance.choice(["auto", "fully_sharded"])
        death = len(calls.read_text().splitlines()) + chance.randint(8, 22)
        with started([sys.executable, *SCRIPT, tmp_path, *layout, death], tmp_path / "killed.log") as script:
            script.finish(-signal.SIGKILL)
        places.add(calls.read_text().splitlines()[death - 1].split()[0])
    assert places == {"generate", "tower"} and list((tmp_path / "run/checkpoints").glob("step-*"))
    run([sys.executable, *SCRIPT, tmp_path, 2, "fully_sharded"], tmp_path)
    assert_same(torch.load(tmp_path / "outcome.pt"), job.outcome(epochs=4))


@pytest.mark.slow
def test_torchrun_resumes_within_a_round(tmp_path):
    job.outcome(5, run_dir=tmp_path / "run")
    run(on_own_host(*TORCHRUN, "--standalone", "--nproc-per-node=2", *SCRIPT, tmp_path, "auto", "auto"), tmp_path)
    assert_same(torch.load(tmp_path / "outcome.pt"), job.outcome(epochs=4))
