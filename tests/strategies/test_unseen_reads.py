"""A read of a sharded weight that bypasses `__torch_function__` gives the right result, or is refused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import turret
from tests.helpers import assert_close, classify, slow, trainer

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct")


@pytest.mark.parametrize(
    "read",
    [
        torch.tensor,
        slow(lambda weight: torch.as_tensor(weight, dtype=torch.float64)),
        slow(lambda weight: torch.asarray(weight, copy=True, requires_grad=False)),
        slow(lambda weight: torch.jit.CompilationUnit("def f(w):\n  return w.t()[0] * 2\n").f(weight)),
    ],
)
def test_outside_its_unit_it_is_refused_even_if_the_loss_stays_finite(read):
    def tower(model, x, y):
        late = turret.context().step == 3 and (read(model[0].weight) > 0.1).float().mean()
        return classify(model, x, y) * (1 + late)

    with trainer(tower=tower, devices=2, strategy="fully_sharded") as run:
        with pytest.raises(turret.TurretError, match=r"`0\.weight` is sharded.*view_as"):
            run.fit(4)
        assert len(run.history["loss"]) == 2


class Gated(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, self.bias) * (1 + (torch.tensor(self.weight) > 0).float().mean())


def test_within_its_unit_it_is_right_although_the_weight_would_travel_in_16_bits():
    def fit(**options):
        torch.manual_seed(0)
        model = nn.Sequential(Gated(6, 32, bias=False), nn.Tanh(), nn.Linear(32, 3))
        with trainer(model, towers=2, precision="bf16", **options) as run:
            run.fit(4)
        return model

    assert_close(fit(devices=2, strategy=turret.FullySharded(units=[Gated])), fit())
