"""Matrix capsules with EM routing (Hinton, Sabour and Frosst, 2018), and a convolutional baseline.

A capsule is a 4×4 pose and an activation. Letters in shapes: N examples, I children of one parent,
P parent positions, J parent types. Children come first, so that all votes are one batched matrix product.
"""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LOG_2_PI_E = 1 + math.log(2 * math.pi)


@dataclass(frozen=True)
class Constants:
    """The constants of the routed layers. The defaults are the official release's."""

    iterations: int = 3
    inverse_temperature: float = 0.01  # λ
    class_inverse_temperature: float = 0.0025
    class_std: float = 0.01  # of the class layer's initial weights
    kappa: float = 5000.0  # the scale of β_a
    epsilon: float = 1e-7
    variance_floor: float = 5e-4  # a parent with a single child would otherwise reach zero variance
    sharpness: float = 1.0  # multiplies the E-step's logits
    detach: bool = False  # differentiate the last M-step only


CONSTANTS = {
    "official": Constants(),
    # Learns within hundreds of steps. The soft E-step lets three iterations train: see docs/reference/capsules.md.
    "quick": Constants(
        inverse_temperature=0.04, class_inverse_temperature=0.04, class_std=0.1, kappa=50.0, sharpness=0.125
    ),
}


def route(
    votes: Tensor, activation: Tensor, child: Tensor, beta_u: Tensor, beta_a: Tensor, constants: Constants
) -> tuple[Tensor, Tensor]:
    """Fits one Gaussian per parent to its children's votes.

    Takes votes (I, N, P, 16, J), activations (N, children), and the child (I, P) that cast each vote.
    Returns the parents' poses (N, P, 16, J) and activation logits (N, P, 1, J).
    """
    children = activation.shape[1]
    activation = activation[:, child].transpose(0, 1).contiguous()[..., None, None]
    assignment, mean = 1 / votes.shape[-1], 0.0
    for t in range(1, constants.iterations + 1):
        last = t == constants.iterations
        with torch.set_grad_enabled(torch.is_grad_enabled() and (last or not constants.detach)):
            # M-step: each parent moves to the votes assigned to it, and turns on if they agree.
            share = assignment * activation
            mass = share.sum(0) + constants.epsilon
            weight = share / mass
            mean = 0.9 * (weight * votes).sum(0) + 0.1 * mean
            distance = F.mse_loss(votes, mean.expand_as(votes), reduction="none")  # (V − μ)², in one pass
            variance = (weight * distance).sum(0) + constants.variance_floor
            log_det = variance.log().sum(-2, keepdim=True)
            cost = mass * (log_det + 16 * LOG_2_PI_E * beta_u) + constants.kappa * beta_a
            logit = -constants.inverse_temperature * (1 - 0.95**t) * cost
            if not last:
                # E-step: each child moves to the parents that explain its votes.
                misfit = (distance * (0.5 / variance)).sum(-2, keepdim=True)
                log_density = F.logsigmoid(logit) - log_det / 2 - misfit
                assignment = softmax_per_child(constants.sharpness * log_density, child, children)
    return mean, logit


def softmax_per_child(scores: Tensor, child: Tensor, children: int) -> Tensor:
    """Normalises scores (I, N, P, 1, J) over all parents, of every type and position, that see a child."""
    inputs, examples, positions = scores.shape[:3]
    # Receptive fields overlap, so several (I, P) slots hold the same child.
    slots = scores.logsumexp(-1).transpose(1, 2).reshape(inputs * positions, examples)
    index = child.reshape(-1, 1).expand_as(slots)
    zeros = slots.new_zeros(children, examples)
    peak = zeros.scatter_reduce(0, index, slots.detach(), "amax", include_self=False).gather(0, index)
    total = zeros.scatter_add(0, index, (slots - peak).exp()).gather(0, index).log() + peak
    return (scores - total.view(inputs, positions, examples, 1, 1).transpose(1, 2)).exp()


def truncated_normal(tensor: Tensor, std: float) -> Tensor:
    return nn.init.trunc_normal_(tensor, std=std, a=-2 * std, b=2 * std)


def initialised(layer: nn.Conv2d | nn.Linear, std: float) -> nn.Module:
    truncated_normal(layer.weight, std)
    if layer.bias is not None:
        nn.init.constant_(layer.bias, 0.1)
    return layer


class PrimaryCaps(nn.Module):
    """Turns features into a grid of poses (N, rows, columns, types, 16) and their activations."""

    def __init__(self, channels: int, types: int) -> None:
        super().__init__()
        self.pose = initialised(nn.Conv2d(channels, 16 * types, 1, bias=False), std=0.5)
        self.activation = initialised(nn.Conv2d(channels, types, 1, bias=False), std=3.0)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        pose = self.pose(features).movedim(1, -1).unflatten(-1, (-1, 16))
        return pose, torch.sigmoid(self.activation(features).movedim(1, -1) - 1)


