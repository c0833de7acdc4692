"""What a loader process inherits."""

import gc
import os

from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import examples, trainer


def test_a_loader_process_leaves_inherited_garbage_alone(tmp_path):
    class Garbage:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    loader = DataLoader(TensorDataset(*examples(16)), 8, num_workers=1, worker_init_fn=lambda _: gc.collect())
    run = trainer(data=loader)
    gc.disable()
    try:
        cycle = Garbage()
        cycle.itself = cycle
        del cycle
        run.fit(steps=2)
    finally:
        gc.enable()
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == [str(os.getpid())]
