"""Run a Python command on the GPUs, or on two stand-in GPUs where there is none.

python -m tests.standin -m pytest -m cuda
"""

import os
import subprocess
import sys
from pathlib import Path

import torch

from tests.standin.build import library

HERE = Path(__file__).parent


def obstacle():
    """Why the stand-in cannot run here, if it cannot."""
    if torch.backends.cuda.is_built():
        return "it needs torch's CPU build"
    try:
        library()
    except (OSError, subprocess.CalledProcessError) as error:
        return f"building it with g++ failed: {error}"
    return None


if torch.cuda.is_available():
    print(f"Running on {torch.cuda.device_count()} real GPU(s).", flush=True)
elif reason := obstacle():
    print(f"There is no GPU, and no stand-in for one, so the `cuda` tests skip: {reason}.", flush=True)
else:
    print("There is no GPU, so this runs on the stand-in. A pass here is not a pass on a GPU.", flush=True)
    folders = [HERE / "site", HERE.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, folders))
    os.environ.setdefault("STANDIN_GPUS", "2")
    os.environ["USE_HUB_KERNELS"] = "0"  # transformers would fetch kernels for a real GPU
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
