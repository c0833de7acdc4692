import re

import torch
from torch import nn

import turret
from tests.helpers import mlp, noisy_mlp, trainer
from turret.callbacks import ModelSummary


def rows(capsys):
    return [re.split(r"\s{2,}", line) for line in capsys.readouterr().out.splitlines()]


def test_it_lists_shapes_sizes_and_what_is_trained(capsys):
    model = noisy_mlp()
    model[0].requires_grad_(False)
    model.register_parameter("odd\x1b[2J", nn.Parameter(torch.zeros(1000, dtype=torch.float64)))
    optimizer = torch.optim.SGD(model[1:].parameters(), 0.1)
    trainer(model, optimizer=optimizer, callbacks=[ModelSummary()]).fit(steps=1)
    assert rows(capsys) == [
        ["parameter", "shape", "dtype", "count", "bytes", "trained"],
        [r"odd\x1b[2J", "(1000,)", "float64", "1,000", "8,000", "in no optimizer"],
        ["0.weight", "(16, 6)", "float32", "96", "384", "frozen"],
        ["1.weight", "(16,)", "float32", "16", "64", "yes"],
        ["1.bias", "(16,)", "float32", "16", "64", "yes"],
        ["4.weight", "(3, 16)", "float32", "48", "192", "yes"],
        ["4.bias", "(3,)", "float32", "3", "12", "yes"],
        ["all parameters", "1,179", "8,716"],
        ["trained", "83", "332"],
        ["buffers", "33", "136"],
    ]


def test_it_names_the_owners_of_a_sharded_optimizer(capsys):
    strategy = turret.ShardedOptimizer(placement="round_robin")
    with trainer(mlp(), devices=3, strategy=strategy, callbacks=[ModelSummary()]) as run:
        run.fit(steps=1)
    assert [row[-1] for row in rows(capsys)[:5]] == ["owner", "worker 0", "worker 1", "worker 2", "worker 0"]
