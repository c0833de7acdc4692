"""Fine-tune all weights of a language model with its weights and AdamW's state on a disk, and export it.

python examples/offload.py
python examples/offload.py --devices 2 --steps 20    # goes on from the last checkpoint
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import turret


def tower(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens, use_cache=False).loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=64, help="tokens in one example")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--towers", type=int, default=2, help="slices per batch; raise it for more than 2 devices")
    parser.add_argument("--devices", type=int, help="default: every GPU, else one CPU worker")
    parser.add_argument("--scratch", default="runs/scratch", help="a folder on a fast disk; it stays empty")
    parser.add_argument("--run-dir", default="runs/offload", help="keep checkpoints here, and resume from them")
    parser.add_argument("--output", type=Path, default=Path("runs/offloaded"), help="for the trained model")
    args = parser.parse_args()
    if not 2 <= args.length <= 256:
        parser.error("--length must be from 2 to 256, since the text is short")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(topics["execmodel"], verbose=False).input_ids)  # from Python's language reference
    examples = tokens.unfold(0, args.length, args.length)
    train, held_out = examples[:-2], examples[-2:]

    with turret.on_disk(args.scratch):
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    with turret.Trainer(
        model,
        tower,
        torch.optim.AdamW(model.parameters(), args.lr),
        train,
        batch_size=args.batch_size,
        grad_transforms=[turret.clip_norm(1.0)],
        strategy=turret.FullySharded(offload=args.scratch),
        callbacks=[turret.callbacks.Checkpoint(keep=1)],
        towers=args.towers,
        devices=args.devices or "auto",
        run_dir=args.run_dir,
    ) as trainer:
        trainer.fit(steps=args.steps)
        print(f"held-out perplexity: {math.exp(trainer.evaluate(held_out)['loss']):.2f}")

    step = turret.export(args.run_dir, args.output, dtype=torch.bfloat16)
    tokenizer.save_pretrained(args.output)
    print(f"exported step {step} to {args.output}")


if __name__ == "__main__":
    main()
