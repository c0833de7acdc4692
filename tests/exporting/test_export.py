"""What `export` writes is what the model's own library would load as the trained model."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, load_model
from torch import nn

import turret
from tests import oracle
from tests.architectures import models as architectures
from tests.disk.large import assert_same
from tests.helpers import adamw, assert_close, mlp, noisy_mlp, slow, trainer
from turret.callbacks import EMA, Checkpoint, Evaluate, Restore
from turret.checkpoint import checkpoints, tensor_files
from turret.cli.main import main
from turret.exporting import folders

WORDS = torch.randint(3, 40, (12, 8), generator=torch.Generator().manual_seed(0))


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=40, tie_word_embeddings=True, **sizes, **options))


def predicting(model, words):
    return model(input_ids=words, labels=words).loss


def trained(model, run_dir, tower=predicting, **options):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    trainer(model, tower, optimizer, WORDS, batch_size=4, run_dir=run_dir, **options).fit(3)
    return model


def loaded(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("shard_bytes", [slow(folders.SHARD_BYTES), 5000])
def test_from_pretrained_loads_a_model_and_a_part_of_it(shard_bytes, tmp_path, monkeypatch):
    from transformers import AutoModel, AutoModelForCausalLM

    monkeypatch.setattr(folders, "SHARD_BYTES", shard_bytes)
    model = llama()
    model.generation_config.max_new_tokens = 7
    trained(model, tmp_path / "run", devices=2, strategy="fully_sharded")
    assert turret.export(tmp_path / "run", tmp_path / "whole") == 3
    twin = loaded(AutoModelForCausalLM, tmp_path / "whole")
    assert_same(twin.state_dict(), model.state_dict())
    assert twin.lm_head.weight is twin.model.embed_tokens.weight and twin.generation_config.max_new_tokens == 7
    files = list((tmp_path / "whole").glob("*.safetensors"))
    assert sum(len(load_file(file)) for file in files) == len(list(model.parameters()))
    assert (len(files) > 1) == (shard_bytes == 5000) == (tmp_path / "whole/model.safetensors.index.json").exists()
    turret.export(tmp_path / "run", tmp_path / "part", part="model")
    assert_same(loaded(AutoModel, tmp_path / "part").state_dict(), model.model.state_dict())


def test_a_model_within_the_users_own_is_exported_in_another_dtype_from_the_command_line(tmp_path, capsys):
    model = nn.ModuleDict({"policy": llama(), "value": nn.Linear(2, 2).requires_grad_(False)})
    trained(model, tmp_path / "run", lambda model, words: predicting(model["policy"], words))
    assert (
        main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--part", "policy", "--dtype", "bfloat16"]) == 0
    )
    assert "Exported step 3" in capsys.readouterr().out
    assert_same(loaded(type(model["policy"]), tmp_path / "out").state_dict(), model["policy"].bfloat16().state_dict())
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--part", "polcy"]) == 2
    assert "has no weights in `polcy`. It has `policy`, `policy.model`, `value`" in capsys.readouterr().err


@pytest.mark.parametrize("is_old", [False, True])
def test_best_and_ema_are_those_of_load_weights(is_old, tmp_path, warned):
    callbacks = [EMA(0.5), Evaluate(WORDS, 1), Checkpoint(1, best="val/loss", mode="max")]
    trained(llama(), tmp_path / "run", callbacks=callbacks)
    for folder in checkpoints.listing(tmp_path / "run").values() if is_old else ():
        state = {k: v for k, v in json.loads((folder / "state.json").read_text()).items() if k != "export"}
        (folder / "state.json").write_text(json.dumps(state | {"checksum": checkpoints._state_checksum(state)}))
    step = turret.load_weights(tmp_path / "run", expected := llama(), best=True, ema=True)
    assert turret.export(tmp_path / "run", tmp_path / "out", best=True, ema=True) == step == 1
    assert ["kept no configuration" in each for each in warned()] == [True] * is_old
    if is_old:
        expected.config.save_pretrained(tmp_path / "out")
    assert_same(loaded(type(expected), tmp_path / "out").state_dict(), expected.state_dict())


def lora(base, **options):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(base, LoraConfig(r=2, **{"target_modules": ["q_proj", "v_proj"], **options}))


def with_thawed_norm(base):
    (model := lora(base)).base_model.model.model.norm.requires_grad_(True)
    return model


def with_new_words(base):
    base.resize_token_embeddings(44)
    return lora(base)


def injected(base):
    from peft import LoraConfig

    base.add_adapter(LoraConfig(r=2, target_modules=["q_proj"]))
    return base


ADAPTERS = {
    "LoRA": lambda base: lora(base, task_type="CAUSAL_LM"),
    "DoRA, and a module to save": lambda base: lora(base, use_dora=True, modules_to_save=["post_attention_layernorm"]),
    "a thawed norm": with_thawed_norm,
    "new words": with_new_words,
    "add_adapter": injected,
}


@pytest.mark.parametrize("kind", ["LoRA", *map(slow, list(ADAPTERS)[1:])])
@pytest.mark.filterwarnings("ignore")
def test_peft_loads_an_exported_adapter(kind, tmp_path):
    from peft import PeftModel

    llama().save_pretrained(tmp_path / "base")
    build = type(llama()).from_pretrained
    options = {"devices": 2, "strategy": "fully_sharded", "callbacks": [Checkpoint(frozen=kind == "new words")]}
    model = trained(ADAPTERS[kind](build(tmp_path / "base")), tmp_path / "run", **options).eval()
    turret.export(tmp_path / "run", tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == ["adapter_config.json", "adapter_model.safetensors"]
    base = build(tmp_path / "base")
    base.resize_token_embeddings(model.config.vocab_size)
    twin = PeftModel.from_pretrained(base, tmp_path / "out")
    assert torch.equal(twin(WORDS).logits, model(WORDS).logits)


def test_an_adapter_takes_along_the_base_weights_that_a_callback_has_replaced(tmp_path):
    from peft import AutoPeftModel

    def replace(run):
        with run.whole_model():
            run.model.base_model.model.model.norm.weight.data.mul_(3)

    llama().save_pretrained(tmp_path / "base")
    for steps in (2, 3):
        model = lora(type(llama()).from_pretrained(tmp_path / "base"))
        options = {"callbacks": [turret.at(1, replace)], "run_dir": tmp_path / "run", "batch_size": 4}
        trainer(model, predicting, adamw(model), WORDS, **options).fit(steps)
    turret.export(tmp_path / "run", tmp_path / "out")
    names = load_file(tmp_path / "out/adapter_model.safetensors")
    assert [name for name in names if "lora_" not in name] == ["base_model.model.model.norm.weight"]
    assert torch.equal(AutoPeftModel.from_pretrained(tmp_path / "out")(WORDS).logits, model.eval()(WORDS).logits)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["auto", turret.FullySharded(offload=True)], ids=["auto", "offload"])
def test_an_adapter_on_fused_experts_trains_as_in_a_plain_loop(strategy, tmp_path):
    def build():
        return lora(architectures.build("olmoe")[0], target_parameters=["experts.gate_up_proj"])

    model, twin = trained(build(), tmp_path, devices=2, strategy=strategy), build()
    optimizer = torch.optim.AdamW([p for p in twin.parameters() if p.requires_grad], lr=0.01)
    oracle.train(twin, predicting, optimizer, (WORDS,), batch_size=4, towers=2, steps=3)
    assert_close(model, twin, 1e-4)


def test_what_from_pretrained_would_load_wrongly_is_refused(tmp_path):
    trained(lora(llama()), tmp_path / "lora")
    with pytest.raises(turret.CheckpointError, match=r"adapter's layers.*load_weights"):
        turret.export(tmp_path / "lora", tmp_path / "out", part="base_model.model")
    (model := llama()).model.layers[0].requires_grad_(False)
    trained(model, tmp_path / "small", callbacks=[Checkpoint(frozen=False)])
    with pytest.raises(turret.CheckpointError, match=r"leaves out the frozen weights `model\.layers\.0"):
        turret.export(tmp_path / "small", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_no_credential_in_a_configuration_is_saved(tmp_path):
    trained(llama(hub_token="hf_a1b2c3d4e5f6"), tmp_path)
    assert "hf_a1b2" not in (checkpoints.path_of(tmp_path, 3) / "state.json").read_text()


def test_a_plain_model_has_its_tied_weights_once_and_loads_without_turret(tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6), nn.Linear(6, 3))
        model[2].weight = model[0].weight
        return model

    trainer(model := build(), run_dir=tmp_path / "run").fit(2)
    turret.export(tmp_path / "run", tmp_path / "out")
    assert "2.weight" not in load_file(tmp_path / "out/model.safetensors")
    load_model(twin := build(), tmp_path / "out/model.safetensors")
    trainer(restored := build(), callbacks=[Restore(tmp_path / "out")]).fit(0)
    assert_same([twin.state_dict(), restored.state_dict()], [model.state_dict()] * 2)
    turret.export(tmp_path / "run", tmp_path / "part", part="2", dtype=torch.float64)
    assert_same(load_file(tmp_path / "part/model.safetensors"), model[2].double().state_dict())


def test_an_export_replaces_an_earlier_one_and_nothing_else(tmp_path, monkeypatch):
    run, out = trainer(run_dir=tmp_path / "run"), tmp_path / "out"
    run.fit(1)
    with monkeypatch.context() as patch:
        patch.setattr(folders, "SHARD_BYTES", 100)
        turret.export(tmp_path / "run", out)
    (out / "tokenizer.json").write_text("{}")
    run.fit(2)
    turret.export(tmp_path / "run", out)
    assert sorted(os.listdir(out)) == ["model.safetensors", "tokenizer.json"]
    assert_same(load_file(out / "model.safetensors"), run.model.state_dict())
    (tmp_path / "theirs").mkdir()
    torch.save({}, tmp_path / "theirs/pytorch_model.bin")
    for folder in (tmp_path / "theirs", checkpoints.path_of(tmp_path / "run", 2)):
        with pytest.raises(turret.CheckpointError, match="which no export has written"):
            turret.export(tmp_path / "run", folder)


def test_a_failure_leaves_the_earlier_export_whole(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    (model := mlp())[0].weight.data[0, 0] = 1e6
    trainer(model, optimizer=adamw(model), run_dir=tmp_path / "run").fit(1)
    turret.export(tmp_path / "run", out := tmp_path / "out")
    with pytest.raises(turret.CheckpointError, match=r"`0\.weight` has values that are too large for float16"):
        turret.export(tmp_path / "run", out, dtype="float16")
    monkeypatch.setattr(tensor_files, "write", full)
    with pytest.raises(turret.CheckpointError, match=r"No space left.*Free some disk space, then export again"):
        turret.export(tmp_path / "run", out)
    assert os.listdir(out) == ["model.safetensors"]
    assert_same(load_file(out / "model.safetensors"), model.state_dict())


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"dtype": torch.int8}, "`dtype` must be None or one of float32"),
        ({"part": nn.Identity()}, "`part` must be the name"),
        ({"ema": True}, "no averaged weights"),
        ({"best": True}, "no best checkpoint"),
        ({"folder": "s3://bucket/out"}, "local folder"),
        ({"folder": "/proc/out"}, "folder that you can write to"),
    ],
)
def test_bad_arguments_are_named(options, problem, tmp_path):
    trainer(noisy_mlp(), run_dir=tmp_path).fit(1)
    with pytest.raises(turret.TurretError, match=problem):
        turret.export(tmp_path, **{"folder": tmp_path / "out", **options})


@pytest.mark.parametrize(
    "fixture",
    sorted((Path(__file__).parents[1] / "fixtures").glob("**/checkpoints")),
    ids=lambda path: path.parent.name,
)
def test_the_runs_of_earlier_releases_export(fixture, tmp_path):
    run = shutil.copytree(fixture.parent, tmp_path / "run")
    step = turret.export(run, tmp_path / "out")
    assert_same(
        load_file(tmp_path / "out/model.safetensors"), load_file(checkpoints.path_of(run, step) / "model.safetensors")
    )


DTYPES = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.float8_e4m3fn]


@given(
    st.dictionaries(st.text(max_size=5), st.tuples(st.lists(st.integers(0, 3), max_size=3), st.sampled_from(DTYPES)))
)
def test_the_library_reads_the_files_that_turret_writes(tmp_path_factory, forms):
    tensors = {name: torch.randint(2, shape).to(dtype) for name, (shape, dtype) in forms.items()}
    path = tmp_path_factory.mktemp("file") / "tensors.safetensors"
    offsets = tensor_files.create(path, tensors, {})
    with path.open("r+b") as file:
        for name, tensor in tensors.items():
            tensor_files.write(file.fileno(), offsets[name], tensor)
    for found in (load_file(path), tensor_files.mapped(path)):
        assert {n: (t.dtype, t.shape, t.float().tolist()) for n, t in found.items()} == {
            n: (t.dtype, t.shape, t.float().tolist()) for n, t in tensors.items()
        }
