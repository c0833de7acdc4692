"""`lengths=` cuts the same batches in another way, and changes nothing else."""

import os
from itertools import count

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import turret
from tests import helpers
from tests.helpers import assert_close, assert_identical, counters, on_every_layout, sgd, slow
from turret.callbacks import Evaluate, Profile

_RANDOM = torch.Generator().manual_seed(0)
LENGTHS = (torch.randn(43, generator=_RANDOM).mul(0.8).exp() * 6).clamp(2, 40).int().tolist()
EXAMPLES = [
    {"tokens": torch.randint(1, 12, (length,), generator=_RANDOM), "id": at} for at, length in enumerate(LENGTHS)
]


def length_of(example):
    return len(example["tokens"])


def collate(examples):
    tokens = pad_sequence([each["tokens"] for each in examples], batch_first=True)
    return {"tokens": tokens, "id": torch.tensor([each["id"] for each in examples])}


def loader(examples=EXAMPLES, **options):
    return DataLoader(examples, batch_size=16, collate_fn=collate, **options)


def model(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(12, 8), nn.Dropout(dropout), nn.Linear(8, 12))


def losses(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:], ignore_index=0, reduction="none")


def over_examples(model, tokens, id):
    turret.expose("id", id)
    turret.log("padded", tokens.numel(), reduce="sum")
    return turret.expose("sums", losses(model, tokens).sum(1)).mean() / 10


def over_tokens(model, tokens, id):
    weight = (tokens[:, 1:] != 0).sum()
    return turret.Loss(losses(model, tokens).sum() / weight, weight)


def contrastive(model, tokens, id):
    left, right = model(tokens[:, 0]), model(tokens[:, 1])
    targets = turret.context().offset + torch.arange(len(left), device=left.device)
    return F.cross_entropy(left @ turret.gather(right).T, targets)


def trainer(data=None, tower=over_examples, dropout=0.0, **options):
    options = {"towers": 4, "lengths": LENGTHS, **options}
    return helpers.trainer(model(dropout), tower, data=loader() if data is None else data, **options)


def plain(tower=over_examples, epochs=1):
    expected = model()
    optimizer = sgd(expected)
    for batch in [*loader()] * epochs:
        optimizer.zero_grad()
        tower(expected, **batch).backward()
        optimizer.step()
    return expected


class Stream(IterableDataset):
    def __iter__(self):
        return iter(EXAMPLES)


class Augmented:
    """Crops each example at random, and notes which it loads."""

    def __init__(self, log=None, random=None):
        self.log, self.random = log, random

    def __len__(self):
        return len(EXAMPLES)

    def __getitem__(self, index):
        if self.log:
            with open(self.log, "a") as file:
                file.write(f"{index}\n")
        stop = 2 + (self.random() if self.random else int(torch.randint(20, ())))
        return EXAMPLES[index] | {"tokens": EXAMPLES[index]["tokens"][:stop]}


@pytest.mark.parametrize("tower", [over_examples, over_tokens, contrastive])
@pytest.mark.parametrize("devices", [1, 2, pytest.param(2, marks=pytest.mark.cuda, id="gpu")])
def test_the_gradient_is_that_of_the_whole_batch(tower, devices):
    with trainer(tower=tower, devices=devices) as ours:
        assert ours.verify().ok
        ours.fit(epochs=2)
    assert_close(ours.model, plain(tower, epochs=2))


