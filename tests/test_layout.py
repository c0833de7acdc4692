"""Imports point down the list of layers, never up."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "src" / "turret"
LAYERS = "__main__ cli commands trainer chief callbacks runs engine tower data strategies gradients cluster".split()  # noqa: SIM905
MODULES = [path for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"]


def depth(name):
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def imports(node):
    """What a module imports when it runs, at any indentation."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imports(child)


def offences(path, source):
    layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    for name in imports(ast.parse(source)):
        top, *rest = name.split(".")
        upward = top == "turret" and (not rest or depth(rest[0]) < depth(layer) or not any(PACKAGE.glob(f"{rest[0]}*")))
        if upward or (top in ("subprocess", "multiprocessing") and layer != "cluster"):
            yield name


def test_imports_point_down_and_only_the_cluster_layer_starts_processes():
    found = {str(path): names for path in MODULES if (names := list(offences(path, path.read_text())))}
    assert found == {}


@pytest.mark.parametrize("line", ["from turret.engine import job", "from turret import Trainer", "import subprocess"])
def test_an_upward_import_is_noticed(line):
    assert list(offences(PACKAGE / "data" / "feed.py", f"def load():\n    {line}"))
