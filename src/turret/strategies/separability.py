"""Step a tiny copy of an optimizer, to see whether its parameters can be stepped apart."""

import copy
import warnings
from collections import defaultdict
from contextlib import suppress

import torch
from torch import nn
from torch.optim import Optimizer

from turret import seeding
from turret.checksums import checksum
from turret.quantised import is_quantised
from turret.strategies.wrappers import (
    is_torchs,
    parameters_of,
    parts,
    plain_attributes,
    within,
)
from turret.torch_internals import optimizer_attributes, without_hooks


def _holds_tensors(optimizer: Optimizer) -> bool:
    return any(torch.is_tensor(part) for _, part in parts(plain_attributes(optimizer)))


def why_not_separable(optimizer: Optimizer) -> str | None:
    """Why stepping some parameters on one worker and the rest on another would give another result, if it would."""
    if is_torchs(optimizer):
        return None
    outside = "keeps state outside `optimizer.state`"
    if len(within(optimizer)) > 1 or _holds_tensors(optimizer):
        return outside
    count = len(parameters_of(optimizer))
    try:
        with warnings.catch_warnings(action="ignore"), seeding.preserved(parameters_of(optimizer)[0].device):
            whole, groups, in_attributes = _dry_run(optimizer, range(count))
            if in_attributes:
                return outside
            halves = [_dry_run(optimizer, range(first, count, 2)) for first in range(min(count, 2))]
    except Exception:  # it needs the real shapes. The workers' checksums still guard its groups.
        return None
    if whole != {at: weight for weights, *_ in halves for at, weight in weights.items()}:
        return "draws random numbers, or steps one parameter by the gradients of others"
    return "counts in its groups" if any(each != groups for _, each, _ in halves) else None


def needs_every_gradient(optimizer: Optimizer) -> bool:
    """Whether the optimizer's `step` fails if some of its parameters have no gradient."""
    if is_torchs(optimizer):
        return False
    works = []
    count = len(parameters_of(optimizer))
    for stepped in range(count), range(1, count):
        quietly = warnings.catch_warnings(action="ignore")
        with suppress(Exception), quietly, seeding.preserved(parameters_of(optimizer)[0].device):
            _dry_run(optimizer, stepped)
            works.append(stepped.start)
    return works == [0] and count > 1


def can_leave_out(optimizer: Optimizer) -> bool:
    """Whether the optimizer steps parameters the same way when the others are taken out of its groups."""
    if is_torchs(optimizer):
        return True
    count = len(parameters_of(optimizer))
    try:
        with warnings.catch_warnings(action="ignore"), seeding.preserved(parameters_of(optimizer)[0].device):
            whole = _dry_run(optimizer, range(count))[0]
            shares = range(0, count, 2), range(1, count, 2), range(count - 1, count), range(0)
            return all(_dry_run(optimizer, share, alone=True)[0].items() <= whole.items() for share in shares)
    except Exception:
        return False


def can_step_in_parts(optimizer: Optimizer) -> bool:
    """Whether two calls of `step`, each with some of the gradients, give the result of one call with all."""
    if is_torchs(optimizer):
        return True
    every = range(len(parameters_of(optimizer)))
    try:
        with warnings.catch_warnings(action="ignore"), seeding.preserved(parameters_of(optimizer)[0].device):
            return _dry_run(optimizer, every) == _dry_run(optimizer, every, calls=2)
    except Exception:
        return False


def _dry_run(
    optimizer: Optimizer, stepped: range, *, alone: bool = False, calls: int = 1
) -> tuple[dict[int, int], int, bool]:
    """Step a copy that has tiny parameters, some of them with gradients. If `alone`, its groups have only those.

    Each update takes so many `calls`, among which the gradients are dealt out.

    Returns the stepped parameters' checksums, the copy's checksum, and whether it keeps state in attributes:
    any on the parameters, or tensors on itself.
    """
    originals, generator = parameters_of(optimizer), torch.Generator().manual_seed(0)

    def noise(like: torch.Tensor) -> torch.Tensor:
        values = torch.randn([min(size, 4) for size in like.shape], generator=generator, device="cpu")
        return 10 * values.to(like.device, like.dtype if like.is_floating_point() or like.is_complex() else None)

    tiny = [nn.Parameter(noise(parameter)) for parameter in originals]
    own = optimizer_attributes(optimizer) | {"defaults": optimizer.defaults, "param_groups": optimizer.param_groups}
    twin = object.__new__(type(optimizer))
    copies = dict(zip(map(id, originals), tiny, strict=True))
    vars(twin).update(copy.deepcopy(own, copies))
    for parameter, original in zip(tiny, originals, strict=True):
        vars(parameter).update({} if is_quantised(original) else copy.deepcopy(vars(original), copies))
    at_first = checksum(list(map(vars, tiny)))
    vars(twin).update(without_hooks(optimizer), state=defaultdict(dict))
    kept = {id(tiny[at]) for at in stepped}
    for group in twin.param_groups:
        group["params"] = [parameter for parameter in group["params"] if not alone or id(parameter) in kept]
        if group.get("lr") == 0:  # as at the start of a warm-up
            group["lr"] = 0.01
    for step in range(3):
        gradients = list(map(noise, tiny))
        for call in range(calls):
            for at, parameter in enumerate(tiny):
                parameter.grad = gradients[at] if at in stepped and at % calls == call else None
            seeding.seed_all(step, tiny[0].device)
            twin.step()
    groups = [{name: value for name, value in group.items() if name != "params"} for group in twin.param_groups]
    numbers = [value for value in optimizer_attributes(twin).values() if isinstance(value, int | float)]
    weights = {at: checksum(tiny[at]) for at in stepped}
    return weights, checksum([groups, numbers]), checksum(list(map(vars, tiny))) != at_first or _holds_tensors(twin)
