"""Real architectures give the plain loop's weights, and the same bits on any workers and through a resume.

They are also built on disk, and those of transformers are exported and loaded again.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.architectures.models import TIMM, TRANSFORMERS
from tests.helpers import TIMM_FOLDER, slow

QUICK = [["mixtral", "whisper"]]
REST = [[name for name in names if not any(name in quick for quick in QUICK)] for names in (TRANSFORMERS, TIMM)]
GROUPS = [*QUICK, *(slow(REST[0][at::3]) for at in range(3)), slow(REST[1])]


@pytest.mark.parametrize("names", GROUPS, ids="+".join)
def test_an_architecture_keeps_the_promise(names, tmp_path, disk):
    paths = [os.environ.get("PYTHONPATH")]
    if names[0] in TIMM:
        if not TIMM_FOLDER.exists():
            pytest.skip("needs timm, which `make test` installs")
        paths += [TIMM_FOLDER, Path(__file__).with_name("without_torchvision")]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))), "HF_HUB_OFFLINE": "1"}
    for phase in ("first", "resume"):
        command = [sys.executable, "-m", "tests.architectures.train", tmp_path, disk, phase, *names]
        done = subprocess.run(
            command, env=variables, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=400
        )
        assert done.returncode == 0 and "WARNING" not in done.stdout, done.stdout + done.stderr
    for name in names:
        results = torch.load(tmp_path / f"{name}.first") | torch.load(tmp_path / f"{name}.resume")
        expected, alone = results.pop("by hand"), results.pop("one worker")
        torch.testing.assert_close(alone, expected, rtol=1e-3, atol=1e-4, msg=lambda text, name=name: f"{name}: {text}")
        assert [
            way for way, state in results.items() if not all(map(torch.equal, state.values(), alone.values()))
        ] == [], name
