"""The moving guide's code gives what a plain loop and Hugging Face's Trainer give."""

import copy

import pytest
import torch
from torch.utils.data import DataLoader

import turret
from tests.helpers import assert_close, sgd, trainer
from tests.test_docs import ROOT, blocks


@pytest.mark.slow
def test_token_classification_and_compute_metrics_carry_over(tmp_path):
    import transformers

    (code,) = [block for block in blocks(ROOT / "docs/reference/moving.md") if "compute_metrics" in block]
    exec(code, guide := {"torch": torch, "turret": turret, "DataLoader": DataLoader})
    model, collate, sentences = guide["tagger"], guide["collate"], guide["sentences"]

    arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[], per_device_eval_batch_size=5)
    theirs = transformers.Trainer(model, arguments, collate, compute_metrics=guide["compute_metrics"])
    assert guide["history"]["val/accuracy"] == pytest.approx([theirs.evaluate(sentences[32:])["eval_accuracy"]])
    assert guide["history"]["val/loss"] == pytest.approx([model.eval()(**collate(sentences[32:])).loss.item()])

    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    loader, optimizer = DataLoader(sentences, 8, collate_fn=collate), sgd(expected := copy.deepcopy(model.train()))
    for batch in loader:
        optimizer.zero_grad()
        expected(**batch).loss.backward()
        optimizer.step()
    trainer(model, guide["tagging_tower"], data=loader, towers=3).fit(epochs=1)
    assert_close(model, expected)
