"""What reaches another worker behaves as the original does, and what cannot is refused by name."""

import marshal
import pickle
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import turret
from tests import oracle
from tests.helpers import assert_close, classify, examples, mlp, sgd, trainer
from turret.distributed.group import WorkerGroup
from turret.distributed.transport import shipping
from turret.distributed.transport.payloads import Payload


def shipped(value):
    return pickle.loads(shipping.dumps(value))


def hooked():
    model = mlp()
    nn.utils.parametrizations.weight_norm(model[2])
    model[0].register_forward_pre_hook(lambda _module, inputs: (inputs[0] + 1,))
    model[1].register_forward_hook(lambda _module, _inputs, output: 2 * output)
    model[1].register_full_backward_hook(lambda _module, inputs, _outputs: (inputs[0] / 3,))
    model[0].weight.register_hook(lambda gradient: gradient * torch.eye(16, 6))
    return model


@pytest.mark.parametrize("strategy", ["auto", "replicated"])
def test_hooks_on_modules_and_parameters_run_on_every_worker(strategy):
    expected = hooked()
    oracle.train(expected, classify, sgd(expected), examples(), batch_size=32, towers=2, steps=5)
    with trainer(hooked(), devices=2, strategy=strategy) as run:
        run.fit(5)
    assert_close(run.model, expected)


def test_identity_views_and_flags_survive():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5), nn.Conv2d(2, 2, 3).to(memory_format=torch.channels_last))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False).note = "frozen"
    whole = torch.arange(12.0)
    copy, optimizer, whole, view = shipped((model, sgd(model), whole, whole[4:].view(2, 4).t()))
    assert copy[1].weight is copy[0].weight is optimizer.param_groups[0]["params"][0]
    assert isinstance(copy[1].bias, nn.Parameter) and not copy[1].bias.requires_grad and copy[1].bias.note == "frozen"
    assert copy[2].weight.stride() == model[2].weight.stride()
    whole[5] = -1
    assert view[1, 0] == -1


def test_frozen_parameter_keeps_its_hook_for_when_it_thaws():
    parameter = nn.Parameter(torch.ones(2))
    parameter.register_hook(lambda gradient: 5 * gradient)
    copy = shipped(parameter.requires_grad_(False)).requires_grad_()
    copy.sum().backward()
    assert copy.grad.tolist() == [5, 5]


def test_optimizer_keeps_its_hooks_and_steps_its_own_parameters_despite_a_scheduler():
    parameter = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([parameter], lr=0.25)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.register_step_post_hook(lambda own, *_: own.param_groups[0]["params"][0].data.neg_())
    copy, optimizer = shipped((parameter, optimizer))
    copy.grad = torch.ones(1)
    optimizer.step()
    assert (copy.item(), parameter.item()) == (-0.75, 1)


TENSORS = [
    torch.zeros(0, 3),
    torch.tensor(True),
    torch.arange(6.0).bfloat16().view(2, 3).t(),
    torch.tensor([1 + 2j]).conj(),
    torch.ones(1).expand(4),
    torch.eye(3).to_sparse(),
]


@pytest.mark.parametrize("tensor", TENSORS)
def test_odd_tensors_survive_shipping_and_a_parcel(tensor):
    sender, receiver = (WorkerGroup(torch.device("cpu"), index, 2) for index in (0, 1))
    label = marshal.loads(marshal.dumps(Payload.of([tensor], sender).metadata))
    for copy in (shipped(tensor), *Payload.of([], receiver).deliver([label, []], receiver)):
        torch.testing.assert_close(copy, tensor, rtol=0, atol=0)


def test_large_array_arrives_whole():
    array = np.arange(1 << 19, dtype=np.float64).reshape(512, -1)[::-1, ::2]
    np.testing.assert_array_equal(shipped(array), array)


def test_unshippable_argument_is_refused_by_name_before_any_worker_starts():
    lock = threading.Lock()

    def tower(model, x, y):
        with lock:
            return classify(model, x, y) + defined_later

    model, data = mlp(), TensorDataset(*examples())
    model[2].guard = data.handle = lock
    cases = {
        r"`tower` .* \(at `lock`\)": {"tower": tower},
        r"`model` .* \(at `2.guard`\)": {"model": model},
        r"`data` .* \(at `dataset.handle`\)": {"data": data, "batch_size": 8},
        r"`grad_transforms` .*lock": {"grad_transforms": [lambda gradients: lock and gradients]},
    }
    for message, options in cases.items():
        with pytest.raises(turret.TurretError, match=message):
            trainer(devices=2, **options)
    defined_later = 0
    assert len(trainer(model, tower, devices=1).fit(2)["loss"]) == 2  # one worker ships nothing


def test_what_becomes_unshippable_later_is_refused_by_name_too():
    with trainer(devices=2) as run:
        data = TensorDataset(*examples())
        data.handle = threading.Lock()
        with pytest.raises(turret.TurretError, match=r"`data` cannot be shipped.*handle"):
            run.evaluate(data)
        run.model.guard = threading.Lock()
        with pytest.raises(turret.TurretError, match=r"`model` cannot be shipped.*guard"):
            run.fit(1)
        del run.model.guard
        assert len(run.fit(2)["loss"]) == 2
