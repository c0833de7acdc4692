"""Train a small convolutional network to classify images.

python examples/classify.py --devices 2
python examples/classify.py --devices 2 --data /usr/share/datasets/fashion-mnist
"""

import argparse
import time

import images
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import turret


def network(height: int, width: int, classes: int) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(
        *block(1, 16),
        *block(16, 32),
        nn.Flatten(),
        nn.Linear(32 * (height // 4) * (width // 4), 128),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(128, classes),
    ).to(memory_format=torch.channels_last)  # in which convolution and pooling are faster


def tower(model: nn.Module, image: Tensor, label: Tensor) -> Tensor:
    logits = model(image)
    turret.log("accuracy", (logits.argmax(1) == label).float().mean())
    return F.cross_entropy(logits, label)


def devices_of(text: str) -> int | str | list[str]:
    return int(text) if text.isdigit() else text.split(",") if "," in text else text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="a folder of IDX files, such as Fashion-MNIST (default: 8x8 digits)")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--towers", type=int, default=2, help="slices per batch; at least one per device")
    parser.add_argument("--devices", default="auto", help="a count, or a list such as cuda:0,cuda:1 (every GPU)")
    parser.add_argument("--strategy", default="auto", help="such as fully_sharded")
    parser.add_argument("--precision", choices=["bf16", "fp16"])
    parser.add_argument("--cuda-graphs", action="store_true")
    parser.add_argument("--run-dir", help="keep metrics and checkpoints here, and resume from them")
    args = parser.parse_args()

    train, test = images.load(args.data)
    torch.manual_seed(0)
    model = network(*train[0].shape[2:], classes=int(max(train[1].max(), test[1].max())) + 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.01, total_iters=args.steps)
    marks: list[tuple[int, float]] = []  # taken while training, so that the workers' start is not timed
    stopwatch = turret.every(25, lambda t: marks.append((t.examples, time.perf_counter())), readonly=True)

    with turret.Trainer(
        model,
        tower,
        optimizer,
        train,
        batch_size=128,
        scheduler=scheduler,
        towers=args.towers,
        devices=devices_of(args.devices),
        strategy=args.strategy,
        precision=args.precision,
        cuda_graphs=args.cuda_graphs,
        callbacks=[stopwatch],
        run_dir=args.run_dir,
    ) as trainer:
        trainer.fit(steps=args.steps)
        print(f"test accuracy: {trainer.evaluate(test)['accuracy']:.2%}")
    if len(marks) > 1:
        (first, start), (last, end) = marks[0], marks[-1]
        print(f"examples per second: {(last - first) / (end - start):,.0f}")


if __name__ == "__main__":
    main()
