"""Real launchers bring a run to the bits that it has on one worker."""

import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import turret
from tests.distributed import jobs
from tests.distributed.processes import ROOT, SCRIPTS, TORCHRUN, on_own_host, run, started
from tests.helpers import examples, trainer
from turret.callbacks import Evaluate
from turret.distributed.launchers import Launch, detect, first_host

pytestmark = pytest.mark.timeout(600)
VETH = ("ip", "link", "add", "name", "near", "type", "veth", "peer", "name", "far")


def test_torchrun_gives_every_rank_the_local_results_and_the_same_errors(tmp_path):
    output = run(on_own_host(*TORCHRUN, "--standalone", "--nproc-per-node=3", SCRIPTS / "every_method.py"), tmp_path)
    ranks = [torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(3)]

    local = jobs.undisturbed()
    validation = jobs.exact(callbacks=[Evaluate(examples(50), every=3)]).fit(jobs.STEPS)["val/loss"]
    expected = {
        "outcome": jobs.outcome(local),
        "validation": validation,
        "evaluate": local.evaluate(examples(101)),
        "predict": local.predict(examples(101), ["logits"]),
        "with an idle rank": jobs.outcome(jobs.undisturbed(towers=2)),
    }
    batches = (tuple(field.roll(step, 0)[:30] for field in examples()) for step in range(99))
    streamed = trainer(data=batches, exact=True, towers=3)
    streamed.fit(5)
    errors = {
        "tower": ("TowerError", "Tower 2 (`fussy`) failed at step 3. KeyError: 'no such word'"),
        "callback": ("this script's OwnError", "enough"),
        "length": ("TurretError", "Rank 2 and rank 0 disagree on the length of the data: 101 and 100"),
        "content": ("TurretError", "Rank 1 and rank 0 disagree on the checksum of the first batch:"),
        "evaluation": ("TurretError", "Rank 1 and rank 0 disagree on the checksum of the first batch in evaluation"),
        "model": ("TurretError", "models or optimizers differ"),
        "method": ("TurretError", "Rank 0 called `evaluate`, but rank 1 called `fit`"),
        "devices": ("TurretError", "`devices` is 2, but torchrun started 3"),
        "resize": ("TurretError", "Start the job again at another size"),
        "restarts": ("TurretError", "--max-restarts"),
        "signal": ("SystemExit", "143"),
    }
    for rank, seen in enumerate(ranks):
        for strategy in jobs.SYNCHRONOUS:
            jobs.assert_same(seen[strategy], expected)
        jobs.assert_same(seen["meta"], expected["outcome"])
        jobs.assert_same(seen["resumed"], expected["outcome"])
        jobs.assert_same(seen["after an error"], expected["outcome"])
        jobs.assert_same(seen["stream"], jobs.outcome(streamed))
        jobs.assert_same(seen["stopped"], jobs.outcome(jobs.undisturbed(steps=3)))
        jobs.assert_same(seen["async"], ranks[0]["async"])
        assert seen["verify"] == (True, False)  # the second has batch norm
        assert seen["callbacks"] == (validation, 0 if rank else jobs.STEPS)
        assert seen["unpicklable"] == (validation, validation[-1])
        assert seen["errors"] == ranks[0]["errors"]
        for case, (kind, text) in errors.items():
            assert seen["errors"][case][0] == kind and text in seen["errors"][case][1], (case, seen["errors"][case])
    losses = ranks[0]["async"]["losses"]
    assert len(losses) == 45 and sum(losses[-3:]) < sum(losses[:3])
    assert (tmp_path / "stopped/checkpoints/step-000000003").is_dir()
    assert "Worker 1 has stalled" in output
    assert "is waiting for the other ranks to call `predict`" in output


