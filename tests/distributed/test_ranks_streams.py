"""Under a launcher, a stream gives all its data or is refused, and the store listens only at the job's address."""

import json
import socket
import sys

import psutil
import pytest

from tests.distributed.processes import SCRIPTS, started
from turret.distributed import store


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_only_streams_that_shard_themselves_are_refused(tmp_path):
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    job |= {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, SCRIPTS / "streams.py"]
    with started(command, tmp_path / "0", RANK=0, **job) as one, started(command, tmp_path / "1", RANK=1, **job) as two:
        one.finish(), two.finish()
    outcomes = json.loads((tmp_path / "outcomes.json").read_text())
    expected = {name: "shard itself" if name.startswith("sharded") else 32 for name in outcomes}
    assert outcomes == expected | {
        "in two stages": 24,
        "resumed": 80,
        "unshared": "hosts share",
        "store": ["127.0.0.1"],
    }


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "alias"])
def test_the_store_listens_only_at_the_jobs_address(host, monkeypatch):
    """A host's own name that resolves to loopback, as on Debian, stands for the interface that Gloo is given."""
    resolved = store._resolved
    monkeypatch.setattr(store, "_resolved", lambda name: ["127.0.1.1"] if name == "alias" else resolved(name))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    server, client = store.open_store(host, port := free_port(), 0, 1), store.open_store(host, port, 1, 1)
    server.set("key", "value")
    sockets = [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert client.get("key") == b"value"
    assert [each.laddr.ip for each in sockets if each.laddr.port == port] == ["127.0.0.1"]
