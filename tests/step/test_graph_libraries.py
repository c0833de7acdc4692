"""With other libraries' data and models, graphs are replayed, or the warning's advice gets them replayed."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import turret
from tests.helpers import adamw, assert_identical, classify, examples, mlp, trainer
from tests.step.test_cuda_graphs import counted, eager_calls

pytestmark = pytest.mark.cuda

STEPS = 8
IDS = torch.arange(48).view(8, 6) % 31 + 1
MASK = (torch.arange(6) < torch.arange(8)[:, None] % 3 + 4).long()


def replays(model, tower, data, batch_size=8, **options):
    """Whether the last steps skip the tower's Python code."""
    eager_calls()
    with trainer(model, tower, data=data, optimizer=adamw(model), batch_size=batch_size, towers=2, **options) as run:
        run.fit(STEPS)
    return eager_calls() < STEPS


@pytest.mark.parametrize("devices", [1, 2])
def test_columns_that_the_tower_does_not_take_do_not_count(devices, warned):
    def tower(model, x, y):
        return counted(classify)(model, x, y)

    x, y = examples(64)
    data = [{"text": f"row {at}", "x": x[at], "id": at, "y": y[at]} for at in range(64)]
    plain, graphed = mlp(), mlp()
    graphed.load_state_dict(plain.state_dict())
    assert not replays(plain, tower, data, exact=True, seed=0)
    assert replays(graphed, tower, data, exact=True, seed=0, cuda_graphs=True, devices=devices)
    assert_identical(graphed, plain)
    assert not warned()


class Halving(dict):
    def to(self, device):
        return Halving(x=self["x"].to(device) / 2, y=self["y"].to(device))


@pytest.mark.parametrize("kind", ["own", "hugging face"])
def test_a_mapping_that_moves_itself_is_replayed_only_if_that_is_a_plain_copy(kind, warned):
    def tower(model, x, y):
        return counted(classify)(model, x, y)

    def collate(rows):
        return mapping(dict(zip("xy", torch.utils.data.default_collate(rows), strict=True)))

    mapping = Halving if kind == "own" else pytest.importorskip("transformers").BatchEncoding
    data = DataLoader(TensorDataset(*examples(64)), 8, collate_fn=collate)
    plain, graphed = mlp(), mlp()
    graphed.load_state_dict(plain.state_dict())
    replays(plain, tower, data, batch_size=None, exact=True, seed=0)
    replayed = replays(graphed, tower, data, batch_size=None, exact=True, seed=0, cuda_graphs=True)
    assert_identical(graphed, plain)
    assert replayed == (kind != "own")
    assert any("`to` method" in each for each in warned()) == (kind == "own")


@pytest.mark.parametrize(
    ("kind", "given", "advice", "repair"),
    [
        ("llama", {"attention_mask": MASK}, "use_cache=False", {"use_cache": False}),
        ("llama", {"use_cache": False}, "Pass an `attention_mask`", {"attention_mask": MASK}),
        ("bert", {"attention_mask": MASK}, "four-dimensional", {"attention_mask": (MASK[:, None, None] - 1) * 1e9}),
    ],
)
def test_the_advice_for_hugging_face_models_works(kind, given, advice, repair, warned):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=1, **sizes)

    def replays_with(arguments):
        model = transformers.AutoModel.from_config(config, attn_implementation="eager")
        columns = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
        flags = {name: value for name, value in arguments.items() if name not in columns}

        def tower(model, **batch):
            return counted(lambda model: model(**batch, **flags).last_hidden_state[..., 0].mean())(model)

        return replays(model, tower, {"input_ids": IDS, **columns}, cuda_graphs=True)

    assert not replays_with(given)
    assert any(advice in each for each in warned())
    assert replays_with(given | repair)


def test_the_advice_for_a_metric_object_works(warned):
    torchmetrics = pytest.importorskip("torchmetrics")
    options = {"task": "multiclass", "num_classes": 3, "validate_args": False}

    def replays_with(accuracy):
        def tower(model, x, y):
            turret.log("accuracy", accuracy(logits := model(x), y))
            return F.cross_entropy(logits, y)

        return replays(mlp(), counted(tower), examples(64), cuda_graphs=True)

    assert not replays_with(torchmetrics.Accuracy(**options).cuda())
    assert any("functional form" in each for each in warned())
    assert replays_with(lambda logits, y: torchmetrics.functional.accuracy(logits, y, **options))
