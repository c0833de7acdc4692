"""Teach a chat model to take orders with LoRA, validate it by generating, and export the best adapter.

python examples/lora.py --devices 2
python examples/lora.py --devices 2 --steps 100    # goes on from the last checkpoint
"""

import argparse
import random
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import turret
from turret import callbacks

Chat = list[dict[str, str]]

MENU = ["tea", "coffee", "bagel", "cookie", "salad", "waffle", "soup", "lemonade"]
AMOUNTS = {"a": 1, "one": 1, "two": 2, "a couple of": 2, "three": 3, "four": 4, "five": 5, "half a dozen": 6}
LONGEST_REPLY = 20  # tokens


def conversation(chance: random.Random) -> Chat:
    """A customer orders, and may then add to the order or cancel a part. Each reply is the whole order so far."""
    order: Counter[str] = Counter()
    chat = [{"role": "system", "content": "Write down the order."}]

    def ask_for(item: str) -> str:
        words, number = chance.choice(list(AMOUNTS.items()))
        order[item] += number
        return f"{words} {item}{'s' if number > 1 else ''}"

    def turn(request: str) -> None:
        reply = " ".join(f"{item}={number}" for item, number in order.items())
        chat.extend([{"role": "user", "content": request}, {"role": "assistant", "content": reply}])

    wishes = " and ".join(ask_for(item) for item in chance.sample(MENU, chance.randint(1, 3)))
    turn(chance.choice(["I'd like {}.", "Could we have {}?", "Just {}, please."]).format(wishes))
    change = chance.choice(["none", "add", "cancel"])
    if change == "add":
        turn(f"And {ask_for(chance.choice(MENU))}.")
    elif change == "cancel" and len(order) > 1:
        del order[item := chance.choice(list(order))]
        turn(f"No {item} after all.")
    return chat


def conversations(count: int) -> list[Chat]:
    """No two open alike, so none that is held out is also trained on."""
    chance, by_opening = random.Random(0), dict[str, Chat]()
    while len(by_opening) < count:
        chat = conversation(chance)
        by_opening.setdefault(chat[1]["content"], chat)
    return list(by_opening.values())


def encode(tokenizer: PreTrainedTokenizerBase, chat: Chat) -> dict[str, Tensor]:
    """The labels are the assistant's turns, with the marks that end them. All others are -100, which has no loss."""
    tokenize = partial(tokenizer.apply_chat_template, return_dict=False)
    tokens = tokenize(chat)
    labels = [-100] * len(tokens)
    for number, message in enumerate(chat):
        if message["role"] == "assistant":
            before, through = tokenize(chat[:number], add_generation_prompt=True), tokenize(chat[: number + 1])
            if tokens[: len(before)] != before or tokens[: len(through)] != through:
                raise ValueError("This model's chat template rewrites earlier turns, so the mask would be misplaced.")
            labels[len(before) : len(through)] = through[len(before) :]
    return {"input_ids": torch.tensor(tokens), "labels": torch.tensor(labels)}


