import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import turret
from tests import oracle
from tests.helpers import (
    assert_close,
    assert_identical,
    classify,
    examples,
    mlp,
    noisy_mlp,
    on_every_layout,
    sgd,
    trainer,
)
from turret.callbacks import Checkpoint, Restore


def donor(build=noisy_mlp):
    model = build()
    for tensor in model.state_dict().values():
        tensor.add_(1 if tensor.dtype == torch.int64 else torch.rand_like(tensor) / 4)
    return model


def restored(model, *arguments, **options):
    with trainer(model, callbacks=[Restore(*arguments, **options)]) as run:
        run.fit(steps=0)
    return model


WRITERS = {
    "w.safetensors": save_file,
    "pretrained/model.safetensors": save_file,
    "w.npz": lambda state, path: np.savez(path, **{name: tensor.numpy() for name, tensor in state.items()}),
    "w.pt": torch.save,
    "nested.pth": lambda state, path: torch.save({"epoch": 3, "state_dict": state}, path),
    "compiled.pt": lambda state, path: torch.save({f"_orig_mod.{n}": t for n, t in state.items()}, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_kind_of_file_is_read(name, tmp_path, warned):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    WRITERS[name](donor().state_dict(), tmp_path / name)
    assert_identical(restored(noisy_mlp(), tmp_path / name.split("/")[0]), donor())
    assert warned() == []


def test_a_run_gives_its_newest_its_best_or_a_named_checkpoint(tmp_path):
    score = turret.every(1, lambda run: run.metrics.update(error=abs(run.step - 2)))
    with trainer(run_dir=tmp_path, callbacks=[score, Checkpoint(every=1, best="error")]) as run:
        run.fit(steps=4)
    for path, best, steps in [
        (tmp_path, False, 4),
        (tmp_path, True, 2),
        (tmp_path / "checkpoints/step-000000003", False, 3),
    ]:
        model = mlp()
        oracle.train(model, classify, sgd(model), examples(), batch_size=32, towers=1, steps=steps)
        assert_close(restored(mlp(), path, best=best), model)


@on_every_layout
def test_every_worker_starts_from_it_and_a_resume_does_not_read_it(devices, strategy, tmp_path):
    torch.save(donor().state_dict(), tmp_path / "w.pt")
    for steps in (3, 6):
        options = {"devices": devices, "strategy": strategy, "towers": 3, "run_dir": tmp_path / "run"}
        with trainer(noisy_mlp(), callbacks=[Restore(tmp_path / "w.pt")], **options) as run:
            run.fit(steps=steps)
        (tmp_path / "w.pt").unlink(missing_ok=True)
    model = donor()
    oracle.train(model, classify, sgd(model), examples(), batch_size=32, towers=3, steps=6)
    assert_close(run.model, model)


def test_what_is_left_out_is_reported_and_keeps_its_values(tmp_path, warned):
    state = {"0.weight": torch.ones(16, 6), "2.weight": torch.ones(10, 16), "extra": torch.ones(1)}
    save_file(state, tmp_path / "w.safetensors")
    model = mlp()
    model[0].weight.data.fill_(1)
    assert_identical(restored(mlp(), tmp_path / "w.safetensors"), model)
    assert warned() == [
        f"Restored 1 tensor(s) from {tmp_path / 'w.safetensors'}. Not in the file: `0.bias`, `2.bias`. "
        "Not in the model: `extra`. Of another shape: `2.weight: (10, 16) in the file, (3, 16) in the model`."
    ]


@pytest.mark.parametrize(
    "rename",
    [
        {"net": "", "net.head": "2", "net.0.bias": None},
        {"net.": "", "net.head.": "2.", "net.0.bias": None, "net.0.w": "not a whole level"},
        lambda name: None if name == "net.0.bias" else name.removeprefix("net.").replace("head", "2"),
    ],
)
def test_names_are_mapped_by_the_longest_prefix_or_by_a_function(rename, tmp_path):
    model = donor(mlp)
    torch.save({f"net.{name.replace('2', 'head')}": t for name, t in model.state_dict().items()}, tmp_path / "w.pt")
    model[0].bias = mlp()[0].bias
    assert_identical(restored(mlp(), tmp_path / "w.pt", rename=rename), model)


def test_tied_weights_that_were_saved_once_are_restored_and_stay_tied(tmp_path, warned):
    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Linear(6, 6, bias=False))
    model[1].weight = model[0].weight
    save_file({"0.weight": torch.eye(6)}, tmp_path / "w.safetensors")
    restored(model, tmp_path / "w.safetensors")
    assert model[1].weight is model[0].weight
    assert torch.equal(model[1].weight, torch.eye(6))
    assert warned() == []


def test_files_that_cannot_serve_are_explained(tmp_path):
    torch.save(mlp(), tmp_path / "whole.pt")
    torch.save({"encoder.weight": torch.ones(1), "decoder.weight": torch.ones(1)}, tmp_path / "other.pt")
    (tmp_path / "cut.safetensors").write_bytes(b"\x10\0\0")
    for name, options, message in [
        ("absent.pt", {}, "cannot find"),
        ("whole.pt", {}, r"model\.state_dict\(\)"),
        ("cut.safetensors", {}, "could not read"),
        ("other.pt", {}, "Nothing in .* fits.*`encoder.weight`.*`rename`"),
        ("other.pt", {"rename": {"encoder": "0", "decoder": "0"}}, "turns both"),
        ("other.pt", {"best": True}, "is a file"),
        ("other.pt", {"rename": ["a"]}, "`rename` must be"),
        (".", {}, "no checkpoint"),
    ]:
        with pytest.raises(turret.TurretError, match=message):
            restored(mlp(), tmp_path / name, **options)