KINDS = {
    "a function": lambda: (loader(), length_of),
    "an array": lambda: (loader(), np.array(LENGTHS) / 3),
    "a tensor": lambda: (loader(), torch.tensor(LENGTHS)),
    "loader processes": lambda: (loader(num_workers=1), length_of),
    "a stream": lambda: (loader(Stream()), length_of),
    "a stream's loader process": lambda: (loader(Stream(), num_workers=1), length_of),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_data_gets_the_same_cut_and_less_padding(kind):
    data, lengths = KINDS[kind]()
    with trainer(data, lengths=lengths, devices=2) as ours:
        padded = ours.fit(epochs=1)["padded"]
        assert ours.predict(data, "id", lengths=lengths)["id"].tolist() == list(range(43))
    assert_close(ours.model, plain())
    assert padded == trainer().fit(epochs=1)["padded"]
    assert sum(padded) < 0.8 * sum(trainer(lengths=None).fit(epochs=1)["padded"])


def trimming(model, tokens, id):
    return over_examples(model, tokens[:, : (tokens != 0).sum(1).max()], id)


def padding(model, tokens, id):
    return over_examples(model, pad_sequence(tokens, batch_first=True), id)


def padded_rows():
    return [{"tokens": tokens, "id": at} for at, tokens in enumerate(collate(EXAMPLES)["tokens"])]


@pytest.mark.parametrize(
    ("data", "tower", "lengths"),
    [
        (lambda: collate(EXAMPLES), trimming, LENGTHS),
        (lambda: collate(EXAMPLES), trimming, lambda example: (example["tokens"] != 0).sum()),
        (lambda: collate(EXAMPLES) | {"tokens": [each["tokens"] for each in EXAMPLES]}, padding, length_of),
        (padded_rows, trimming, LENGTHS),
        (lambda: iter(padded_rows()), trimming, lambda example: (example["tokens"] != 0).sum()),
    ],
    ids=["tensors", "tensors and a function", "a list as a field", "a dataset", "a generator"],
)
def test_data_without_a_loader(data, tower, lengths):
    even = trainer(data(), tower, batch_size=16, lengths=None)
    with trainer(data(), tower, batch_size=16, lengths=lengths, devices=2) as ours:
        assert sum(ours.fit(epochs=1)["padded"]) < 0.8 * sum(even.fit(epochs=1)["padded"])
        assert ours.predict(data(), "id", lengths=lengths)["id"].tolist() == list(range(43))
    assert_close(ours.model, even.model)


@pytest.mark.parametrize("lengths", [LENGTHS, length_of], ids=["list", "function"])
def test_samplers_and_augmentation_draw_as_they_do_without_it(lengths):
    def data():
        return loader(Augmented(), sampler=WeightedRandomSampler(LENGTHS, 40))

    with trainer(data(), lengths=lengths, devices=2) as ours, trainer(data(), lengths=None) as even:
        ours.fit(epochs=2), even.fit(epochs=2)
    assert_close(ours.model, even.model)


def test_with_a_list_each_example_is_loaded_once(tmp_path):
    with trainer(loader(Augmented(tmp_path / "log")), devices=2, self_check=False) as ours:
        ours.fit(steps=1)
        (tmp_path / "log").write_text("")
        ours.evaluate(loader(Augmented(tmp_path / "log")), lengths=LENGTHS)
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(43))


def test_workers_that_measure_other_lengths_are_refused():
    data = loader(Augmented(random=lambda: os.urandom(1)[0] % 20))
    with trainer(data, lengths=length_of, devices=2) as ours, pytest.raises(turret.TowerError, match="`lengths`"):
        ours.fit(steps=2)


@on_every_layout
def test_the_bits_are_the_same_on_any_devices_and_through_a_resume(devices, strategy, tmp_path):
    def build(**options):
        return trainer(loader(Augmented(), shuffle=True), over_tokens, 0.2, towers=5, exact=True, **options)

    with build(devices=1) as alone:
        alone.fit(steps=7)
    with build(devices=1, run_dir=tmp_path) as first:
        first.fit(steps=2)
    with build(devices=devices, strategy=strategy, run_dir=tmp_path) as second:
        assert second.fit(steps=7)["loss"] == alone.history["loss"]
    assert_identical(second.model, alone.model)


@pytest.mark.parametrize(
    ("stream", "first", "second"),
    [
        (False, LENGTHS, None),
        (False, None, LENGTHS),
        (False, LENGTHS, [*LENGTHS[:20], 99, *LENGTHS[21:]]),
        (False, LENGTHS, lambda example: length_of(example) ** 2),
        (False, length_of, lambda example: 1),
        (True, length_of, lambda example: 1),
    ],
)
def test_a_resume_compares_it(stream, first, second, tmp_path):
    def fit(steps, lengths):
        with trainer(loader(Stream() if stream else EXAMPLES), lengths=lengths, run_dir=tmp_path) as ours:
            ours.fit(steps=steps)
        return ours.model

    fit(1, first)
    with pytest.raises(turret.CheckpointError, match="lengths"):
        fit(3, second)
    assert_close(fit(3, first and length_of), plain())


def test_a_secondary_objective_takes_the_primarys_lengths_or_its_own():
    def run(**options):
        own = model()
        secondary = [
            turret.Objective(over_examples, sgd(own), name="same"),
            turret.Objective(over_examples, sgd(own), loader(Stream()), name="own", **options),
        ]
        lengths = LENGTHS if options else None
        with helpers.trainer(own, over_tokens, data=loader(), towers=4, secondary=secondary, lengths=lengths) as ours:
            return own, ours.fit(steps=3)

    (ours, cut), (expected, even) = run(lengths=length_of), run()
    assert_close(ours, expected)
    assert all(sum(cut[name]) < 0.8 * sum(even[name]) for name in ("same/padded", "own/padded"))


