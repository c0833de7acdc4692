"""The capsule layers follow their equations, and the script trains them."""

import importlib
import math
import re
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import turret
from examples import images
from examples.capsule_layers import CONSTANTS, SIZES, CapsuleNet, ClassCaps, Constants, ConvCaps, conv_net

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("capsules")


def run(*options):
    command = [sys.executable, EXAMPLES / "capsules.py", *map(str, options)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout


def count(model):
    return sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize(("size", "parameters"), [("default", 318_420), ("small", 68_308), ("tiny", 6_788)])
def test_capsule_net_has_the_published_size_and_a_gradient_for_every_parameter(size, parameters):
    torch.manual_seed(0)
    model = CapsuleNet(SIZES[size], CONSTANTS["official"])
    assert count(model) == parameters
    logits = model(torch.rand(1, 1, SIZES[size].pixels, SIZES[size].pixels))
    assert logits.shape == (1, 10)
    logits[0, 3].backward()
    for name, p in model.named_parameters():
        assert p.grad.isfinite().all() and p.grad.any(), name


def test_baseline_has_the_published_size():
    assert count(conv_net()) == 2_365_770


def test_coordinates_are_the_centres_of_the_receptive_fields():
    coordinates = CapsuleNet(SIZES["small"], Constants()).classes.coordinates
    assert coordinates[:, 0, 0, 0, 0].unique().tolist() == pytest.approx([-0.06, -0.02, 0.02])


def naive_routing(votes, activation, layer, inverse_temperature, epsilon):
    """EM over `votes[child, parent]`, a pair at a time. A parent's last index is its type."""
    parents = sorted({j for _, j in votes})
    assignment = dict.fromkeys(votes, 1 / len(layer.beta_u))
    mean, logit = dict.fromkeys(parents, 0), {}
    for t in (1, 2, 3):
        density = {}
        for j in parents:
            r = {i: assignment[i, j] * activation[i] for i, parent in votes if parent == j}
            mass = sum(r.values()) + epsilon
            mean[j] = 0.9 * sum(r[i] * votes[i, j] for i in r) / mass + 0.1 * mean[j]
            variance = sum(r[i] * (votes[i, j] - mean[j]) ** 2 for i in r) / mass + 0.0005
            cost = variance.log().sum() + 16 * (1 + math.log(2 * math.pi)) * layer.beta_u[j[-1]]
            logit[j] = -inverse_temperature * (1 - 0.95**t) * (mass * cost + 5000 * layer.beta_a[j[-1]])
            gaussian = torch.distributions.Normal(mean[j], variance.sqrt())
            for i in r:
                density[i, j] = F.logsigmoid(logit[j]) + gaussian.log_prob(votes[i, j]).sum()
        for i in {i for i, _ in votes}:
            pairs = [pair for pair in votes if pair[0] == i]
            scores = layer.constants.sharpness * torch.stack([density[pair] for pair in pairs])
            assignment.update(zip(pairs, scores.softmax(0), strict=True))
    return torch.stack([mean[j] for j in parents]), torch.stack([logit[j] for j in parents])


def random_capsules(layer, *grid):
    """Two examples' poses and activations, for a layer whose βs are made to differ by type."""
    with torch.no_grad():
        layer.beta_u.uniform_()
        layer.beta_a.uniform_(-0.5, 0.5)
    pose = torch.randn(2, *grid, 16, dtype=torch.float64, requires_grad=True)
    return pose, torch.rand(2, *grid, dtype=torch.float64, requires_grad=True)


def assert_same_values_and_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    direction = torch.randn_like(actual)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, direction) for y in (actual, expected)))


# With a stride of 2, the last row of six is seen by no parent.
@pytest.mark.parametrize(("rows", "columns", "stride", "sharpness"), [(6, 5, 2, 1.0), (4, 5, 1, 0.125)])
def test_convolutional_routing_matches_a_naive_loop(rows, columns, stride, sharpness):
    torch.manual_seed(0)
    layer = ConvCaps(2, 3, stride, Constants(sharpness=sharpness)).double()
    pose, activation = random_capsules(layer, rows, columns, 2)
    weight = layer.weight.view(3, 3, 2, 4, 4, 3)
    votes = {}
    for y, x, dy, dx, b, c in product(
        range(0, rows - 2, stride), range(0, columns - 2, stride), *map(range, (3, 3, 2, 3))
    ):
        child = (y + dy, x + dx, b)
        votes[child, (y, x, c)] = (pose[1][child].view(4, 4) @ weight[dy, dx, b, :, :, c]).flatten()
    mean, logit = naive_routing(votes, activation[1], layer, 0.01, 1e-7)

    actual = torch.cat([output[1].flatten() for output in layer(pose, activation)])
    expected = torch.cat([mean.flatten(), logit.sigmoid()])
    assert_same_values_and_gradients(actual, expected, [pose, activation, *layer.parameters()])


def test_class_routing_matches_a_naive_loop():
    torch.manual_seed(0)
    centres = torch.tensor([-0.06, -0.02, 0.02])
    layer = ClassCaps(2, 4, centres, Constants()).double()
    pose, activation = random_capsules(layer, 3, 3, 2)
    votes = {}
    for y, x, b, c in product(*map(range, (3, 3, 2, 4))):
        vote = (pose[1, y, x, b].view(4, 4) @ layer.weight[b, :, :, c]).flatten()
        votes[(y, x, b), (c,)] = vote + F.pad(centres[[x, y]], (0, 14))
    _, logit = naive_routing(votes, activation[1], layer, 0.0025, 1e-5)
    inputs = [pose, activation, *layer.parameters()]
    assert_same_values_and_gradients(layer(pose, activation)[1], logit, inputs)


