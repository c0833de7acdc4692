"""A model that is built on disk is the ordinary model, with its large weights in files."""

import copy
import gc
import os
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import turret
from benchmarks.processes import unevictable
from tests.disk.large import WIDTH, assert_same, exact, in_memory, is_in_a_file, mapped_files, net, outcome
from turret.disk import scratch


def square():
    return nn.Linear(WIDTH, WIDTH, bias=False)


def tied():
    model = nn.Sequential(nn.Embedding(WIDTH, WIDTH), square(), square())
    model[2].weight = model[0].weight
    return model


def filled_later():
    values = torch.zeros(WIDTH, WIDTH)
    model = nn.ParameterList([nn.Parameter(values), square().weight, square().weight])
    values.normal_()
    return model


def replaced_data():
    model = nn.Sequential(square(), square())
    model[0].weight.data = torch.randn(WIDTH, WIDTH).t()
    return model


def assigned():
    with torch.device("meta"):
        model = square()
    model.load_state_dict({"weight": torch.randn(WIDTH, WIDTH)}, assign=True)
    return model


def in_a_thread():
    built = []
    thread = threading.Thread(target=lambda: built.append(nn.Sequential(square(), square())))
    thread.start()
    thread.join()
    return built[0]


BUILDS = {
    "plain": net,
    "tied": tied,
    "copies of a layer": lambda: nn.ModuleList(map(copy.deepcopy, [square()] * 3)),
    "another dtype": lambda: net().double(),
    "filled through an alias": filled_later,
    "replaced data": replaced_data,
    "assigned": assigned,
    "in a thread": in_a_thread,
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(square()),
    "LSTM": lambda: nn.LSTM(WIDTH, WIDTH // 4),
}


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_the_model_has_the_values_of_an_ordinary_build_and_its_large_weights_in_files(build, disk):
    torch.manual_seed(0)
    expected, next_draw = build(), torch.rand(3)
    torch.manual_seed(0)
    with turret.on_disk(disk / "new"):
        model = build()
    assert_same(model.state_dict(), expected.state_dict())
    assert torch.equal(torch.rand(3), next_draw)
    for weight, twin in zip(model.parameters(), expected.parameters(), strict=True):
        assert (type(weight), weight.stride()) == (nn.Parameter, twin.stride())
        assert is_in_a_file(weight, disk) == (weight.nbytes >= 1 << 20)
    assert not is_in_a_file(square().weight, disk) and not os.listdir(disk / "new")
    del model, weight
    gc.collect()
    assert mapped_files(disk) == 0


def test_a_view_of_a_weight_stays_one(disk):
    with turret.on_disk(disk):
        model = nn.Sequential(square())
        row = model[0].weight.detach()[0]
        model.append(square())
    row.fill_(7)
    assert (model[0].weight[0] == 7).all()


def test_weights_move_as_they_are_made_and_need_no_descriptors(disk):
    opened = len(os.listdir("/proc/self/fd"))
    with turret.on_disk(disk):
        layers = [square() for _ in range(20)]
        assert sum(is_in_a_file(layer.weight, disk) for layer in layers) == 19
    assert len(os.listdir("/proc/self/fd")) <= opened


def test_the_memory_that_the_weights_have_left_goes_back_to_the_system(disk):
    layer, before = nn.Linear(1024, 1024), unevictable([psutil.Process()])
    with turret.on_disk(disk):
        layers = [copy.deepcopy(layer) for _ in range(40)]
        during = unevictable([psutil.Process()])
    assert during - before < len(layers) * layer.weight.nbytes / 4


@given(
    shape=st.lists(st.integers(0, 40), max_size=4),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.complex64, torch.int8]),
    is_transposed=st.booleans(),
)
def test_a_scratch_tensor_holds_what_is_written(shape, dtype, is_transposed):
    values = torch.randint(100, shape).to(dtype)
    values = values.permute(*reversed(range(values.dim()))) if is_transposed and shape else values
    tensor = scratch.empty_like(values, Path("/var/tmp")).copy_(values)
    assert torch.equal(tensor, values) and tensor.stride() == torch.empty_like(values).stride()


@pytest.mark.parametrize(("devices", "strategy"), [(1, "auto"), (2, "auto"), (2, "fully_sharded")])
def test_a_script_that_is_all_one_block_trains_saves_and_resumes_to_the_same_bits(devices, strategy, disk, tmp_path):
    with turret.on_disk(disk):
        for steps in (2, 4):
            run = exact(devices=devices, strategy=strategy, run_dir=tmp_path)
            run.fit(steps)
    assert_same(outcome(run), in_memory(4))


@pytest.mark.parametrize("use", [turret.on_disk, lambda folder: exact(strategy=turret.FullySharded(offload=folder))])
def test_an_unfit_folder_is_refused_at_once(use, disk):
    (disk / "file").touch()
    problems = {"/dev/shm": "is in memory.*on a disk", disk / "file": "that you can write to"}
    problems |= {"/proc/turret": "that you can write to", "s3://bucket/x": "local disk", "": "local disk", 3: "local"}
    for folder, problem in problems.items():
        with pytest.raises(turret.TurretError, match=problem), use(folder):
            pass
    assert "data" not in vars(torch.Tensor)


def test_a_weight_that_finds_no_room_is_an_error_that_leaves_torch_as_it_was(disk):
    limits, new = resource.getrlimit(resource.RLIMIT_FSIZE), nn.Parameter.__new__
    with pytest.raises(turret.TurretError, match=r"1,073,741,824 bytes in .*File too large"), turret.on_disk(disk):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 29, limits[1]))
        try:
            nn.ParameterList(nn.Parameter(torch.empty(size)) for size in (1 << 28, 1))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert nn.Parameter.__new__ is new


KILLED = """
import os, signal, sys, turret
from tests.disk.large import exact, mapped_files, net

def die(_):
    print(mapped_files(sys.argv[1]), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

with turret.on_disk(sys.argv[1]):
    model = net()
exact(model, strategy=turret.FullySharded(offload=sys.argv[1]), callbacks=[turret.at(2, die)]).fit(3)
"""


@pytest.mark.slow
def test_no_file_outlasts_a_kill(disk):
    command = [sys.executable, "-c", KILLED, disk]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert done.returncode == -signal.SIGKILL and int(done.stdout) > 3, done.stderr
    assert not os.listdir(disk)
