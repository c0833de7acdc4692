"""With `restarts`, the death of a worker costs no finished step, and changes no bit."""

import copy
import os
import random
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import turret
from tests.distributed import jobs
from tests.distributed.processes import is_alive, wait_until, workers_of
from tests.helpers import adamw, classify, examples, noisy_mlp, slow, trainer
from turret.callbacks import EMA, Checkpoint, Evaluate, Restore

pytestmark = pytest.mark.timeout(300)


class Dying:
    """A tower. At `step`, the last tower's process dies once, on next entering the function `where`."""

    def __init__(self, folder, step, where=None, tower=classify, training=True):
        self.marker, self.moment, self.where, self.tower = folder / "died", (step, training), where, tower
        self.chief = os.getpid()

    def __call__(self, model, x, y):
        context = turret.context()
        is_due = (context.step, context.training) == self.moment and context.tower == context.towers - 1
        if is_due and os.getpid() != self.chief and not self.marker.exists():
            sys.setprofile(self._watch) if self.where else self._die()
        return self.tower(model, x, y)

    def _watch(self, frame, event, _):
        if event == "call" and frame.f_code.co_qualname == self.where:
            self._die()

    def _die(self):
        self.marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def carrying(model, x, y):
    state = turret.context().state
    state["mean"] = 0.5 * state.get("mean", 0) + x.mean()
    return classify(model, x + state["mean"], y)


class Clamp(turret.Callback):
    def worker_edit(self, trainer):
        weight = trainer.model[4].weight
        return lambda step: [(weight, weight.clamp(-0.2, 0.2))]


def everything(folder, tower, mixed=False, **options):
    """What a run comes to that has all kinds of state, and the hooks that it has called."""

    def look(run):
        run.metrics["seen"] = torch.cat(run.exposed["logits"]).sum()

    model, ema, calls = noisy_mlp(), EMA(0.9), []
    rest = [p for p in model.parameters() if p is not model[0].weight]
    optimizers = [torch.optim.Muon([model[0].weight]), torch.optim.AdamW(rest, 0.01)] if mixed else [adamw(model)]
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizers[0], patience=0, threshold=0.5)
    callbacks = [ema, Clamp(), Evaluate(examples(20), 3, ema=ema), turret.every(4, look, wants=["logits"])]
    callbacks += [turret.every(1, lambda run: calls.append(run.step), event="step_start", readonly=True)] * mixed
    callbacks += [turret.on(event, lambda *_, e=event: calls.append(e)) for event in ("train_start", "exception")]
    critic = turret.Objective(classify, torch.optim.SGD(model[4].parameters(), 0.01), name="critic", every=2)
    options = {"towers": 3, "exact": True, "run_dir": folder, "callbacks": callbacks, "secondary": [critic], **options}
    with trainer(model, tower, optimizers, scheduler=plateau, **options) as run:
        history = run.fit(10)
    states = [each.state_dict()["state"] for each in optimizers]
    return {"weights": model.state_dict(), "state": states, "ema": ema.state_dict(), "history": dict(history)}, calls


def on_gpus(*values):
    return pytest.param(*values, marks=pytest.mark.cuda)


@pytest.mark.parametrize(
    ("devices", "strategy", "step", "where", "mixed"),
    [
        (3, "auto", 4, None, True),
        (2, "auto", 5, "SharedReducer.average", False),
        (3, "auto", 4, "SharedReducer._step_slices", False),
        (2, "auto", 5, "SharedReducer.step", True),
        (3, "replicated", 6, "BucketReducer.average", False),
        (2, "replicated", 4, "Reducer.step", True),
        slow(2, "auto", 5, "Executor.edit", False),
        slow(2, "auto", 6, "Worker.evaluate", False),
        slow(3, "auto", 10, "Worker.gather_progress", False),
        slow(2, "replicated", 2, "check", False),
        on_gpus(2, "auto", 5, None, False),
        on_gpus(3, "auto", 8, "Reducer.step", True),
    ],
)
def test_wherever_a_worker_dies_no_step_is_lost_and_no_hook_repeats(
    devices, strategy, step, where, mixed, tmp_path, warned
):
    tower = Dying(tmp_path, step, where, carrying)
    rough, calls = everything(tmp_path / "rough", tower, mixed, devices=devices, strategy=strategy, restarts=1)
    calm, calm_calls = everything(tmp_path / "calm", carrying, mixed, devices=1)
    jobs.assert_same(rough, calm)
    assert [call for call in calls if isinstance(call, str)] == ["train_start", "exception", "train_start"]
    assert [call for call in calls if isinstance(call, int)] == calm_calls[1:]
    assert len(warned()) == 1 and "with nothing lost" in warned()[0]


