"""Workers write their own shards into the checkpoint that one process would have written."""

import os
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file

import turret
from tests.disk.large import Net, assert_same, exact, in_memory, net, outcome
from tests.distributed.processes import SCRIPTS, TORCHRUN, on_own_host, run
from tests.helpers import classify, on_1_2_3, slow
from turret.callbacks import Checkpoint
from turret.checkpoint import checkpoints, shard_writing, tensor_files
from turret.strategies.fully_sharded.shards import Shard


def tensors_of(run_dir, step):
    return {name: load_file(checkpoints.path_of(run_dir, step) / name) for name in checkpoints.TENSORS}


@on_1_2_3
@pytest.mark.parametrize("optimize", [torch.optim.AdamW, slow(torch.optim.Adafactor)])
def test_the_files_are_those_of_one_process(optimize, devices, tmp_path):
    options = {"optimize": lambda model: optimize(model.parameters())}
    exact(run_dir=tmp_path / "alone", **options).fit(2)
    exact(run_dir=tmp_path / "sharded", devices=devices, strategy=turret.FullySharded(offload=True), **options).fit(2)
    assert_same(tensors_of(tmp_path / "sharded", 2), tensors_of(tmp_path / "alone", 2))
    assert sorted(os.listdir(checkpoints.path_of(tmp_path / "sharded", 2))) == sorted(checkpoints.FILES)


@pytest.mark.parametrize("where", ["disk", slow("memory://bucket/shards")])
def test_a_run_moves_between_offload_and_the_other_strategies(where, disk, tmp_path, monkeypatch):
    monkeypatch.setenv("TURRET_CACHE", str(tmp_path / "cache"))
    legs = [(2, turret.FullySharded(offload=disk)), (3, "sharded_optimizer"), (1, turret.FullySharded(offload=True))]
    legs += [(3, "fully_sharded"), (1, "fully_sharded"), (2, "auto"), (1, turret.FullySharded(offload=disk))]
    for step, (devices, strategy) in enumerate(legs, 1):
        with exact(devices=devices, strategy=strategy, run_dir=tmp_path if where == "disk" else where) as trainer:
            trainer.fit(step)
    assert_same(outcome(trainer), in_memory(len(legs)))


def test_state_that_is_only_loaded_does_not_stay_in_the_checkpoints_file(tmp_path):
    exact(run_dir=tmp_path).fit(2)
    (trainer := exact(run_dir=tmp_path, devices=2, strategy="fully_sharded")).fit(0)
    for name in checkpoints.TENSORS:
        path = checkpoints.path_of(tmp_path, 2) / name
        path.write_bytes(bytes(path.stat().st_size))
    assert_same(outcome(trainer), in_memory(2))


class Halving(Net):
    def state_dict(self, **options):
        return {name: value / 2 for name, value in super().state_dict(**options).items()}


class Doubling(torch.optim.Adam):
    def state_dict(self):
        whole = super().state_dict()
        return whole | {"state": {at: {k: 2 * v for k, v in own.items()} for at, own in whole["state"].items()}}


class Norm(turret.Callback):
    def on_attach(self, trainer):
        self.model = trainer.model

    def state_dict(self):
        return {"sum": self.model.head.weight.sum()}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("computing", ["model", "optimizer", "callback"])
def test_a_state_dict_that_computes_from_sharded_tensors_gets_them_whole(computing, tmp_path):
    for name, layout in {"alone": {}, "sharded": {"devices": 2, "strategy": "fully_sharded"}}.items():
        torch.manual_seed(0)
        model, kind = (
            Halving() if computing == "model" else Net(),
            Doubling if computing == "optimizer" else torch.optim.Adam,
        )
        options = {"callbacks": [Norm()] * (computing == "callback"), "run_dir": tmp_path / name, **layout}
        exact(model, lambda model, kind=kind: kind(model.parameters()), **options).fit(2)
    assert_same(tensors_of(tmp_path / "sharded", 2), tensors_of(tmp_path / "alone", 2))


def in_workers(change, at_step):
    """A tower that has each other worker call `change` once, in that step."""
    chief = os.getpid()

    def tower(model, x, y):
        if turret.context().step == at_step and os.getpid() != chief:
            change()
        return classify(model, x, y)

    return tower


