import pytest
import torch
import torch.nn.functional as F
from torch import nn

import turret
from tests import oracle
from tests.callbacks.events import read, steps
from tests.helpers import examples, mlp, on_every_layout, trainer
from turret.callbacks import Histograms


def assert_describes(board, tag, tensor):
    (event,) = board.Histograms(tag)
    found, tensor = event.histogram_value, tensor.detach().double()
    expected = [tensor.numel(), tensor.min(), tensor.max(), tensor.sum(), tensor.square().sum()]
    assert [found.num, found.min, found.max, found.sum, found.sum_squares] == pytest.approx(
        list(map(float, expected)), abs=1e-5
    )
    assert found.bucket == torch.histc(tensor, len(found.bucket)).tolist()


@on_every_layout
def test_weights_and_unclipped_gradients_are_written_averaged_and_per_tower(devices, strategy, tmp_path):
    options = {"devices": devices, "strategy": strategy, "towers": 3, "grad_transforms": [turret.clip_value(0.01)]}
    with trainer(callbacks=[Histograms(1, names="0.w*", per_tower=True, folder=tmp_path)], **options) as run:
        run.fit(steps=1)
    board, model, (x, y) = read(tmp_path / "histograms"), mlp(), next(oracle.batches(examples(), 32))

    def gradient(x, y):
        return torch.autograd.grad(F.cross_entropy(model(x), y), model[0].weight)[0]

    assert len(board.Tags()["histograms"]) == 5
    assert_describes(board, "weights/0.weight", model[0].weight - 0.1 * gradient(x, y).clamp(-0.01, 0.01))
    assert_describes(board, "gradients/0.weight", gradient(x, y))
    for tower, part in enumerate(zip(x.tensor_split(3), y.tensor_split(3), strict=True)):
        assert_describes(board, f"tower {tower} gradients/0.weight", gradient(*part))


def test_sparse_constant_complex_and_infinite_tensors_are_written(tmp_path):
    model = nn.Embedding(100, 3, sparse=True)
    odd = {"constant": torch.ones(4), "complex": torch.tensor([1 + 2j]), "masked": torch.tensor([1, 3, -torch.inf])}
    for name, tensor in odd.items():
        model.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    ids = torch.tensor([5, 5, 7, 9])
    optimizer = torch.optim.SGD([model.weight], 0.1)
    with trainer(
        model, lambda m, i: m(i).mean(), optimizer, ids, batch_size=4, callbacks=[Histograms(1, folder=tmp_path)]
    ) as run:
        run.fit(steps=1)
    board = read(tmp_path / "histograms")
    assert_describes(board, "gradients/weight", torch.tensor([2, 1, 1] * 3) / 12)
    assert_describes(board, "weights/constant", torch.ones(4))
    assert_describes(board, "weights/complex", torch.tensor([1, 2]))
    assert_describes(board, "weights/masked", torch.tensor([1, 3]))


def test_two_of_them_do_not_void_each_others_files(tmp_path):
    with trainer(run_dir=tmp_path, callbacks=[Histograms(2, names="0.*"), Histograms(3, names="2.*")]) as run:
        run.fit(steps=6)
    assert steps(read(tmp_path / "tensorboard/histograms").Histograms("weights/0.bias")) == [2, 4, 6]
    assert steps(read(tmp_path / "tensorboard/histograms/2").Histograms("weights/2.bias")) == [3, 6]


def test_a_glob_that_matches_nothing_lists_the_parameters(tmp_path):
    with pytest.raises(turret.TurretError, match=r"`head\*`.*`0.weight`"):
        trainer(callbacks=[Histograms(names="head*", folder=tmp_path)]).fit(steps=1)
