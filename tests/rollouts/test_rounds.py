"""Training on `Rollouts` equals a plain loop, on any workers and with any kind of prompts."""

import dataclasses
import itertools
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import turret
from tests.distributed.jobs import assert_same
from tests.helpers import assert_close, classify, examples, mlp, on_every_layout, slow, trainer
from tests.rollouts import job
from turret.callbacks import Branch, Evaluate, Profile
from turret.checkpoint import packing
from turret.distributed import devices as machine
from turret.strategies.fully_sharded.schedule import CollectiveSchedule


@on_every_layout
def test_rounds_equal_a_plain_loop(devices, strategy, warned):
    expected, rewards = job.in_plain_pytorch(epochs=2)
    with job.run(devices=devices, strategy=strategy, exact=False) as run:
        history = run.fit(epochs=2)
    assert_close(run.model, expected)
    assert dict(zip(history.steps("reward"), history["reward"], strict=True)) == pytest.approx(rewards)
    assert history.steps("sampled") == list(rewards)
    assert sum(history["sampled"]) == 2 * sum(2 + prompt % 2 for prompt in job.PROMPTS.tolist())
    assert run.examples == job.PASSES * (sum(history["sampled"]) - 6) and warned() == []


@pytest.mark.parametrize(
    ("devices", "strategy"),
    [
        (4, "auto"),
        (3, "fully_sharded"),
        *(slow(count, kind) for count in (2, 4) for kind in ("replicated", "sharded_optimizer", "fully_sharded")),
        slow(1, turret.FullySharded(offload=True)),
    ],
)
def test_exact_gives_the_same_samples_and_bits(devices, strategy):
    own = {"lengths": lambda example: len(example["tokens"])}
    assert_same(job.outcome(15, devices=devices, strategy=strategy, own=own), job.outcome(15, devices=1, own=own))


def seen_by(prompts, steps, devices=1, **options):
    """The arguments that `generate` gets in each round."""
    rounds = []

    def generate(model, *args, **kwargs):
        return [{"x": torch.zeros(6), "y": 0, "got": kwargs or args}]

    def score(own):
        rounds.append([each.pop("got") for each in own])
        return own

    with trainer(data=turret.Rollouts(generate, prompts, size=2, score=score), devices=devices, **options) as run:
        run.fit(steps)
    return rounds


def test_text_in_prompts_stays_a_list_with_an_item_for_each():
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert seen_by(["a", "a"], 1) == [[(["a", "a"],)]]
    assert seen_by(iter([chat, chat[:1]]), 1) == [[([chat, chat[:1]],)]]
    assert_same(seen_by([("a", 3)] * 2, 1)[0][0][1], torch.tensor([3, 3]))
    ((got,),) = seen_by([{"prompt": chat, "ids": [1, 2]}] * 2, 1)
    assert got["prompt"] == [chat, chat] and got["ids"].tolist() == [[1, 2], [1, 2]]
    loader = DataLoader(["a", "b", "c"], batch_size=2, collate_fn=lambda texts: {"joined": "".join(texts)})
    assert seen_by(loader, 2) == [[{"joined": "ab"}], [{"joined": "c"}]]


@pytest.mark.parametrize("values", [[None, None], [1, None], [[1], [2, 3]], [[], []], [1 << 70, 1], [range(2), b""]])
def test_so_does_any_field_that_cannot_be_stacked(values):
    assert seen_by(({"extra": each} for each in values), 1) == [[{"extra": values}]]


def test_held_out_data_is_collated_as_prompts_for_another_tower_and_as_examples_for_the_training_tower():
    chats, held_out = (
        [[{"role": "user", "content": text}] for text in "abc"],
        [{"tokens": torch.arange(n), "advantage": 1.0} for n in (2, 4)],
    )
    with job.run(devices=2, towers=2) as run:
        assert run.predict(chats, "seen", tower=lambda model, own: turret.expose("seen", own))["seen"] == chats
        loss = run.evaluate(held_out)["loss"]
    assert loss == pytest.approx(job.tower(run.model.eval(), *job.collate(held_out)).value.item())


