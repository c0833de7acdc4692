"""Translate dates in words to ISO form: sparse embeddings, batches by token budget, EMA, greedy decoding.

python examples/dates.py --devices 2
"""

import argparse
import random
import re
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Sampler

import turret
from turret.callbacks import EMA, Evaluate

HELD_OUT = 500
PAD = 0
ALPHABET = "^$0123456789-T:"  # of the output: "^" (PAD) starts it and "$" ends it
LONGEST = len("1984-03-21T14:30$")

UNITS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TEENS = ["ten", "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"]
TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
NUMBERS = ["hundred", *(f"oh-{unit}" for unit in UNITS), *TEENS, "nineteen"]  # as in a spoken year
NUMBERS += [word for ten in TENS for word in (ten, *(f"{ten}-{unit}" for unit in UNITS))]

Example = tuple[Tensor, Tensor]


def describe(moment: datetime, rng: random.Random) -> tuple[str, str]:
    """One of many ways to write `moment`, to the month, day or minute, and its ISO form."""
    spoken = f"{NUMBERS[moment.year // 100]} {NUMBERS[moment.year % 100]}"
    year = rng.choice([moment.year, spoken])
    month = moment.strftime(rng.choice(["%B", "%b"]))
    if rng.random() < 0.1:
        return f"{month} {year}", f"{moment:%Y-%m}"
    day = rng.choice([moment.day, NUMBERS[moment.day].removeprefix("oh-")])
    date = rng.choice([f"{month} {day}, {year}", f"{day} {month} {year}", f"in {year}, on {month} {day}"])
    date = moment.strftime(rng.choice(["", "%A, ", "%a "])) + date
    if rng.random() < 0.6:
        return date, f"{moment:%Y-%m-%d}"
    time = moment.strftime(rng.choice(["%H:%M", "%I:%M %p"]))
    return rng.choice([f"{date} at {time}", f"{time}, {date}"]), f"{moment:%Y-%m-%dT%H:%M}"


def make_pairs(count: int) -> list[tuple[str, str]]:
    """Each pair is from a different day between 1800 and 2099, and no text comes twice."""
    rng = random.Random(0)
    days = rng.sample(range(300 * 365), count)
    moments = [datetime(1800, 1, 1) + timedelta(day, minutes=rng.randrange(24 * 60)) for day in days]
    return list(dict(describe(moment, rng) for moment in moments).items())


def words(text: str) -> list[str]:
    return re.findall(r"[a-z]+|\S", text.lower())


def encode(pairs: list[tuple[str, str]]) -> tuple[list[Example], int]:
    """The pairs as token numbers, and the size of the source vocabulary."""
    vocabulary = {"": PAD}
    sources = [[vocabulary.setdefault(word, len(vocabulary)) for word in words(text)] for text, _ in pairs]
    targets = [[ALPHABET.index(character) for character in f"^{iso}$"] for _, iso in pairs]
    return list(zip(map(torch.tensor, sources), map(torch.tensor, targets), strict=True)), len(vocabulary)


def collate(examples: list[Example]) -> dict[str, Tensor]:
    sources, targets = zip(*examples, strict=True)
    return {
        "source": pad_sequence(sources, batch_first=True, padding_value=PAD),
        "prefix": pad_sequence([target[:-1] for target in targets], batch_first=True, padding_value=PAD),
        "target": pad_sequence([target[1:] for target in targets], batch_first=True, padding_value=-100),
    }


class TokenBudget(Sampler[list[int]]):
    """Shuffled batches of at most `budget` tokens: many short examples or few long ones."""

    def __init__(self, examples: list[Example], budget: int) -> None:
        lengths = [len(source) + len(target) for source, target in examples]
        self.batches: list[list[int]] = [[]]
        for index in sorted(range(len(lengths)), key=lengths.__getitem__):
            if (len(self.batches[-1]) + 1) * lengths[index] > budget:
                self.batches.append([])
            self.batches[-1].append(index)

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[int]]:
        return (self.batches[index] for index in torch.randperm(len(self)))


