"""How a batch gets to a GPU."""

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset

import turret
from tests import oracle
from tests.helpers import assert_close, classify, examples, gpus, mlp, sgd, trainer
from turret.data import staging

pytestmark = [pytest.mark.cuda, pytest.mark.parametrize("devices", [1, 2])]
X, Y = examples(48)


def assert_trains(tower, data, devices, **options):
    model, twin = mlp(), mlp()
    with trainer(model, tower, data=data, towers=2, devices=devices, **options) as run:
        run.fit(steps=6)
    optimizer = sgd(twin)
    for step, batch in enumerate(zip(X.split(8), Y.split(8), strict=True), 1):
        oracle.update(twin, classify, optimizer, batch, towers=2, step=step)
    assert_close(model, twin)


def test_a_batch_that_moves_itself(devices):
    class Batch:  # as torch_geometric's does
        def __init__(self, rows):
            self.x, self.y = map(torch.stack, zip(*rows, strict=True))
            self.sizes = torch.tensor([len(rows)])

        def to(self, device, non_blocking=False):
            self.x, self.y = self.x.to(device, non_blocking=non_blocking), self.y.to(device=device)
            return self

    def tower(model, batch):
        assert batch.sizes.is_cpu
        return classify(model, batch.x, batch.y)

    assert_trains(tower, DataLoader(TensorDataset(X, Y), 8, collate_fn=Batch), devices)


def test_packed_sequences(devices):
    def collate(rows):
        return pack_sequence([x[None] for x, _ in rows]), torch.stack([y for _, y in rows])

    def tower(model, packed, y):
        assert packed.batch_sizes.is_cpu
        return classify(model, packed.data, y)

    assert_trains(tower, DataLoader(TensorDataset(X, Y), 8, collate_fn=collate), devices)


def test_data_that_is_on_a_gpu_already_stays_as_it_is(devices):
    def tower(model, x, y):
        loss = classify(model, x.clone(), y)
        x.zero_()
        return loss

    dataset = TensorDataset(X.cuda(), Y.cuda())
    assert_trains(tower, DataLoader(dataset, 8), devices)
    assert torch.equal(dataset.tensors[0].cpu(), X)


def test_pinned_memory_is_reused(devices, monkeypatch):
    sources, move = set(), torch.Tensor.to

    def noting(tensor, *args, **kwargs):
        if tensor.is_cpu and kwargs.get("non_blocking"):
            assert tensor.is_pinned()
            sources.add(tensor.untyped_storage())  # which keeps it from being handed out again
        return move(tensor, *args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "to", noting)
    with trainer(data=examples(800), batch_size=16, towers=2, devices=devices) as run:
        run.fit(steps=50)
    assert 0 < len(sources) <= 8


def test_a_callback_sets_a_buffer_from_the_host(devices):
    def tower(model, x, y):
        return classify(model, x + model.shift, y)

    def move(model):
        model.shift = torch.ones(6)

    model, twin = mlp(), mlp()
    for each in model, twin:
        each.register_buffer("shift", torch.zeros(6))
    with trainer(
        model, tower, towers=2, devices=gpus(1) * devices, callbacks=[turret.at(2, lambda _: move(model))]
    ) as run:
        run.fit(steps=4)
    after = lambda step: step == 2 and move(twin)  # noqa: E731
    oracle.train(twin, tower, sgd(twin), examples(), batch_size=32, towers=2, steps=4, after=after)
    assert_close(model, twin)


def test_what_a_hugging_face_batch_leaves_behind_is_moved_too(devices):
    transformers = pytest.importorskip("transformers")

    def tower(model, x, labels):
        return (model(x) - torch.stack([label["boxes"] for label in labels])).square().mean()

    def collate(rows):
        return transformers.BatchFeature({"x": torch.stack(rows), "labels": [{"boxes": row[:3]} for row in rows]})

    x = examples(8)[0]
    with trainer(tower=tower, data=DataLoader(list(x), 8, collate_fn=collate), devices=devices) as run:
        assert run.fit(steps=1)["loss"] == pytest.approx([tower(mlp(), **collate(list(x))).item()])


def as_images(x, pinned=False):
    images = torch.empty(len(x), 6, 96, 96, memory_format=torch.channels_last, pin_memory=pinned)
    return images.copy_(x[:, :, None, None])


def collate_pinned(rows):
    x, y = map(torch.stack, zip(*rows, strict=True))
    return as_images(x, pinned=True), y


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("kind", ["batches", "pinned"])
def test_channels_stay_last(devices, kind, cuda_graphs):
    def tower(model, images, y):
        assert images.is_contiguous(memory_format=torch.channels_last)
        return classify(model, images[:, :, 7, 7], y)

    batches = zip(map(as_images, X.split(8)), Y.split(8), strict=True)
    data = batches if kind == "batches" else DataLoader(TensorDataset(X, Y), 8, collate_fn=collate_pinned)
    assert_trains(tower, data, devices, cuda_graphs=cuda_graphs)


def test_a_pinned_batch_is_not_copied_on_the_host(devices, monkeypatch):
    def holding(self, tensor):
        assert tensor.dim() == 1
        return original(self, tensor)

    original = staging._PinnedBuffer.holding
    monkeypatch.setattr(staging._PinnedBuffer, "holding", holding)
    data = DataLoader(TensorDataset(X, Y), 8, collate_fn=collate_pinned)
    assert_trains(lambda model, images, y: classify(model, images[:, :, 7, 7], y), data, devices)
