"""A *script* is a function that builds a trainer's arguments anew, as running a file again does."""

import pytest
from torch.utils.data import DataLoader

import turret
from tests.helpers import assert_close, assert_identical
from tests.promise.plain import BATCHES, fit, mse, net, sgd


def run(script, steps, **options):
    """The trained model. Unless the script says otherwise, it is `net` on six batches, with one tower."""
    given = {"towers": 1, "exact": True} | script() | options
    model, tower, data, make = (given.pop(name, None) for name in ("model", "tower", "data", "make"))
    if not (data is None or isinstance(data, list | DataLoader | turret.PerTower)):
        given.setdefault("batch_size", 8)
    return fit(
        net() if model is None else model,
        tower or mse,
        BATCHES if data is None else data,
        make or sgd,
        steps=steps,
        **given,
    )


def resumed(script, folder, stop=8, steps=14, **options):
    run(script, stop, run_dir=folder / "run", **options)
    return run(script, steps, run_dir=folder / "run", **options)


def assert_resumes(script, folder, stop=8, steps=14, *, expected=None, **options):
    model = resumed(script, folder, stop, steps, **options)
    assert_identical(model, run(script, steps, **options))
    if expected is not None:
        assert_close(model, expected)


def assert_devices_do_not_matter(script, steps=8, *, expected=None, **options):
    options = {"towers": 2} | options
    model = run(script, steps, **{"devices": 2} | options)
    assert_identical(model, run(script, steps, **options | {"devices": 1}))
    if expected is not None:
        assert_close(model, expected)


def refused(word, cause):
    """Around what has to raise an error that names the `cause`, and gives its `word` for `allow`."""
    return pytest.raises(turret.TurretError, match=rf'(?s){cause}.*allow=\("{word}",\)')
