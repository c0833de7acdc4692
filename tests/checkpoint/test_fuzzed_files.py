"""Whatever a run's files hold, each reader opens them or raises a TurretError."""

import copy
import hashlib
import json
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import turret
from tests.helpers import mlp, trainer
from turret.callbacks import Branch, Checkpoint, Restore
from turret.cli.main import main

LAST = "checkpoints/step-000000002"
GONE = object()
ODD = [None, True, -1, 0, 7, 2**63, 10**400, 0.5, 1e308, float("nan"), "", "nan", "\ud800", [], [[]], {}, {"$": "?"}]
EDITS = st.tuples(st.integers(0, 9999), st.sampled_from([*ODD, GONE]))
SPLICES = st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 9), st.binary(max_size=4)), min_size=1, max_size=3)


def training(run_dir, *callbacks):
    return trainer(run_dir=run_dir, callbacks=[Checkpoint(best="loss"), *callbacks])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    training(run := tmp_path_factory.mktemp("original")).fit(2)
    return run


@contextmanager
def copy_of(original):
    with tempfile.TemporaryDirectory() as folder:
        yield Path(shutil.copytree(original, Path(folder, "run")))


def use_the_command(run, original):
    for arguments in (["show", run], ["show", run, original], ["diff", run, original]):
        assert main(list(map(str, arguments))) in (0, 1, 2)


def use_every_reader(run, original, steps=3):
    use_the_command(run, original)
    for read in (
        lambda: turret.load_weights(run, mlp(), best=True),
        lambda: turret.load_weights(run, mlp(), ema=True),
        lambda: trainer(callbacks=[Restore(run)]).fit(0),
        lambda: trainer(callbacks=[Branch(run)]).fit(steps),
        lambda: training(run).fit(steps),
    ):
        with suppress(turret.TurretError):
            read()


def places(tree, path=()):
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield (*path, key)
        yield from places(tree[key], (*path, key))


def edited(tree, edit, where=lambda path: True):
    """Return a copy of a JSON tree in which one value is replaced or removed."""
    (number, value), paths = edit, list(filter(where, places(tree)))
    *parents, key = paths[number % len(paths)]
    owner = tree = copy.deepcopy(tree)
    for parent in parents:
        owner = owner[parent]
    if value is GONE:
        del owner[key]
    else:
        owner[key] = value
    return tree


def write_state(run, state):
    """Write state.json with the checksum that fits it."""
    content = {key: value for key, value in state.items() if key != "checksum"}
    checksum = hashlib.sha256(json.dumps(content, separators=(",", ":")).encode()).hexdigest()
    (run / LAST / "state.json").write_text(json.dumps(content | {"checksum": checksum}))


@settings(max_examples=10)
@given(st.sampled_from([f"{LAST}/state.json", "metrics.jsonl", "run.json"]), SPLICES)
def test_changed_bytes(original, name, splices):
    with copy_of(original) as run:
        content = bytearray((run / name).read_bytes())
        for at, length, new in splices:
            content[at % len(content) : at % len(content) + length] = new
        (run / name).write_bytes(content)
        use_every_reader(run, original)


@settings(max_examples=25)
@given(EDITS)
def test_a_changed_value_in_state_json_with_a_valid_checksum(original, edit):
    with copy_of(original) as run:
        state = json.loads((run / LAST / "state.json").read_text())
        write_state(run, edited(state, edit))
        use_every_reader(run, original)


@settings(max_examples=8)
@given(EDITS)
@example((5, 2**63))  # the second line's step
def test_a_changed_value_in_the_log(original, edit):
    with copy_of(original) as run:
        rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        rows = edited(rows, edit, lambda path: path != (1,))
        (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        use_every_reader(run, original)


@settings(max_examples=12)
@given(EDITS)
def test_a_changed_value_in_run_json(original, edit):
    with copy_of(original) as run:
        (run / "run.json").write_text(json.dumps(edited(json.loads((run / "run.json").read_text()), edit)))
        use_the_command(run, original)
        assert training(run).fit(3).last_step == 3


@settings(max_examples=15)
@given(EDITS)
def test_a_changed_value_in_a_safetensors_header_with_valid_checksums(original, edit):
    with copy_of(original) as run:
        content = (run / LAST / "model.safetensors").read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        header = json.dumps(edited(json.loads(content[8:start]), edit)).encode()
        content = len(header).to_bytes(8, "little") + header + content[start:]
        (run / LAST / "model.safetensors").write_bytes(content)
        state = json.loads((run / LAST / "state.json").read_text())
        state["files"]["model.safetensors"] = hashlib.sha256(content).hexdigest()
        write_state(run, state)
        use_every_reader(run, original)
