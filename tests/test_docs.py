"""The code in the manual and in docstrings runs, and the manual's links and names are real."""

import doctest
import importlib
import inspect
import re
import textwrap
import types
from pathlib import Path

import pytest

import turret
from turret.chief.loop import Loop
from turret.chief.recovery import train_with_recovery
from turret.step.update import apply_gradients, forward_and_backward, update

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
WITH_EXAMPLES = [path for path in sorted((ROOT / "src").rglob("*.py")) if ">>> " in path.read_text()]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path, disk, monkeypatch, request):
    if "from timm" in "".join(blocks(page)):
        request.getfixturevalue("timms_schedulers")
    monkeypatch.chdir(disk)
    monkeypatch.setenv("TURRET_CACHE", str(tmp_path / "cache"))
    script = types.ModuleType("__main__")  # so that workers get its functions as they would a script's
    for number, block in enumerate(blocks(page), 1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), vars(script))
    for value in vars(script).values():
        if isinstance(value, turret.Trainer):
            value.close()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "code", page.read_text(), flags=re.DOTALL)
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=lambda path: path.name)
def test_docstring_examples_hold(path):
    result = doctest.testmod(importlib.import_module(".".join(path.relative_to(ROOT / "src").with_suffix("").parts)))
    assert result.attempted and not result.failed


def test_every_public_name_is_documented():
    api, callbacks = ((ROOT / "docs" / "reference" / name).read_text() for name in ("api.md", "callbacks.md"))
    members = [name for name in vars(turret.Trainer) if not name.startswith("_")]
    for name in [*turret.__all__, *members, *inspect.signature(turret.Trainer).parameters]:
        assert re.search(rf"`(turret\.)?{name}\b", api), name
    assert all(getattr(turret, name) for name in turret.__all__)
    assert [name for name in turret.callbacks.__all__ if f"`{name}" not in callbacks] == []


@pytest.mark.parametrize(
    "quoted", [(update, forward_and_backward, apply_gradients), (Loop.run,), (train_with_recovery,)]
)
def test_the_architecture_page_shows_the_code_as_it_is(quoted):
    shown = "\n\n".join(textwrap.dedent(inspect.getsource(function)) for function in quoted)
    assert f"```py\n{shown}```" in (ROOT / "docs" / "architecture.md").read_text()
