"""A stream's items reach the towers whole and once, or are refused with the cause."""

import sys

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import turret
from tests.data.watching import batches_of, flat
from tests.helpers import assert_close, examples, mlp, sgd, slow, trainer
from tests.promise.plain import Stream


@pytest.mark.parametrize("item", [torch.arange(4), {"ids": [1, 2, 3, 4]}, (torch.ones(4, 6), 1)])
def test_what_looks_like_an_example_is_not_cut_along_its_features(item):
    with pytest.raises(turret.TurretError, match="Pass `batch_size`"):
        trainer(data=Stream([item]), towers=2).fit(1)


class Graphs:
    def __init__(self, graphs):
        self.graphs, self.nodes = graphs, torch.cat(graphs)

    def __len__(self):
        return len(self.graphs)

    def __getitem__(self, rows):
        return type(self)(self.graphs[rows])


class Unsliced(Graphs):
    __getitem__ = None


def per_graph(model, batch):
    return torch.stack([model(nodes).square().mean() for nodes in batch.graphs]).mean()


@pytest.mark.parametrize(("kind", "towers"), [(Unsliced, 1), (Graphs, 2)])
def test_batches_that_are_objects_train_as_in_a_plain_loop(kind, towers):
    batches = [kind(list(examples(10 + at)[0].tensor_split(3))) for at in range(3)]
    optimizer = sgd(expected := mlp())
    for batch in batches:
        optimizer.zero_grad()
        per_graph(expected, batch).backward()
        optimizer.step()
    (run := trainer(tower=per_graph, data=iter(batches), towers=towers)).fit(3)
    assert_close(run.model, expected)
    assert run.examples == 9


def test_an_object_that_cannot_be_sliced_is_refused_on_several_towers():
    with pytest.raises(turret.TurretError, match=r"Unsliced.*towers=1"):
        trainer(tower=per_graph, data=[Unsliced([torch.ones(2, 6)] * 2)], towers=2).fit(1)


class Lines(IterableDataset):
    def __init__(self, file):
        self.file = file

    def __iter__(self):
        info = get_worker_info()
        return (int(line) for at, line in enumerate(self.file) if at % info.num_workers == info.id)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("hidden", [False, True])
def test_each_loader_process_of_a_stream_has_its_own_position_in_a_file(hidden, tmp_path):
    (tmp_path / "rows").write_text("".join(f"{row:<2047}\n" for row in range(64)))
    with (tmp_path / "rows").open() as file:
        loader = DataLoader(Lines(file), 8, num_workers=2, multiprocessing_context="fork")

        def hiding():
            yield from loader

        assert sorted(flat(batches_of(hiding() if hidden else loader, epochs=1))) == list(range(64))


class Unpicklable(IterableDataset):
    def __iter__(self):
        yield {"x": torch.ones(2, 6), "decode": lambda ids: ids}


@pytest.mark.timeout(120)
@pytest.mark.parametrize("start", ["fork", slow("spawn")])
def test_a_batch_that_a_streams_loader_cannot_pickle_is_refused(start):
    with pytest.raises(turret.TurretError, match="can be pickled"):
        trainer(data=DataLoader(Unpicklable(), None, num_workers=1, multiprocessing_context=start)).fit(1)
