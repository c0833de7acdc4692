"""The CUDA paths. With one GPU, two workers share it over Gloo; with more, they use NCCL."""

import pytest
import torch
from torch import nn

import turret
from tests import oracle
from tests.helpers import (
    GPU_LAYOUTS,
    ON_STANDIN,
    adamw,
    assert_close,
    assert_identical,
    classify,
    examples,
    gpus,
    mlp,
    noisy_mlp,
    sgd,
    trainer,
)

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    ("count", "strategy"), [(1, "auto"), (2, "replicated"), (2, "sharded_optimizer"), (2, "fully_sharded")]
)
@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
def test_update_on_gpus_matches_the_oracle(count, strategy, precision):
    model, twin = mlp(), mlp()
    with trainer(model, towers=3, devices=gpus(count), strategy=strategy, precision=precision) as run:
        run.fit(steps=6)
    oracle.train(twin, classify, sgd(twin), examples(), batch_size=32, towers=3, steps=6)
    assert_close(model, twin, 2e-2 if precision else 1e-4)


@pytest.mark.parametrize("strategy", ["replicated", "sharded_optimizer", "fully_sharded"])
def test_exact_on_gpus_survives_a_resume_on_another_number(strategy, tmp_path):
    def fit(steps, **options):
        model = turret.sync_batch_norm(noisy_mlp())
        with trainer(model, optimizer=adamw(model), towers=3, exact=True, **options) as run:
            run.fit(steps=steps)
        return model

    fit(3, devices=gpus(2), strategy=strategy, run_dir=tmp_path)
    assert_identical(fit(6, devices=gpus(1), run_dir=tmp_path), fit(6, devices=gpus(1)))


def test_sparse_gradients_travel_between_gpus():
    def tower(model, x, y):
        return (model(y) - x).square().mean()

    model, twin = (nn.Embedding.from_pretrained(torch.ones(3, 6), freeze=False, sparse=True) for _ in range(2))
    with trainer(model, tower, devices=gpus(2)) as run:
        run.fit(steps=3)
    oracle.train(twin, tower, sgd(twin), examples(), batch_size=32, towers=2, steps=3)
    assert_close(model, twin)


@pytest.mark.parametrize(
    "options", [{"strategy": "async", "devices": 2}, pytest.param({"compile": True}, marks=pytest.mark.real_gpu)]
)
def test_async_and_compile_learn_on_gpus(options):
    with trainer(**options) as run:
        losses = run.fit(steps=40)["loss"]
    assert sum(losses[-4:]) < sum(losses[:4])


def test_a_predictor_on_the_cpu_follows_weights_on_a_gpu():
    run, x = trainer(devices=gpus(1)), examples(5)[0]
    predictor = run.predictor(["x"], ["logits"], device="cpu")
    run.fit(steps=2)
    torch.testing.assert_close(predictor(x)["logits"], run.model(x.cuda()).cpu())


def test_running_out_of_memory_suggests_more_towers():
    with pytest.raises(turret.TowerError, match="Raise `towers`"):
        trainer(tower=lambda model, x, y: x.new_empty(1 << 45).sum(), devices=gpus(1)).fit(steps=1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = nn.RNN(6, 3)

    def forward(self, x):
        self.rnn.flatten_parameters()
        return self.rnn(x[None])[0][0]


@pytest.mark.parametrize(("devices", "strategy"), GPU_LAYOUTS)
def test_flatten_parameters_in_a_tower_or_a_callback_changes_nothing(devices, strategy, monkeypatch):
    def moving(rnn):  # as it does under cuDNN
        for parameter in rnn.parameters():
            parameter.data = parameter.data.clone()

    if ON_STANDIN:
        monkeypatch.setattr(nn.RNNBase, "flatten_parameters", moving)
    model, twin = Recurrent(), Recurrent()
    look = turret.every(2, lambda run: run.model.rnn.flatten_parameters(), readonly=True)
    with trainer(model, towers=2, devices=devices, strategy=strategy, callbacks=[look]) as run:
        run.fit(steps=6)
        run.evaluate(examples())
    oracle.train(twin, classify, sgd(twin), examples(), batch_size=32, towers=2, steps=6)
    assert_close(model, twin, 1e-3)


def test_a_look_at_a_sharded_optimizer_leaves_its_step_counts_running():
    model, twin = mlp(), mlp()
    optimizer, expected = adamw(model), adamw(twin)
    look = turret.at(2, lambda run: run.optimizer.state_dict())
    with trainer(model, optimizer=optimizer, devices=2, strategy="sharded_optimizer", callbacks=[look]) as run:
        run.fit(steps=6)
    oracle.train(twin, classify, expected, examples(), batch_size=32, towers=2, steps=6)
    assert_close(optimizer, expected, 1e-4)