def test_a_death_inside_an_evaluation_repeats_only_that(tmp_path, warned):
    rough, _ = everything(tmp_path / "rough", Dying(tmp_path, 6, training=False), devices=2, restarts=1)
    jobs.assert_same(rough, everything(tmp_path / "calm", classify, devices=1)[0])
    assert "after step 6, with nothing lost" in warned()[0]


def test_a_death_inside_the_optimizers_kernel_goes_back_to_the_checkpoint(tmp_path, warned):
    model = torch.nn.Sequential(*noisy_mlp(), torch.nn.Linear(3, 4000), torch.nn.Linear(4000, 3))  # a slice for each
    calm = jobs.exact(model=copy.deepcopy(model), devices=1)
    tower = Dying(tmp_path, 7, "Fused._call.<locals>.adam")
    with jobs.exact(tower, model, devices=2, run_dir=tmp_path, restarts=1, callbacks=[Checkpoint(5)]) as run:
        run.fit(jobs.STEPS)
    calm.fit(jobs.STEPS)
    jobs.assert_same(jobs.outcome(run), jobs.outcome(calm))
    assert "from the last checkpoint" in warned()[0]


@pytest.mark.own_workers
def test_the_survivors_go_on_at_once_and_a_replacement_joins_later(tmp_path):
    def note(run):
        group = tuple(process.popen.pid for process in run._workers._processes._members)
        groups.extend([group] * (group not in groups))
        if len(groups) == 3:
            run.stop()

    groups, options = [], {"devices": 3, "run_dir": tmp_path, "restarts": 1}
    with jobs.exact(Dying(tmp_path, 3), callbacks=[turret.every(1, note, readonly=True)], **options) as run:
        run.fit()
    (survivor, dead), alone, (again, replacement) = groups
    assert alone == (survivor,) == (again,) and replacement != dead
    (calm := jobs.exact(devices=1)).fit(run.step)
    jobs.assert_same(jobs.outcome(run), jobs.outcome(calm))


class Counted(IterableDataset):
    def __init__(self, tower):
        self.tower, self.at = tower, 0

    def __iter__(self):
        while self.at < 4 + 3 * self.tower:
            self.at += 1
            yield tuple(field.roll(7 * self.at + self.tower, 0)[:8] for field in examples())

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("kind", ["generator", "per tower"])
def test_streams_go_on_where_they_were(kind, tmp_path, warned):
    def fit(folder, tower, **options):
        data = turret.PerTower(lambda tower, _: Counted(tower)) if kind == "per tower" else iter(Counted(9))
        options |= {"towers": 2, "exact": True, "run_dir": tmp_path / folder, "callbacks": [Checkpoint(3)]}
        with trainer(tower=tower, data=data, **options) as run:
            run.fit(12)
        return jobs.outcome(run)

    jobs.assert_same(fit("rough", Dying(tmp_path, 6), devices=2, restarts=1), fit("calm", classify, devices=1))
    assert len(warned()) == 1 and "after step 5" in warned()[0]


def test_when_the_restarts_run_out_the_last_step_is_saved_with_the_hooks_that_it_is_owed(tmp_path):
    def fit(folder, tower=classify, **options):
        callbacks = [Evaluate(examples(20), 3), turret.every(3, lambda run: run.model[0].weight.data.mul_(0.9))]
        with jobs.exact(tower, run_dir=tmp_path / folder, callbacks=callbacks, **options) as run:
            run._run.restarts = 0
            return {"history": dict(run.fit(jobs.STEPS))} | jobs.outcome(run)

    with pytest.raises(turret.WorkerError, match="SIGKILL"):
        fit("rough", Dying(tmp_path, 6, training=False), devices=2, restarts=1)
    assert turret.load_weights(tmp_path / "rough", noisy_mlp()) == 6
    jobs.assert_same(fit("rough", devices=1), fit("calm", devices=1))


def shake(run):
    run.model[4].weight.data.add_(0.01 * torch.randn(3, 16))


def test_the_hooks_that_a_resume_is_owed_draw_what_they_would_have(tmp_path):
    def fit(folder, tower, devices):
        hooks = [turret.every(2, shake), Evaluate(examples(40), every=2), turret.every(2, shake)]
        with jobs.exact(tower, callbacks=hooks, run_dir=tmp_path / folder, devices=devices) as run:
            run._job.survives = True  # as under a launcher
            run.fit(5)
        return jobs.outcome(run)

    with pytest.raises(turret.WorkerError):
        fit("rough", Dying(tmp_path, 2, training=False), 2)
    assert (tmp_path / "rough/checkpoints/step-000000002").exists()
    jobs.assert_same(fit("rough", classify, 1), fit("calm", classify, 1))


