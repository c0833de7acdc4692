"""Nothing that a callback changes is passed over because the model or the data is large."""

import types

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

import turret
from tests.helpers import assert_close, counters, slow, trainer
from tests.promise.plain import by_hand, net
from tests.state.scripts import run


def history_of(model, read, data, callback, **options):
    def tower(model, x):
        turret.log("least", read(model, x), reduce="min")
        turret.log("most", read(model, x), reduce="max")
        return model["head"](x).square().mean()

    optimizer = torch.optim.SGD(model["head"].parameters())
    with trainer(model, tower, optimizer, data, batch_size=8, devices=2, callbacks=[callback], **options) as each:
        history = each.fit(4)
    assert history["least"] == history["most"]
    return history["most"]


@pytest.mark.parametrize("count", [4500, slow(21_000)])
def test_a_callback_changes_the_configuration_of_a_model_with_many_modules(count):
    model = nn.ModuleDict({"head": nn.Linear(1, 1), "rest": nn.ModuleList(nn.Identity() for _ in range(count))})
    model.config = types.SimpleNamespace(temperature=0.0)
    anneal = turret.every(1, lambda run: setattr(model.config, "temperature", float(run.step)))
    assert history_of(model, lambda model, x: model.config.temperature, torch.ones(8, 1), anneal) == [0, 1, 2, 3]


class Tokenised(Dataset):
    def __init__(self):
        self.rows = [{"label": [0.0], "input_ids": [0]} for _ in range(110_000)]
        self.steps = [types.SimpleNamespace(crop=types.SimpleNamespace(size=[0.0]))]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return torch.tensor([self.rows[-1]["label"][0] + self.steps[0].crop.size[0]])


@pytest.mark.parametrize("place", [lambda data: data.steps[0].crop.size, lambda data: data.rows[-1]["label"]])
def test_a_callback_changes_one_number_in_or_beside_a_long_list(place):
    data = Tokenised()
    edit = turret.at(1, lambda _: place(data).__setitem__(0, 1.0), event="epoch_end")
    model = nn.ModuleDict({"head": nn.Linear(1, 1)})
    assert history_of(model, lambda model, x: x.mean(), data, edit, steps_per_epoch=2) == [0, 0, 1, 1]


def test_a_callback_adds_a_word_to_a_tokenizer(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")

    def script():
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
        tower = lambda model, x, y: (model(x) - words.get_vocab_size()).square().mean()  # noqa: E731
        return {"tower": tower, "callbacks": [turret.at(2, lambda _: words.add_tokens(["b"]))]}, words

    for steps in 4, 6:
        model = run(lambda: script()[0], steps, towers=2, devices=2, run_dir=tmp_path)
    given, words = script()
    assert_close(model, by_hand(net(), given["tower"], after=lambda step, *_: step == 2 and words.add_tokens(["b"])))


WRITES = {
    "through an alias from before `fit`": lambda bias, kept: kept["before"].add_(1),
    "through one from an earlier call": lambda bias, kept: kept.setdefault("later", bias.data).add_(1),
    "through NumPy": lambda bias, kept: bias.detach()[:1].numpy().__iadd__(1),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_weight_that_torch_does_not_count_reaches_every_worker(write):
    def parts():
        bias = (model := net())[2].bias
        kept = {"before": bias.data} if "before" in write else {}
        return model, lambda *_: WRITES[write](bias, kept)

    model, after = parts()
    run(lambda: {"model": model, "callbacks": [turret.every(1, after)]}, 6, towers=2, devices=2, strategy="replicated")
    expected, after = parts()
    assert_close(model, by_hand(expected, after=after))


@pytest.mark.cuda
@pytest.mark.standin
@pytest.mark.parametrize("strategy", ["replicated", "sharded_optimizer"])
def test_an_idle_callback_adds_few_launches_and_no_copy_of_the_weights(strategy):
    def launches(readonly):
        def tower(model, x):
            turret.log("launches", counters().launches if turret.context().tower == 0 else 0, reduce="max")
            return model(x).square().mean()

        model = nn.Sequential(*(layer for _ in range(76) for layer in (nn.Linear(4, 4), nn.BatchNorm1d(4))))
        options = {
            "devices": 2,
            "strategy": strategy,
            "callbacks": [turret.every(1, lambda _: None, readonly=readonly)],
        }
        with trainer(
            model, tower, torch.optim.AdamW(model.parameters()), torch.randn(80, 4), batch_size=8, **options
        ) as each:
            counts = each.fit(7)["launches"]
        return counts[-1] - counts[-2]

    assert launches(False) - launches(True) <= 50
