"""Imports point down the list of layers, and what is private stays so."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "src" / "turret"
LAYERS = [
    *("cli", "trainer", "chief", "callbacks"),
    *("strategies.choice", "strategies.asynchronous"),  # Async has a loop of its own, made of the step's parts
    *("worker", "checks", "cuda_graphs", "step", "state"),
    *("exporting", "checkpoint.weights", "integrations", "checkpoint"),  # `load_weights` also reads from a URL
    *("tower", "data", "strategies", "gradients", "disk.building", "distributed"),
]
LOWEST = "cuda_graphs.graph_capture"  # collectives and optimizers ask it whether a capture is under way
MODULES = [path for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"]


def depth(module):
    if module.startswith(LOWEST):
        return len(LAYERS)
    return next((at for at, layer in enumerate(LAYERS) if f"{module}.".startswith(f"{layer}.")), len(LAYERS))


def imports(node):
    """What a module imports, at any indentation, and be it only for its annotations."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imports(child)


def offences(path, source):
    module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
    for name in imports(ast.parse(source)):
        top, _, rest = name.partition(".")
        exists = rest and any(PACKAGE.glob(f"{rest.partition('.')[0]}*"))
        upward = top == "turret" and (not exists or depth(rest) < depth(module))
        if upward or (top in ("subprocess", "multiprocessing") and not module.startswith("distributed")):
            yield name


def test_imports_point_down_and_only_the_distributed_layer_starts_processes():
    found = {str(path): names for path in MODULES if (names := list(offences(path, path.read_text())))}
    assert found == {}


@pytest.mark.parametrize("line", ["from turret.state import job", "from turret import Trainer", "import subprocess"])
def test_an_upward_import_is_noticed(line):
    assert list(offences(PACKAGE / "data" / "feed.py", f"def load():\n    {line}"))


def private_uses(source):
    """Private attributes of anything but `self`, and private names in imports."""
    python = {
        "_asdict",
        "_replace",
        "_make",
        "_fields",
        "_exit",
        "_current_frames",
        "_args_from_interpreter_flags",
        "_repr_png_",
    }
    for node in ast.walk(tree := ast.parse(source)):
        on_another = isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()")
        if on_another and re.match(r"_[^_]", node.attr) and node.attr not in python:
            yield ast.unparse(node)
    yield from (name for name in imports(tree) if re.search(r"\._[^_]", name))


def test_only_one_file_uses_what_is_private_to_another():
    found = {path.name: uses for path in MODULES if (uses := list(private_uses(path.read_text())))}
    assert list(found) == ["torch_internals.py"], found


def test_there_is_no_circle_of_imports():
    names = {path: ".".join(("turret", *path.relative_to(PACKAGE).with_suffix("").parts)) for path in MODULES}
    known = set(names.values())
    graph = {
        module: {each for name in imports(ast.parse(path.read_text())) for each in (name, name.rpartition(".")[0])}
        & known
        for path, module in names.items()
    }
    assert any(graph.values())
    graphlib.TopologicalSorter(graph).prepare()