def collate(examples: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    pad = partial(pad_sequence, batch_first=True)
    return {
        "input_ids": pad([each["input_ids"] for each in examples]),
        "attention_mask": pad([torch.ones_like(each["input_ids"]) for each in examples]),
        "labels": pad([each["labels"] for each in examples], padding_value=-100),
    }


def tower(model: PeftModel, **batch: Tensor) -> turret.Loss:
    # The model's loss is a mean over the assistant's tokens, and towers hold different numbers of them.
    loss = model(**batch, use_cache=False).loss
    return turret.Loss(loss, weight=turret.count_tokens(batch["labels"], shift=True))


def replying(tokenizer: PreTrainedTokenizerBase) -> Callable[[PeftModel, list[Chat]], None]:
    """The tower for validation. The model writes each chat's last turn, and there is no loss."""

    def reply(model: PeftModel, chats: list[Chat]) -> None:
        prompts = tokenizer.apply_chat_template(
            [chat[:-1] for chat in chats],
            add_generation_prompt=True,
            padding=True,
            return_dict=True,
            return_tensors="pt",
        ).to(turret.context().device)
        tokens = model.generate(**prompts, max_new_tokens=LONGEST_REPLY, do_sample=False)
        replies = tokenizer.batch_decode(tokens[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)
        turret.expose("replies", (replies, [chat[-1]["content"] for chat in chats]))

    return reply


def score(replies: list[str], truths: list[str]) -> dict[str, float]:
    """The share of replies that are right to the letter, and the F1 of all their entries, such as `tea=2`."""
    pairs = [(Counter(reply.split()), Counter(truth.split())) for reply, truth in zip(replies, truths, strict=True)]
    right = sum((given & wanted).total() for given, wanted in pairs)
    return {
        "exact": sum(reply == truth for reply, truth in zip(replies, truths, strict=True)) / len(truths),
        "f1": 2 * right / sum(given.total() + wanted.total() for given, wanted in pairs),
    }


def with_adapter(name: str, rank: int, dropout: float) -> PeftModel:
    torch.manual_seed(0)  # for the adapter's first weights, and any that the pretrained model lacks
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", r=rank, lora_alpha=2 * rank, lora_dropout=dropout
    )
    return get_peft_model(base, config).train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--rank", type=int, default=8, help="of the adapter's matrices")
    parser.add_argument("--dropout", type=float, default=0.05, help="on the adapter's input")
    parser.add_argument("--examples", type=int, default=1000, help="conversations to train on")
    parser.add_argument("--held-out", type=int, default=48, help="conversations to validate on")
    parser.add_argument("--every", type=int, default=10, help="steps between validations, and between checkpoints")
    parser.add_argument("--towers", type=int, default=2, help="slices per batch; raise it for more than 2 devices")
    parser.add_argument("--devices", type=int, help="default: every GPU, else one CPU worker")
    parser.add_argument(
        "--run-dir", default="runs/lora", help="keep metrics and checkpoints here, and resume from them"
    )
    parser.add_argument("--output", type=Path, default=Path("runs/adapter"), help="for the best adapter")
    args = parser.parse_args()
    if min(args.steps, args.examples, args.held_out) < 1 or args.examples + args.held_out > 100_000:
        parser.error("--steps, --examples and --held-out must be positive, with at most 100,000 conversations in all")

    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")  # a reply follows its prompt at once
    if not tokenizer.chat_template:
        parser.error(f"{args.model} has no chat template: name an instruction-tuned model")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    chats = conversations(args.examples + args.held_out)
    train, held_out = [encode(tokenizer, chat) for chat in chats[: args.examples]], chats[args.examples :]

    model = with_adapter(args.model, args.rank, args.dropout)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], args.lr, weight_decay=0.0)
    validation = callbacks.Evaluate(
        DataLoader(held_out, batch_size=48, collate_fn=lambda chats: {"chats": chats}),
        every=args.every,
        tower=replying(tokenizer),
        metrics={"replies": score},
        final=True,
    )
    with turret.Trainer(
        model,
        tower,
        optimizer,
        DataLoader(train, batch_size=args.batch_size, shuffle=True, collate_fn=collate),
        lengths=[len(example["input_ids"]) for example in train],  # the same batches, cut so that less is padding
        grad_transforms=[turret.clip_norm(1.0)],
        callbacks=[validation, callbacks.Checkpoint(every=args.every, best="val/f1", frozen=False)],
        towers=args.towers,
        devices=args.devices or "auto",
        run_dir=args.run_dir,
    ) as trainer:
        history = trainer.fit(steps=args.steps)

    for step, exact, f1 in zip(history.steps("val/f1"), history["val/exact"], history["val/f1"], strict=True):
        print(f"step {step}: {exact:.1%} of replies are exact, F1 {f1:.3f}")
    best = turret.export(args.run_dir, args.output, best=True)
    print(f"saved the adapter of step {best} to {args.output}")


if __name__ == "__main__":
    main()
