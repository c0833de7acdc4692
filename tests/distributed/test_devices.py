"""The `devices` argument, and parallel_map."""

import os

import pytest
import torch

import turret
from turret.distributed import devices

CPU = torch.device("cpu")
LOADS = "GPU-a, 30000, 99\nGPU-b, 4, 0\nGPU-c, 4, 80\nGPU-d, 900, [N/A]\n"


def gpus(*indices):
    return [torch.device("cuda", index) for index in indices]


@pytest.fixture
def four_gpus(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(devices, "identity", lambda device: "dcba"[device.index])  # not in nvidia-smi's order
    tool = tmp_path / "nvidia-smi"
    tool.write_text(f"#!/bin/sh\nprintf '{LOADS}'")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)


def test_without_gpus_a_count_means_cpu_workers():
    assert devices.resolve("auto") == devices.resolve("cpu") == [CPU]
    assert devices.resolve(3) == devices.resolve(["cpu", CPU, "cpu:0"]) == [CPU] * 3


def test_count_takes_the_least_busy_gpus(four_gpus):
    assert devices.resolve("auto") == devices.resolve(4) == gpus(0, 1, 2, 3)
    assert devices.resolve(1) == gpus(2)
    assert devices.resolve(2) == gpus(1, 2)
    assert devices.resolve(3) == gpus(0, 1, 2)
    assert devices.resolve(["cuda", "cuda:0", "cuda:3"]) == gpus(0, 0, 3)


@pytest.mark.parametrize("loads", ["", "NVIDIA-SMI has failed, sorry\n"])
def test_without_loads_the_first_gpus_are_taken(loads):
    assert devices.least_busy(2, list("abc"), loads) == [0, 1]


@pytest.mark.parametrize("asked", [0, -1, 2.0, True, None, 5, "2", "tpu", "meta", "cuda:4", [], [0], ["cpu", "cuda"]])
def test_impossible_devices_are_refused_by_name(asked, four_gpus):
    with pytest.raises(turret.TurretError, match="`devices`"):
        devices.resolve(asked)


def test_parallel_map_deals_out_lists_and_repeats_the_rest():
    def call(x, pair, *, scale):
        return x * scale + sum(pair)

    assert turret.parallel_map(call, [1, 2], (10, 20), scale=[2, 3], devices=2) == [32, 36]
    assert turret.parallel_map([min, max], (1, 5), devices=["cpu", "cpu"]) == [1, 5]


def test_parallel_map_transposes_results():
    assert turret.parallel_map(divmod, [7, 9], 2, devices=2) == ([3, 4], [1, 1])
    assert turret.parallel_map(lambda x: [x, -x], [1, 2], devices=2) == ([1, 2], [-1, -2])
    assert turret.parallel_map(lambda x: {"a": x}, [1, 2], devices=2) == {"a": [1, 2]}


def test_parallel_map_keeps_the_graph():
    weight = torch.tensor(2.0, requires_grad=True)
    sum(turret.parallel_map(torch.mul, weight, [3.0, 4.0], devices=2)).backward()
    assert weight.grad == 7


def test_parallel_map_refuses_uneven_lists_and_results():
    with pytest.raises(turret.TurretError, match="Argument 2 is a list of 3, but there are 2 devices"):
        turret.parallel_map(divmod, 1, [1, 2, 3], devices=2)
    with pytest.raises(turret.TurretError, match="same form"):
        turret.parallel_map(lambda n: (0,) * n, [1, 2], devices=2)