class RoutedCaps(nn.Module):
    """What the convolutional and class layers share: children vote for parents, and the votes are routed."""

    def __init__(
        self, matrices: int, types: int, constants: Constants, std: float, beta_u: float, beta_a: float
    ) -> None:
        super().__init__()
        self.constants = constants
        self.weight = nn.Parameter(truncated_normal(torch.empty(matrices, 4, 4, types), std))
        self.beta_u = nn.Parameter(torch.full((types,), beta_u))
        self.beta_a = nn.Parameter(torch.full((types,), beta_a))

    def vote(self, pose: Tensor, child: Tensor) -> Tensor:
        """The votes (I, N, P, 16, J) of the children numbered in `child` (I, P)."""
        pose = pose.flatten(1, 3)[:, child].transpose(0, 1)
        weight = self.weight.flatten(2).repeat(len(child) // len(self.weight), 1, 1)
        votes = pose.reshape(len(child), -1, 4) @ weight
        return votes.view(*pose.shape, -1)


class ConvCaps(RoutedCaps):
    """Each parent sees 3×3 positions, with one matrix per (offset, child type, parent type)."""

    def __init__(self, child_types: int, types: int, stride: int, constants: Constants) -> None:
        super().__init__(9 * child_types, types, constants, std=0.3, beta_u=0.5, beta_a=0.5)
        self.stride = stride

    def forward(self, pose: Tensor, activation: Tensor) -> tuple[Tensor, Tensor]:
        numbers = torch.arange(activation[0].numel(), device=pose.device).view(activation.shape[1:])
        windows = numbers.unfold(0, 3, self.stride).unfold(1, 3, self.stride)  # (rows, columns, types, 3, 3)
        child = windows.permute(3, 4, 2, 0, 1).reshape(len(self.weight), -1)
        votes = self.vote(pose, child)
        pose, logit = route(votes, activation.flatten(1), child, self.beta_u, self.beta_a, self.constants)
        grid = windows.shape[:2]
        return pose.mT.unflatten(1, grid), logit.sigmoid().squeeze(2).unflatten(1, grid)


class ClassCaps(RoutedCaps):
    """One parent per class sees every child. Positions share matrices, and add their coordinates instead."""

    def __init__(self, child_types: int, classes: int, centres: Tensor, constants: Constants) -> None:
        constants = replace(constants, inverse_temperature=constants.class_inverse_temperature, epsilon=1e-5)
        super().__init__(child_types, classes, constants, constants.class_std, beta_u=2.0, beta_a=1.0)
        coordinates = torch.zeros(len(centres), len(centres), child_types, 16)
        coordinates[..., 0] = centres[None, :, None]
        coordinates[..., 1] = centres[:, None, None]
        self.register_buffer("coordinates", coordinates.view(-1, 1, 1, 16, 1), persistent=False)

    def forward(self, pose: Tensor, activation: Tensor) -> Tensor:
        child = torch.arange(len(self.coordinates), device=pose.device)[:, None]
        votes = self.vote(pose, child) + self.coordinates
        _, logit = route(votes, activation.flatten(1), child, self.beta_u, self.beta_a, self.constants)
        return logit.flatten(1)


@dataclass(frozen=True)
class Size:
    widths: tuple[int, int, int, int]  # A, B, C and D in the paper
    pixels: int = 28  # the side of the input
    stride: int = 2  # of the first ConvCaps


SIZES = {
    "tiny": Size((16, 4, 4, 4), pixels=16, stride=1),
    "small": Size((64, 8, 16, 16)),
    "default": Size((32, 32, 32, 32)),
}


class CapsuleNet(nn.Module):
    """Maps images (N, 1, pixels, pixels) to logits (N, classes); their sigmoids are the class activations."""

    def __init__(self, size: Size, constants: Constants, classes: int = 10) -> None:
        super().__init__()
        a, b, c, d = size.widths
        self.conv = initialised(nn.Conv2d(1, a, 5, stride=2), std=0.05)
        self.primary = PrimaryCaps(a, b)
        self.caps1 = ConvCaps(b, c, size.stride, constants)
        self.caps2 = ConvCaps(c, d, 1, constants)
        centres = (torch.arange(size.pixels) - size.pixels / 2) / 100
        for kernel, stride in [(5, 2), (3, size.stride), (3, 1)]:
            centres = centres.unfold(0, kernel, stride).mean(1)  # of each layer's receptive fields
        self.classes = ClassCaps(d, classes, centres, constants)

    def forward(self, image: Tensor) -> Tensor:
        capsules = self.primary(self.conv(image).relu())
        return self.classes(*self.caps2(*self.caps1(*capsules)))


def conv_net(pixels: int = 28, classes: int = 10, dropout: float = 0.0) -> nn.Module:
    """The official release's baseline: the capsules' first convolution, then one hidden layer."""
    side = (pixels - 5) // 2 + 1
    return nn.Sequential(
        initialised(nn.Conv2d(1, 32, 5, stride=2), std=0.05),
        nn.ReLU(),
        nn.Flatten(),
        initialised(nn.Linear(32 * side * side, 512), std=0.1),
        nn.ReLU(),
        nn.Dropout(dropout),
        initialised(nn.Linear(512, classes), std=0.1),
    )
