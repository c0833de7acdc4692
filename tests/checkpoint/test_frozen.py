"""Checkpoints without the weights that have never been trained."""

import copy
import os
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import turret
from tests.helpers import adamw, assert_identical, classify, on_every_layout, trainer
from turret.callbacks import Branch, Checkpoint, Restore
from turret.checksums import weighted_bits
from turret.strategies.fully_sharded.shards import Shard

HEAD = {"4.weight", "4.bias"}


def pretrained(seed=0, width=96):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3))
    model[2].weight.data = model[2].weight.data.T.contiguous().T  # in another memory order
    model[:4].requires_grad_(False)
    return model


def fit(steps, run_dir, *callbacks, model=None, frozen=False, tower=classify, **options):
    model = pretrained() if model is None else model
    callbacks = [*callbacks, Checkpoint(every=2, keep=None, frozen=frozen)]
    with trainer(
        model, tower, adamw(model), run_dir=run_dir, callbacks=callbacks, towers=3, exact=True, **options
    ) as run:
        run.fit(steps)
    return model


def stored(run_dir, step):
    return set(load_file(run_dir / "checkpoints" / f"step-{step:09d}" / "model.safetensors"))


def nudge(run):
    with run.whole_model():
        run.model[0].bias.data[5] += 1e-3


@on_every_layout
def test_only_what_has_changed_is_saved_and_the_run_resumes_to_the_same_bits(devices, strategy, tmp_path):
    changes = turret.at(3, nudge), turret.at(5, lambda run: run.model[2].weight.requires_grad_(True))
    for steps in 2, 4, 6, 9:
        model = fit(steps, tmp_path, *changes, devices=devices, strategy=strategy)
    assert [stored(tmp_path, step) - HEAD for step in (2, 4, 6)] == [set(), {"0.bias"}, {"0.bias", "2.weight"}]
    assert_identical(model, fit(9, tmp_path / "whole", *changes, frozen=True))
    turret.load_weights(tmp_path, loaded := pretrained())
    assert_identical(loaded, model)


def test_other_frozen_weights_are_refused_and_nothing_is_changed(tmp_path):
    fit(2, tmp_path / "run")
    other = pretrained(seed=1)
    for load in (
        lambda: turret.load_weights(tmp_path / "run", other),
        lambda: fit(4, tmp_path / "run", model=other),
        lambda: fit(4, tmp_path / "branch", Branch(tmp_path / "run"), model=other),
    ):
        with pytest.raises(turret.CheckpointError, match=r"differ in `0\.weight`.*same pretrained weights"):
            load()
        assert_identical(other, pretrained(seed=1))


def test_a_script_may_switch_between_small_and_whole_checkpoints(tmp_path):
    for steps, frozen in (2, True), (4, False), (6, True):
        model = fit(steps, tmp_path, frozen=frozen)
    assert [len(stored(tmp_path, step)) for step in (2, 4, 6)] == [6, 2, 6]
    assert_identical(model, fit(6, tmp_path / "whole"))


def test_what_restore_has_loaded_is_saved_and_restore_reads_a_small_checkpoint(tmp_path, warned):
    source = fit(2, tmp_path / "small")
    assert_identical(fit(0, tmp_path / "a", Restore(tmp_path / "small")), source)
    assert warned() == []
    fit(2, tmp_path / "whole", frozen=True)
    fit(2, tmp_path / "b", Restore(tmp_path / "whole"), model=pretrained(seed=1))
    assert len(stored(tmp_path / "b", 2)) == 6


def test_frozen_shards_are_not_written_by_a_save(tmp_path, monkeypatch):
    written, own_part = [], Shard.in_row_order
    monkeypatch.setattr(Shard, "in_row_order", lambda self, own: written.append(self.name) or own_part(self, own))
    fit(4, tmp_path, devices=2, strategy="fully_sharded")
    assert set(written) == HEAD


@pytest.mark.own_workers
def test_a_restart_finds_the_frozen_weights_that_a_dead_worker_had(tmp_path):
    def dying(model, x, y):
        if turret.context().step == 4 and os.getpid() != chief and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return classify(model, x, y)

    chief = os.getpid()
    model = fit(5, tmp_path / "run", tower=dying, devices=2, strategy="fully_sharded", restarts=1)
    assert (tmp_path / "died").exists()
    assert_identical(model, fit(5, tmp_path / "calm"))


def test_the_hint_comes_once_and_only_where_it_would_save_most_of_a_large_file(tmp_path, warned, monkeypatch):
    fit(2, tmp_path / "small", frozen=None)
    monkeypatch.setattr("turret.callbacks.checkpoint._LARGE", 1000)
    fit(2, tmp_path / "meant", frozen=True)
    fit(2, tmp_path / "thawed", frozen=None, model=pretrained().requires_grad_(True))
    assert warned() == []
    for steps in 4, 6:
        fit(steps, tmp_path / "large", frozen=None)
    assert len(warned()) == 1 and "frozen=False" in warned()[0]


def test_it_is_too_late_after_a_fit(tmp_path):
    run = trainer(run_dir=tmp_path)
    run.fit(1)
    with pytest.raises(turret.TurretError, match="before the trainer's first `fit`"):
        run.add_callback(Checkpoint(frozen=False))


@given(st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.uint8]), st.integers(2, 70_000), st.data())
def test_the_checksum_adds_up_over_pieces_and_notices_a_swap(dtype, size, data):
    values, cut = (torch.rand(size) * 200).to(dtype), data.draw(st.integers(1, size - 1))
    values[0], values[cut] = 1, 2
    whole = int(weighted_bits(values))
    assert (int(weighted_bits(values[:cut])) + int(weighted_bits(values[cut:], cut)) - whole) % 2**64 == 0
    values[0], values[cut] = 2, 1
    assert int(weighted_bits(values)) != whole


def test_what_was_trained_or_restored_stays_saved_when_the_model_gets_another_trainer(tmp_path):
    model = pretrained()
    model[2].requires_grad_(True)
    torch.save({"0.bias": torch.ones(96)}, tmp_path / "bias.pt")
    callbacks = Restore(tmp_path / "bias.pt"), turret.at(1, lambda run: run.model[2].requires_grad_(False))
    fit(2, tmp_path / "run", *callbacks, model=model)
    fit(4, tmp_path / "run", *callbacks, model=copy.deepcopy(model))
    fit(4, tmp_path / "stage 2", model=model)
    assert stored(tmp_path / "run", 4) == stored(tmp_path / "stage 2", 4) == HEAD | {"0.bias", "2.weight", "2.bias"}


def test_pefts_frozen_copy_of_a_random_head_needs_no_seed(tmp_path):
    from peft import LoraConfig, get_peft_model

    def adapted(seed):
        base = pretrained()
        torch.manual_seed(seed)
        base[4].reset_parameters()
        return get_peft_model(base, LoraConfig(target_modules=["0"], modules_to_save=["4"]))

    trained = fit(2, tmp_path, model=adapted(1))
    assert_identical(fit(2, tmp_path, model=adapted(2)), trained)
    assert not [name for name in stored(tmp_path, 2) if "base_layer" in name or ".2." in name]
