"""A character-level LSTM that carries its state from batch to batch (truncated backpropagation through time).

python examples/recurrent.py --devices 2
"""

import argparse
import math
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import turret

State = tuple[Tensor, Tensor]


class LanguageModel(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, 32)
        self.lstm = nn.LSTM(32, width, batch_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, text: Tensor, state: State | None) -> tuple[Tensor, State]:
        outputs, state = self.lstm(self.embed(text), state)
        return self.head(outputs), state


def windows(text: bytes, rows: int, length: int) -> list[tuple[Tensor, Tensor]]:
    """Batches in which each row goes on from the same row of the batch before. A list of batches keeps its order."""
    streams = torch.tensor(list(text[: len(text) // rows * rows])).view(rows, -1)
    return list(zip(streams[:, :-1].split(length, 1), streams[:, 1:].split(length, 1), strict=True))


def next_byte(model: LanguageModel, text: Tensor, following: Tensor) -> Tensor:
    """A tower always gets the same rows, so it keeps their state. Turret detaches it, saves it and moves it."""
    here = turret.context()
    if here.state.get("epoch") != here.epoch:  # the rows start over
        here.state.update(epoch=here.epoch, lstm=None)
    logits, here.state["lstm"] = model(text, here.state["lstm"])
    return F.cross_entropy(logits.flatten(0, 1), following.flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--towers", type=int, default=2, help="slices per batch; at least one per device")
    parser.add_argument("--devices", type=int, help="default: every GPU, else one CPU worker")
    parser.add_argument("--run-dir", help="keep metrics and checkpoints here, and resume from them")
    args = parser.parse_args()

    text = "\n".join(topics.values()).encode()  # Python's language reference, as `help()` shows it
    cut = len(text) * 19 // 20
    torch.manual_seed(0)
    model = LanguageModel()
    with turret.Trainer(
        model,
        next_byte,
        torch.optim.Adam(model.parameters(), lr=0.01),
        windows(text[:cut], rows=32, length=32),
        grad_transforms=[turret.clip_norm(1.0)],
        towers=args.towers,
        devices=args.devices or "auto",
        run_dir=args.run_dir,
    ) as trainer:
        trainer.fit(args.steps)
        loss = trainer.evaluate(windows(text[cut:], rows=32, length=32))["loss"]
    print(f"held-out text: {loss / math.log(2):.2f} bits a byte")


if __name__ == "__main__":
    main()
