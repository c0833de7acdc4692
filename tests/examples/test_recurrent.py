"""The recurrent example equals the one-process loop, on any number of workers and through a resume."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_close, trainer

SCRIPT = Path(__file__).parents[2] / "examples" / "recurrent.py"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    return importlib.import_module("recurrent")


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_it_equals_the_one_process_loop_through_a_resume(devices, example, tmp_path, warned):
    def build():
        torch.manual_seed(0)
        model = example.LanguageModel(16)
        return model, torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)

    batches = example.windows(SCRIPT.read_bytes()[:200], rows=7, length=6)
    twin, optimizer = build()
    for _ in range(2):
        state = None
        for text, following in batches:
            logits, state = twin(text, state and tuple(each.detach() for each in state))
            optimizer.zero_grad()
            F.cross_entropy(logits.flatten(0, 1), following.flatten()).backward()
            optimizer.step()

    for steps, count in (3, devices), (7, 2), (2 * len(batches), devices):
        model, optimizer = build()
        with trainer(model, example.next_byte, optimizer, batches, towers=3, devices=count, run_dir=tmp_path) as run:
            run.fit(steps)
    assert_close(model, twin)
    assert warned() == []


@pytest.mark.slow
def test_the_script_learns_and_gives_no_warning():
    command = [sys.executable, SCRIPT, "--steps", "60", "--devices", "2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, check=True)
    assert float(re.search(r"([\d.]+) bits a byte", done.stdout)[1]) < 4
    assert all(line.startswith("epoch") for line in done.stderr.splitlines())
