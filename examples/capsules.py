"""Train matrix capsules with EM routing, or their convolutional baseline. See docs/reference/capsules.md.

python examples/capsules.py --devices 2
python examples/capsules.py --model small --data /usr/share/datasets/fashion-mnist --towers 4
"""

import argparse
import math
from dataclasses import replace
from functools import partial

import images
import torch
import torch.nn.functional as F
from capsule_layers import CONSTANTS, SIZES, CapsuleNet, conv_net
from torch import Tensor, nn

import turret


def margin(step: int) -> float:
    """Grows from 0.214 to 0.99: a wide margin too early leaves capsules dead."""
    return 0.2 + 0.79 / (1 + math.exp(-min(10, step / 50_000 - 4)))


def spread_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Asks each true class's activation to lead each false one's by the margin."""
    activation = logits.sigmoid()
    lead = activation.gather(1, labels)[:, :, None] - activation[:, None, :]  # (N, k, classes)
    false = torch.ones_like(activation).scatter(1, labels, 0)[:, None, :]
    return (false * (margin(turret.context().step) - lead).relu().square()).mean()


def softmax_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return -logits.log_softmax(1).gather(1, labels).mean()


LOSSES = {"spread": spread_loss, "softmax": softmax_loss}


def missed(logits: Tensor, labels: Tensor) -> Tensor:
    """How many of each example's k true labels are not among its top k scores."""
    top = logits.topk(labels.shape[1]).indices
    return (labels[:, :, None] != top[:, None, :]).all(2).sum(1)


def tower(model: nn.Module, image: Tensor, labels: Tensor, *, loss: str) -> Tensor:
    logits = model(image)
    misses = missed(logits, labels)
    turret.log("correct", (misses == 0).sum(), reduce="sum")
    turret.log("almost", (misses <= 1).sum(), reduce="sum")
    decay = sum(p.square().sum() for name, p in model.named_parameters() if name.endswith("weight"))
    return LOSSES[loss](logits, labels) + 1e-7 * decay


class Overlaid(torch.utils.data.Dataset):
    """Lays each image over a random one of another class, both shifted, and gives both labels.

    Turret seeds every example by its epoch and position, so pairs are fresh each epoch, yet repeatable.
    """

    def __init__(self, pictures: Tensor, labels: Tensor) -> None:
        self.pictures, self.labels = pictures, labels.flatten()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, first: int) -> tuple[Tensor, Tensor]:
        others = (self.labels != self.labels[first]).nonzero()
        pair = [first, int(others[torch.randint(len(others), ())])]
        reach = self.pictures.shape[-1] // 7  # 4 pixels of 28
        shifts = torch.randint(-reach, reach + 1, (2, 2)).tolist()
        a, b = (F.pad(p, (x, -x, y, -y)) for p, (x, y) in zip(self.pictures[pair], shifts, strict=True))
        return (a + b).clamp(max=1), self.labels[pair]


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", help="a folder of IDX files, such as Fashion-MNIST (default: 8x8 digits)")
    add("--overlay", action="store_true", help="recognise two images laid over each other")
    add("--model", choices=[*SIZES, "conv"], default="tiny")
    add("--constants", choices=CONSTANTS, default="quick", help="of routing; the next four override them")
    add("--iterations", type=int)
    add("--sharpness", type=float, help="1 is plain EM; less softens the E-step")
    add("--variance-floor", type=float)
    add("--detach", action="store_true", help="differentiate only the last routing iteration")
    add("--dropout", type=float, default=0.0, help="in the conv model")
    add("--loss", choices=LOSSES, default="spread")
    add("--optimizer", choices=["adam", "sgd"], default="adam")
    add("--lr", type=float, default=0.01)
    add("--decay-rate", type=float, default=0.96, help="the rate is multiplied by this every --decay-steps")
    add("--decay-steps", type=int, default=20_000)
    add("--staircase", action="store_true", help="decay in jumps")
    add("--lr-floor", type=float, default=0.0)
    add("--steps", type=int, default=300)
    add("--batch-size", type=int, default=16)
    add("--towers", type=int, default=2, help="slices per batch; at least one per device")
    add("--seed", type=int, default=0)
    add("--devices", type=int, help="default: every GPU, else one CPU worker")
    add("--run-dir", help="keep metrics and checkpoints here, and resume from them")
    add("--histograms", type=int, metavar="STEPS", help="how often to write them for TensorBoard")
    args = parser.parse_args(argv)
    if args.iterations is not None and args.iterations < 1:
        parser.error("--iterations must be at least 1")
    if args.histograms and not args.run_dir:
        parser.error("--histograms needs a --run-dir to write to")
    return args


def build(args: argparse.Namespace, classes: int) -> tuple[nn.Module, int]:
    """The model, and the side of the images that it takes."""
    if args.model == "conv":
        return conv_net(28, classes, args.dropout), 28
    size = SIZES[args.model]
    given = {name: getattr(args, name) for name in ["iterations", "sharpness", "variance_floor", "detach"]}
    constants = replace(CONSTANTS[args.constants], **{k: v for k, v in given.items() if v is not None})
    return CapsuleNet(size, constants, classes), size.pixels


def main(argv: list[str] | None = None) -> turret.History:
    args = parse(argv)
    splits = images.load(args.data)
    torch.manual_seed(args.seed)
    model, pixels = build(args, classes=max(int(labels.max()) for _, labels in splits) + 1)
    print(f"{args.model}: {sum(p.numel() for p in model.parameters()):,} parameters")
    train, test = [(F.interpolate(x, (pixels, pixels), mode="bilinear"), y[:, None]) for x, y in splits]
    examples = len(test[1])
    if args.overlay:
        train, test = Overlaid(*train), Overlaid(*test)

    optimizer = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[args.optimizer](model.parameters(), args.lr)
    scheduler = turret.exponential_decay(
        optimizer, args.decay_rate, args.decay_steps, staircase=args.staircase, floor=args.lr_floor
    )
    callbacks = [turret.callbacks.Histograms(args.histograms)] if args.histograms else []
    with turret.Trainer(
        model,
        partial(tower, loss=args.loss),
        optimizer,
        train,
        batch_size=args.batch_size,
        scheduler=scheduler,
        grad_transforms=[turret.clip_value(200)],
        towers=args.towers,
        devices="auto" if args.devices is None else args.devices,
        exact=True,  # routing amplifies rounding, until runs that differ in one bit differ in accuracy
        callbacks=callbacks,
        run_dir=args.run_dir,
        seed=args.seed,
    ) as trainer:
        history = trainer.fit(steps=args.steps)
        counts = trainer.evaluate(test)
    for name in ["correct", "almost"] if args.overlay else ["correct"]:
        print(f"test {name}: {counts[name]:.0f} of {examples} ({counts[name] / examples:.2%})")
    return history


if __name__ == "__main__":
    main()
