"""The GRPO and DPO examples have TRL's losses and gradients, repeat on any workers, learn, and export."""

import importlib
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import turret
from tests.distributed.jobs import assert_same
from tests.helpers import slow

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Float32 and no clipping, so that a step of SGD shows the gradient.
PLAIN = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "max_grad_norm": 0.0, "report_to": "none"}
PLAIN |= {"lr_scheduler_type": "constant", "logging_steps": 1, "save_strategy": "no"}


@pytest.fixture(scope="module")
def grpo():
    return importlib.import_module("examples.grpo")  # not at the top, where every test run would wait for peft


@pytest.fixture(scope="module")
def dpo():
    return importlib.import_module("examples.dpo")


@pytest.fixture(scope="module")
def tokenizer(grpo):
    return grpo.AutoTokenizer.from_pretrained(MODEL, padding_side="left")


@pytest.fixture(scope="module")
def tiny(tokenizer, tmp_path_factory):
    """A small Llama that often ends its reply, so that completions differ in length."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model, folder = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)), tmp_path_factory.mktemp("tiny")
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 0.05
        model.lm_head.weight[[tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(list("789"))], 0] = 4
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def moved(model):
    """The adapter starts as no change, where half of its gradients are zero and the reference is the policy."""
    torch.manual_seed(1)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    return model


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def noting_gradients(model, found, rate):
    optimizer = torch.optim.SGD(trained(model).values(), rate)
    optimizer.register_step_pre_hook(lambda *_: found.append({n: p.grad.clone() for n, p in trained(model).items()}))
    return optimizer


def assert_like_trl(theirs, their_gradients, model, tower, data, steps, rate, **options):
    gradients = []
    noting = turret.every(1, lambda run: gradients.append(dict(run.gradients)))
    noting.wants_gradients = True
    optimizer = torch.optim.SGD(trained(model).values(), rate)
    options |= {"towers": 3, "devices": 2, "callbacks": [noting], "progress": False}
    with turret.Trainer(model, tower, optimizer, data, **options) as trainer:
        losses = trainer.fit(steps)["loss"]
    expected = [line["loss"] for line in theirs.state.log_history if "loss" in line]
    assert len(expected) == steps and losses == pytest.approx(expected, abs=1e-5)
    for ours, wanted in zip(gradients, their_gradients, strict=True):
        ours, wanted = (torch.cat([each[name].flatten() for name in wanted]) for each in (ours, wanted))
        assert wanted.norm() > 1e-3 and (ours - wanted).abs().max() < 1e-5


@pytest.mark.parametrize(
    ("name", "passes", "beta", "rate"), [("tiny", 3, 0.1, 20), slow("tiny", 1, 0, 1), slow(MODEL, 2, 0.1, 0.1)]
)
def test_grpo_has_trls_losses_and_gradients_on_the_same_completions(
    name, passes, beta, rate, grpo, tokenizer, tiny, tmp_path, monkeypatch
):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    name, problems, sampled, gradients = tiny if name == "tiny" else name, grpo.problems(3), {}, []
    problems[0]["prompt"][0]["content"] = "Be very brief indeed."  # so that prompts are padded too

    def reward(reply, answer):
        return len(reply) % 5 / 4

    def rewards(prompts, completions, completion_ids, answer, **_):
        for prompt, tokens in zip(prompts, completion_ids, strict=True):
            sampled.setdefault(tuple(tokenize(prompt)), []).append(torch.tensor(tokens))
        return [reward(chat[0]["content"], own) for chat, own in zip(completions, answer, strict=True)]

    def tokenize(chat):
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    model = moved(grpo.with_adapter(name))
    sizes = {"num_generations": 4, "max_completion_length": 6, "per_device_train_batch_size": 12}
    theirs = GRPOTrainer(
        model,
        reward_funcs=rewards,
        args=GRPOConfig(tmp_path, max_steps=passes, num_iterations=passes, beta=beta, **sizes, **PLAIN),
        train_dataset=Dataset.from_list(problems),
        processing_class=tokenizer,
        optimizers=(noting_gradients(model, gradients, rate), None),
    )
    if "ref" in model.peft_config:  # TRL takes the adapter as it is now for the reference, and the example the base
        model.delete_adapter("ref")
    theirs.train()
    if name == tiny:
        assert len({len(each) for own in sampled.values() for each in own}) > 1
        assert passes == 1 or theirs.state.log_history[passes - 1]["clip_ratio/region_mean"] > 0

    def as_sampled(input_ids, attention_mask, **_):
        prompts = [tuple(ids[mask == 1].tolist()) for ids, mask in zip(input_ids, attention_mask, strict=True)]
        rows = [sampled[prompt][at % 4] for at, prompt in enumerate(prompts)]
        return torch.cat([input_ids, torch.nn.utils.rnn.pad_sequence(rows, True, tokenizer.pad_token_id)], 1)

    model, ours = moved(grpo.with_adapter(name)), grpo.GRPO(tokenizer, 4, 6, passes, beta)
    model.generate = as_sampled
    monkeypatch.setattr(grpo, "reward", reward)
    assert_like_trl(theirs, gradients, model, ours.tower, ours.rollouts(problems, 3), passes, rate)


def test_reading_each_prompt_once_changes_no_sample(grpo, tokenizer, tiny):
    model, chats = grpo.with_adapter(tiny).eval(), [each["prompt"] for each in grpo.problems(2)]
    chats[0] = chats[0][1:]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": 4, "num_return_sequences": 3}
    expected = model.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :]
    torch.manual_seed(0)
    with torch.no_grad():
        examples = grpo.GRPO(tokenizer, 3, 4).generate(model, chats, ["1", "2"])
    assert [each["reply"] for each in examples] == tokenizer.batch_decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize(("name", "rate"), [("tiny", 5), slow(MODEL, 0.01)])
def test_dpo_has_trls_losses_and_gradients(name, rate, dpo, tokenizer, tiny, tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    name, preferences, gradients = tiny if name == "tiny" else name, dpo.preferences(5), []
    model = moved(dpo.with_adapter(name))
    theirs = DPOTrainer(
        model,
        args=DPOConfig(tmp_path, max_steps=2, per_device_train_batch_size=5, beta=dpo.BETA, **PLAIN),
        train_dataset=Dataset.from_list(preferences),
        processing_class=tokenizer,
        optimizers=(noting_gradients(model, gradients, rate), None),
    )
    if "ref" in model.peft_config:
        model.delete_adapter("ref")
    theirs.train()
    loader = DataLoader([dpo.encode(tokenizer, each) for each in preferences], 5, collate_fn=dpo.collate)
    assert_like_trl(theirs, gradients, moved(dpo.with_adapter(name)), dpo.tower, loader, 2, rate)


@pytest.mark.slow
def test_exact_grpo_has_the_same_completions_and_weights_on_any_workers(grpo, tokenizer, tiny):
    def outcome(devices, strategy):
        model, own, replies = grpo.with_adapter(tiny), grpo.GRPO(tokenizer, 4, 4, passes=2, beta=0.1), []

        def score(examples):
            replies.extend(each["tokens"].tolist() for each in examples)
            return own.score(examples)

        rollouts = replace(own.rollouts(grpo.problems(8), 4), score=score)
        options = {"towers": 4, "exact": True, "devices": devices, "strategy": strategy, "progress": False}
        optimizer = torch.optim.AdamW(trained(model).values(), 0.01)
        with turret.Trainer(model, own.tower, optimizer, rollouts, **options) as trainer:
            assert any(trainer.fit(4)["reward"])
        return replies, model.state_dict()

    expected = outcome(1, "auto")
    for layout in (2, "auto"), (3, "replicated"), (4, "auto"), (3, "fully_sharded"), (4, "fully_sharded"):
        assert_same(outcome(*layout), expected)


@pytest.mark.parametrize(
    ("name", "options"), [("grpo", "--size 2 --passes 2"), slow("dpo", "--batch-size 2 --held-out 2")]
)
def test_a_resume_changes_nothing_in_the_export(name, options, tiny, tmp_path, monkeypatch, request):
    def adapter(folder, *stops):
        for steps in stops:
            places = f"--run-dir {tmp_path / folder} --output {tmp_path / folder}-adapter"
            monkeypatch.setattr(sys, "argv", [name, *f"{options} --model {tiny} --steps {steps} {places}".split()])
            request.getfixturevalue(name).main()
        return load_file(tmp_path / f"{folder}-adapter/adapter_model.safetensors")

    whole = adapter("whole", 4)
    assert all(weight.any() for weight in whole.values())
    assert_same(adapter("resumed", 1, 4), whole)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("name", "options", "metric"),
    [("grpo", "--steps 12", "reward"), ("dpo", "--steps 4 --held-out 8", "loss")],
)
def test_the_real_model_learns(name, options, metric, tmp_path):
    command = [sys.executable, EXAMPLES / f"{name}.py", "--devices", "2", *options.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=850)
    assert done.returncode == 0 and "saved the adapter" in done.stdout, done.stderr
    curve = [json.loads(line)[metric] for line in (tmp_path / f"runs/{name}/metrics.jsonl").read_text().splitlines()]
    assert sum(curve[-3:]) > sum(curve[:3]) + 0.5 if name == "grpo" else curve[-1] < 0.9 * curve[0]