def test_torchrun_repeats_and_resumes_what_callbacks_change(tmp_path):
    run(on_own_host(*TORCHRUN, "--standalone", "--nproc-per-node=2", SCRIPTS / "changes.py"), tmp_path)
    expected = runpy.run_path(SCRIPTS / "changes.py")["train"](10, devices=1)
    for rank in range(2):
        jobs.assert_same(torch.load(tmp_path / f"rank-{rank}.pt"), expected)


@pytest.mark.slow
def test_torchrun_does_the_daily_work_as_one_process_does(tmp_path):
    command = on_own_host(*TORCHRUN, "--standalone", "--nproc-per-node=2", SCRIPTS / "daily.py")
    run(command, tmp_path, TURRET_CACHE=tmp_path / "cache")
    expected, _ = runpy.run_path(SCRIPTS / "daily.py")["train"](tmp_path, devices=1)
    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(2))
    jobs.assert_same(first, second)
    for strategy in jobs.SYNCHRONOUS:
        jobs.assert_same(first[strategy][0], expected)


def test_ranks_of_a_process_group_train_and_notice_one_that_leaves_or_dies(tmp_path):
    with ExitStack() as stack:
        commands = [[sys.executable, SCRIPTS / "own_group.py", rank] for rank in range(2)]
        chief, other = (
            stack.enter_context(started(command, tmp_path / f"{rank}.log", GLOO_SOCKET_IFNAME="lo"))
            for rank, command in enumerate(commands)
        )
        other.finish(-9)
        assert "lost" in chief.finish().splitlines()
    for rank in range(2):
        seen = torch.load(tmp_path / f"rank-{rank}.pt")
        assert seen["sum"] == 3  # the script's own group still works
        for strategy in jobs.SYNCHRONOUS:
            jobs.assert_same(seen[strategy], jobs.outcome(jobs.undisturbed()))
        for strategy in [*jobs.SYNCHRONOUS, "async"]:
            assert seen[f"{strategy}, left"] == ("left" if rank else "lost")


