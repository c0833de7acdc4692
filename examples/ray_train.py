"""Train under Ray Train, which starts the processes and their process group.

python examples/ray_train.py --workers 2
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import turret


def tower(model: nn.Module, point: Tensor, label: Tensor) -> Tensor:
    logits = model(point)
    turret.log("accuracy", (logits.argmax(1) == label).float().mean())
    return F.cross_entropy(logits, label)


def train(config: dict[str, str]) -> None:
    """Every rank runs this. Nothing in it is about Ray, so it also runs as it is."""
    torch.manual_seed(0)  # every rank must make the same data
    points = torch.randn(1200, 2)
    labels = (points.prod(1) > 0).long()
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    data = points[:1000], labels[:1000]
    with turret.Trainer(
        model, tower, optimizer, data, batch_size=100, towers=4, exact=True, run_dir=config["run_dir"]
    ) as trainer:
        trainer.fit(epochs=5)
        print(f"Test accuracy: {trainer.evaluate((points[1000:], labels[1000:]))['accuracy']:.3f}")


def main() -> None:
    # Despite its name, this keeps Ray on loopback on Linux too. Remove it to join a real cluster.
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--run-dir", type=Path, default=Path("runs/ray"))
    arguments = parser.parse_args()

    # A cluster of this one host. To join a real one, call ray.init() and put both folders on a shared disk.
    ray.init(address="local", num_cpus=arguments.workers, include_dashboard=False, object_store_memory=100 << 20)
    with tempfile.TemporaryDirectory() as storage:
        TorchTrainer(
            train,
            train_loop_config={"run_dir": str(arguments.run_dir.absolute())},
            scaling_config=ScalingConfig(num_workers=arguments.workers),
            run_config=RunConfig(storage_path=storage),
        ).fit()


if __name__ == "__main__":
    main()
