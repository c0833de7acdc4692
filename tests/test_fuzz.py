"""A short form of the differential fuzzer."""

import pytest

from benchmarks.fuzz import runs
from tests.helpers import slow


@pytest.mark.parametrize("seed", [*range(20), *map(slow, range(20, 40))])
def test_a_disturbed_run_has_the_bits_of_an_undisturbed_one(seed):
    assert runs.difference(runs.draw(seed, 3)) is None


@pytest.mark.cuda
@pytest.mark.parametrize("seed", [*range(100, 106), *map(slow, range(106, 120))])
def test_it_has_them_on_gpus_too(seed):
    assert runs.difference(runs.draw(seed, 2)) is None


@pytest.mark.cuda
@pytest.mark.parametrize("seed", [*range(300, 304), *map(slow, range(304, 320))])
def test_without_exact_it_has_the_same_losses(seed):
    assert runs.difference(runs.draw(seed, 2).inexact()) is None


@pytest.mark.cuda
@pytest.mark.parametrize("seed", [*range(200, 203), *map(slow, range(203, 220))])
def test_and_with_cuda_graphs(seed):
    configuration = runs.draw(seed, 2).with_graphs()
    with runs.noting_replays() as replayed:
        assert runs.difference(configuration) is None
    assert replayed or not configuration.is_replayable


def test_the_fuzzer_notices_a_change_that_is_not_saved(monkeypatch):
    monkeypatch.setattr("turret.state.stored.store", lambda *arguments, **options: {})
    legs = [runs.Leg(1, "auto", "limit", step, resumes=True) for step in (5, runs.STEPS)]
    assert runs.difference(runs.draw(1, 1)._replace(edits=[runs.Edit("a list", "step_end", 2)], legs=legs))
