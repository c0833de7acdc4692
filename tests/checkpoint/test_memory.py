"""A run that fits in memory can be continued and resumed."""

import psutil
import pytest

from benchmarks import memory

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="only Linux reports PSS")


@pytest.fixture(scope="module")
def idle():
    return memory.idle_bytes(2)


@pytest.mark.parametrize("strategy", memory.STRATEGIES)
@pytest.mark.slow
def test_a_second_fit_and_a_resume_need_little_more_than_the_first_fit(strategy, idle):
    peaks = memory.measure(strategy, 2, 1024, idle)
    assert 3 < peaks.first < 14 and peaks.growth <= memory.LIMIT, peaks
