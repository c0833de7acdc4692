"""Where a step's time goes on each of Turret's two workers, from `callbacks.Profile`."""

import argparse

import torch

import turret
from benchmarks.job import CORES, LEARNING_RATE, tower
from benchmarks.tables import show_machine
from benchmarks.workloads import CPU_WORKLOADS, WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=CPU_WORKLOADS, default=list(CPU_WORKLOADS))
    parser.add_argument("--strategy", default="auto")
    args = parser.parse_args()
    show_machine("cpu")
    for name in args.workloads:
        workload = WORKLOADS[name]
        model, steps = workload.model(), 10 * workload.warm_up
        print(f"\n{name}")
        with turret.Trainer(
            model,
            tower,
            torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE),
            workload.data(),
            batch_size=workload.batch_size,
            devices=["cpu"] * CORES,
            strategy=args.strategy,
            callbacks=[turret.callbacks.Profile(steps, skip=workload.warm_up)],
            progress=False,
        ) as trainer:
            trainer.fit(steps=workload.warm_up + steps)


if __name__ == "__main__":
    main()
