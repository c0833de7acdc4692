"""QLoRA and 8-bit optimizers train, resume and export as in a plain loop, with the real libraries."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.quantised.real import CASES

FOLDER = Path(sys.prefix) / "quantisers"  # where the Makefile puts them, out of the sight of peft and transformers


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_quantised_base_trains_resumes_and_exports(case, tmp_path):
    if not FOLDER.exists():
        pytest.skip("needs torchao and bitsandbytes, which `make test-all` installs")
    paths = [os.environ.get("PYTHONPATH"), Path(__file__).parents[2], FOLDER]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
    command = [sys.executable, "-m", "tests.quantised.real", case]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
