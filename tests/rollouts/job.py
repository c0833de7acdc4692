"""A small policy that samples sequences, and its training in plain PyTorch.

As a script: python -m tests.rollouts.job FOLDER DEVICES STRATEGY [CALL], which dies at that call of its functions.
"""

import itertools
import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import turret
from tests import oracle
from tests.helpers import sgd, trainer
from turret import seeding
from turret.data.order import permutation

WORDS, SIZE, BATCH, PASSES, TOWERS = 7, 4, 5, 2, 4
PROMPTS = torch.arange(10) % WORDS  # the last round of an epoch leaves two towers without a prompt


def policy():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(WORDS, 8), nn.Dropout(0.2), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, WORDS))


def generate(model, prompts):
    """Two or three sequences for each prompt, each of which ends at a 0."""
    assert not model.training and not torch.is_grad_enabled()
    examples = []
    for prompt in prompts:
        for _ in range(2 + int(prompt) % 2):
            tokens = prompt.view(1)
            while len(tokens) == 1 or (tokens[-1] and len(tokens) < 5):
                tokens = torch.cat([tokens, torch.multinomial(model(tokens[-1]).softmax(0), 1)])
            examples.append({"tokens": tokens})
    turret.log("sampled", len(examples), reduce="sum")
    return examples


class Score:
    """It has a running baseline, draws random numbers, and drops an example."""

    def __init__(self):
        self.baseline, self.seen = 0.0, []

    def __call__(self, examples):
        rewards = [(each["tokens"] == 3).float().mean().item() + torch.rand(()).item() / 10 for each in examples]
        self.baseline = (self.baseline + sum(rewards) / len(rewards)) / 2
        self.seen += [token for each in examples for token in each["tokens"].tolist()]
        turret.log("reward", sum(rewards) / len(rewards))
        return [each | {"advantage": r - self.baseline} for each, r in zip(examples, rewards, strict=True)][1:]


def collate(examples):
    advantages = torch.tensor([each.pop("advantage") for each in examples])  # later passes need it again
    return pad_sequence([each["tokens"] for each in examples], True, -100), advantages


def tower(model, tokens, advantages):
    logits, labels = model(tokens[:, :-1].clamp(min=0)), tokens[:, 1:]
    losses = nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none") * advantages[:, None]
    return turret.Loss(losses.sum() / turret.count_tokens(labels), turret.count_tokens(labels))


def run(generate=generate, score=None, tower=tower, prompts=PROMPTS, model=None, own=None, **options):
    """`own` has more arguments for the Rollouts."""
    own = {"size": SIZE, "score": score or Score(), "passes": PASSES, "collate_fn": collate, **(own or {})}
    options = {"towers": TOWERS, "batch_size": BATCH, "exact": True, **options}
    return trainer(model or policy(), tower, data=turret.Rollouts(generate, prompts, **own), **options)


def outcome(steps=None, epochs=None, score=None, **options):
    score = score or Score()
    with run(score=score, **options) as own:
        own.fit(steps, epochs)
    return {"weights": own.model.state_dict(), "history": dict(own.history), "seen": score.seen, "epoch": own.epoch}


def in_plain_pytorch(epochs):
    """Return the model, and each round's first step and reward. Only seeds and orders come from Turret."""
    model, score, step, rewards = policy(), Score(), 0, {}
    optimizer, device = sgd(model), "cuda" if torch.cuda.device_count() else "cpu"
    for number, (prompts,) in enumerate(itertools.islice(oracle.batches((PROMPTS,), SIZE), 3 * epochs), 1):
        examples = []
        for at, own in enumerate(prompts.tensor_split(TOWERS)):
            oracle.seed_all(seeding.base(0, "generate") + number * TOWERS + at)
            with torch.no_grad():
                examples += generate(model.to(device).eval(), own.to(device))
        oracle.seed_all(seeding.base(0, "score") + number)
        before, examples = score.baseline, score([{"tokens": each["tokens"].cpu()} for each in examples])
        rewards[step + 1] = 2 * score.baseline - before
        for again in range(PASSES):
            for rows in permutation(0, again, len(examples), f"round {number}").split(BATCH):
                step, total = step + 1, 0
                for at, own in enumerate(rows.tensor_split(TOWERS)[: len(rows)]):
                    oracle.seed_all(seeding.tower_key(0, step, "", 0, TOWERS) + at)
                    loss = tower(model.train(), *(x.to(device) for x in collate([dict(examples[i]) for i in own])))
                    (loss.value * loss.weight).backward()
                    total += loss.weight
                for parameter in model.parameters():
                    parameter.grad /= total
                optimizer.step()
                optimizer.zero_grad()
    return model, rewards


def noting(function, path, death=None):
    """Have each call add its step to a file. The whole job is killed when the file reaches `death` lines."""

    def noted(*arguments):
        with path.open("a") as file:
            print(function.__name__, turret.context().step, file=file)
        if death and len(path.read_text().splitlines()) >= death:
            os.killpg(int(os.environ["JOB"]), signal.SIGKILL)
        return function(*arguments)

    return noted


if __name__ == "__main__":
    folder, devices, strategy, *death = Path(sys.argv[1]), *sys.argv[2:]
    os.environ["JOB"], death = str(os.getpgrp()), int(death[0]) if death else None
    result = outcome(
        epochs=4,
        generate=noting(generate, folder / "calls", death),
        tower=noting(tower, folder / "calls", death),
        devices="auto" if devices == "auto" else int(devices),
        strategy=strategy,
        run_dir=folder / "run",
        callbacks=[turret.callbacks.Checkpoint(every=2)],
    )
    if os.environ.get("RANK", "0") == "0":
        torch.save(result, folder / "outcome.pt")
