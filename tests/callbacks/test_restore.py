import argparse
import ast
import json
import os
import re
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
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


def save_sharded(state, index, write=save_file):
    stem, ending = index.name.split(".")[:2]
    places = {name: f"{stem}-0000{at % 2 + 1}-of-00002.{ending}" for at, name in enumerate(state)}
    for shard in set(places.values()):
        write({name: state[name] for name in state if places[name] == shard}, index.with_name(shard))
    index.write_text(json.dumps({"metadata": {}, "weight_map": places}))


class Options(dict):
    """As Lightning keeps its hyper-parameters."""


def explode():
    pytest.fail("A pickle has run code.")


class Trap:
    def __reduce__(self):
        return explode, ()


OBJECTS = {"args": argparse.Namespace(lr=0.1), "options": Options(data=Path("a")), "score": np.float64(1), "t": Trap()}
WRITERS = {
    "sharded/model.safetensors.index.json": save_sharded,
    "sharded/pytorch_model.bin.index.json": lambda state, path: save_sharded(state, path, torch.save),
    "pretrained/pytorch_model.bin": torch.save,
    "objects.ckpt": lambda state, path: torch.save({"state_dict": state, **OBJECTS}, path),
    "other key.pth.tar": lambda state, path: torch.save({"net": state, "optimizer": sgd(mlp()).state_dict()}, path),
    "legacy.pt": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "without an ending": save_file,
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


def layers(**sizes):
    return nn.Sequential(OrderedDict((name, nn.Linear(*size)) for name, size in sizes.items()))


def renamed(state, old, new):
    return {re.sub(f"^{old}", new, name): tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "change",
    [
        lambda state: renamed(state, "", "module."),
        lambda state: {"state_dict": renamed(state, "", "model.") | {"criterion.weight": torch.ones(7)}},
        lambda state: {"generator": state, "critic": layers(a=(2, 2)).state_dict()},
        lambda state: renamed(state, "0", "encoder"),
        lambda state: renamed(state, "2", "decoder"),
    ],
    ids=["DDP", "Lightning", "two models", "first layer", "last layer"],
)
def test_weights_under_other_names_are_refused_with_the_rename_that_loads_them(change, tmp_path):
    torch.save(change(donor(mlp).state_dict()), tmp_path / "w.pt")
    with pytest.raises(turret.CheckpointError, match="Pass rename=") as raised:
        restored(model := mlp(), tmp_path / "w.pt")
    assert_identical(model, mlp())
    rename = ast.literal_eval(re.search("rename=({.*})", str(raised.value))[1])
    assert_identical(restored(model, tmp_path / "w.pt", rename=rename), donor(mlp))


@pytest.mark.parametrize("old_head", [{}, {"head": (8, 5)}, {"other": (8, 5)}, {"dense": (8, 3), "words": (3, 9)}])
def test_a_new_head_keeps_its_values_and_the_rest_is_loaded(old_head, tmp_path):
    base, model = layers(body=(6, 8), **old_head), layers(body=(6, 8), head=(8, 3))
    expected = model.state_dict() | base[:1].state_dict()
    expected = {name: tensor.clone() for name, tensor in expected.items()}
    torch.save(base.state_dict(), tmp_path / "w.pt")
    torch.testing.assert_close(restored(model, tmp_path / "w.pt").state_dict(), expected, rtol=0, atol=0)


def test_tied_weights_come_from_either_name_and_may_not_differ(tmp_path):
    tied, untied = layers(a=(6, 6), b=(6, 6)), layers(a=(6, 6), b=(6, 6))
    tied.b.weight = tied.a.weight
    torch.save(untied.state_dict(), tmp_path / "untied.pt")
    with pytest.raises(turret.CheckpointError, match="are tied in the model, but differ"):
        restored(tied, tmp_path / "untied.pt")
    save_model(tied, tmp_path / "w.safetensors")
    assert_identical(restored(untied, tmp_path / "w.safetensors"), tied)


def converted(convert):
    return lambda path: torch.save({name: convert(tensor) for name, tensor in mlp().state_dict().items()}, path)


def cut(write):
    return lambda path: (write(mlp().state_dict(), path), os.truncate(path, path.stat().st_size - 99))


def without_a_shard(path):
    path.mkdir()
    save_sharded(mlp().state_dict(), path / "model.safetensors.index.json")
    (path / "model-00002-of-00002.safetensors").unlink()


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("w.pt", cut(torch.save), "cut off"),
        ("w.safetensors", cut(save_file), "cut off"),
        ("w.bin", Path.touch, "cut off"),
        ("w.bin", lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        ("w.pt", converted(lambda tensor: (100 * tensor).to(torch.int8)), "int8 in .*Quantised"),
        ("w.pt", converted(lambda tensor: tensor.to(torch.float8_e4m3fn)), "float8_e4m3fn in .*Quantised"),
        ("w.pt", lambda path: torch.save(mlp().state_dict() | {"0.bias": Trap()}, path), "no plain tensor"),
        ("w.pt", converted(lambda tensor: tensor[..., :3].clone()), r"`0\.weight` has another shape"),
        ("folder", without_a_shard, "lists model-00002-of-00002.safetensors, which is not beside it"),
        ("model-00001-of-00002.safetensors", lambda path: save_file(mlp().state_dict(), path), "one shard"),
    ],
)
def test_what_is_wrong_with_a_file_is_named(name, write, message, tmp_path):
    write(tmp_path / name)
    with pytest.raises(turret.CheckpointError, match=message):
        restored(mlp(), tmp_path / name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("GPT2", "LMHeadModel", "LMHeadModel"),
        ("GPT2", "Model", "ForSequenceClassification"),
        ("Bert", "ForMaskedLM", "ForSequenceClassification"),
        ("Bert", "ForPreTraining", "ForSequenceClassification"),
        ("Bert", "Model", "ForMaskedLM"),
        ("Roberta", "Model", "ForSequenceClassification"),
        ("Llama", "ForCausalLM", "Model"),
    ],
)
def test_a_sharded_folder_of_transformers_gives_what_from_pretrained_does(family, old, new, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, intermediate_size=24, max_position_embeddings=20)
    getattr(transformers, family + old)(config).save_pretrained(tmp_path, max_shard_size="8KB")
    expected, report = getattr(transformers, family + new).from_pretrained(tmp_path, output_loading_info=True)
    model = restored(getattr(transformers, family + new)(config), tmp_path)
    for name, tensor in expected.state_dict().items():
        assert name in report["missing_keys"] or torch.equal(model.state_dict()[name], tensor), name


@pytest.mark.parametrize("kind", ["ViTForImageClassification", "MixtralForCausalLM", "GPTNeoXForCausalLM", "peft"])
def test_a_folder_with_other_names_or_forms_than_its_model_has(kind, tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

    def build():
        architecture = getattr(transformers, "LlamaForSequenceClassification" if kind == "peft" else kind)
        sizes = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 8}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        model = architecture(architecture.config_class(**sizes, **heads, image_size=8, patch_size=4))
        return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="SEQ_CLS")) if kind == "peft" else model

    saved = build()
    trained = {name: p.detach().normal_() for name, p in saved.named_parameters() if p.requires_grad}
    saved.save_pretrained(tmp_path)
    found = dict(restored(build(), tmp_path).named_parameters())
    torch.testing.assert_close({name: found[name] for name in trained}, trained, rtol=0, atol=0)
