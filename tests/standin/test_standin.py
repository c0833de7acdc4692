"""The stand-in shows what docs/testing.md says."""

import pytest
import torch

from tests.helpers import counters

pytestmark = [pytest.mark.cuda, pytest.mark.standin]

WAITS = {
    "item": lambda x: x.sum().item(),
    "branch": lambda x: bool(x.sum() > 0),
    "mask": lambda x: x[x > 0],
    "to the host": lambda x: x.cpu(),
    "from pageable memory": lambda x: torch.tensor([2.0], device="cuda"),
    "index on the host": lambda x: x[[0, 1]],
    "equal": lambda x: torch.equal(x, x),
}


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_is_counted_and_cannot_be_captured(name):
    x, before = torch.randn(4, device="cuda"), counters().waits
    WAITS[name](x)
    assert counters().waits == before + 1
    with pytest.raises(RuntimeError, match="captur"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        WAITS[name](x)


def test_a_copy_that_does_not_block_lands_only_after_a_wait():
    x, pinned, before = torch.ones(2, device="cuda"), torch.zeros(2).pin_memory(), counters().waits
    pinned.copy_(x, non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    x.add_(1)
    assert pinned.tolist() == [0, 0]
    event.synchronize()
    assert (pinned.tolist(), counters().waits) == ([1, 1], before)


def test_a_graph_skips_python_freezes_host_values_and_follows_the_seed():
    total, scale, graph = torch.zeros(3, device="cuda"), torch.tensor(2.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += scale * torch.rand(3, device="cuda")
    assert not total.any()
    scale.fill_(5)
    torch.cuda.manual_seed(7)
    graph.replay()
    torch.cuda.manual_seed(7)
    assert torch.equal(total, 2 * torch.rand(3, device="cuda"))


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device=other)


def test_memory_is_counted_and_runs_out():
    before = counters().used
    x = torch.empty(1000, device="cuda")
    assert counters().used == before + 4000
    torch.ops.standin.set_capacity(before + 6000)
    with pytest.raises(torch.OutOfMemoryError):
        x + 1
    torch.ops.standin.set_capacity(80 << 30)
    del x
    assert counters().used == before
