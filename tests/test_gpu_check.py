"""`make gpu-check`, and the demo's job on two GPU workers."""

import pytest
import torch

from benchmarks.gpu import check
from tests.helpers import ON_STANDIN

pytestmark = pytest.mark.cuda


@pytest.mark.slow
@pytest.mark.parametrize("number", range(3), ids=["default", "graphs", "sharded"])
def test_the_demo_reaches_its_accuracy_in_bf16(number):
    outcome = check.run(check.parts(torch.cuda.device_count(), not ON_STANDIN)[number], 450)
    assert outcome.has_passed, outcome.output


def test_the_report_tells_what_has_passed_failed_and_hung(tmp_path, monkeypatch):
    judge = check.parts(1, True)[0].summary
    codes = {
        "good": "print('test accuracy: 99.00%')",
        "poor": "print('test accuracy: 90.00%')",
        "eager": "print('`tower` runs eagerly; test accuracy: 99.00%')",
        "crash": "print('test accuracy: 99.00%'); raise ValueError('the ' + 'cause')",
        "hang": "import time; time.sleep(600)",
    }
    parts = [check.Part(name, ["-S", "-c", code], 1 if name == "hang" else 60, judge) for name, code in codes.items()]
    monkeypatch.setattr(check, "parts", lambda *_: parts)
    assert check.main(["--report", str(tmp_path / "report.md")]) == 1
    report = (tmp_path / "report.md").read_text()
    assert [name for name in codes if f"| {name} | Passed" in report] == ["good"]
    assert "ValueError: the cause" in report and "cut off after 1 s" in report
    assert ("ran on the stand-in" in report) == ON_STANDIN
