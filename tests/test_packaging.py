"""Installed outside the checkout, with only the required dependencies, the README's example trains."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.test_docs import ROOT, blocks


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=200, check=False)


def succeed(*command, cwd):
    result = run(*command, cwd=cwd)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def required(name, found):
    """The installed distributions that `name` needs without extras."""
    for requirement in map(Requirement, importlib.metadata.requires(name) or ()):
        needed = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
        if needed and requirement.name not in found:
            found[requirement.name] = importlib.metadata.distribution(requirement.name)
            required(requirement.name, found)
    return found


def bare_environment(folder):
    """A new virtual environment. Its dependencies are links to this one's, which saves installing torch again."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for distribution in required("turret", {}).values():
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    return folder / "bin" / "python"


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_the_readme_example_trains_on_two_workers(origin, tmp_path):
    source, python = tmp_path / "source", bare_environment(tmp_path / "venv")
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    pip = sys.executable, "-m", "pip"
    if origin == "wheel":
        succeed(*pip, "wheel", "--no-deps", source, cwd=tmp_path)
        (package,) = tmp_path.glob("turret-*.whl")
    else:
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for command in (["init"], ["add", "."], ["commit", "-m", "Copy the package"]):
            succeed(*git, *command, cwd=source)
        package = f"git+{source.as_uri()}"
    succeed(*pip, "--python", python, "install", "--no-deps", package, cwd=tmp_path)
    shutil.rmtree(source)

    checks = "assert trainer.towers == 2 and trainer.evaluate((points, labels))['accuracy'] > 0.9\n"
    (tmp_path / "train.py").write_text(blocks(ROOT / "README.md")[0] + checks)
    assert "examples/s" in succeed(python, "train.py", cwd=tmp_path).stderr
    command = python.with_name("turret")
    assert "step-000000160" in succeed(command, "show", "runs/rings", cwd=tmp_path).stdout
    without_extra = run(command, "plot", "runs/rings", cwd=tmp_path)
    assert without_extra.returncode != 0 and "pip install matplotlib" in without_extra.stderr
