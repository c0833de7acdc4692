"""Compile the stand-in's library, once for each installation of torch. It must not import torch."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).with_name("devices.cpp")


def library():
    """The path of the compiled library, which lives in the virtual environment."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    key = hashlib.sha1(SOURCE.read_bytes() + importlib.metadata.version("torch").encode()).hexdigest()
    built = Path(sys.prefix) / "standin" / f"{key}.so"
    built.parent.mkdir(exist_ok=True)
    with built.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            draft = built.with_suffix(".new")
            flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{torch}/include"]
            links = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
            subprocess.run(["g++", SOURCE, *flags, *links, "-o", draft], check=True)
            draft.rename(built)
    return built
