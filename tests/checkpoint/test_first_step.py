"""What a checkpoint cannot hold is refused at the first step, not at the first save."""

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset

import turret
from tests.helpers import classify, examples, mlp, slow, trainer


class Odd:
    pass


class KeepsAnObject(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                self.state[parameter]["odd"] = Odd()


def assert_refused_early(run_dir, *arguments, **options):
    with trainer(*arguments, run_dir=run_dir, **options) as run:
        with pytest.raises(turret.CheckpointError, match="is a Odd"):
            run.fit(50)
        assert len(run.history["loss"]) <= 2


@pytest.mark.parametrize(("devices", "strategy"), [(1, "auto"), slow(2, "sharded_optimizer"), (2, "fully_sharded")])
def test_of_an_optimizers_state(devices, strategy, tmp_path):
    model = mlp()
    optimizer = KeepsAnObject(model.parameters())
    assert_refused_early(tmp_path, model, classify, optimizer, devices=devices, strategy=strategy)


def test_of_a_models_extra_state(tmp_path):
    class Layer(nn.Linear):
        def get_extra_state(self):
            return Odd()

    assert_refused_early(tmp_path, Layer(6, 3))


def test_of_a_streams_state(tmp_path):
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*examples(1000), strict=True)

        def state_dict(self):
            return {"at": Odd()}

        def load_state_dict(self, state):
            pass

    assert_refused_early(tmp_path, data=Stream(), batch_size=4)
