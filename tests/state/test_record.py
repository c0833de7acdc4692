"""A record finds every change, and its differences are enough to undo the change or to repeat it in a copy."""

import copy
from collections import OrderedDict, deque
from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from turret.objects.assignments import Root, carry_out, current
from turret.objects.record import Record, undo
from turret.objects.walking import NOTHING_IS_LARGE, Large

ROOT = Root("root", "code", "")
NUMBERS, KEYS = st.integers(-2, 2), st.sampled_from("abcd")
LEAVES = (
    NUMBERS
    | KEYS
    | st.none()
    | st.lists(NUMBERS, min_size=1, max_size=3).flatmap(
        lambda numbers: st.sampled_from([np.array, torch.tensor]).map(lambda make: make(numbers))
    )
)
TREES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=4).flatmap(
            lambda items: st.sampled_from([list, tuple, deque]).map(lambda kind: kind(items))
        )
        | st.dictionaries(KEYS, inner).flatmap(
            lambda items: st.sampled_from([dict, OrderedDict, lambda own: SimpleNamespace(**own)]).map(
                lambda kind: kind(items)
            )
        )
    ),
    max_leaves=12,
)


def parts(tree):
    yield tree
    inner = vars(tree) if isinstance(tree, SimpleNamespace) else tree
    for child in (
        inner.values() if isinstance(inner, dict) else inner if isinstance(inner, list | tuple | deque) else ()
    ):
        yield from parts(child)


def spelled(tree):
    """With the order of a dict's keys, but not that of an object's attributes."""
    if isinstance(tree, SimpleNamespace):
        return sorted((key, spelled(value)) for key, value in vars(tree).items())
    if isinstance(tree, dict | list | tuple | deque):
        return repr([type(tree), *map(spelled, tree.items() if isinstance(tree, dict) else tree)])
    return repr(tree)


def edit(tree, data):
    kinds = (list, deque, dict, SimpleNamespace, np.ndarray, torch.Tensor)
    owner = data.draw(st.sampled_from([part for part in parts(tree) if isinstance(part, kinds)]))
    owner, new, removes = (
        getattr(owner, "__dict__", owner) if type(owner) is SimpleNamespace else owner,
        data.draw(TREES),
        data.draw(st.booleans()),
    )
    if isinstance(owner, np.ndarray | torch.Tensor):
        owner[0] -= 1
    elif isinstance(owner, dict):
        owner.pop(key := data.draw(KEYS), None)
        owner.update({} if removes else {key: copy.deepcopy(new)})
    else:
        owner.reverse() if removes else owner.append(copy.deepcopy(new))


@settings(max_examples=150)
@given(TREES, st.data(), st.sampled_from([NOTHING_IS_LARGE, Large(2, 8)]))
def test_its_differences_keep_a_copy_equal(tree, data, large):
    tree = [copy.deepcopy(tree)]
    twin, record = copy.deepcopy(tree), Record({ROOT: tree}, large=large).take_digests()
    for _ in range(3):
        for _ in range(data.draw(st.integers(0, 2))):
            edit(tree, data)
        differences = record.differences(thorough=True)
        assert carry_out(copy.deepcopy(current([each.place for each in differences], {ROOT: tree})), {ROOT: twin}) == []
        assert spelled(twin) == spelled(tree)
        record.accept(differences)
        assert record.take_digests().differences(thorough=True) == []


@settings(max_examples=100)
@given(TREES, st.data())
def test_they_undo_the_changes(tree, data):
    tree = [copy.deepcopy(tree)]
    record = Record({ROOT: tree}, large=NOTHING_IS_LARGE)
    for _ in range(2):
        before = spelled(tree)
        for _ in range(3):
            edit(tree, data)
        assert undo(record.differences()) == []
        assert spelled(tree) == before
        edit(tree, data)
        record.catch_up()


def test_a_count_that_goes_back_is_a_change():
    record = Record({ROOT: [counter := SimpleNamespace(calls=0)]})
    counter.calls = 1
    record.catch_up()
    assert record.differences() == []
    counter.calls = 0
    assert [(each.old, each.new) for each in record.differences()] == [(1, 0)]


def test_a_variable_of_a_closure_is_followed_when_it_is_deleted_and_set_again():
    kept = [1]

    def drop():
        nonlocal kept
        del kept

    record = Record({ROOT: drop})
    drop()
    assert not record.is_alike() and [str(each) for each in record.differences()] == ["root.kept"]
    record.catch_up()
    kept = [2]
    assert [each.new for each in record.differences()] == [kept]
