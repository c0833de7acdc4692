"""Fill holes in images with a Wasserstein GAN: two objectives, five critic updates a step.

python examples/inpaint.py --devices 2
python examples/inpaint.py --data path/to/fashion-mnist --steps 2000
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from images import load
from PIL import Image
from torch import Tensor, nn

import turret

PENALTY = 10.0  # weight of the critic's gradient penalty
ADVERSARIAL = 0.05  # weight of the critic's opinion, beside the generator's pixel error


class Generator(nn.Module):
    """An encoder and decoder that sees only the pixels outside the hole, and changes only those inside."""

    def __init__(self, height: int, width: int, channels: int = 32) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(2, channels, 4, stride=2, padding=1),
            nn.ELU(),
            nn.Flatten(),
            nn.Linear(channels * (height // 2) * (width // 2), 256),
            nn.ReLU(),
            nn.Linear(256, 256),
            nn.ReLU(),
            nn.Linear(256, height * width),
            nn.Sigmoid(),
        )

    def forward(self, image: Tensor, hole: Tensor) -> Tensor:
        known = image * (1 - hole)
        return known + hole * self.layers(torch.cat([known, hole], 1)).view_as(image)


def make_critic(height: int, width: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(height * width, 128),
        nn.LeakyReLU(0.2),
        nn.Linear(128, 128),
        nn.LeakyReLU(0.2),
        nn.Linear(128, 1),
    )


def random_holes(image: Tensor) -> Tensor:
    """One rectangle of ones per image, half as high and half as wide as the image."""

    def span(size: int) -> Tensor:
        start = torch.randint(size - size // 2 + 1, (len(image), 1), device=image.device)
        position = torch.arange(size, device=image.device)
        return (start <= position) & (position < start + size // 2)

    rows, columns = span(image.shape[2]), span(image.shape[3])
    return (rows[:, None, :, None] & columns[:, None, None, :]).to(image.dtype)


def hole_error(filled: Tensor, image: Tensor, hole: Tensor) -> Tensor:
    """The mean absolute error of a pixel in a hole."""
    return ((filled - image).abs() * hole).sum() / hole.sum()


def generator_tower(model: nn.ModuleDict, image: Tensor) -> Tensor:
    hole = turret.expose("hole", random_holes(image))
    filled = turret.expose("filled", model["generator"](image, hole))
    error = hole_error(filled, image, hole)
    turret.log("error", error)
    return error - ADVERSARIAL * model["critic"](filled).mean()


def critic_tower(model: nn.ModuleDict, image: Tensor) -> Tensor:
    critic = model["critic"]
    with torch.no_grad():
        filled = model["generator"](image, random_holes(image))
    distance = critic(image).mean() - critic(filled).mean()

    between = image.lerp(filled, torch.rand(len(image), 1, 1, 1, device=image.device)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()

    turret.log("distance", distance)
    turret.log("penalty", penalty)
    return PENALTY * penalty - distance


def save_picture(path: Path, image: Tensor, hole: Tensor, filled: Tensor) -> None:
    """Three rows: the images with their holes in red, the filled images, and the true ones."""
    red = torch.tensor([0.8, 0.2, 0.2]).view(3, 1, 1)
    tiles = torch.stack([image.lerp(red, hole), filled.expand(-1, 3, -1, -1), image.expand(-1, 3, -1, -1)])
    tiles = F.interpolate(tiles.flatten(0, 1), scale_factor=max(1, 64 // image.shape[2]))
    tiles = F.pad(tiles, (2, 2, 2, 2), value=1).unflatten(0, (3, -1))
    sheet = tiles.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)  # height x width x colour
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((sheet * 255).round().byte().numpy()).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", help="a folder of IDX files, such as Fashion-MNIST (default: 8x8 digits)")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--towers", type=int, default=2, help="slices per batch; at least one per device")
    parser.add_argument("--devices", type=int, help="default: every GPU, else one CPU worker")
    parser.add_argument("--run-dir", help="keep metrics and checkpoints here, and resume from them")
    parser.add_argument("--picture", type=Path, default=Path("runs/inpaint.png"))
    args = parser.parse_args()

    (train, _), (test, _) = load(args.data)
    torch.manual_seed(0)
    size = train.shape[2:]
    model = nn.ModuleDict({"generator": Generator(*size), "critic": make_critic(*size)})
    adam = {name: torch.optim.Adam(part.parameters(), 1e-3, (0.5, 0.9)) for name, part in model.items()}

    with turret.Trainer(
        model,
        generator_tower,
        adam["generator"],
        train,
        batch_size=64,
        secondary=[turret.Objective(critic_tower, adam["critic"], name="critic", repeat=5)],
        towers=args.towers,
        devices=args.devices or "auto",
        run_dir=args.run_dir,
    ) as trainer:
        trainer.fit(steps=args.steps)
        result = trainer.predict(test, ["hole", "filled"])

    hole, filled = result["hole"].cpu(), result["filled"].cpu()
    print(f"held-out error, generator:  {hole_error(filled, test, hole):.4f}")
    print(f"held-out error, mean image: {hole_error(train.mean(0), test, hole):.4f}")
    save_picture(args.picture, test[:16], hole[:16], filled[:16])
    print(f"masked, filled and true images: {args.picture}")


if __name__ == "__main__":
    main()
