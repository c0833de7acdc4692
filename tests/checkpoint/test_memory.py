"""A run that fits in memory can be continued and resumed, and a sharded one needs little more than its state."""

import psutil
import pytest

from benchmarks import memory

pytestmark = [pytest.mark.skipif(not psutil.LINUX, reason="reads /proc"), pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def idle():
    return memory.idle_bytes(2)


@pytest.mark.parametrize("way", memory.WAYS)
def test_a_second_fit_a_resume_and_an_export_need_little_more_than_the_first_fit(way, idle):
    goal = memory.WAYS[way].goal
    peaks = memory.measure(way, 2, memory.WIDTH if goal else 724, idle)
    assert 12 < peaks.first < (goal or 56) and peaks.largest <= (goal or 1.25 * peaks.first), peaks
    assert peaks.export < 2
