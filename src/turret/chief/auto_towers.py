"""`towers="auto"`: find how many towers the first step needs to fit in memory."""

import sys

from turret.chief.run import Run
from turret.errors import TowerError, logger
from turret.out_of_memory import is_out_of_memory


def choose_towers(run: Run) -> None:
    """Double the towers until the first step fits in memory: with room to spare, or else without."""
    job, workers = run.job, run.workers
    fewest, spares = job.towers, True
    while True:
        try:
            workers.dry_run(spares)
            break
        except TowerError as error:
            is_finest = job.towers >= max(feed.examples_held for feed in workers.worker.feeds.values())
            if not is_out_of_memory(error):
                raise
            if is_finest and not spares:
                error.args = (f'towers="auto" has come to one example a tower, so more cannot help. {error}',)
                raise
        workers.stop()
        run.state.carried = {}  # a branch may have had some, for fewer towers
        job.towers, spares = (fewest, False) if is_finest else (2 * job.towers, spares)
        workers.start()
    logger.info("The first step fits in %d tower(s), which this run keeps.", job.towers)
    if run.show_progress:
        print(f"towers: {job.towers}", file=sys.stderr, flush=True)
