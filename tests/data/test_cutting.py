"""The cut by length: a partition, as even as any, that any share of towers divides fairly."""

from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turret.data.cutting import by_length

LENGTHS = st.lists(
    st.integers(0, 600) | st.sampled_from([0, 7, 1e-300, 1e300]) | st.floats(0, 30), min_size=1, max_size=70
)


def padded(lengths, rows):
    return len(rows) * max(lengths[row] for row in rows)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(LENGTHS, st.integers(1, 40))
def test_each_example_is_in_one_tower_and_no_tower_is_needlessly_empty(lengths, towers):
    slices = by_length(np.array(lengths, dtype=float), towers)

    assert sorted(row for each in slices for row in each.rows) == list(range(len(lengths)))
    assert [bool(each.rows) for each in slices] == [tower < len(lengths) for tower in range(towers)]
    assert all(each.rows == sorted(each.rows) for each in slices)
    assert [each.offset for each in slices] == [sum(len(each.rows) for each in slices[:at]) for at in range(towers)]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 200), min_size=4, max_size=11), st.integers(1, 4))
def test_no_cut_of_the_sorted_batch_has_a_smaller_largest_tower(lengths, towers):
    falling = sorted(lengths, reverse=True)
    best = min(
        max((stop - start) * falling[start] for start, stop in pairwise((0, *edges, len(falling))))
        for edges in combinations(range(1, len(falling)), towers - 1)
    )
    assert max(padded(lengths, each.rows) for each in by_length(np.array(lengths, dtype=float), towers)) <= 1.01 * best


@pytest.mark.parametrize(("size", "towers"), [(10, 4), (32, 5), (4096, 500)])
def test_equal_lengths_are_cut_evenly(size, towers):
    sizes = [len(each.rows) for each in by_length(np.full(size, 9.0), towers)]
    assert max(sizes) - min(sizes) == 1


@pytest.mark.parametrize("workers", [2, 3, 4, 8, 64])
def test_any_even_share_of_the_towers_has_about_equal_work(workers):
    lengths = np.clip(np.round(60 * np.exp(0.8 * np.random.default_rng(0).standard_normal(4096))), 8, 512)
    sizes = np.array([padded(lengths, each.rows) for each in by_length(lengths, 512)])

    assert sizes.sum() < 1.01 * lengths.sum()
    assert max(share.mean() for share in np.array_split(sizes, workers)) < 1.08 * sizes.mean()