@pytest.mark.own_workers
@pytest.mark.parametrize("restarts", [0, slow(1)])
def test_a_worker_that_is_killed_in_a_save_costs_no_whole_checkpoint(restarts, tmp_path):
    def die_after_one_write():
        write = tensor_files.write
        if not (tmp_path / "died").exists():
            tensor_files.write = lambda *a: (
                write(*a),
                (tmp_path / "died").touch(),
                os.kill(os.getpid(), signal.SIGKILL),
            )

    options = {"devices": 2, "strategy": "fully_sharded", "run_dir": tmp_path / "run", "restarts": restarts}
    trainer = exact(tower=in_workers(die_after_one_write, 4), callbacks=[Checkpoint(2, keep=1)], **options)
    if not restarts:
        with pytest.raises(turret.WorkerError):
            trainer.fit(5)
        assert os.listdir(tmp_path / "run/checkpoints") == ["step-000000002"]
    trainer.fit(5)
    assert (tmp_path / "died").exists()
    assert_same(outcome(trainer), in_memory(5))


@pytest.mark.own_workers
@pytest.mark.slow
def test_a_full_disk_on_one_worker_is_an_error_that_loses_nothing(tmp_path):
    def fail_once():
        def full(*_):
            tensor_files.write = write
            raise OSError(28, "No space left on device")

        if (write := tensor_files.write).__name__ == "write":
            tensor_files.write = full

    options = {"devices": 2, "strategy": "fully_sharded", "run_dir": tmp_path, "callbacks": [Checkpoint(2, keep=1)]}
    trainer = exact(tower=in_workers(fail_once, 4), **options)
    with pytest.raises(turret.CheckpointError, match=r"step-000000004: No space left.*Free some disk space"):
        trainer.fit(5)
    assert os.listdir(tmp_path / "checkpoints") == ["step-000000002"]
    assert_same(outcome(trainer), in_memory(4))
    trainer.fit(5)
    assert_same(outcome(trainer), in_memory(5))


def test_the_chief_gathers_only_what_has_to_be_put_in_another_order(tmp_path, monkeypatch):
    def noting(shard, own, folder):
        whole = gather(shard, own, folder)
        gathered.update([shard.name] * any(torch.is_tensor(each) and each.dim() for each in (whole or {}).values()))
        return whole

    gathered, seen, gather = set(), [], Shard.gather
    monkeypatch.setattr(Shard, "gather", noting)
    callbacks = [Checkpoint(1), turret.at(3, lambda _: seen.extend(gathered), readonly=True)]
    exact(devices=2, strategy="fully_sharded", run_dir=tmp_path, callbacks=callbacks).fit(3)
    assert seen == ["filter.weight"]


def test_a_file_system_that_drops_another_hosts_writes_is_refused(tmp_path):
    (tmp_path / "file").write_bytes(b"0123")
    shard_writing.check([shard_writing.Receipt("file", 1, 2, 0x4F5344CD)], tmp_path)  # the CRC-32 of "12"
    with pytest.raises(turret.CheckpointError, match="lost data when several hosts wrote"):
        shard_writing.check([shard_writing.Receipt("file", 2, 2, 0x4F5344CD)], tmp_path)


# Each rank gets another host name, and with "own" an empty disk of its own in place of rank 0's.
ON_A_HOST = """
hostname "host-$RANK"
if [ "$0" = own ] && [ "$RANK" != 0 ]; then mount -t tmpfs other run; fi
exec "$@"
"""


@pytest.mark.timeout(600)
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["own", "common"])
def test_torchrun_saves_and_resumes_with_and_without_a_common_disk(kind, disk, tmp_path):
    (tmp_path / "run").mkdir()
    script = [sys.executable, SCRIPTS / "offloaded.py", disk]
    ranks = ["--no-python", "unshare", "--uts", "--mount", "sh", "-ec", ON_A_HOST, kind, *script]
    output = run(
        on_own_host(*TORCHRUN, "--standalone", "--nproc-per-node=2", *ranks), tmp_path, GLOO_SOCKET_IFNAME="lo"
    )
    assert f"rank 1 wrote: {kind == 'common'}" in output
    for rank in range(2):
        assert_same(torch.load(tmp_path / f"rank-{rank}.pt"), in_memory(4))
    turret.load_weights(tmp_path / "run", model := net())
    assert_same(model.state_dict(), in_memory(4)["weights"])
