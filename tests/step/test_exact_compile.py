"""`exact` holds for a compiled tower, whatever each worker has compiled before."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import turret
from tests.helpers import adamw, assert_close, assert_identical, classify, examples, mlp, trainer
from turret.tower import compiling


def network():
    torch.manual_seed(0)
    layers = nn.Linear(6, 70, bias=False), nn.BatchNorm1d(70), nn.GELU(), nn.Dropout(0.3), nn.LayerNorm(70)
    return nn.Sequential(*layers, nn.Linear(70, 3))


def annealed(model, x, y):
    here = turret.context()
    logits = model(x + 0.1 * torch.randn_like(x)) * (1 + here.tower / 7) * here.settings["sharpness"]
    turret.log("spread", logits.std())
    return turret.Loss(F.cross_entropy(logits, y) * min(1.0, here.step / 5), (y > 0).sum() + 1)


def sharpen(run):
    run.settings["sharpness"] = 1 + run.step / 9


@pytest.mark.slow
@pytest.mark.own_workers
@pytest.mark.timeout(1200)
def test_the_bits_are_the_same_on_1_2_and_3_workers_with_cold_caches(tmp_path, monkeypatch, warned):
    def fit(name, legs):
        """Towers have 11, 11 and 10 examples, and then 3, 2 and 2, so workers meet the shapes in other orders."""
        for leg, (devices, steps) in enumerate(legs):
            monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / f"cache of {name} {leg}".replace(" ", "-")))
            torch.compiler.reset()
            options = {"towers": 3, "exact": True, "compile": True, "run_dir": tmp_path / name, "devices": devices}
            hook = turret.every(1, sharpen, event="step_start")
            with trainer(model := network(), annealed, adamw(model), callbacks=[hook], **options) as run:
                history = run.fit(steps)
        return model, dict(history)

    monkeypatch.setenv("TURRET_STALL_WARNING", "1000")  # on a busy machine, a cold compilation takes over a minute
    expected, history = fit("one", [(1, 9)])
    for name, legs in {"three": [(3, 9)], "resumed": [(2, 3), (2, 9)]}.items():
        model, own = fit(name, legs)
        assert_identical(model, expected)
        assert own == history
    assert warned() == []


@pytest.fixture
def uncompiled(monkeypatch):
    """Graphs are traced, and then run as they are, which takes far less time."""
    monkeypatch.setattr("turret.torch_internals.inductor", lambda graph, inputs, options: graph)
    torch.compiler.reset()


def test_it_makes_the_update_of_an_eager_tower(uncompiled):
    runs = [trainer(mlp(), towers=2, exact=True, compile=on) for on in (True, False)]
    for run in runs:
        run.fit(5)
    assert_close(*(run.model for run in runs))


def test_a_shape_that_depends_on_the_context_is_refused(uncompiled):
    def growing(model, x, y):
        return model(x[: turret.context().step + 2]).sum()

    with pytest.raises(turret.TowerError, match=r"shape depends on turret\.context"):
        trainer(tower=growing, exact=True, compile=True).fit(3)


def test_too_many_shapes_are_an_error_and_never_run_eagerly(uncompiled, monkeypatch):
    monkeypatch.setattr(compiling, "VARIANTS", 2)
    data = [examples(count) for count in (4, 5, 6)]
    with pytest.raises(turret.TowerError, match=r"at step 3\. Under `exact`, each shape"):
        trainer(tower=classify, data=data, exact=True, compile=True).fit(3)