class Translator(nn.Module):
    """A convolutional encoder of words and a Transformer decoder of characters."""

    def __init__(self, vocabulary: int, width: int = 64) -> None:
        super().__init__()
        self.source = nn.Embedding(vocabulary, width, sparse=True)
        self.prefix = nn.Embedding(len(ALPHABET), width, sparse=True)
        self.position = nn.Parameter(torch.randn(LONGEST, width))
        self.context = nn.Conv1d(width, width, 7, padding=3)
        layer = nn.TransformerDecoderLayer(width, 4, 2 * width, 0.0, batch_first=True, norm_first=True)
        self.decoder = nn.TransformerDecoder(layer, 2, nn.LayerNorm(width))
        self.output = nn.Linear(width, len(ALPHABET))

    def forward(self, source: Tensor, prefix: Tensor) -> Tensor:
        padding = source == PAD
        memory = self.source(source).masked_fill(padding[..., None], 0)  # so padding changes nothing
        memory = memory + self.context(memory.mT).mT.relu()
        length = prefix.shape[1]
        causal = nn.Transformer.generate_square_subsequent_mask(length, prefix.device)
        state = self.prefix(prefix) + self.position[:length]
        return self.output(self.decoder(state, memory, causal, memory_key_padding_mask=padding))


def tower(model: Translator, source: Tensor, prefix: Tensor, target: Tensor) -> turret.Loss:
    logits = turret.expose("logits", model(source, prefix))
    loss = F.cross_entropy(logits.flatten(0, 1), target.flatten())
    return turret.Loss(loss, weight=turret.count_tokens(target))


def translate(predictor: Callable[..., dict[str, Tensor]], sources: list[Tensor]) -> list[str]:
    """Greedy decoding. The predictor stops the tower at "logits", so it needs no target."""
    source = pad_sequence(sources, batch_first=True, padding_value=PAD)
    prefix = torch.full((len(source), 1), PAD)
    for _ in range(LONGEST):
        logits = predictor(source, prefix)["logits"]
        prefix = torch.cat([prefix, logits[:, -1:].argmax(2).cpu()], 1)
    return ["".join(ALPHABET[token] for token in row[1:]).partition("$")[0] for row in prefix.tolist()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--towers", type=int, default=2, help="slices per batch; at least one per device")
    parser.add_argument("--devices", type=int, help="default: every GPU, else one CPU worker")
    parser.add_argument("--run-dir", help="keep metrics and checkpoints here, and resume from them")
    args = parser.parse_args()

    pairs = make_pairs(10_000)
    examples, vocabulary = encode(pairs)
    train, test = examples[HELD_OUT:], examples[:HELD_OUT]

    def loader(part: list[Example]) -> DataLoader:
        return DataLoader(part, batch_sampler=TokenBudget(part, budget=1000), collate_fn=collate)

    torch.manual_seed(0)
    model = Translator(vocabulary)
    # Adagrad takes sparse and dense gradients alike; Adam takes only dense ones, and SparseAdam only sparse.
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.03, initial_accumulator_value=1e-4)
    torch.sparse.check_sparse_tensor_invariants.enable()  # Adagrad warns until this is chosen either way
    ema = EMA(decay=0.97)

    with turret.Trainer(
        model,
        tower,
        optimizer,
        loader(train),
        grad_transforms=[turret.clip_norm(1.0)],
        callbacks=[ema, Evaluate(loader(test), every=100, ema=ema)],
        towers=args.towers,
        devices=args.devices or "auto",
        run_dir=args.run_dir,
    ) as trainer:
        trainer.fit(steps=args.steps)
        with ema.swapped():
            answers = translate(trainer.predictor(["source", "prefix"], ["logits"]), [source for source, _ in test])

    for (text, _), answer in zip(pairs[:8], answers, strict=False):
        print(f"{text:>64} -> {answer}")
    correct = sum(answer == iso for (_, iso), answer in zip(pairs[:HELD_OUT], answers, strict=True))
    print(f"exact match: {correct} of {HELD_OUT} held-out dates ({correct / HELD_OUT:.1%})")


if __name__ == "__main__":
    main()