def test_the_best_checkpoint_is_that_of_the_best_round(tmp_path):
    history = job.outcome(24, run_dir=tmp_path, callbacks=[turret.callbacks.Checkpoint(every=4, best="reward")])[
        "history"
    ]
    expected = job.in_plain_pytorch(epochs=3)[1]
    expected = dict(list(expected.items())[: len(history["reward"])])
    assert turret.load_weights(tmp_path, job.policy(), best=True) == max(expected, key=expected.get)


def test_an_array_that_each_tower_fills_anew_is_copied():
    observation, seen = np.zeros(6, np.float32), []

    def generate(model, number):
        observation[:] = number.item()
        return [(observation, 0)]

    def score(own):
        seen.extend(x[0] for x, _ in own)
        return own

    trainer(data=turret.Rollouts(generate, torch.arange(3), size=3, score=score), towers=3).fit(1)
    assert sorted(seen) == [0, 1, 2]


class Prompts:
    def __iter__(self):
        return iter(job.PROMPTS[:8])  # its end shows only when it is read on


@pytest.mark.parametrize("prompts", [job.PROMPTS, Prompts()], ids=["tensor", "stream"])
def test_a_resume_anywhere_generates_and_scores_nothing_again(prompts, tmp_path):
    expected = job.outcome(14, prompts=prompts, generate=job.noting(job.generate, tmp_path / "once"))
    options = {
        "prompts": prompts,
        "generate": job.noting(job.generate, tmp_path / "calls"),
        "run_dir": tmp_path / "run",
    }
    for steps, devices in (1, 1), (3, 2), (4, 1), (8, 1), (9, 3), (14, 1):
        resumed = job.outcome(steps, devices=devices, allow=("replay",), **options)
    assert_same(resumed, expected)
    assert sorted((tmp_path / "calls").read_text().splitlines()) == sorted((tmp_path / "once").read_text().splitlines())
    assert expected["epoch"] == 1


@pytest.mark.parametrize("prompts", [job.PROMPTS, Prompts()], ids=["tensor", "stream"])
def test_further_fits_a_resize_and_an_evaluation_change_nothing(prompts):
    held_out = DataLoader([{"tokens": torch.arange(3), "advantage": 1.0}], collate_fn=lambda e: job.collate([dict(*e)]))
    callbacks = [turret.at(6, lambda run: run.resize(3)), Evaluate(held_out, every=3), Profile()]
    with job.run(prompts=prompts, devices=2, callbacks=callbacks) as run:
        for steps in (2, 4, 14):
            run.fit(steps)
    assert_same(run.model.state_dict(), job.outcome(14, prompts=prompts)["weights"])


def test_a_generator_of_prompts_ends_training_when_it_runs_dry():
    assert len(seen_by((str(number) for number in range(5)), None)) == 3


def test_a_branch_goes_on_with_the_round_unless_it_cuts_it_otherwise(tmp_path):
    job.outcome(5, run_dir=tmp_path)
    assert_same(job.outcome(10, callbacks=[Branch(tmp_path)])["weights"], job.outcome(10)["weights"])
    with job.run(batch_size=3, callbacks=[Branch(tmp_path)]) as run:
        assert run.fit(6).steps("reward") == [1, 5, 6]


@pytest.mark.parametrize("change", [{"own": {"size": 3}}, {"own": {"passes": 1}}, {"batch_size": 4}])
def test_a_resume_with_other_rounds_is_refused(change, tmp_path):
    job.outcome(1, run_dir=tmp_path)
    with pytest.raises(turret.CheckpointError, match=r"(size|passes) = \d, but this trainer has \d"):
        job.outcome(2, run_dir=tmp_path, **change)


