import fsspec
import pytest

from tests.remote.storage import Flaky, Folders
from turret.checkpoint import lease
from turret.integrations.object_storage import store


@pytest.fixture(autouse=True)
def _storage(monkeypatch, tmp_path):
    """Empty storage, an empty cache, and short waits."""
    for system in (Flaky, Folders):
        fsspec.register_implementation(system.protocol[0], system, clobber=True)
    Flaky.reset()
    monkeypatch.setenv("TURRET_CACHE", str(tmp_path / "first"))
    monkeypatch.setenv("TURRET_STORAGE_LIMIT", "20")
    monkeypatch.setattr(store, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)


@pytest.fixture
def move_to(monkeypatch, tmp_path):
    """A function that makes later trainers run on the machine of that name, with a cache of its own."""
    return lambda machine: monkeypatch.setenv("TURRET_CACHE", str(tmp_path / machine))
