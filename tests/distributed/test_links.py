"""Large tensors pass along each kind of link apart from the pickle, and with no copy."""

import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from turret.distributed import group as groups
from turret.distributed.group import WorkerGroup
from turret.distributed.transport import shipping
from turret.distributed.transport.collectives import PeerLostError
from turret.distributed.transport.messages import GlooTransport, SocketTransport

LARGE = 8 << 20


@pytest.fixture(params=["sockets", "gloo"])
def on_two(request, monkeypatch):
    """Gives a function that runs `action(group)` as two workers, on threads."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    monkeypatch.setattr(groups, "_PIECE", 3 << 20)
    store, ends = dist.HashStore(), socket.socketpair()

    def work(action, index, device):
        sockets = request.param == "sockets"
        transport = SocketTransport(index, {1 - index: ends[index]}) if sockets else GlooTransport(store, index, 2)
        group = WorkerGroup(torch.device(device), index, 2, transport)
        try:
            result = action(group)
            group.barrier()
            return result
        finally:
            group.close()

    def run(action, device="cpu"):
        with ThreadPoolExecutor(2) as threads:
            return [threads.submit(work, action, index, device) for index in (0, 1)][1].result()

    return run


def sent(value):
    return lambda group: group.receive(0) if group.index else group.send(1, value)


def broadcast(value):
    return lambda group: shipping.unpack(group.broadcast(None if group.index else shipping.pack(value, group.device)))


@pytest.mark.parametrize("way", [sent, broadcast])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_large_tensors_arrive_where_they_were_and_are_never_bytes(on_two, way, device):
    host, there = torch.randn(LARGE // 4 + 1), torch.randn(LARGE // 4, device=device)
    value = {"host": host, "view": host[5:9], "there": there, "small": [there[:3].clone(), torch.ones(0)]}
    tracemalloc.start()
    try:
        copy = on_two(way(value), device)
        assert tracemalloc.get_traced_memory()[1] < LARGE / 8
    finally:
        tracemalloc.stop()
    torch.testing.assert_close(copy, value, rtol=0, atol=0)
    copy["view"].fill_(7)
    assert copy["host"][5] == 7 != host[5]


def test_a_sender_that_leaves_within_a_tensor_is_noticed(on_two, monkeypatch):
    def give(group, storage, send):
        send(storage[: groups._PIECE])
        raise KeyboardInterrupt

    def action(group):
        try:
            sent(torch.ones(LARGE))(group)
        except KeyboardInterrupt:
            group.close()

    monkeypatch.setattr(WorkerGroup, "_give", give)
    with pytest.raises(PeerLostError):
        on_two(action)
