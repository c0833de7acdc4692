"""What two strategies buy: `ShardedOptimizer` in memory, and `Async` in speed when one worker is slow."""

import argparse
import os
import statistics
import time

import torch
from torch import Tensor, nn

import turret
from benchmarks import digits
from benchmarks.optimizer_state import sharded_state, whole_state
from benchmarks.processes import call
from benchmarks.tables import progress, show, show_machine, verdict

WORKERS = 2
LARGEST_SHARE = 0.55
SLOWDOWN = 4
LEAST_SPEED_UP = 1.5
LARGEST_LOSS_OF_ACCURACY = 1.0  # percentage points
BATCH_SIZE, CHANNELS, TEST_EXAMPLES, WARM_UP = 64, 32, 517, 10


def show_sharding() -> None:
    whole, held = call(whole_state), call(sharded_state, WORKERS)
    if sum(held) < whole:
        raise RuntimeError(f"Found only {sum(held):,.0f} of the {whole:,} bytes of state in the workers.")
    rows = [
        [worker, f"{size / 1e6:.2f} MB", f"{size / whole:.1%}", verdict(size / whole <= LARGEST_SHARE)]
        for worker, size in enumerate(held)
    ]
    header = ["Worker", "Optimizer state", "Share", f"At most {LARGEST_SHARE:.0%}"]
    show("`ShardedOptimizer` on `gpt`", header, rows, f"Plain AdamW holds {whole / 1e6:.2f} MB.")


def tower_seconds(data: digits.Digits) -> float:
    """What the forward and backward pass of one tower take on one thread."""
    torch.set_num_threads(1)
    model, times = digits.network(CHANNELS), []
    batch = [torch.from_numpy(field[: BATCH_SIZE // WORKERS]) for field in data]
    for _ in range(100):
        started = time.perf_counter()
        digits.tower(model, *batch).backward()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def train_with_straggler(
    data: digits.Digits, strategy: str, delay: float, epochs: int, seed: int
) -> tuple[float, float]:
    """Steps per second and test accuracy in percent, where the chief's peer loses `delay` on each tower."""
    chief = os.getpid()

    def tower(model: nn.Module, image: Tensor, label: Tensor) -> Tensor:
        if os.getpid() != chief and turret.context().training:
            time.sleep(delay)
        return digits.tower(model, image, label)

    torch.set_num_threads(WORKERS)
    train = tuple(field[:-TEST_EXAMPLES] for field in data)
    steps, times = epochs * (len(train[0]) // BATCH_SIZE), []
    model = digits.network(CHANNELS, seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    with turret.Trainer(
        model,
        tower,
        optimizer,
        train,
        batch_size=BATCH_SIZE,
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps),
        devices=["cpu"] * WORKERS,
        strategy=strategy,
        callbacks=[turret.at([WARM_UP, steps], lambda _: times.append(time.perf_counter()), readonly=True)],
        seed=seed,
        progress=False,
    ) as trainer:
        trainer.fit(steps=steps)
        accuracy = trainer.evaluate(tuple(field[-TEST_EXAMPLES:] for field in data))["accuracy"]
    return (steps - WARM_UP) / (times[1] - times[0]), 100 * accuracy


def show_async(epochs: int, seeds: int) -> None:
    data = digits.load()
    seconds = call(tower_seconds, data)
    runs: dict[str, list[tuple[float, float]]] = {"auto": [], "async": []}
    for seed in range(seeds):
        for strategy, results in runs.items():
            progress(f"{strategy}, seed {seed}")
            results.append(call(train_with_straggler, data, strategy, (SLOWDOWN - 1) * seconds, epochs, seed))

    rows, rate, accuracy = [], {}, {}
    for strategy, title in (("auto", "Synchronous"), ("async", "`Async`")):
        rates, accuracies = zip(*runs[strategy], strict=True)
        rate[strategy], accuracy[strategy] = statistics.median(rates), statistics.fmean(accuracies)
        rows.append(
            [
                title,
                f"{rate[strategy]:.1f} ({min(rates):.1f} to {max(rates):.1f})",
                f"{accuracy[strategy]:.2f}% ({min(accuracies):.2f} to {max(accuracies):.2f})",
            ]
        )
    speed_up, lost = rate["async"] / rate["auto"], accuracy["auto"] - accuracy["async"]
    fast, accurate = verdict(speed_up >= LEAST_SPEED_UP), verdict(lost <= LARGEST_LOSS_OF_ACCURACY)
    rows.append(
        [
            "`Async` against synchronous",
            f"{speed_up:.2f}x (goal {LEAST_SPEED_UP}x: {fast})",
            f"{-lost:+.2f} points (goal -{LARGEST_LOSS_OF_ACCURACY:g}: {accurate})",
        ]
    )
    note = (
        f"Median speed and mean accuracy of {seeds} seeds, after {epochs} epochs. A tower takes "
        f"{1e3 * seconds:.1f} ms, and the slow worker sleeps {SLOWDOWN - 1} times as long before each."
    )
    show(
        f"Digits, one of two workers {SLOWDOWN} times slower",
        ["Strategy", "Steps/s", "Test accuracy"],
        rows,
        note,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["sharded", "async"])
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    show_machine()
    if args.only != "async":
        show_sharding()
    if args.only != "sharded":
        show_async(args.epochs, args.seeds)


if __name__ == "__main__":
    main()
