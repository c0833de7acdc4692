"""Teach a chat model by DPO to prefer short, right answers, and export its LoRA adapter.

python examples/dpo.py --devices 2

The frozen reference is the same model with its adapter switched off, so it takes no memory.
"""

import argparse
import random
from functools import partial
from itertools import combinations

import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import turret

Chat = list[dict[str, str]]
Pair = list[dict[str, Tensor]]  # the chosen reply, and the rejected one

BETA = 0.1  # the larger, the closer the model stays to the reference


def preferences(count: int) -> list[dict[str, Chat]]:
    """No question comes twice, so none that is held out is also trained on."""
    chance, found = random.Random(0), []
    for a, b in chance.sample(list(combinations(range(99, 0, -1), 2)), count):
        rejected = chance.choice([f"{b}", f"Well, I would say that {a} is the larger one."])
        question = "Which is larger: {} or {}?".format(*chance.sample([a, b], 2))
        found.append(
            {
                "prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}],
                "chosen": [{"role": "assistant", "content": f"{a}"}],
                "rejected": [{"role": "assistant", "content": rejected}],
            }
        )
    return found


def encode(tokenizer: PreTrainedTokenizerBase, preference: dict[str, Chat]) -> Pair:
    tokenize = partial(tokenizer.apply_chat_template, return_dict=False)
    start = len(tokenize(preference["prompt"], add_generation_prompt=True))
    chats = [torch.tensor(tokenize(preference["prompt"] + preference[side])) for side in ("chosen", "rejected")]
    return [{"tokens": tokens, "is_reply": torch.arange(len(tokens)) >= start} for tokens in chats]


def collate(pairs: list[Pair]) -> dict[str, Tensor]:
    """All chosen replies, and then all rejected ones. Padding comes last, where no earlier token attends to it."""
    rows = [pair[side] for side in (0, 1) for pair in pairs]
    return {name: pad_sequence([row[name] for row in rows], batch_first=True) for name in rows[0]}


def log_probs(model: PeftModel, tokens: Tensor, is_reply: Tensor) -> Tensor:
    """The log-probability of each row's reply."""
    logits = model(input_ids=tokens[:, :-1], use_cache=False).logits
    losses = F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten(), reduction="none")
    return -(losses.view(len(tokens), -1) * is_reply[:, 1:]).sum(1)


def tower(model: PeftModel, tokens: Tensor, is_reply: Tensor) -> Tensor:
    with torch.no_grad(), model.disable_adapter():
        reference = log_probs(model, tokens, is_reply)
    chosen, rejected = (BETA * (log_probs(model, tokens, is_reply) - reference)).chunk(2)
    turret.log("accuracy", (chosen > rejected).float().mean())
    return -F.logsigmoid(chosen - rejected).mean()


def with_adapter(name: str) -> PeftModel:
    torch.manual_seed(0)  # for the adapter's first weights
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=16)).train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=8, help="pairs in a step")
    parser.add_argument("--held-out", type=int, default=32, help="pairs to validate on")
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--towers", type=int, default=2, help="slices per batch; raise it for more than 2 devices")
    parser.add_argument("--devices", type=int, help="default: every GPU, else one CPU worker")
    parser.add_argument("--run-dir", default="runs/dpo", help="for metrics and checkpoints, from which it resumes")
    parser.add_argument("--output", default="runs/dpo-adapter")
    args = parser.parse_args()

    tokenizer, model = AutoTokenizer.from_pretrained(args.model), with_adapter(args.model)
    pairs = [encode(tokenizer, each) for each in preferences(1000 + args.held_out)]
    loader = partial(DataLoader, batch_size=args.batch_size, collate_fn=collate)
    validation = turret.callbacks.Evaluate(loader(pairs[1000:]), every=10, final=True)
    with turret.Trainer(
        model,
        tower,
        torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], args.lr, weight_decay=0.0),
        loader(pairs[:1000], shuffle=True),
        grad_transforms=[turret.clip_norm(1.0)],
        callbacks=[validation, turret.callbacks.Checkpoint(every=10, frozen=False)],
        towers=args.towers,
        devices=args.devices or "auto",
        run_dir=args.run_dir,
    ) as trainer:
        history = trainer.fit(steps=args.steps)

    for step, loss, right in zip(history.steps("val/loss"), history["val/loss"], history["val/accuracy"], strict=True):
        print(f"step {step}: loss {loss:.3f} on held-out pairs, {right:.0%} of them ranked right")
    print(f"saved the adapter of step {turret.export(args.run_dir, args.output)} to {args.output}")


if __name__ == "__main__":
    main()