@pytest.mark.parametrize("devices", [1, 2])
def test_what_score_changes_reaches_every_worker_and_a_resume(devices, tmp_path):
    def train(steps):
        level = {"now": 0}

        def generate(model, x, y):
            turret.log("level", level["now"], reduce="min")
            return list(zip(x, y, strict=True))

        def score(own):
            level["now"] += 1
            turret.context().settings["scale"] = 10 * level["now"]
            return own

        def tower(model, x, y):
            turret.log("scale", turret.context().settings["scale"], reduce="min")
            return classify(model, x, y)

        rollouts = turret.Rollouts(generate, examples(), size=8, score=score)
        with trainer(tower=tower, data=rollouts, towers=2, devices=devices, run_dir=tmp_path) as run:
            return run.fit(steps)

    train(3)
    history = train(5)
    assert (history["level"], history["scale"]) == ([0, 1, 2, 3, 4], [10, 20, 30, 40, 50])


class Curriculum:
    """One object is `score`, and has `generate` as a method."""

    level = 0

    def generate(self, model, x, y):
        turret.log("level", self.level, reduce="min")
        return list(zip(x, y, strict=True))

    def __call__(self, own):
        self.level += 1
        return own


def test_so_does_what_it_changes_in_itself_if_generate_reads_that():
    own = Curriculum()
    with trainer(data=turret.Rollouts(own.generate, examples(), size=8, score=own), devices=2) as run:
        assert run.fit(3)["level"] == [0, 1, 2]


def test_score_stays_on_the_chief_and_may_predict_on_all_workers(tmp_path):
    """Hard examples are mined: those whose label the model finds least likely."""
    lock, runs = threading.Lock(), []

    def score(own):
        with lock:
            logits = runs[-1].predict(own, "logits", batch_size=8)["logits"]
        turret.log("offered", len(own))
        hardness = [-row.log_softmax(0)[y] for row, (_, y) in zip(logits, own, strict=True)]
        return [own[at] for at in torch.stack(hardness).topk(4).indices]

    x, y = examples(16)
    rollouts = turret.Rollouts(lambda model, x, y: list(zip(x, y, strict=True)), (x, y), size=16, score=score)
    hardest = nn.functional.cross_entropy(mlp()(x), y, reduction="none").topk(4).values.mean().item()
    for steps in (1, 2):
        runs.append(trainer(data=rollouts, devices=2, run_dir=tmp_path))
        with runs[-1] as run:
            history = run.fit(steps)
    assert history["loss"][0] == pytest.approx(hardest) and history["offered"] == [16, 16]


@dataclasses.dataclass
class Labelled:
    x: torch.Tensor
    y: torch.Tensor


def test_self_training_with_objects_a_lazy_layer_and_a_second_objective():
    def label(model, x):
        return [Labelled(row, guess) for row, guess in zip(x, model(x).argmax(1), strict=True)]

    def weights(devices):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Linear(8, 3))
        labelled = turret.Objective(classify, torch.optim.SGD(model.parameters(), 0.1), examples(), name="labelled")
        collate = lambda own: (torch.stack([e.x for e in own]), torch.stack([e.y for e in own]))  # noqa: E731
        rollouts = turret.Rollouts(label, examples(48)[0], size=24, collate_fn=collate)
        options = {"batch_size": 12, "towers": 2, "exact": True, "secondary": [labelled]}
        with trainer(model, data=rollouts, devices=devices, **options) as run:
            run.fit(epochs=1)
        assert run.step == 4
        return model.state_dict()

    assert_same(weights(2), weights(1))


@pytest.mark.parametrize(("free", "fetches"), [(1 << 40, 1), (0, 20)])
def test_sharded_weights_stay_whole_in_generation_if_they_fit(free, fetches, monkeypatch):
    requests, request = [], CollectiveSchedule.request
    monkeypatch.setattr(machine, "free_memory", lambda device: free)
    monkeypatch.setattr(CollectiveSchedule, "request", lambda *arguments: requests.append(1) or request(*arguments))

    def generate(model, x):
        before = len(requests)
        for _ in range(10):
            x = model(x)
        turret.log("fetches", len(requests) - before, reduce="max")
        return list(x)

    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
    rollouts = turret.Rollouts(generate, torch.randn(4, 512), size=4)
    with trainer(model, lambda model, x: model(x).sum(), data=rollouts, devices=2, strategy="fully_sharded") as run:
        (found,) = run.fit(1)["fetches"]
    assert found == 1 if fetches == 1 else found >= fetches


