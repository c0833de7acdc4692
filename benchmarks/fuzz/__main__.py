"""Compare disturbed runs on any devices with undisturbed ones on one worker, bit for bit.

python -m benchmarks.fuzz --count 2000
python -m tests.standin -m benchmarks.fuzz --count 200
"""

import argparse
import logging
import sys
import time
import traceback

from benchmarks.fuzz.runs import difference, draw, noting_replays
from benchmarks.pool import PooledProcesses
from benchmarks.tables import progress
from turret.chief import connection

# Every configuration is sound code, so any other warning is a fault.
_EXPECTED = (
    "would change the result",
    "has been saved",
    "has no checkpoint",
    "no tower has given a gradient",
    "eagerly for as long",
)


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.latest: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.latest.append(record.getMessage())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first configuration")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--devices", type=int, default=3, help="the most workers")
    parser.add_argument("--cuda-graphs", action="store_true", help="in the disturbed runs, which are then longer")
    parser.add_argument("--inexact", action="store_true", help="turn `exact` off in them, and compare only losses")
    args = parser.parse_args()
    connection.WorkerProcesses = PooledProcesses.hire
    logging.getLogger("turret").addHandler(warned := _Warnings())

    failed, replays, began = [], [], time.monotonic()
    for seed in range(args.first, args.first + args.count):
        configuration = draw(seed, args.devices)
        configuration = configuration.inexact() if args.inexact else configuration
        configuration = configuration.with_graphs() if args.cuda_graphs else configuration
        with noting_replays() as replayed:
            try:
                problem = difference(configuration)
            except Exception:
                problem = traceback.format_exc(-2)
        replays.append(len(replayed))
        expected = _EXPECTED if configuration.is_replayable else (*_EXPECTED, "eagerly, because")
        if not problem and (alarms := [text for text in warned.latest if not any(map(text.count, expected))]):
            problem = f"A false alarm: {alarms[0]}"
        warned.latest.clear()
        if problem:
            failed.append(seed)
            print(f"{configuration}\n{problem}\n", flush=True)
        if (seed + 1) % 100 == 0:
            progress(f"up to seed {seed}: {len(failed)} differ")
    print(f"{len(failed)} of {args.count} configurations differ, in {time.monotonic() - began:.0f} s.", *failed)
    if args.cuda_graphs:
        print(f"{sum(map(bool, replays))} of them replayed, {sum(replays):,} updates in all.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