@pytest.mark.slow
def test_job_on_two_hosts_goes_on_from_the_step_at_which_one_is_killed(tmp_path):
    strategies = ["auto", "sharded_optimizer"]
    (tmp_path / "hold").touch()
    with ExitStack() as stack:
        # Each host's network lives in an idle process, so that the host can be killed and started again.
        networks = []
        for name in "ab":
            command = on_own_host("sh", "-c", "echo up; exec sleep 600", needs=VETH)
            holder = stack.enter_context(started(command, tmp_path / f"{name}.log"))
            holder.await_line("up")
            networks.append(holder.popen.pid)
        inside = [["nsenter", f"--net=/proc/{pid}/ns/net"] for pid in networks]
        subprocess.run([*inside[0], *VETH, "netns", str(networks[1])], check=True)
        for host, interface in enumerate(("near", "far")):
            setup = f"ip address add 10.77.0.{host + 1}/24 dev {interface} && ip link set {interface} up"
            subprocess.run([*inside[host], "sh", "-c", setup], check=True)

        def boot(host, log):
            command = [
                *inside[host],
                *("unshare", "--pid", "--fork", "--kill-child", "--mount-proc"),
                *(*TORCHRUN, "--nnodes=2", "--max-restarts=3", f"--local-addr=10.77.0.{host + 1}"),
                *("--rdzv-backend=c10d", "--rdzv-endpoint=10.77.0.1:29400", "--rdzv-id=test"),
                f"--rdzv-conf=is_host={int(host == 0)},keep_alive_interval=2,keep_alive_max_attempt=5,read_timeout=200",
                *(SCRIPTS / "resumable.py", *strategies),
            ]
            variables = {"GLOO_SOCKET_IFNAME": ("near", "far")[host], "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
            return stack.enter_context(started(command, tmp_path / log, **variables))

        first, second = boot(0, "first.log"), boot(1, "second.log")
        first.await_line("holding")
        second.kill()
        (tmp_path / "hold").unlink()
        first.await_line("Lost the connection to another worker")
        boot(1, "replacement.log").finish()
        assert "starting after step 6" in first.finish()
    for strategy in strategies:
        for rank in range(2):
            jobs.assert_same(torch.load(tmp_path / f"{strategy}-{rank}.pt"), jobs.outcome(jobs.undisturbed()))


@pytest.mark.skipif(not all(map(shutil.which, ("srun", "slurmd", "slurmctld", "munged"))), reason="needs SLURM")
@pytest.mark.slow
def test_srun_gives_the_local_bits(tmp_path):
    with tempfile.TemporaryDirectory() as folder:  # short enough for the paths of sockets
        srun = ["srun", "--ntasks=2", "--kill-on-bad-exit", sys.executable, SCRIPTS / "resumable.py", "auto"]
        output = run(on_own_host("sh", SCRIPTS / "slurm.sh", folder, *srun, needs=VETH), tmp_path)
    assert output.count("starting after step 0") == 1
    for rank in range(2):
        jobs.assert_same(torch.load(tmp_path / f"auto-{rank}.pt"), jobs.outcome(jobs.undisturbed()))


@pytest.mark.skipif(shutil.which("slurmctld") is None, reason="needs SLURM")
@pytest.mark.slow
def test_the_manuals_batch_script_goes_on_through_a_time_limit_and_a_requeue(tmp_path):
    recipe = re.search(
        r"```sh\n(#!/bin/sh\n#SBATCH.*?)```", (ROOT / "docs/reference/clusters.md").read_text(), re.DOTALL
    )[1]
    (tmp_path / "job.sh").write_text(re.sub(r" --gpus-per-node=\d+", "", recipe))
    (tmp_path / "train.py").write_text(
        f"import runpy, sys; sys.argv[1:] = ['auto']; runpy.run_path('{SCRIPTS}/resumable.py')"
    )
    (tmp_path / "hold").touch()
    steps = [
        "sbatch --nodes=1 --ntasks-per-node=2 --time=3 --output=job.log job.sh",
        "until squeue --noheader --format %r | grep -q BeginTime; do sleep 1; done",
        "rm hold",
        "scontrol update JobId=1 StartTime=now",  # SLURM would hold it back for two minutes
        'while [ -n "$(squeue --noheader)" ]; do sleep 1; done',
        "scontrol show job 1",
    ]
    with tempfile.TemporaryDirectory() as folder:
        command = on_own_host("sh", SCRIPTS / "slurm.sh", folder, "sh", "-ec", "; ".join(steps), needs=VETH)
        output = run(command, tmp_path, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    assert "Restarts=1" in output and "JobState=COMPLETED" in output
    assert re.findall(r"starting after step (\d)", (tmp_path / "job.log").read_text()) == ["0", "6"]
    jobs.assert_same(torch.load(tmp_path / "auto-1.pt"), jobs.outcome(jobs.undisturbed()))


@pytest.mark.skipif(shutil.which("slurmctld") is None, reason="needs SLURM")
def test_a_script_that_is_typed_into_sruns_shell_waits_for_nobody(tmp_path):
    (tmp_path / "ask.py").write_text("from turret.distributed.launchers import detect; print('found', detect())")
    typed = f"echo '{sys.executable} ask.py; exit' | script --quiet --command 'srun --ntasks=2 --pty bash' /dev/null"
    with tempfile.TemporaryDirectory() as folder:
        assert "found None" in run(
            on_own_host("sh", SCRIPTS / "slurm.sh", folder, "sh", "-c", typed, needs=VETH), tmp_path
        )
    assert detect(SRUN | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(os.getpid())}).size == 4  # the task is Python


@pytest.mark.cuda
@pytest.mark.standin
def test_ranks_keep_the_gpus_that_they_have_set_and_abort_nccl_when_one_dies(tmp_path):
    with ExitStack() as stack:
        commands = [[sys.executable, SCRIPTS / "on_gpus.py", rank] for rank in range(2)]
        chief, other = (
            stack.enter_context(started(command, tmp_path / f"{rank}.log", GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=rank))
            for rank, command in enumerate(commands)
        )
        assert "on cuda:0" in other.finish(-9)
        output = chief.finish()
    assert all(text in output for text in ("on cuda:1", "aborted", "step 4 has been saved", "WorkerError"))
    resumed, calm = jobs.exact(run_dir=tmp_path / "run", devices=1), jobs.exact(devices=1)
    for each in (resumed, calm):
        each.fit(jobs.STEPS)
    jobs.assert_same(jobs.outcome(resumed), jobs.outcome(calm))


@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs the `ray` extra")
@pytest.mark.slow
def test_ray_train_gives_the_local_bits(tmp_path):
    example = ROOT / "examples/ray_train.py"
    with tempfile.TemporaryDirectory() as folder:  # short enough for the paths of sockets
        command = on_own_host(sys.executable, example, "--run-dir", "ray")
        run(command, tmp_path, HOME=folder, RAY_TMPDIR=folder, RAY_USAGE_STATS_ENABLED=0)
    runpy.run_path(str(example))["train"]({"run_dir": tmp_path / "local"})
    weights = [
        load_file(tmp_path / f"{name}/checkpoints/step-000000050/model.safetensors") for name in ("ray", "local")
    ]
    jobs.assert_same(*weights)
    assert '"2 x cpu"' in (tmp_path / "ray/run.json").read_text()


SRUN = {
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
    "SLURM_JOB_ID": "123456",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
}
TORCHRUN_VARIABLES = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "MASTER_ADDR": "a", "MASTER_PORT": "1"}


