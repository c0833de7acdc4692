"""Fine-tune a Hugging Face language model on a text file, and save it with `save_pretrained`.

python examples/finetune.py --devices 2
python examples/finetune.py --text novel.txt --steps 500 --length 256
python examples/finetune.py --devices 4 --strategy fully_sharded
"""

import argparse
import math
import re
import sys
import unicodedata
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import turret


def read_text(path: Path, encoding: str = "utf-8") -> str:
    repair = "Save it as UTF-8 text, or name its --encoding (cp1252, utf-16, ...)"
    try:
        text = path.read_text(encoding)
    except UnicodeError as error:
        raise ValueError(f"it is not {encoding} ({error}). {repair}") from None
    if "\0" in text:
        raise ValueError(f"it has NUL bytes, like binary data or UTF-16. {repair}")
    return text


def paragraphs(text: str) -> list[str]:
    """The passages between blank lines, the same whatever the line endings and invisible spacing."""
    text = unicodedata.normalize("NFC", text).replace("\xa0", " ").replace("\ufeff", "")
    lines = [line.rstrip() for line in text.splitlines()]
    return [part for part in re.split(r"\n{2,}", "\n".join(lines).strip("\n")) if part]


def cut(passages: list[list[int]], length: int) -> list[Tensor]:
    """Pieces of at most `length` tokens. They overlap by one, since a piece's first is never predicted."""
    return [
        torch.tensor(tokens[start : start + length])
        for tokens in passages
        for start in range(0, len(tokens) - 1, length - 1)
    ]


def collate(pieces: list[Tensor]) -> dict[str, Tensor]:
    pad = partial(pad_sequence, batch_first=True)
    return {
        "input_ids": pad(pieces),
        "attention_mask": pad([torch.ones_like(piece) for piece in pieces]),
        "labels": pad(pieces, padding_value=-100),
    }


def tower(model: nn.Module, **batch: Tensor) -> turret.Loss:
    # The model's loss is a mean over tokens, and towers hold different numbers of them.
    return turret.Loss(model(**batch).loss, weight=turret.count_tokens(batch["labels"], shift=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, help="default: a chapter of Python's language reference")
    parser.add_argument("--encoding", default="utf-8", help="of the text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=48, help="the most tokens in one example")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--no-dropout", action="store_true")
    parser.add_argument("--towers", type=int, help="slices per batch; default: one per device, and at least 2")
    parser.add_argument("--devices", type=int, help="default: every GPU, else one CPU worker")
    parser.add_argument("--strategy", default="auto", help="sharded_optimizer or fully_sharded save memory")
    parser.add_argument("--run-dir", help="keep metrics and checkpoints here, and resume from them")
    parser.add_argument("--output", type=Path, default=Path("runs/finetuned"), help="for the trained model")
    args = parser.parse_args()
    if args.length < 2:
        parser.error("--length must be at least 2: one token to read and one to predict")

    try:
        passages = paragraphs(read_text(args.text, args.encoding) if args.text else topics["execmodel"])
    except (OSError, LookupError, ValueError) as error:
        sys.exit(f"error: cannot read {args.text}: {error}")
    if not passages:
        sys.exit(f"error: {args.text} holds no text")

    # This import takes seconds, so it waits until the arguments and the file are known to be good.
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    pieces = cut(tokenizer([f"{passage}\n" for passage in passages], verbose=False).input_ids, args.length)
    if len(pieces) < 2:
        sys.exit(f"error: {args.text} is too short to hold some out: give two paragraphs or a long one")
    held_out = math.ceil(len(pieces) / 10)
    train, test = pieces[:-held_out], pieces[-held_out:]
    print(f"{len(passages)} paragraphs: {len(train)} examples to train on, {len(test)} held out")

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if args.no_dropout:
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0

    loader = partial(DataLoader, batch_size=args.batch_size, collate_fn=collate)
    with turret.Trainer(
        model,
        tower,
        torch.optim.AdamW(model.parameters(), args.lr),
        loader(train, shuffle=True),
        lengths=len,  # each tower gets pieces of about the same length, so little goes to padding
        grad_transforms=[turret.clip_norm(1.0)],
        towers=args.towers or max(args.devices or torch.cuda.device_count(), 2),
        strategy=args.strategy,
        devices=args.devices or "auto",
        run_dir=args.run_dir,
    ) as trainer:
        print(f"held-out perplexity before: {math.exp(trainer.evaluate(loader(test), lengths=len)['loss']):.2f}")
        trainer.fit(steps=args.steps)
        print(f"held-out perplexity after:  {math.exp(trainer.evaluate(loader(test), lengths=len)['loss']):.2f}")

    model.save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)
    print(f"saved to {args.output}")


if __name__ == "__main__":
    main()
