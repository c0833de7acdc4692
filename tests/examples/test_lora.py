"""The LoRA example equals Hugging Face's Trainer, keeps small checkpoints, resumes, and exports its best adapter."""

import importlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import turret

SCRIPT = Path(__file__).parents[2] / "examples" / "lora.py"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES, HELD_OUT, BATCH, RATE = 8, 2, 3, 3e-3  # each pass ends with a short batch
SHORT = f"--examples {EXAMPLES} --held-out {HELD_OUT} --batch-size {BATCH} --lr {RATE} --every 2"


@pytest.fixture(scope="module")
def example():
    return importlib.import_module("examples.lora")  # not at the top, where every test run would wait for peft


@pytest.fixture(scope="module")
def tokenizer(example):
    return example.AutoTokenizer.from_pretrained(MODEL)


def command(options):
    return [sys.executable, SCRIPT, *SHORT.split(), *options.split()]


def run(folder, options):
    done = subprocess.run(command(options), cwd=folder, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done


def logged(folder, name):
    lines = map(json.loads, (folder / "runs/lora/metrics.jsonl").read_text().splitlines())
    return {line["step"]: line[name] for line in lines if name in line}


def adapter(folder):
    return load_file(folder / "runs/adapter/adapter_model.safetensors")


def turrets_order(steps):
    def note(model, numbers):
        order.extend(numbers.tolist())
        return model.weight.sum()

    order, model = [], torch.nn.Linear(1, 1, bias=False)
    loader = DataLoader(range(EXAMPLES), batch_size=BATCH, shuffle=True)
    with turret.Trainer(model, note, torch.optim.SGD(model.parameters()), loader, devices=1, progress=False) as trainer:
        trainer.fit(steps)
    return order


def assert_like_hugging_faces_trainer(example, tokenizer, folder, steps):
    from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

    class Passes(torch.utils.data.Sampler):
        def __len__(self):
            return EXAMPLES

        def __iter__(self):
            return iter([order.pop(0) for _ in order[:EXAMPLES]])

    class InTurretsOrder(Trainer):
        def _get_train_sampler(self, *_):
            return Passes()

    order = turrets_order(steps)
    arguments = TrainingArguments(
        folder / "theirs",
        max_steps=steps,
        per_device_train_batch_size=BATCH,  # in one piece, so that no weight of a tower has a part in it
        learning_rate=RATE,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    encoded = [example.encode(tokenizer, chat) for chat in example.conversations(EXAMPLES)]
    theirs = InTurretsOrder(
        example.with_adapter(MODEL, rank=8, dropout=0.0),
        arguments,
        DataCollatorForSeq2Seq(tokenizer),
        [{name: tokens.tolist() for name, tokens in each.items()} for each in encoded],
    )
    theirs.train()
    for name, their_name in ("loss", "loss"), ("grad_norm", "grad_norm"), ("lr", "learning_rate"):
        expected = {line["step"]: line[their_name] for line in theirs.state.log_history if their_name in line}
        assert len(expected) == steps
        print(name, "differs by", max(abs(logged(folder, name)[step] - expected[step]) for step in expected))
        assert logged(folder, name) == pytest.approx(expected, rel=1e-3 if name == "grad_norm" else 1e-4)


def assert_the_adapter_has_the_best_score(example, tokenizer, folder):
    from peft import PeftModel

    base = example.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, folder / "runs/adapter")
    chats = example.conversations(EXAMPLES + HELD_OUT)[EXAMPLES:]
    replies = []
    for chat in chats:  # one at a time, so without the example's padding
        prompt = tokenizer.apply_chat_template(
            chat[:-1], add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        (tokens,) = model.generate(**prompt, max_new_tokens=example.LONGEST_REPLY, do_sample=False)
        replies.append(tokenizer.decode(tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True))
    scores = logged(folder, "val/f1")
    best = max(scores, key=scores.get)
    assert scores[best] > 0  # the base model answers in prose, which scores 0
    expected = {"exact": logged(folder, "val/exact")[best], "f1": scores[best]}
    assert example.score(replies, [chat[-1]["content"] for chat in chats]) == expected


def assert_small_checkpoints(folder):
    needed = 3 * sum(weight.nbytes for weight in adapter(folder).values())  # with AdamW's two moments
    checkpoints = list((folder / "runs/lora/checkpoints").iterdir())
    assert checkpoints
    for checkpoint in checkpoints:
        assert needed < sum(path.stat().st_size for path in checkpoint.iterdir()) < 1.1 * needed


@pytest.mark.slow
def test_two_workers_match_hugging_faces_trainer_and_export_the_best_adapter(example, tokenizer, tmp_path):
    """One test, so that the real model is trained once however the tests are dealt out."""
    done = run(tmp_path, "--devices 2 --steps 3 --every 10 --dropout 0")
    assert list(logged(tmp_path, "val/f1")) == [3]
    assert not re.search("(?i)warning|turret", done.stderr)
    assert_small_checkpoints(tmp_path)
    assert_like_hugging_faces_trainer(example, tokenizer, tmp_path, steps=3)
    assert_the_adapter_has_the_best_score(example, tokenizer, tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_they_still_do_when_killed_and_resumed_on_one_worker(example, tokenizer, tmp_path):
    options = "--steps 10 --dropout 0"
    with psutil.Popen(command(f"{options} --devices 2"), cwd=tmp_path, start_new_session=True) as process:
        try:
            deadline = time.monotonic() + 300
            while not (tmp_path / "runs/lora/checkpoints/step-000000004").exists():
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, 9)
    assert not (tmp_path / "runs/adapter").exists()
    done = run(tmp_path, f"{options} --devices 1")
    assert not re.search("step [1-4]/10", done.stderr)
    assert_small_checkpoints(tmp_path)
    assert_like_hugging_faces_trainer(example, tokenizer, tmp_path, steps=10)
    assert_the_adapter_has_the_best_score(example, tokenizer, tmp_path)


def test_a_resume_changes_nothing_and_the_export_is_the_best_not_the_last(example, tokenizer, tmp_path, monkeypatch):
    from transformers import LlamaConfig, LlamaForCausalLM

    def train(name, steps):
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / name)
        monkeypatch.setattr(sys, "argv", ["lora.py", *f"{SHORT} --model ../tiny --dropout 0.3 --steps {steps}".split()])
        example.main()
        return tmp_path / name

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(tmp_path / "tiny")
    tokenizer.save_pretrained(tmp_path / "tiny")

    whole = train("whole", 5)
    early = adapter(train("resumed", 2))
    resumed = train("resumed", 5)
    assert logged(resumed, "loss") == logged(whole, "loss")
    assert logged(resumed, "val/f1") == {2: 0, 4: 0, 5: 0}  # this model writes nonsense, so the first stays the best
    torch.testing.assert_close(adapter(resumed), early, rtol=0, atol=0)
    torch.testing.assert_close(adapter(whole), early, rtol=0, atol=0)


def test_only_the_assistants_turns_have_labels(example, tokenizer):
    chats = example.conversations(20)
    assert {len(chat) for chat in chats} == {3, 5}
    batch = example.collate([example.encode(tokenizer, chat) for chat in chats])
    for chat, tokens, mask, labels in zip(chats, *batch.values(), strict=True):
        assert tokenizer.decode(tokens[mask == 1]) == tokenizer.apply_chat_template(chat, tokenize=False)
        assert torch.equal(labels[labels != -100], tokens[labels != -100])
        assert tokenizer.decode(labels[labels != -100]) == "".join(f"{m['content']}<|im_end|>\n" for m in chat[2::2])


def test_a_template_that_rewrites_earlier_turns_is_refused(example, tokenizer, monkeypatch):
    template = "{% for m in messages %}{% if loop.last %}<think>{% endif %}{{ m.content }}{% endfor %}"
    monkeypatch.setattr(tokenizer, "chat_template", template)
    with pytest.raises(ValueError, match="rewrites earlier turns"):
        example.encode(tokenizer, example.conversations(1)[0])


def test_f1_is_over_the_entries_of_all_replies(example):
    scores = example.score(["tea=1", "tea=2 soup=1 soup=1", ""], ["tea=1", "tea=3 soup=1", "bagel=1 tea=1"])
    precision, recall = 2 / 4, 2 / 5
    assert scores == pytest.approx({"exact": 1 / 3, "f1": 2 * precision * recall / (precision + recall)})