def test_auto_towers_finds_a_cut_that_fits():
    def small(model, tokens, id):
        if tokens.numel() >= 8 * max(LENGTHS[:16]):  # as in an even cut into two
            raise torch.OutOfMemoryError("out of memory")
        return over_examples(model, tokens, id)

    ours, even = (trainer(tower=small, towers="auto", lengths=lengths) for lengths in (LENGTHS, None))
    ours.fit(steps=1), even.fit(steps=1)
    assert 1 < ours.towers < even.towers
    assert_close(ours.model, even.model)


class Collecting:
    def reset(self):
        self.seen = []

    def update(self, values):
        self.seen += values.tolist()

    def compute(self):
        return {"in order": self.seen == sorted(self.seen), "count": len(self.seen)}


def exposing(model, tokens, id):
    turret.expose("all", {"id": id, "words": [row[row != 0].tolist() for row in tokens], "none": None})
    turret.expose("flat", tokens[tokens != 0])
    turret.expose("rows", tokens)
    return over_examples(model, tokens, id)


@pytest.mark.parametrize("devices", [1, 3, pytest.param(2, marks=pytest.mark.cuda, id="gpu")])
def test_outputs_and_scorers_keep_the_order_of_the_data(devices):
    words = [each["tokens"].tolist() for each in EXAMPLES]
    metrics = {"id": Collecting(), "rows": lambda rows: [row[row != 0].tolist() for row in rows] == words}
    validation = Evaluate(loader(), lengths=length_of, metrics=metrics)
    with trainer(tower=exposing, devices=devices, callbacks=[validation]) as ours:
        history = ours.fit(epochs=1)
        found, even = ours.predict(loader(), ["all", "sums"], lengths=LENGTHS), ours.evaluate(loader())

    assert (history["val/in order"], history["val/count"], history["val/rows"]) == ([1], [43], [1])
    assert history["val/loss"] == [pytest.approx(even["loss"])]
    assert history["val/padded"][0] < 0.8 * even["padded"]
    assert (found["all"]["id"].tolist(), found["all"]["words"]) == (list(range(43)), words)
    torch.testing.assert_close(found["sums"], losses(ours.model.cpu(), collate(EXAMPLES)["tokens"]).sum(1))


def test_a_value_without_a_row_for_each_example_goes_only_to_an_incremental_scorer():
    ours = trainer(tower=exposing)
    assert ours.evaluate(loader(), lengths=LENGTHS, metrics={"flat": Collecting()})["count"] == sum(LENGTHS)
    with pytest.raises(turret.TurretError, match="`flat` back into the order"):
        ours.evaluate(loader(), lengths=LENGTHS, metrics={"flat": len})
    with pytest.raises(turret.TurretError, match="`flat` back into the order"):
        ours.predict(loader(), "flat", lengths=LENGTHS)


@pytest.mark.parametrize("towers", [8, 16])
def test_a_squeezed_output_keeps_the_order_too(towers):
    ours = trainer(tower=lambda model, tokens, id: turret.expose("id", id.squeeze()), towers=towers)
    assert ours.predict(loader(), "id", lengths=LENGTHS)["id"].tolist() == list(range(43))


@pytest.mark.parametrize(
    "extra",
    [
        lambda examples: [torch.zeros(2) for _ in examples],
        lambda examples: torch.zeros(sum(1 + (each["id"] > 16) for each in examples)),
    ],
    ids=["a pair for each example", "later examples with two rows"],
)
def test_no_tower_of_a_stream_is_lost_for_a_field_without_plain_rows(extra):
    data = DataLoader(Stream(), 16, collate_fn=lambda examples: collate(examples) | {"extra": extra(examples)})
    ours = trainer(data, towers=6, lengths=length_of)
    ours.fit(epochs=1)
    assert_close(ours.model, plain())


@pytest.mark.parametrize("lengths", [LENGTHS, length_of], ids=["list", "function"])
def test_an_empty_batch_is_passed_over_as_without_it(lengths):
    data = DataLoader(EXAMPLES, batch_sampler=[[0, 1, 2], [], [3, 4]], collate_fn=collate)
    ours, even = trainer(data, lengths=lengths), trainer(data, lengths=None)
    ours.fit(epochs=1), even.fit(epochs=1)
    assert_close(ours.model, even.model)


def test_what_would_make_it_wrong_or_idle_is_refused_when_it_shows():
    from torchdata.stateful_dataloader import StatefulDataLoader

    with pytest.raises(turret.TurretError, match="count the fields"):
        trainer(lengths=len).fit(steps=1)
    with pytest.raises(turret.TurretError, match="each item of the data is a batch"):
        trainer().predict(list(loader()), "id", lengths=length_of)
    begun = StatefulDataLoader(EXAMPLES, 16, collate_fn=collate)
    begun.state_dict()
    with pytest.raises(turret.TurretError, match="had begun to collate"):
        trainer(begun, lengths=length_of).fit(steps=1)