def test_generation_goes_back_to_sharded_weights_if_memory_runs_out(tmp_path):
    def generate(model, prompts):
        if turret.context().tower == 3 and not (tmp_path / "full").exists():
            (tmp_path / "full").touch()
            raise torch.OutOfMemoryError("out of memory")
        return job.generate(model, prompts)

    assert_same(job.outcome(6, generate=generate, devices=2, strategy="fully_sharded"), job.outcome(6))


@pytest.mark.cuda
@pytest.mark.standin
def test_a_gpu_runs_ahead_within_a_round_and_a_dropped_update_is_taken_again():
    def tower(model, x, y):
        return classify(model, x, y) * (float("nan") if turret.context().step in (2, 4, 8) else 1)

    def train(devices):
        rollouts = turret.Rollouts(lambda model, x, y: list(zip(x, y, strict=True)), examples(), size=8, passes=2)
        with trainer(tower=tower, data=rollouts, batch_size=2, nonfinite="skip", devices=devices) as run:
            return run.fit(12), run.model

    (history, model), (expected, on_cpu) = train(1), train(["cpu"])
    assert history.steps("skipped") == expected.steps("skipped") == [2, 4, 8]
    assert_close(model, on_cpu)


def test_verify_checks_the_tower_on_a_trial_round_and_leaves_no_trace():
    score = job.Score()
    with job.run(score=score, devices=2) as run:
        assert run.verify().ok and score.seen == []
        run.fit(5)
    assert_same(run.model.state_dict(), job.outcome(5)["weights"])
    assert job.run(tower=lambda *batch: job.tower(*batch).value, batch_size=None).verify().cause == "loss weight"


@pytest.mark.parametrize("draw", [lambda p: torch.multinomial(p, 1)[:, 0], lambda p: np.random.randint(3, size=len(p))])
@pytest.mark.parametrize("scale", [1, 0])
def test_verify_cannot_judge_a_tower_that_samples(draw, scale):
    def tower(model, x, y):
        return scale * classify(model, x, torch.as_tensor(draw(model(x).softmax(1))))

    report = trainer(tower=tower, towers=2).verify()
    if scale or draw.__code__.co_names[0] == "torch":
        assert (report.ok, report.cause, bool(report)) == (None, "randomness", False)
        assert str(report).startswith("Cannot judge `tower`") and "Not OK" not in str(report)
    else:  # NumPy's draws show only in the gradient
        assert report.cause == "no gradient"


def test_predict_takes_a_tower_and_a_seed():
    def sample(model, x):
        turret.expose("drawn", torch.multinomial(model(x).softmax(1), 1))

    x, drawn = examples()[0], {}
    for devices, seed in itertools.product((1, 2), (None, 0, 1)):
        with trainer(towers=2, devices=devices) as run:
            drawn[devices, seed] = run.predict(x, "drawn", tower=sample, seed=seed)["drawn"].tolist()
    assert drawn[1, None] == drawn[2, None] == drawn[1, 0] != drawn[1, 1] == drawn[2, 1]
    with pytest.raises(turret.TurretError, match="`seed` must be a whole number"):
        run.predict(x, "drawn", tower=sample, seed=0.5)


DTYPES = st.sampled_from([torch.bool, torch.int64, torch.bfloat16, torch.float64, torch.complex64])
TENSORS = st.builds(
    lambda shape, dtype: (9 * torch.rand(shape)).to(dtype).t(), st.lists(st.integers(0, 3), max_size=2), DTYPES
)
TREES = st.recursive(
    TENSORS | st.integers() | st.floats(allow_nan=False) | st.text() | st.none(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(max_size=2), inner),
)


@given(st.lists(TREES, max_size=4))
def test_packed_examples_come_back_as_they_were(own):
    packed = packing.pack(own, "examples")
    assert len(packed) == 2 and repr(packing.unpack(packed)) == repr(own)
