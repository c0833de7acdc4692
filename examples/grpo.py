"""Teach a chat model by GRPO to name the largest of three numbers, and export its LoRA adapter.

python examples/grpo.py --devices 2
python examples/grpo.py --devices 2 --steps 30    # goes on from the last checkpoint
"""

import argparse
import random
import re
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import turret

Example = dict[str, Any]


def problems(count: int) -> list[Example]:
    chance, found = random.Random(0), []
    for _ in range(count):
        numbers = chance.sample(range(1, 10), 3)
        question = "Which is largest: {}, {} or {}?".format(*numbers)
        chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
        found.append({"prompt": chat, "answer": str(max(numbers))})
    return found


def reward(reply: str, answer: str) -> float:
    """1 if the reply names the right number and no other."""
    return float(re.findall(r"\d+", reply) == [answer])


def collate(examples: list[Example]) -> dict[str, Tensor]:
    """Pad on the left, so that every completion ends in the last column."""

    def padded(rows: list[Tensor]) -> Tensor:
        return pad_sequence(rows, batch_first=True, padding_side="left")

    batch = {name: padded([each[name] for each in examples]) for name in examples[0]}
    return batch | {"attention": padded([torch.ones_like(each["tokens"]) for each in examples])}


def forward(model: PeftModel, tokens: Tensor, attention: Tensor, **options: Any) -> Any:
    """Run the model on all tokens but the last."""
    positions = (attention.cumsum(1) - 1).clamp(min=0)
    return model(input_ids=tokens[:, :-1], attention_mask=attention[:, :-1], position_ids=positions[:, :-1], **options)


def log_probs(model: PeftModel, tokens: Tensor, attention: Tensor, count: int) -> Tensor:
    """The log-probability of each of the last `count` tokens."""
    logits = forward(model, tokens, attention, logits_to_keep=count, use_cache=False).logits
    return logits.float().log_softmax(-1).gather(-1, tokens[:, -count:, None]).squeeze(-1)


@dataclass
class GRPO:
    tokenizer: PreTrainedTokenizerBase
    group: int = 8  # completions of each prompt
    longest: int = 8  # tokens of a completion
    passes: int = 1  # over each round
    beta: float = 0.0  # the weight of the divergence from the base model
    epsilon: float = 0.2  # how far a token's probability may move in one round

    def generate(self, model: PeftModel, prompt: list[Any], answer: list[str]) -> list[Example]:
        """On every worker: sample a group of completions for each of a tower's prompts."""
        options = {"add_generation_prompt": True, "padding": True, "return_dict": True, "return_tensors": "pt"}
        inputs = self.tokenizer.apply_chat_template(prompt, **options).to(turret.context().device)
        cache = forward(model, inputs["input_ids"], inputs["attention_mask"], logits_to_keep=1, use_cache=True).cache
        cache.batch_repeat_interleave(self.group)  # so that a prompt is read once for its whole group
        inputs = {name: rows.repeat_interleave(self.group, 0) for name, rows in inputs.items()}
        end = self.tokenizer.eos_token_id
        sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "eos_token_id": end}
        tokens = model.generate(**inputs, **sampling, cache=cache, max_new_tokens=self.longest)
        completions = tokens[:, inputs["input_ids"].shape[1] :]
        counted = (completions == end).cumsum(1) - (completions == end).long() == 0  # up to the first end, and that
        attention = torch.cat([inputs["attention_mask"], counted], 1)
        by_token = {"mask": counted.float()}
        if self.passes > 1:
            by_token["old"] = log_probs(model, tokens, attention, counted.shape[1])
        if self.beta:
            with model.disable_adapter():
                by_token["reference"] = log_probs(model, tokens, attention, counted.shape[1])
        replies = self.tokenizer.batch_decode(completions, skip_special_tokens=True)
        return [
            {"tokens": tokens[at, attention[at] == 1], "reply": reply, "answer": answer[at // self.group]}
            | {name: values[at, counted[at]] for name, values in by_token.items()}
            for at, reply in enumerate(replies)
        ]

    def score(self, examples: list[Example]) -> list[Example]:
        """In one place: say how much better each completion is than the others of its prompt."""
        rewards = torch.tensor([reward(each.pop("reply"), each.pop("answer")) for each in examples])
        turret.log("reward", rewards.mean())
        groups = rewards.view(-1, self.group)
        advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
        return [each | {"advantage": own} for each, own in zip(examples, advantages.view(-1, 1), strict=True)]

    def tower(
        self,
        model: PeftModel,
        tokens: Tensor,
        attention: Tensor,
        mask: Tensor,
        advantage: Tensor,
        old: Tensor | None = None,
        reference: Tensor | None = None,
    ) -> turret.Loss:
        now = log_probs(model, tokens, attention, mask.shape[1])
        ratio = ((now - (now.detach() if old is None else old)) * mask).exp()
        losses = -torch.min(ratio * advantage, ratio.clamp(1 - self.epsilon, 1 + self.epsilon) * advantage)
        if reference is not None:
            gap = (reference - now) * mask
            losses = losses + self.beta * ratio * (gap.exp() - gap - 1)
        return turret.Loss((losses * mask).sum() / mask.sum(), weight=mask.sum())  # a mean over the batch's tokens

    def rollouts(self, prompts: list[Example], size: int) -> turret.Rollouts:
        return turret.Rollouts(
            self.generate, prompts, size=size, score=self.score, passes=self.passes, collate_fn=collate
        )


def with_adapter(name: str) -> PeftModel:
    torch.manual_seed(0)  # for the adapter's first weights
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=16)).train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--size", type=int, default=4, help="prompts in a round, each with 8 completions")
    parser.add_argument("--passes", type=int, default=1, help="steps on each round")
    parser.add_argument("--beta", type=float, default=0.0, help="the weight of the divergence from the base model")
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--towers", type=int, default=2, help="slices per round; raise it for more than 2 devices")
    parser.add_argument("--devices", type=int, help="default: every GPU, else one CPU worker")
    parser.add_argument("--run-dir", default="runs/grpo", help="for metrics and checkpoints, from which it resumes")
    parser.add_argument("--output", default="runs/grpo-adapter")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model, grpo = with_adapter(args.model), GRPO(tokenizer, passes=args.passes, beta=args.beta)
    with turret.Trainer(
        model,
        grpo.tower,
        torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], args.lr, weight_decay=0.0),
        grpo.rollouts(problems(1000), args.size),  # without a `batch_size`, a step trains on a whole round
        grad_transforms=[turret.clip_norm(1.0)],
        callbacks=[turret.callbacks.Checkpoint(every=5, frozen=False)],
        towers=args.towers,
        devices=args.devices or "auto",
        run_dir=args.run_dir,
    ) as trainer:
        history = trainer.fit(steps=args.steps)

    for step, mean in zip(history.steps("reward"), history["reward"], strict=True):
        print(f"step {step:3}: reward {mean:.2f} {'#' * round(50 * mean)}")
    print(f"saved the adapter of step {turret.export(args.run_dir, args.output)} to {args.output}")


if __name__ == "__main__":
    main()