def test_margin_follows_its_schedule(script):
    assert [script.margin(n) for n in (0, 200_000, 10**7)] == pytest.approx([0.214, 0.595, 0.99], abs=5e-4)


def test_spread_loss_charges_false_classes_within_the_margin(script, monkeypatch):
    monkeypatch.setattr(script, "margin", lambda step: 0.3)
    logits = torch.tensor([[0.6, 0.5, 0.1, 0.7]]).logit()
    assert script.spread_loss(logits, torch.tensor([[0]])) == pytest.approx((0.2**2 + 0.4**2) / 4)
    assert script.spread_loss(logits, torch.tensor([[0, 3]])) == pytest.approx((0.2**2 + 0.1**2) / 8)


def test_softmax_loss_shares_the_target_among_true_labels(script):
    logits = torch.tensor([[1.0, -2.0, 0.5]])
    expected = F.cross_entropy(logits, torch.tensor([[0.5, 0.5, 0.0]]))
    torch.testing.assert_close(script.softmax_loss(logits, torch.tensor([[1, 0]])), expected)


def test_misses_are_true_labels_outside_the_top_k(script):
    logits = torch.tensor([4.0, 3.0, 2.0, 1.0]).expand(3, 4)
    assert script.missed(logits, torch.tensor([[1, 0], [0, 2], [2, 3]])).tolist() == [0, 1, 2]
    assert script.missed(logits, torch.tensor([[0], [1], [3]])).tolist() == [0, 1, 1]


def test_overlaid_image_shows_the_two_different_classes_of_its_labels(script):
    labels = torch.arange(30) % 3
    pictures = torch.zeros(30, 1, 28, 28)
    pictures[:, 0, 14, 14] = 2.0**labels / 8  # so that the total brightness tells the pair
    overlaid = script.Overlaid(pictures, labels)
    for index in range(30):
        picture, (first, second) = overlaid[index]
        assert first == labels[index] != second
        assert picture.sum() == (2**first + 2**second) / 8


def correct(output):
    return int(re.search(r"test correct: (\d+) of 360", output)[1])


@pytest.mark.slow
def test_tiny_model_reaches_90_percent_on_digits(script, capsys):
    script.main([])
    assert correct(capsys.readouterr().out) >= 0.9 * 360


@pytest.mark.slow
def test_weights_do_not_depend_on_the_number_of_devices(script, tmp_path):
    options = ["--overlay", "--steps", "10", "--run-dir"]
    output = run(*options, tmp_path / "two", "--devices", 2)
    assert correct(output) < int(re.search(r"test almost: (\d+) of 360", output)[1]) < 360
    script.main([*options, str(tmp_path / "one"), "--devices", "1"])
    one, two = (next(tmp_path.glob(f"{n}/checkpoints/*10/model.safetensors")) for n in ("one", "two"))
    assert one.read_bytes() == two.read_bytes()


def test_gradient_histograms_are_written(script, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    script.main(["--iterations", "1", "--steps", "4", "--histograms", "2", "--run-dir", str(tmp_path)])
    written = events.EventAccumulator(str(tmp_path / "tensorboard" / "histograms"), {"histograms": 0}).Reload()
    assert [event.step for event in written.Histograms("gradients/caps1.weight")] == [2, 4]


def test_baseline_learns_digits_with_sgd_and_a_stepped_rate(script, capsys):
    model = "--model conv --loss softmax --optimizer sgd --dropout 0.1 --steps 60"
    rate = "--lr 0.04 --decay-rate 0.5 --decay-steps 20 --staircase --lr-floor 0.015"
    history = script.main([*model.split(), *rate.split()])
    assert history["lr"] == pytest.approx([0.04] * 20 + [0.02] * 20 + [0.015] * 20)
    assert correct(capsys.readouterr().out) > 0.5 * 360


@pytest.mark.slow
def test_third_iteration_makes_the_gradient_rough_and_a_soft_e_step_smooths_it(script, tmp_path):
    """Prints the table in docs/reference/capsules.md under `pytest -s`."""
    script.main(["--sharpness", "1", "--steps", "100", "--run-dir", str(tmp_path)])
    (pictures, labels), _ = images.load(None)
    pictures, labels = F.interpolate(pictures[:64], 16, mode="bilinear"), labels[:64, None]

    def probe(**changes):
        """The gradient's norm, and its cosine with the gradient a tenth of an Adam step away."""
        model = CapsuleNet(SIZES["tiny"], replace(CONSTANTS["quick"], **{"sharpness": 1.0, **changes}))
        turret.load_weights(tmp_path, model)
        torch.manual_seed(0)
        gradients = []
        for _ in range(2):
            parts = torch.autograd.grad(script.spread_loss(model(pictures), labels), model.parameters())
            gradients.append(torch.cat([part.flatten() for part in parts]))
            for p in model.parameters():
                p.data += 0.001 * torch.randn_like(p)
        norm, cosine = gradients[0].norm(), torch.cosine_similarity(*gradients, dim=0)
        print(f"{changes}: norm {norm:.3f}, cosine {cosine:.2f}")
        return norm, cosine

    rough_norm, rough_cosine = probe(iterations=3)
    assert probe(iterations=4)[0] > 2 * rough_norm
    for changes in [{"iterations": 2}, {"detach": True}, {"sharpness": 0.125}]:
        norm, cosine = probe(**changes)
        assert norm < rough_norm / 2 and 1 - cosine < (1 - rough_cosine) / 4
