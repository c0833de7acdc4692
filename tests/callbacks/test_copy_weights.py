import pytest
import torch
import torch.nn.functional as F
from torch import nn

import turret
from tests import oracle
from tests.helpers import assert_close, examples, mlp, noisy_mlp, on_every_layout, sgd, trainer
from turret.callbacks import CopyWeights


def pair():
    return nn.ModuleDict({"online": noisy_mlp(), "target": noisy_mlp().requires_grad_(False).eval()})


def tower(model, x, y):
    logits = model.online(x)
    return F.cross_entropy(logits, y) + F.mse_loss(logits, model.target(x))


@on_every_layout
@pytest.mark.parametrize(("every", "tau"), [(3, 1.0), (1, 0.2)])
def test_the_target_follows_on_every_worker_and_across_a_resume(devices, strategy, every, tau, tmp_path):
    for steps in (4, 8):
        model = pair()
        callbacks = [CopyWeights(model.online, model.target, every=every, tau=tau)]
        options = {"devices": devices, "strategy": strategy, "towers": 3, "run_dir": tmp_path}
        with trainer(model, tower, sgd(model.online), callbacks=callbacks, **options) as run:
            run.fit(steps=steps)

    model = pair()

    def after(step):
        if step % every == 0:
            old, new = model.target.state_dict(), model.online.state_dict()
            mixed = {n: (1 - tau) * old[n] + tau * new[n] if new[n].is_floating_point() else new[n] for n in new}
            model.target.load_state_dict(mixed)

    oracle.train(model, tower, sgd(model.online), examples(), batch_size=32, towers=3, steps=8, after=after)
    assert_close(run.model, model)


def test_a_target_that_does_not_fit_is_refused():
    model = mlp()
    for arguments, options, message in [
        ((model, model), {}, "two modules"),
        ((model, torch.zeros(1)), {}, "two modules"),
        ((nn.Linear(2, 3), nn.Linear(4, 3)), {}, "shapes of `weight`"),
        ((nn.Linear(2, 3), nn.Linear(2, 3, bias=False)), {}, "`bias`"),
        ((model, mlp()), {"tau": 0}, "`tau`"),
    ]:
        with pytest.raises(turret.TurretError, match=message):
            CopyWeights(*arguments, **options)
    with pytest.raises(turret.TurretError, match="part of `model`"):
        trainer(model, callbacks=[CopyWeights(model, mlp())]).fit(steps=1)
