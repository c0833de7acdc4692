"""Fine-tuning from disk gives the model of the plain loop."""

import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "examples" / "offload.py"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_two_workers_export_the_model_of_the_plain_loop(tmp_path, disk):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(topics["execmodel"]).input_ids)
    examples = tokens.unfold(0, 256, 256)
    train, held_out = examples[:-2], examples[-2:]
    # One batch holds all examples, so their order is immaterial.
    options = f"--length 256 --batch-size {len(train)} --scratch {disk} --steps 1 --devices 2 --output out"
    command = [sys.executable, SCRIPT, *options.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    model(train, labels=train).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert exported.dtype is torch.bfloat16
    with torch.no_grad():
        expected = model(held_out, labels=held_out).loss.exp().item()
        assert float(re.search(r"perplexity: (\S+)", done.stdout)[1]) == pytest.approx(expected, rel=1e-3)
    pairs = zip(exported.parameters(), model.bfloat16().parameters(), strict=True)
    assert sum((own != plain).sum() for own, plain in pairs) < 1e-3 * model.num_parameters()