def test_a_loss_in_the_first_step_does_not_let_restore_undo_an_update(tmp_path):
    def fit(folder, tower, devices):
        model = noisy_mlp()
        second = turret.Objective(classify, adamw(model[4]), name="second")
        options = {"secondary": [second], "callbacks": [Restore(tmp_path / "start.pt")], "restarts": 1}
        with jobs.exact(tower, model, run_dir=tmp_path / folder, devices=devices, **options) as run:
            run.fit(3)
        return jobs.outcome(run)

    torch.save(noisy_mlp().state_dict(), tmp_path / "start.pt")
    jobs.assert_same(fit("rough", Dying(tmp_path, 1), 2), fit("calm", classify, 1))


def test_a_loss_does_not_put_off_the_next_checkpoint(tmp_path, monkeypatch):
    def pass_time(run):
        now[0] = 25.0 * run.step

    now, saved = [0.0], []
    monkeypatch.setattr("turret.callbacks.checkpoint.time", SimpleNamespace(monotonic=lambda: now[0]))
    hooks = [turret.every(1, pass_time, readonly=True), Checkpoint(minutes=1)]
    hooks.append(turret.on("pause", lambda run: saved.append(run.step) if run.saving else None, readonly=True))
    with jobs.exact(Dying(tmp_path, 3), callbacks=hooks, run_dir=tmp_path / "run", restarts=1, devices=2) as run:
        run.fit(5)
    assert 3 in saved


def test_a_generator_that_a_loss_has_half_used_is_not_scored(tmp_path):
    items = zip(*examples(64), strict=True)
    hook = turret.at(2, lambda run: run.evaluate(items, 16), readonly=True)
    options = {"callbacks": [hook], "run_dir": tmp_path / "run", "restarts": 1, "devices": 2}
    with (
        jobs.exact(Dying(tmp_path, 2, training=False), **options) as run,
        pytest.raises(turret.TurretError, match="used up"),
    ):
        run.fit(3)


def test_streams_for_each_tower_that_draw_fresh_entropy_get_advice(tmp_path, warned):
    def unseeded(tower, *_):
        chance = random.Random()
        return (tuple(field[chance.sample(range(103), 4)] for field in examples()) for _ in range(9))

    options = {"run_dir": tmp_path / "run", "restarts": 1, "devices": 2, "towers": 2}
    with trainer(tower=Dying(tmp_path, 4), data=turret.PerTower(unseeded), **options) as run:
        run.fit(6)
    assert any("gives other items each time" in message for message in warned())


def test_a_loss_does_not_hide_a_callbacks_error(tmp_path):
    def kill_and_fail(run):
        (worker,) = workers_of(run)
        worker.kill()
        wait_until(lambda: not is_alive(worker))
        raise ZeroDivisionError

    for pauses in (True, False):
        callback = turret.at(3, kill_and_fail, readonly=True)
        callback.pauses = pauses
        options = {"devices": 2, "restarts": 1, "run_dir": tmp_path / str(pauses), "callbacks": [callback]}
        with trainer(**options) as run, pytest.raises(ZeroDivisionError):
            run.fit(9)


class Fatal(TensorDataset):
    """Its loader process dies at one example: the first time, or each time."""

    def __init__(self, marker):
        super().__init__(*examples(104))
        self.marker = marker

    def __getitem__(self, index):
        if index == 70 and not (self.marker and self.marker.exists()):
            self.marker and self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(index)


class FatalStream(IterableDataset):
    def __init__(self, marker):
        self.examples = Fatal(marker)

    def __iter__(self):
        return (self.examples[index] for index in range(104))


@pytest.mark.parametrize("kind", [Fatal, slow(FatalStream)])
def test_a_dead_loader_process_is_replaced(kind, tmp_path, warned):
    def fit(folder):
        loader = DataLoader(kind(tmp_path / "died"), 32, num_workers=1)
        (run := trainer(data=loader, run_dir=tmp_path / folder, restarts=1)).fit(6)
        return jobs.outcome(run)

    jobs.assert_same(fit("rough"), fit("calm"))
    assert len(warned()) == 1 and "is replaced" in warned()[0]


@pytest.mark.slow
def test_a_loader_process_that_always_dies_is_an_error(tmp_path):
    with pytest.raises(turret.TowerError, match="DataLoader worker"):
        trainer(data=DataLoader(Fatal(None), 32, num_workers=1), run_dir=tmp_path, restarts=1).fit(6)


@pytest.mark.cuda
@pytest.mark.slow
def test_a_gpu_that_keeps_failing_is_left_out(tmp_path, warned):
    def tower(model, x, y):
        if os.getpid() != chief:
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        return classify(model, x, y)

    chief, end = os.getpid(), turret.every(1, lambda run: "without it" in str(warned()) and run.stop(), readonly=True)
    with jobs.exact(tower, devices=2, run_dir=tmp_path, restarts=9, callbacks=[end]) as run:
        run.fit()
        assert run.description["devices"] == "1 x cuda"
    assert sum("ECC" in warning and "with nothing lost" in warning for warning in warned()) == 3
    (calm := jobs.exact(devices=1)).fit(run.step)
    jobs.assert_same(jobs.outcome(run), jobs.outcome(calm))


