"""s3fs and a real S3 server: kills and outages end in the bits of an undisturbed run."""

import os
import signal
import sys
import threading
from pathlib import Path

import pytest

import turret
from tests.distributed.processes import is_alive, started, wait_until
from tests.helpers import assert_identical, noisy_mlp
from tests.remote import s3
from tests.remote.storage import essence, on_disk, steps_in, training
from turret.checkpoint import lease

URL = "s3://bucket/runs/first run"
pytestmark = pytest.mark.timeout(400)


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    """The relay, and a function that reads the run with another client than Turret's."""
    import boto3

    def stored():
        keys = [each["Key"] for each in client.list_objects_v2(Bucket="bucket").get("Contents", ())]
        read = lambda key: client.get_object(Bucket="bucket", Key=key)["Body"].read()  # noqa: E731
        return {key.removeprefix("runs/first run/"): read(key) for key in keys}

    with s3.server(tmp_path) as port:
        relay = s3.Relay(port)
        for name, value in s3.environment(relay.port).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("TURRET_STORAGE_LIMIT", "120")
        monkeypatch.setattr(lease, "BEAT_SECONDS", 10)
        client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", **s3.KEYS)
        client.create_bucket(Bucket="bucket")
        try:
            yield relay, stored
        finally:
            relay.go_away()


def undisturbed(folder):
    (run := training(folder)).fit(8)
    return essence(on_disk(folder)), run.model


@pytest.mark.slow
def test_kills_during_uploads_change_no_bit(cloud, tmp_path):
    relay, stored = cloud
    lives = [  # the machine, its workers, the step at which it starts, the upload that it dies in, and what is whole
        ("a", 1, 0, "step-000000004/optimizer.safetensors", [2]),
        ("b", 2, 2, "step-000000006/state.json", [2, 4]),
        ("b", 1, 6, None, [6, 8]),  # from its own copy
    ]
    for machine, devices, start, upload, whole in lives:
        command = [sys.executable, Path(__file__).with_name("script.py"), URL, devices]
        with started(command, tmp_path / "script.log", TURRET_CACHE=tmp_path / machine) as script:
            children = []

            def kill(script=script, children=children):
                children += script.descendants()
                os.kill(script.popen.pid, signal.SIGKILL)
                wait_until(lambda: not any(map(is_alive, children)), 20)  # or its helper might send the file again

            if upload:
                relay.spring(rf"PUT \S*{upload}".encode(), kill)
            assert f"starting after step {start}\n" in script.finish(-signal.SIGKILL if upload else 0)
            wait_until(lambda children=children: not any(map(is_alive, children)), 20)
        assert steps_in(stored()) == whole
    assert essence(stored()) == undisturbed(tmp_path / "local")[0]


def test_training_goes_on_while_the_server_is_away_and_no_bit_changes(cloud, tmp_path, warned):
    relay, stored = cloud
    away = threading.Event()

    def come_back(_):
        wait_until(warned, 100)
        assert steps_in(stored()) == []
        relay.come_back()

    relay.spring(rb"PUT \S*optimizer.safetensors", lambda: (relay.go_away(), away.set()))
    training(URL, turret.at(3, lambda _: away.wait(100)), turret.at(7, come_back)).fit(8)
    files, model = undisturbed(tmp_path / "local")
    assert essence(stored()) == files
    assert all("Trying again" in warning or "Waiting for" in warning for warning in warned())
    loaded = noisy_mlp()
    assert turret.load_weights(URL, loaded) == 8
    assert_identical(loaded, model)
    with pytest.raises(turret.CheckpointError, match="that its bucket exists"):
        training("s3://misspelled/run").fit(1)