def test_verify_holds_each_examples_noise_still():
    def noisy(model, tokens, id):
        return (losses(model, tokens).sum(1) * torch.rand(len(tokens))).mean()

    assert trainer(tower=noisy).verify().ok
    assert trainer(tower=lambda model, **batch: over_tokens(model, **batch).value).verify().cause == "loss weight"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": LENGTHS[1:]}, "42 numbers, but the data has 43"),
        ({"lengths": [*LENGTHS[1:], -1]}, r"lengths\[42\]` is -1"),
        ({"lengths": [float("nan"), *LENGTHS[1:]]}, r"lengths\[0\]` is nan"),
        ({"lengths": torch.full((43,), torch.inf)}, "finite"),
        ({"lengths": "length"}, r"dataset\['length'\]"),
        *(
            ({"lengths": wrong}, "a number for each example")
            for wrong in (True, 5, count(), {0: 1}, ["3"] * 43, [None] * 43, [[1, 2], [3]], np.ones((43, 1)))
        ),
        ({"data": loader(Stream())}, "Pass a function"),
        ({"data": list(loader()), "lengths": length_of}, "each item of the data is a batch"),
        ({"data": DataLoader(list(loader()), batch_size=None), "lengths": length_of}, "makes its own batches"),
        ({"data": turret.PerTower(lambda *_: loader()), "lengths": length_of}, "PerTower"),
        ({"strategy": turret.Async(), "devices": 2}, "Async"),
    ],
)
def test_the_constructor_refuses(options, message):
    with pytest.raises(turret.TurretError, match=message):
        trainer(**options)


@pytest.mark.parametrize("length", [-1, float("inf"), None, "3", torch.ones(2)], ids=repr)
@pytest.mark.parametrize("data", [loader(), loader(Stream()), collate(EXAMPLES)], ids=["dataset", "stream", "tensors"])
def test_a_functions_bad_length_is_refused_before_any_update(data, length):
    ours = trainer(data, lengths=lambda example: length, batch_size=16)
    with pytest.raises(turret.TurretError, match="`lengths` gave"):
        ours.fit(steps=1)
    assert_identical(ours.model, model())


def test_it_warns_where_it_cannot_help(warned):
    trainer(towers=1).fit(steps=1)
    assert ["one tower" in each for each in warned()] == [True]


@pytest.mark.parametrize("lengths", [None, LENGTHS])
def test_profile_suggests_it(lengths, capsys):
    trainer(lengths=lengths, towers=8 if lengths else 1, callbacks=[Profile(1, skip=0)]).fit(steps=1)
    share = 1 - (sum(LENGTHS[:16]) + 16) / (16 * max(LENGTHS[:16]) + 16)
    advice = f"Padding is {share:.0%} of the first batch. With several `towers`, `lengths=`"
    assert (advice in capsys.readouterr().out) == (lengths is None)


@pytest.mark.cuda
@pytest.mark.standin
def test_it_adds_no_wait_on_a_gpu():
    def waits(lengths):
        ours, before = trainer(tower=over_tokens, lengths=lengths), counters().waits
        ours.fit(steps=9)
        return counters().waits - before

    assert waits(LENGTHS) <= waits(None)


@pytest.mark.parametrize("form", ["column", slow("function"), slow("stream")])
def test_hugging_face_data_with_its_collator(form):
    import datasets
    import tokenizers
    import transformers

    rows = {"input_ids": [each["tokens"].tolist() for each in EXAMPLES], "label": [at % 2 for at in range(43)]}
    data = datasets.Dataset.from_dict(rows | {"length": LENGTHS})
    lengths = data["length"] if form == "column" else lambda example: len(example["input_ids"])
    data = data.remove_columns("length")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(at): at for at in range(12)}, "1"))
    collator = transformers.DataCollatorWithPadding(
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0")
    )
    config = transformers.DistilBertConfig(
        vocab_size=12,
        dim=8,
        n_layers=1,
        n_heads=2,
        hidden_dim=8,
        dropout=0.0,
        attention_dropout=0.0,
        seq_classif_dropout=0.0,
    )
    ours, expected = (transformers.DistilBertForSequenceClassification(config) for _ in range(2))
    expected.load_state_dict(ours.state_dict())
    batches = DataLoader(data.to_iterable_dataset() if form == "stream" else data, 16, collate_fn=collator)

    helpers.trainer(ours, lambda model, **batch: model(**batch).loss, data=batches, towers=4, lengths=lengths).fit(
        epochs=1
    )

    optimizer = sgd(expected)
    for batch in batches:
        optimizer.zero_grad()
        expected(**batch).loss.backward()
        optimizer.step()
    assert_close(ours, expected)
