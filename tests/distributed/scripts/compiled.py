"""A model that the script defines, under a tower that it imports, is compiled on every worker."""

import torch
import torch.nn.functional as F
from torch import nn

import turret
from tests.helpers import assert_close, trainer


class Block(nn.Linear):
    def forward(self, x):
        turret.log("compiled", float(torch.compiler.is_compiling()), "min")
        return F.gelu(F.linear(x, self.weight, self.bias))


def fit(**options):
    torch.manual_seed(0)
    with trainer(nn.Sequential(Block(6, 6), Block(6, 6), nn.Linear(6, 3)), towers=2, **options) as run:
        run.fit(steps=3)
    return run


sharded = fit(devices=2, strategy="fully_sharded", compile=True)
assert_close(sharded.model, fit(devices=1).model)
print("compiled:", sharded.history["compiled"])
