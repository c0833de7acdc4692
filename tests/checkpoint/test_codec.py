import json
import tempfile
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import turret
from turret.checkpoint import checkpoints, log
from turret.checkpoint.checkpoints import DamagedError
from turret.checkpoint.tensors import encode_parts, read_part, write_parts

DTYPES = [torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float64, torch.complex128]
VIEWS = [torch.clone, torch.t, torch.conj, torch.Tensor.to_sparse, lambda t: t[::2], lambda t: t.sum().expand(2, 2)]


@st.composite
def tensors(draw):
    shape = draw(st.tuples(st.integers(0, 3), st.integers(0, 3)))
    tensor = (torch.arange(shape[0] * shape[1]).reshape(shape) * 1.37).to(draw(st.sampled_from(DTYPES)))
    return draw(st.sampled_from(VIEWS))(tensor * 1j if tensor.is_complex() else tensor)


keys = st.sampled_from(["$", "", "/", "a", "a/a", "a'", "name", "0", 0, (1, "a"), None, 0.5]) | st.text(max_size=3)
numpy_values = arrays.arrays(st.sampled_from(["?", ">i2", "f4", "U3"]), arrays.array_shapes(min_dims=0, min_side=0))
leaves = st.one_of(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    st.sampled_from([*DTYPES, torch.device("cpu"), torch.Size([2]), {1, 2}, Counter({3: 1}), np.float32(0.1), 2**130]),
    tensors(),
    numpy_values,
)
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3).flatmap(lambda items: st.sampled_from([items, tuple(items), deque(items, 5)])),
        st.dictionaries(keys, inner, max_size=3),
        st.dictionaries(keys, inner, max_size=3).map(OrderedDict),
    ),
    max_leaves=8,
)


def described(value):
    """All that there is to a value, in a form that `==` can compare."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.layout, value.shape, value.to_dense().resolve_conj().tolist()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), described(list(value.items()))
    if isinstance(value, list | tuple | deque):
        return type(value), getattr(value, "maxlen", None), [described(item) for item in value]
    return type(value), repr(value)


def publish(folder, value):
    trees, tensors = encode_parts({"model": {}, "optimizer": {"value": value}, "state": {}})
    head = {"step": 1, "best": None, "metrics": {}, "log": {"bytes": 0, "crc32": 0}, "identity": {"towers": 1}}
    checkpoints.publish(Path(folder), head | trees, lambda draft: write_parts(tensors, draft))
    return checkpoints.path_of(Path(folder), 1)


@settings(max_examples=150)
@given(trees)
def test_a_checkpoint_gives_back_values_with_their_types(value):
    with tempfile.TemporaryDirectory() as folder:
        assert described(read_part(checkpoints.verify(publish(folder, value)), "optimizer")["value"]) == described(
            value
        )


@settings(max_examples=100)
@given(
    st.sampled_from(["state.json", "optimizer.safetensors"]), st.integers(0, 10**4), st.integers(0, 7), st.booleans()
)
def test_no_flipped_bit_or_cut_is_read_as_other_values(name, place, bit, cut):
    value = {"tensor": torch.arange(9.0), "rate": 0.125, "steps": (1, 20)}
    with tempfile.TemporaryDirectory() as folder:
        path = publish(folder, value)
        content = bytearray((path / name).read_bytes())
        content[place % len(content)] ^= 1 << bit
        (path / name).write_bytes(content[: place % len(content)] if cut else content)
        try:
            saved = checkpoints.verify(path)
        except turret.CheckpointError as error:
            assert name in str(error) if isinstance(error, DamagedError) else "format version" in str(error)
        else:
            assert described(read_part(saved, "optimizer")["value"]) == described(value)


@given(st.lists(st.dictionaries(st.text().filter(lambda name: name != "step"), st.floats(), max_size=3), max_size=6))
def test_the_log_is_strict_json_and_gives_back_any_names_and_numbers(steps):
    lines = [log.line(step, metrics) for step, metrics in enumerate(steps, 1)]
    for line in lines:
        json.loads(line, parse_constant=pytest.fail)
    history = log.history_of(lines)
    assert set(history) == {name for metrics in steps for name in metrics}
    for name in history:
        expected = [(step, metrics[name]) for step, metrics in enumerate(steps, 1) if name in metrics]
        assert repr(list(zip(history.steps(name), history[name], strict=True))) == repr(expected)
