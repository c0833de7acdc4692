"""What real clusters do that one machine does not, shown with mocks."""

import errno
import os
import shutil
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import Dataset, IterableDataset

import turret
from tests.helpers import mlp, slow, trainer
from turret.callbacks import Checkpoint
from turret.data import self_sharding
from turret.distributed import devices, launchers


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [2]),
        ("0::/job/task", {"job/task/cpu.max": "max 100000", "job/cpu.max": "300000 100000"}, [3]),
        (
            "4:cpu,cpuacct:/docker/a\n3:cpuset:/",
            {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"},
            [4],
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_quotas_of_both_cgroup_versions_count(groups, files, cores, tmp_path):
    for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
        (path := Path(os.path.normpath(tmp_path / "sys/fs/cgroup" / name))).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert list(devices.quotas(tmp_path)) == cores


def test_exact_gives_no_worker_another_cublas_workspace_than_a_chief_that_has_used_its_gpu(monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)

    def tower(model, x, y):
        turret.log("set", float("CUBLAS_WORKSPACE_CONFIG" in os.environ), reduce="max")
        return model(x).sum()

    with trainer(tower=tower, exact=True, devices=2) as run:
        assert run.fit(1)["set"] == [0]


def refusing(number):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    return refuse


def test_a_mount_without_modes_or_synced_folders_takes_checkpoints(tmp_path, monkeypatch):
    sync = os.fsync
    monkeypatch.setattr(Path, "chmod", refusing(errno.EPERM))
    monkeypatch.setattr(
        os, "fsync", lambda fd: (refusing(errno.EINVAL) if stat.S_ISDIR(os.fstat(fd).st_mode) else sync)(fd)
    )
    trainer(run_dir=tmp_path).fit(2)
    assert turret.load_weights(tmp_path, mlp()) == 2


def test_a_checkpoint_that_cannot_be_deleted_ends_no_run(tmp_path, monkeypatch, warned):
    remove = shutil.rmtree
    with monkeypatch.context() as patch:
        patch.setattr(
            shutil, "rmtree", lambda path, **quiet: remove(path, **quiet) if quiet else refusing(errno.EBUSY)()
        )
        trainer(run_dir=tmp_path, callbacks=[Checkpoint(1, keep=1)]).fit(3)
    assert len(warned()) == 2 and "Could not delete" in warned()[0]
    trainer(run_dir=tmp_path).fit(3)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000000003"]


def test_a_mount_that_cannot_rename_is_refused_before_the_first_step(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "rename", refusing(errno.ENOSYS))
    run = trainer(run_dir=tmp_path)
    with pytest.raises(turret.CheckpointError, match="pass its URL as `run_dir`"):
        run.fit(2)
    assert run.step == 0 and not list((tmp_path / "checkpoints").iterdir())


@pytest.fixture
def rank_0_of_4(monkeypatch):
    """Streams see a launch; the trainer has one worker."""
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setattr(dist, "get_world_size", lambda group=None: 4)
    monkeypatch.setattr(
        self_sharding, "launchers", SimpleNamespace(detect=lambda: launchers.Launch("torchrun", 0, 4, 0))
    )


class Sharding(IterableDataset):
    def __init__(self, ask):
        self.ask = ask

    def __iter__(self):
        return iter(torch.arange(12.0)[:: self.ask()])


@pytest.mark.parametrize("ask", [lambda: int(os.environ["WORLD_SIZE"]), lambda: dist.get_world_size()])
def test_a_stream_that_asks_for_the_world_size_gives_all_its_data(ask, rank_0_of_4):
    run = trainer(tower=lambda model, x: model[0].bias.sum() * x.sum(), data=Sharding(ask), batch_size=3)
    run.fit(epochs=1)
    assert (run.examples, ask()) == (12, 4)


class Noisy(IterableDataset):
    def __init__(self, noise):
        self.noise, self.at, self.read = noise, 0, torch.zeros(()).share_memory_()

    def __iter__(self):
        while self.at < 12:
            self.at += 1
            self.read += 1
            yield self.at + (torch.rand(()) if self.noise else torch.zeros(()))

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("noise", [False, True])
def test_torchdatas_loader_resumes_to_the_same_items_and_replays_only_if_its_processes_draw(noise, tmp_path, warned):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def fit(steps, folder):
        loader = StatefulDataLoader(Noisy(noise), batch_size=2, num_workers=1)
        run = trainer(tower=lambda model, x: x.sum() + 0 * model(x.new_ones(6)).sum(), data=loader, run_dir=folder)
        losses = run.fit(steps)["loss"]
        loader._iterator._shutdown_workers()  # which would take the collector 5 s
        return losses, int(loader.dataset.read)

    fit(4, tmp_path)
    assert fit(6, tmp_path) == (fit(6, None)[0], 12 if noise else 4)
    fit(9, tmp_path)  # into the next pass
    assert fit(14, tmp_path)[0] == fit(14, None)[0] and not warned()


class Augmented(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return index + torch.rand(6)


@pytest.mark.parametrize(("persistent", "stop"), [(False, 6), slow(False, 4), slow(True, 6), slow(True, 8)])
def test_and_keeps_its_order_in_later_passes(persistent, stop, tmp_path, warned):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def fit(steps, folder):
        torch.manual_seed(0)
        loader = StatefulDataLoader(Augmented(), 4, shuffle=True, num_workers=1, persistent_workers=persistent)
        run = trainer(tower=lambda model, x: x.sum() + 0 * model(x).sum(), data=loader, run_dir=folder)
        losses = run.fit(steps)["loss"]
        loader._iterator._shutdown_workers()
        return losses

    fit(stop, tmp_path)
    assert fit(13, tmp_path) == fit(13, None) and not warned()
