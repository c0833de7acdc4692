"""Which checkpoint's weights go into a model, and under which names."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import turret
from tests.helpers import adamw, assert_identical, examples, mlp, trainer
from turret import tensors
from turret.callbacks import EMA, Branch, Checkpoint, Restore
from turret.chief.checkpointing.experiment import Experiment


def fit(model, steps, run_dir=None, *callbacks):
    with trainer(model, optimizer=adamw(model), run_dir=run_dir, callbacks=list(callbacks)) as run:
        run.fit(steps)
    return model


def test_only_the_weights_file_has_to_be_there(tmp_path):
    model = fit(mlp(), 4, tmp_path, Checkpoint(every=2))
    for name in ("optimizer", "state"):
        (tmp_path / f"checkpoints/step-000000004/{name}.safetensors").unlink()
    loaded = mlp()
    assert turret.load_weights(tmp_path, loaded) == 4
    assert_identical(loaded, model)
    assert_identical(fit(mlp(), 0, None, Restore(tmp_path)), model)
    with pytest.raises(turret.CheckpointError, match=r"optimizer\.safetensors is missing"):
        fit(mlp(), 6, tmp_path / "branch", Branch(tmp_path))


def test_an_older_checkpoint_never_stands_in_for_damaged_weights(tmp_path):
    fit(mlp(), 4, tmp_path, Checkpoint(every=2))
    (tmp_path / "checkpoints/step-000000004/model.safetensors").write_bytes(b"")
    for use in (lambda: turret.load_weights(tmp_path, mlp()), lambda: fit(mlp(), 0, None, Restore(tmp_path))):
        with pytest.raises(turret.CheckpointError, match=r"step-000000004 is damaged.*pass its folder"):
            use()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.other, self.norm, self.head = (
            nn.Linear(6, 6),
            nn.Linear(6, 6),
            nn.BatchNorm1d(6),
            nn.Linear(6, 3),
        )
        self.other.weight = self.one.weight
        self.register_buffer("table", torch.arange(6.0), persistent=False)

    def forward(self, x):
        return self.head(self.norm(self.other(self.one(x * self.table))))


def test_a_model_on_meta_gets_the_weights_with_its_ties_and_unsaved_buffers(tmp_path):
    model = fit(Tied(), 2, tmp_path)
    with torch.device("meta"):
        loaded, lacking = Tied(), Tied()
        lacking.mask = torch.ones(6)
    turret.load_weights(tmp_path, loaded)
    assert loaded.one.weight is loaded.other.weight
    assert torch.equal(loaded.eval()(examples()[0]), model.eval()(examples()[0]))
    with pytest.raises(turret.CheckpointError, match=r"mask.* is on the meta device"):
        turret.load_weights(tmp_path, lacking)


def blocks(wrap=checkpoint_wrapper):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
    block.register_buffer("unused", torch.ones(2), persistent=False)
    return nn.Sequential(wrap(block), nn.Linear(6, 3))


def bare():
    return blocks(lambda block: block)


def test_checkpoint_wrapper_may_be_added_or_dropped_at_a_resume(tmp_path):
    expected = fit(bare(), 6, None, average := EMA(0.9))
    for steps, build in ((2, blocks), (4, bare), (6, blocks)):
        model = fit(build(), steps, tmp_path, EMA(0.9))
    assert_identical(model, expected)
    turret.load_weights(tmp_path, loaded := bare(), ema=True)
    with average.swapped():
        assert_identical(loaded, expected)


def test_a_checkpoint_whose_names_have_the_wrappers_level_resumes(tmp_path, monkeypatch):
    def freeze(trainer):
        if trainer.step == 2:
            trainer.model[0][0].bias.requires_grad_(False)
            trainer.model[0][0].mark = 7

    expected = fit(blocks(), 6, None, average := EMA(0.9), turret.every(1, freeze))
    with monkeypatch.context() as patch:
        patch.setattr(tensors, "WRAPPER_LEVELS", ("_orig_mod",))  # as release 0f07712 named them
        patch.setattr(Experiment, "saved", lambda self: {})
        fit(blocks(), 3, tmp_path, EMA(0.9), turret.every(1, freeze))
    assert "_checkpoint_wrapped_module" in (tmp_path / "checkpoints/step-000000003/state.json").read_text()
    model = fit(blocks(), 6, tmp_path, resumed := EMA(0.9), turret.every(1, freeze))
    assert_identical(model, expected)
    assert model[0][0].mark == 7
    torch.testing.assert_close(resumed.state_dict(), average.state_dict(), rtol=0, atol=0)
