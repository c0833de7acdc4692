"""Both kinds of offload give the bits of the run in memory."""

import gc

import pytest
import torch
from torch import nn

import turret
from tests import oracle
from tests.disk.large import assert_same, exact, in_memory, is_in_a_file, mapped_files, net, outcome
from tests.helpers import adamw, assert_close, classify, counters, examples, on_1_2_3, sgd, slow, trainer
from turret.callbacks import EMA, Checkpoint, Evaluate
from turret.disk import scratch
from turret.strategies.fully_sharded.average import Average

on_1_2 = pytest.mark.parametrize(
    "devices", [1, 2, *(pytest.param(count, marks=pytest.mark.cuda, id=f"gpu-{count}") for count in (1, 2))]
)


def rmsprop(model):
    """It has no fused kernel, so its own `step` is called."""
    return torch.optim.RMSprop(model.parameters(), lr=0.001, momentum=0.5)


class Counting(torch.optim.Optimizer):
    """Each call of `step` lowers its rate."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "calls": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for parameter in (each for each in group["params"] if each.grad is not None):
                parameter.sub_(parameter.grad, alpha=group["lr"] / group["calls"])


def counting(model):
    return Counting(model.parameters())


@on_1_2_3
@pytest.mark.parametrize("optimize", [adamw, rmsprop, slow(sgd)])
@pytest.mark.parametrize("place", ["host", "files"])
def test_steps_with_clipping_and_towers_give_the_bits_of_the_run_in_memory(place, optimize, devices, disk, warned):
    strategy = turret.FullySharded(units=[nn.Linear], offload=disk if place == "files" else True)
    run = exact(optimize=optimize, devices=devices, strategy=strategy)
    run.fit(2)
    run.fit(4)
    assert_same(outcome(run), in_memory(4, optimize, bool(torch.cuda.device_count())))
    assert warned() == []


@on_1_2
def test_without_exact_it_is_the_plain_loop(devices, disk):
    model, twin = net().double(), net().double()
    data, options = examples(dtype=torch.float64), {"batch_size": 16, "towers": 4}
    for each in (model, twin):
        each.forward = lambda x, each=each: each.head(each.blocks(each.first(x))[:, :128])
    strategy = turret.FullySharded(offload=disk)
    trainer(model, classify, adamw(model), data, devices=devices, strategy=strategy, **options).fit(3)
    oracle.train(twin, classify, adamw(twin), data, steps=3, **options)
    assert_close(model, twin, 1e-7)


@on_1_2
@pytest.mark.parametrize(
    "options",
    [
        {"grad_transforms": [turret.clip_value(0.01), turret.clip_norm(0.1), turret.scale_gradients({"head.*": 3})]},
        {"precision": "bf16"},
        slow({"grad_transforms": [lambda gradients: {name: each.sign() for name, each in gradients.items()}]}),
        slow({"towers": 3}),
    ],
    ids=["transforms", "bf16", "a user's transform", "three towers"],
)
def test_options_keep_their_bits(options, devices, disk):
    run, reference = exact(devices=devices, strategy=turret.FullySharded(offload=disk), **options), exact(**options)
    assert run.fit(3).latest == reference.fit(3).latest
    assert_same(outcome(run), outcome(reference))


@on_1_2
def test_an_optimizer_that_counts_its_calls_gets_one_with_advice(devices, warned):
    run = exact(optimize=counting, devices=devices, strategy=turret.FullySharded(units=[nn.Linear], offload=True))
    run.fit(3)
    assert_same(outcome(run), in_memory(3, counting, bool(torch.cuda.device_count())))
    assert ["a few weights at a time" in each for each in warned()] == [True]


def test_a_parameter_that_a_callback_takes_out_of_the_optimizer_leaves_no_state():
    def take_out(run):
        run.optimizer.param_groups[0]["params"].pop().requires_grad_(False)

    run = exact(strategy=turret.FullySharded(offload=True), callbacks=[turret.at(2, take_out)])
    run.fit(3)
    assert len(run.optimizer.state_dict()["state"]) == len(list(run.model.parameters())) - 1


def test_an_optimizer_that_needs_all_weights_is_refused():
    def hooked(model):
        (optimizer := sgd(model)).register_step_post_hook(lambda *_: None)
        return optimizer

    with pytest.raises(turret.TurretError, match=r"hooks on its step.*as `offload` needs"):
        exact(optimize=hooked, strategy=turret.FullySharded(offload=True))


@pytest.mark.parametrize("step", [1, 4])
def test_a_write_to_a_weight_that_offloading_would_drop_is_refused_for_one_tower_too(step):
    def writing(model, x, y):
        if turret.context().step == step:
            model.head.weight.data.mul_(2)
        return classify(model, x, y)

    with pytest.raises(turret.TowerError, match=r"wrote to `head\.weight`"):
        exact(tower=writing, towers=1, strategy=turret.FullySharded(offload=True)).fit(5)


@on_1_2
def test_callbacks_evaluation_and_an_ema_do_as_in_memory_through_a_resume(devices, disk, tmp_path):
    def halve(run):
        with run.whole_model():
            run.model.head.weight.data.mul_(0.5)

    def fit(steps, **options):
        callbacks = [ema := EMA(0.5), turret.every(2, halve), Evaluate(examples(20), 3, ema=ema)]
        run = exact(callbacks=callbacks + [Checkpoint(2)] * ("run_dir" in options), **options)
        run.fit(steps)
        scores = {"val": run.history["val/loss"], "after": run.evaluate(examples(30))["loss"]}
        return outcome(run) | scores | ema.state_dict()

    options = {"devices": devices, "strategy": turret.FullySharded(offload=disk), "run_dir": tmp_path}
    fit(4, **options)
    assert_same(fit(7, **options), fit(7))


def test_an_ema_is_gathered_only_when_a_callback_asks_for_it(monkeypatch, tmp_path):
    def fit(**options):
        ema, seen = EMA(0.5), []
        look = turret.at(4, lambda _: seen.append(copy_of(ema.state_dict()["averages"])), readonly=True)
        note = turret.at(3, lambda _: seen.append(len(gathered)), readonly=True)
        exact(callbacks=[ema, note, look, *[Checkpoint(1)] * bool(options)], **options).fit(5)
        return [*seen, ema.state_dict()]

    def copy_of(averages):
        return {name: average.clone() for name, average in averages.items()}

    gathered, room_for = [], scratch.room_for
    expected = fit()
    monkeypatch.setattr(scratch, "room_for", lambda like, *rest: gathered.append(like.dim()) or room_for(like, *rest))
    found = fit(devices=2, strategy="fully_sharded", run_dir=tmp_path)
    assert set(gathered[: found[0]]) == {4}  # only the filter, which a save has to put into another order
    assert_same(found[1:], expected[1:])


@pytest.mark.parametrize("devices", [1, 2])
def test_a_model_from_disk_ends_whole_and_in_files_and_so_does_its_optimizer(devices, disk):
    with turret.on_disk(disk / "model"):
        model = net()
    with exact(model, devices=devices, strategy=turret.FullySharded(offload=disk / "shards")) as run:
        run.fit(3)
        assert_same(outcome(run), in_memory(3))
        weight = model.blocks[0][0].weight
        assert is_in_a_file(weight, disk / "model") and is_in_a_file(run.optimizer.state[weight]["exp_avg"], disk)
        assert mapped_files(disk / "shards") == 0
        model(examples()[0]).sum().backward()
        run.optimizer.step()


@pytest.mark.parametrize("moment", ["start", "state", "gradient"])
def test_a_full_disk_is_an_error_that_loses_no_step(moment, disk, monkeypatch):
    def fill(*_):
        monkeypatch.setattr("os.posix_fallocate", full)

    def full(_descriptor, _offset, size, allocate=scratch.os.posix_fallocate):
        if size > scratch.SMALLEST:
            raise OSError(28, "No space left on device")
        allocate(_descriptor, _offset, size)

    with turret.on_disk(disk):
        model = net()
    callbacks = [turret.at(2, fill, readonly=True)] if moment == "gradient" else []
    run = exact(model, devices=2, strategy=turret.FullySharded(offload=disk), callbacks=callbacks)
    if moment == "start":
        fill()
    elif moment == "state":
        norm = Average.norm
        monkeypatch.setattr(Average, "norm", lambda *arguments, **options: fill() or norm(*arguments, **options))
    with pytest.raises(turret.TurretError, match=r"No space left on device\. Free some disk space"):
        run.fit(4)
    monkeypatch.undo()
    assert run.step == (2 if moment == "gradient" else 0)
    run.fit(4)
    assert_same(outcome(run), in_memory(4))


@pytest.mark.cuda
@pytest.mark.standin
@pytest.mark.parametrize("options", [{}, {"exact": True, "towers": 4}, {"towers": 2, "precision": "bf16"}], ids=str)
def test_a_gpu_holds_less_than_half_of_the_weights_through_a_save_and_a_resume(options, tmp_path):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = counters().used
    options |= {"strategy": turret.FullySharded(offload=True), "grad_transforms": [turret.clip_norm(1.0)]}
    for steps in (3, 5):
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(24)))
        data, saving = torch.ones(8, 256), {"run_dir": tmp_path, "callbacks": [Checkpoint(2), EMA()]}
        trainer(model, lambda m, x: m(x).square().mean(), adamw(model), data, batch_size=4, **saving, **options).fit(
            steps
        )
    assert 0.1 < (counters().peak - before) / sum(p.nbytes for p in model.parameters()) < 0.5


@pytest.mark.cuda
@pytest.mark.standin
def test_a_step_makes_the_host_wait_no_more_than_without_offload():
    def waits(strategy):
        counts = []
        note = turret.every(10, lambda _: counts.append(counters().waits), readonly=True)
        exact(exact=False, strategy=strategy, callbacks=[note]).fit(20)
        return counts[1] - counts[0]

    assert waits(turret.FullySharded(units=[nn.Linear], offload=True)) == waits("auto")
