"""The inpainting GAN learns, draws what it did, and does not depend on the number of devices."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

SCRIPT = Path(__file__).parents[2] / "examples" / "inpaint.py"


def run(folder, steps, devices):
    options = ["--steps", str(steps), "--devices", str(devices), "--run-dir", "run", "--picture", "out.png"]
    done = subprocess.run([sys.executable, SCRIPT, *options], cwd=folder, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    errors = {name: float(value) for name, value in re.findall(r"error, (.+): +([\d.]+)", done.stdout)}
    metrics = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
    return errors, metrics


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inpaint")
    return folder, *run(folder, steps=200, devices=2)


@pytest.mark.slow
def test_generator_beats_the_mean_image_on_held_out_digits(trained):
    _, errors, _ = trained
    assert errors["generator"] < 0.85 * errors["mean image"]


@pytest.mark.slow
def test_critic_tells_filled_from_true_with_a_slope_near_one(trained):
    _, _, metrics = trained
    assert np.mean([row["critic/distance"] for row in metrics[-20:]]) > 0.1
    assert np.mean([row["critic/penalty"] for row in metrics[-20:]]) < 0.05


@pytest.mark.slow
def test_picture_shows_masked_filled_and_true_images(trained):
    folder, _, _ = trained
    masked, filled, true = np.split(np.asarray(Image.open(folder / "out.png")).astype(int), 3)
    hole = masked[..., 0] != masked[..., 1]  # red, where all else is grey
    assert hole.sum() == 16 * 32 * 32
    assert (masked[~hole] == true[~hole]).all()
    assert (filled[~hole] == true[~hole]).all()
    assert 0 < np.abs(filled - true)[hole].mean() < true[hole].mean()  # no copy, but better than black


@pytest.mark.slow
def test_one_device_follows_the_same_path_as_two(trained, tmp_path):
    _, _, two = trained
    _, one = run(tmp_path, steps=5, devices=1)
    for name in ("error", "critic/loss"):
        assert [row[name] for row in one] == pytest.approx([row[name] for row in two[:5]], rel=1e-3)
