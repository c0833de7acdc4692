"""Joining gives what `cat` would, and `predict` holds its output about once."""

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import turret
from benchmarks.processes import call
from turret.step.joining import joined

IMAGES = torch.randn(7, 3, 150, 151)  # more than a block
PIECES = {
    "plain": IMAGES.split(3),
    "channels last": [each.contiguous(memory_format=torch.channels_last) for each in IMAGES.split(3)],
    "mixed orders": [IMAGES[:2].contiguous(memory_format=torch.channels_last), IMAGES[2:]],
    "transposed": IMAGES[0, 0].t().split(40),
    "some empty": [torch.ones(0, 2), torch.randn(3, 2), torch.ones(0, 2)],
    "all empty": [torch.ones(0, 2), torch.ones(0, 2)],
    "empty rows": [torch.ones(2, 0), torch.ones(3, 0)],
    "promoted": [torch.arange(3), torch.arange(2), torch.randn(2), torch.arange(4)],
    "bfloat16": torch.randn(5, 3).bfloat16().split(2),
    "flags": (torch.randn(5) > 0).split(2),
    "conjugate": torch.randn(5, dtype=torch.complex64).conj().split(2),
    "sparse": [each.to_sparse() for each in torch.eye(5).split(2)],
    "scalars": torch.randn(4).unbind(),
    "promoted scalars": [torch.tensor(1), torch.tensor(2), torch.tensor(2.5)],
}


@pytest.mark.parametrize("name", PIECES)
def test_tensors_are_joined_as_by_torch(name):
    pieces = list(PIECES[name])
    expected, result = (torch.cat if pieces[0].dim() else torch.stack)(pieces), joined(name, pieces)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, check_stride=not result.is_sparse)
    assert result.is_sparse or result.untyped_storage().resizable()


@pytest.mark.parametrize(
    "pieces",
    [
        np.array_split(IMAGES.numpy(), 3),
        [np.arange(3), np.ones(2, np.float32)],
        [np.array(["a"]), np.array(["long"])],
        [np.array(1), np.array(2)],
        [np.array(1), np.array(2.5)],
    ],
)
def test_arrays_are_joined_as_by_numpy(pieces):
    expected = (np.concatenate if pieces[0].ndim else np.stack)(pieces)
    np.testing.assert_array_equal(joined("arrays", pieces), expected, strict=True)


def test_what_cannot_be_concatenated_stays_in_pieces():
    arrays = [np.ones((2, 1)), np.zeros((1, 1)), np.ones((1, 2))]
    result = joined("tree", [{"ragged": array, "text": str(at), "none": ()} for at, array in enumerate(arrays)])
    assert [each.tolist() for each in result["ragged"]] == [each.tolist() for each in arrays]
    assert (result["text"], result["none"]) == (["0", "1", "2"], ())


def _peak():
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))


def _growth_in_outputs(devices, as_stream):
    def tower(model, x):
        wide = x.expand(-1, 1024)
        turret.expose("tree", {"tensor": wide, "pair": (wide + 1, (wide + 2).numpy())})

    torch.set_num_threads(1)
    model, x = nn.Linear(1, 1), torch.arange(8192.0)[:, None]
    optimizer = torch.optim.SGD(model.parameters())
    with turret.Trainer(model, tower, optimizer, x, batch_size=16, devices=["cpu"] * devices) as run:
        run.predict(x[:32], "tree")
        before = psutil.Process().memory_info().rss
        tree = run.predict(iter(x.split(16)) if as_stream else x, "tree")["tree"]
        growth = _peak() - before
    for at, rows in enumerate([tree["tensor"], *tree["pair"]]):
        assert torch.equal(torch.as_tensor(rows), x.expand(-1, 1024) + at)
    return growth / (3 * tree["tensor"].nbytes)


@pytest.mark.slow
@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
@pytest.mark.parametrize(("devices", "as_stream"), [(1, False), (2, True)])
def test_predict_holds_its_output_once(devices, as_stream):
    assert call(_growth_in_outputs, devices, as_stream) < 1.2
