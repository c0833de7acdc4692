"""Fine-tuning equals the plain one-process loop, and reads text files as people save them."""

import math
import os
import re
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
import torch

from examples import finetune

MODEL = "distilbert/distilgpt2"
PARAGRAPHS = [  # of unequal lengths, so that two towers hold unequal numbers of tokens
    "Fog.",
    "The keeper climbed the tower at dusk,\nlit the lamp, and wrote the weather in the café’s old ledger.",
    "No ships came.",
    "By morning the wind had gone round to the north.",
    "He slept.",
    "The keeper climbed the tower again.",
]
TEXT = "\n\n".join(PARAGRAPHS) + "\n"


def run(folder, *options, **variables):
    command = [sys.executable, Path(finetune.__file__), "--text", "text.txt", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=400, env=os.environ | variables)


@pytest.mark.slow
def test_two_workers_match_the_plain_loop_and_save_a_pretrained_model(tmp_path):
    assert_like_the_plain_loop(tmp_path, "--devices", "2")


@pytest.mark.cuda
@pytest.mark.standin
@pytest.mark.timeout(600)
@pytest.mark.slow
def test_a_model_that_is_too_large_for_one_gpu_trains_on_four(tmp_path):
    small = {"STANDIN_GPUS": "4", "STANDIN_BYTES": str(1000 << 20)}  # its weights, gradients and state take 1,250 MB
    assert_like_the_plain_loop(tmp_path, "--devices", "4", "--strategy", "fully_sharded", **small)
    failed = run(tmp_path, "--devices", "1", **small)
    assert failed.returncode and re.search("(?s)out of memory.*FullySharded", failed.stderr)


def assert_like_the_plain_loop(tmp_path, *options, **variables):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    done = run(tmp_path, *options, "--steps", "3", "--no-dropout", "--output", "out", **variables)
    assert done.returncode == 0, done.stderr

    # One batch holds all five training paragraphs, so the order in which they are shuffled is immaterial.
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out", pad_token="<|endoftext|>")

    def loss(model, paragraphs):
        batch = tokenizer([f"{text}\n" for text in paragraphs], padding=True, return_tensors="pt")
        return model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss

    plain = AutoModelForCausalLM.from_pretrained(MODEL).eval()  # which turns dropout off
    start = [parameter.detach().clone() for parameter in plain.parameters()]
    perplexities = [math.exp(loss(plain, PARAGRAPHS[-1:]).item())]
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-4, fused=True)
    for _ in range(3):
        optimizer.zero_grad()
        loss(plain, PARAGRAPHS[:-1]).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
    perplexities.append(math.exp(loss(plain, PARAGRAPHS[-1:]).item()))

    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert saved.lm_head.weight is saved.transformer.wte.weight
    for (name, expected), actual, first in zip(plain.named_parameters(), saved.parameters(), start, strict=True):
        # Adam magnifies rounding where a gradient is nearly zero, so compare with the distance moved.
        assert (actual - expected).norm() < 0.01 * (expected - first).norm(), name
    reported = [float(value) for value in re.findall(r"perplexity \w+: +([\d.]+)", done.stdout)]
    assert reported == pytest.approx(perplexities, rel=1e-3)


SAVED = {
    "utf-8": TEXT.encode(),
    "utf-8 with a mark": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "blank lines": ("\n \n" + TEXT.replace("\n\n", "\n\n\t\n\n") + "\n\n").encode(),
    "trailing spaces": TEXT.replace("\n", "  \n").encode(),
    "no-break spaces": TEXT.replace(" ", "\xa0").encode(),
    "no final newline": TEXT.rstrip().encode(),
    "decomposed accents": unicodedata.normalize("NFD", TEXT).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_text_reads_the_same_however_it_was_saved(tmp_path, form):
    (tmp_path / "text.txt").write_bytes(SAVED[form])
    assert finetune.paragraphs(finetune.read_text(tmp_path / "text.txt")) == PARAGRAPHS


@pytest.mark.parametrize(
    ("encoding", "cause"), [("cp1252", "not utf-8.*position"), ("utf-16", "not utf-8"), ("utf-16-le", "not utf-8|NUL")]
)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding, cause):
    path = tmp_path / "text.txt"
    path.write_bytes(TEXT.encode(encoding))
    with pytest.raises(ValueError, match=f"({cause}).*--encoding"):
        finetune.read_text(path)
    assert finetune.read_text(path, encoding) == TEXT


def test_blank_file_ends_the_script_with_one_line(tmp_path):
    (tmp_path / "text.txt").write_bytes(b"\xef\xbb\xbf\r\n \r\n")
    done = run(tmp_path)
    assert (done.returncode, done.stderr) == (1, "error: text.txt holds no text\n")


@pytest.mark.parametrize("count", [2, 4, 5, 7, 8])
def test_every_token_but_the_first_is_predicted_once(count):
    pieces = finetune.cut([list(range(count))], length=4)
    assert all(2 <= len(piece) <= 4 for piece in pieces)
    assert torch.cat([piece[1:] for piece in pieces]).tolist() == list(range(1, count))
