"""The models and data whose examples have uneven lengths."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from benchmarks.workloads import SEED, Block, Workload, cross_entropy

Example = tuple[Tensor, Tensor]  # tokens, none of which is 0, and a label
LEARNING_RATE = 1e-4
LONGEST = 512
PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"


class Encoder(nn.Module):
    """Classifies padded rows of tokens."""

    def __init__(self, *, layers: int, width: int, heads: int, vocabulary: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.position = nn.Parameter(0.02 * torch.randn(LONGEST, width))
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, tokens: Tensor) -> Tensor:
        x, mask = self.embed(tokens) + self.position[: tokens.shape[1]], (tokens != 0)[:, None, None]
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x[:, 0])


def log_normal_text(vocabulary: int, examples: int = 4096) -> tuple[list[Tensor], Tensor]:
    """Lengths have a median of 60 and a sigma of 0.8, from 8 to 512. An example's tokens tell its label."""
    generator = torch.Generator().manual_seed(SEED)
    lengths = (60 * (0.8 * torch.randn(examples, generator=generator)).exp()).round().clamp(8, LONGEST).int()
    labels = torch.randint(10, (examples,), generator=generator)
    draw = partial(torch.randint, 1, vocabulary - 10, generator=generator)
    return [draw((length,)) + label for length, label in zip(lengths.tolist(), labels, strict=True)], labels


def pretrained() -> nn.Module:
    """Without dropout, so that the contenders' weights can be compared."""
    from transformers import AutoModelForSequenceClassification, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    return AutoModelForSequenceClassification.from_pretrained(
        PRETRAINED, num_labels=len(topics), hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    ).train()


def python_reference(examples: int = 3200) -> tuple[list[Tensor], Tensor]:
    """Paragraphs of Python's language reference, each labelled with its chapter."""
    from transformers import AutoTokenizer

    chapter_of = {part: at for at, text in enumerate(topics.values()) for part in text.split("\n\n") if part.strip()}
    rows = AutoTokenizer.from_pretrained(PRETRAINED)(list(chapter_of), truncation=True, max_length=LONGEST).input_ids
    chosen = torch.randint(len(rows), (examples,), generator=torch.Generator().manual_seed(SEED))
    return [torch.tensor(rows[at]) for at in chosen], torch.tensor(list(chapter_of.values()))[chosen]


def collate(examples: list[Example]) -> dict[str, Tensor]:
    tokens, labels = zip(*examples, strict=True)
    padded = pad_sequence(list(tokens), batch_first=True)
    return {"input_ids": padded, "attention_mask": (padded != 0).long(), "labels": torch.stack(labels)}


def encoder_tower(model: nn.Module, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(model, input_ids, labels)


def transformers_tower(model: nn.Module, **batch: Tensor) -> Tensor:
    return model(**batch).loss


@dataclass(frozen=True)
class Uneven(Workload):
    tower: Callable[..., Tensor] = encoder_tower

    def examples(self) -> list[Example]:
        return list(zip(*self.data(), strict=True))


UNEVEN = {
    "ragged": Uneven(
        partial(Encoder, layers=4, width=192, heads=4, vocabulary=256), partial(log_normal_text, 256), 32, warm_up=3
    ),
    "text": Uneven(pretrained, python_reference, 32, warm_up=2, tower=transformers_tower),
}