def test_srun_meets_on_its_first_host_at_a_port_of_its_step():
    launch = detect(SRUN)
    assert (launch.launcher, launch.rank, launch.size, launch.local_rank) == ("srun", 3, 4, 1)
    assert launch.address[0] == "gpu07"
    assert launch.address[1] != detect(SRUN | {"SLURM_STEP_ID": "1"}).address[1]
    assert detect(SRUN | {"MASTER_ADDR": "head", "MASTER_PORT": "7000"}).address == ("head", 7000)


def test_sbatch_without_srun_waits_for_nobody():
    assert detect({"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_JOB_ID": "1"}) is None
    assert detect({"LOCAL_RANK": ""}) is None


def test_torchrun_inside_srun_counts_as_torchrun():
    assert detect(SRUN | TORCHRUN_VARIABLES) == Launch("torchrun", 5, 8, 1)


@pytest.mark.parametrize("change", [{"RANK": "first"}, {"WORLD_SIZE": ""}, {"RANK": "8"}])
def test_bad_launcher_variable_is_named(change):
    with pytest.raises(turret.TurretError, match=next(iter(change))):
        detect(TORCHRUN_VARIABLES | change)


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("a", "a"), ("a.x,b.x", "a.x"), ("n[3,5-7],m", "n3"), ("rack[1-2]-gpu[07-09,12],login", "rack1-gpu07")],
)
def test_first_host_of_a_slurm_list(hosts, first):
    assert first_host(hosts) == first


def test_each_rank_takes_the_gpu_of_its_local_rank(monkeypatch):
    launch = Launch("torchrun", 5, 8, 1)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert launch.device("auto") == launch.device(8) == torch.device("cuda:1")
    assert launch.device(["cpu"] * 8) == torch.device("cpu")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # as under --gpus-per-task=1
    assert launch.device("auto") == torch.device("cuda:0")


@pytest.mark.parametrize(
    ("variables", "gpu"),
    [
        ({}, 1),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "2"}, 2),
        (SRUN | {"SLURM_PROCID": "5", "SLURM_LOCALID": "3"}, 3),
        (SRUN | {"SLURM_LOCALID": "0"}, 1),
    ],
)
def test_without_local_rank_the_ranks_still_spread_over_the_gpus(variables, gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert detect(TORCHRUN_VARIABLES | {"LOCAL_RANK": "-1"} | variables).device("auto").index == gpu
