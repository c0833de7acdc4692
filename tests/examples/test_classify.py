"""The demo reaches its accuracy goals, and its loader names a damaged file."""

import gzip
import importlib
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import turret
from examples import images
from tests.helpers import counters

SCRIPT = Path(__file__).parents[2] / "examples" / "classify.py"
FASHION = Path("/usr/share/datasets/fashion-mnist")
IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
PIXELS = np.random.default_rng(0).integers(0, 256, (300, 6, 9), dtype=np.uint8)
CLASSES = (np.arange(300) % 3).astype(np.uint8)


def run(*options):
    command = [sys.executable, SCRIPT, *map(str, options)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400)


def accuracy(done):
    assert done.returncode == 0, done.stderr
    return float(re.search(r"test accuracy: ([\d.]+)%", done.stdout)[1])


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / IMAGES).write_bytes(idx(PIXELS[:200]))
    (tmp_path / LABELS).write_bytes(idx(CLASSES[:200]))
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(PIXELS[200:])))
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(idx(CLASSES[200:]))
    return tmp_path


def test_demo_reaches_97_percent_on_two_workers_and_shows_its_progress():
    done = run("--devices", 2)
    assert accuracy(done) >= 97
    assert re.search(r"examples per second: [1-9]", done.stdout)
    assert "loss" in done.stdout + done.stderr


@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.slow
def test_fashion_mnist_reaches_90_percent_on_two_cpu_workers():
    assert accuracy(run("--data", FASHION, "--steps", 700, "--devices", 2)) >= 90


@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.cuda
@pytest.mark.standin
@pytest.mark.slow
def test_it_does_so_on_two_gpus_too_with_no_wait_in_an_ordinary_step(monkeypatch, capsys):
    def counting(model, image, label):
        turret.log(f"waits {turret.context().tower}", counters().waits)
        return tower(model, image, label)

    monkeypatch.syspath_prepend(SCRIPT.parent)
    example, histories, fit = importlib.import_module("classify"), [], turret.Trainer.fit
    tower = example.tower
    monkeypatch.setattr(example, "tower", counting)
    monkeypatch.setattr(turret.Trainer, "fit", lambda *args, **kwargs: histories.append(fit(*args, **kwargs)))
    monkeypatch.setattr(sys, "argv", ["classify.py", "--data", str(FASHION), "--steps", "700", "--devices", "2"])
    example.main()
    assert float(re.search(r"test accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) >= 90
    for worker in (0, 1):
        counts = histories[0][f"waits {worker}"]
        waiting = {step for step in range(3, 700) if counts[step] != counts[step - 1]}
        assert waiting <= {100, 200, 400, 600}  # the workers are compared after step 100, and replay at the others


def test_cut_off_file_ends_the_script_with_one_line(folder):
    (folder / IMAGES).write_bytes(idx(PIXELS[:200])[:-1])
    done = run("--data", folder)
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert f"{folder / IMAGES} is cut off" in line


def test_plain_and_gzipped_files_load_as_written(folder):
    (train_images, train_labels), (test_images, test_labels) = images.load(str(folder))
    assert len(train_images) == len(train_labels) == 200
    expected = torch.tensor(PIXELS[:, None] / 255, dtype=torch.float32)
    torch.testing.assert_close(torch.cat([train_images, test_images]), expected)
    torch.testing.assert_close(torch.cat([train_labels, test_labels]), torch.arange(300) % 3)


def test_digits_are_split_without_overlap():
    (train, _), (test, _) = images.load(None)
    assert (train.shape, test.shape) == ((1437, 1, 8, 8), (360, 1, 8, 8))
    assert (train.min(), train.max()) == (0, 1)
    assert len(torch.cat([train, test]).unique(dim=0)) == 1797


def flip_a_byte(raw, at):
    return raw[:at] + bytes([raw[at] ^ 255]) + raw[at + 1 :]


DAMAGE = {
    "empty": (lambda raw: b"", "cut off"),
    "half a header": (lambda raw: raw[:9], "cut off"),
    "half the pixels": (lambda raw: raw[: len(raw) // 2], "cut off"),
    "half a gzip": (lambda raw: gzip.compress(raw)[:5000], "cut off"),
    "gzip with a wrong checksum": (lambda raw: flip_a_byte(gzip.compress(raw), 5000), "corrupt"),
    "gzip with a broken block": (lambda raw: flip_a_byte(gzip.compress(raw), 11), "corrupt"),
    "trailing bytes": (lambda raw: raw + b"\0", "corrupt"),
    "a web page": (lambda raw: b"<html>404 Not Found</html>", "not a 3-dimensional IDX file"),
    "labels for images": (lambda raw: idx(CLASSES), "not a 3-dimensional IDX file"),
    "no images": (lambda raw: idx(PIXELS[:0]), "no examples"),
    "fewer images than labels": (lambda raw: idx(PIXELS[:199]), "199 images.* 200 labels"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_damaged_file_is_named(folder, damage, message):
    (folder / IMAGES).write_bytes(damage((folder / IMAGES).read_bytes()))
    with pytest.raises(SystemExit, match=f"{IMAGES} .*{message}"):
        images.load(str(folder))


def test_missing_file_or_folder_is_named(folder):
    (folder / LABELS).unlink()
    with pytest.raises(SystemExit, match=f"{LABELS} is missing"):
        images.load(str(folder))
    with pytest.raises(SystemExit, match="nowhere is not a folder"):
        images.load(str(folder / "nowhere"))
