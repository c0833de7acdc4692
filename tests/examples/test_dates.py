"""The date translator reaches its goal, and does not depend on padding or on the number of devices."""

import json
import random
import re
import subprocess
import sys
from datetime import datetime

import pytest
import torch

from examples import dates


def run(folder, steps, devices):
    command = [sys.executable, dates.__file__, "--steps", str(steps), "--devices", str(devices), "--run-dir", "run"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout, [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return run(tmp_path_factory.mktemp("dates"), steps=400, devices=2)


@pytest.fixture(scope="module")
def encoded():
    return dates.encode(dates.make_pairs(300))


@pytest.mark.slow
def test_greedy_decoding_matches_95_percent_of_held_out_dates(trained):
    printed, _ = trained
    correct, total = map(int, re.search(r"exact match: (\d+) of (\d+)", printed).groups())
    assert correct >= 0.95 * total


@pytest.mark.slow
def test_one_device_follows_the_same_path_as_two(trained, tmp_path):
    _, two = trained
    _, one = run(tmp_path, steps=10, devices=1)
    assert [row["loss"] for row in one] == pytest.approx([row["loss"] for row in two[:10]], rel=1e-4)


def test_written_dates_say_what_their_iso_forms_do():
    rng = random.Random(0)
    written = dict(dates.describe(datetime(1904, 3, 21, 14, 30), rng) for _ in range(5000))
    assert written["March nineteen oh-four"] == "1904-03"
    assert written["Monday, Mar twenty-one, 1904"] == "1904-03-21"
    assert written["21 March 1904 at 02:30 PM"] == "1904-03-21T14:30"


def test_batches_keep_to_the_budget_and_hold_each_example_once(encoded):
    examples, _ = encoded
    batches = list(dates.TokenBudget(examples, budget=200))
    assert sorted(index for batch in batches for index in batch) == list(range(len(examples)))
    sizes = [sum(len(part) for index in batch for part in examples[index]) for batch in batches]
    assert max(sizes) <= 200 < 1.2 * sum(sizes) / len(sizes)


def test_padding_changes_no_logit_and_embeddings_get_sparse_gradients(encoded):
    examples, vocabulary = encoded
    short = min(examples, key=lambda example: len(example[0]))
    model = dates.Translator(vocabulary)
    alone, padded = dates.collate([short]), dates.collate([short, *examples[:20]])
    expected = model(alone["source"], alone["prefix"])[0]
    actual = model(padded["source"], padded["prefix"])[0, : len(expected)]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    actual.sum().backward()
    assert model.source.weight.grad.is_sparse