@pytest.mark.cuda
@pytest.mark.standin
@pytest.mark.parametrize("careful", [False, True])
def test_what_an_aborted_collective_leaves_is_never_stepped_with(careful, tmp_path, monkeypatch, warned):
    """NCCL's `wait` holds only the stream. After an abort, the kernels behind it run on whatever is there."""
    from turret.strategies.buckets import BucketReducer

    def average(self, *arguments):
        gradients = original(self, *arguments)
        if run.step == 5 and self.group.size > 1 and not aborted:
            aborted.append(workers_of(run)[0].kill())
            wait_until(lambda: self.group.collectives().has_aborted)
            for gradient in gradients.values():
                gradient.fill_(123.0)
        return gradients

    original, aborted = BucketReducer.average, []
    options = {"tower_grad_transforms": [lambda gradients: gradients]} if careful else {}
    monkeypatch.setattr(BucketReducer, "average", average)
    with jobs.exact(devices=2, run_dir=tmp_path, restarts=1, **options) as run:
        run.fit(jobs.STEPS)
    (calm := jobs.exact(devices=1, **options)).fit(jobs.STEPS)
    jobs.assert_same(jobs.outcome(run), jobs.outcome(calm))
    assert aborted and "after step 5, with nothing lost" in warned()[0]


@pytest.mark.cuda
@pytest.mark.standin
def test_nccls_error_at_the_start_of_a_collective_is_a_lost_worker(tmp_path, monkeypatch, warned):
    def refusing(self, name):
        if run.step == 5 and next(once, False):
            return Mock(side_effect=torch.distributed.DistBackendError("NCCL error: remote process exited"))
        return original(self, name)

    original, once = torch.distributed.ProcessGroupNCCL.__getattr__, iter([True])
    monkeypatch.setattr(torch.distributed.ProcessGroupNCCL, "__getattr__", refusing)
    with jobs.exact(devices=2, run_dir=tmp_path, restarts=1) as run:
        run.fit(jobs.STEPS)
    (calm := jobs.exact(devices=1)).fit(jobs.STEPS)
    jobs.assert_same(jobs.outcome(run), jobs.outcome(calm))
    assert "after step 5, with nothing lost" in warned()[0]


@pytest.mark.cuda
@pytest.mark.standin
def test_the_others_hear_of_an_abort_before_it_can_wait_for_them(monkeypatch):
    def abort(self):
        seen.append((group.collectives().has_aborted, hang_up.called))
        original(self)

    original, seen = torch.distributed.ProcessGroupNCCL.abort, []
    with trainer(devices=2) as run:
        run.fit(1)
        group = run._workers.group
        monkeypatch.setattr(group.transport, "hang_up", hang_up := Mock(wraps=group.transport.hang_up))
        monkeypatch.setattr(torch.distributed.ProcessGroupNCCL, "abort", abort)
        group.abandon()
    assert seen[0] == (True, True)


@pytest.mark.cuda
@pytest.mark.standin
def test_nothing_is_saved_that_was_copied_during_an_abort(tmp_path):
    class Aborting(turret.Callback):
        def state_dict(self):
            if run.step == 4:
                run._workers.group.collectives().has_aborted = True
            return {}

    run = jobs.exact(devices=2, run_dir=tmp_path, callbacks=[Checkpoint(2), Aborting()])
    with run, pytest.raises(turret.WorkerError):
        run.fit(jobs.STEPS)
    assert [path.name for path in Path(tmp_path, "checkpoints").iterdir()] == ["step-000000002"]


@pytest.mark.cuda
@pytest.mark.standin
@pytest.mark.own_workers
@pytest.mark.parametrize("restarts", [0, 1])
def test_nccl_leaves_errors_to_turret_and_can_be_aborted_where_the_job_goes_on(restarts, monkeypatch, tmp_path):
    def noting(store, rank, size, options):
        seen.append(({os.environ[f"TORCH_NCCL_{name}"] for name in names}, options.config.blocking))
        return real(store, rank, size, options)

    names = (
        "ASYNC_ERROR_HANDLING",
        "DUMP_ON_TIMEOUT",
        "ENABLE_MONITORING",
        "RETHROW_CUDA_ERRORS",
        "WAIT_TIMEOUT_DUMP_MILSEC",
    )
    real, seen = torch.distributed.ProcessGroupNCCL, []
    noting.Options = real.Options
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", noting)
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # as torchrun and Ray do
    before = dict(os.environ)
    with trainer(devices=2, restarts=restarts, run_dir=tmp_path) as run:
        run.fit(steps=1)
    assert (seen, dict(os.environ)) == ([({"0"}, int(not restarts))], before)
