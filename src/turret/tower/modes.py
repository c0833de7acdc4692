"""Set the modes that a tower runs in, for a while."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn

PRECISIONS = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}
_UNCHANGED = nullcontext()


def autocast(precision: str | None, device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, PRECISIONS[precision]) if precision else _UNCHANGED


def flags(model: nn.Module) -> dict[nn.Module, bool]:
    """Each module's train/eval flag."""
    return {module: module.training for module in model.modules()}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and then each module back in its own."""
    before = flags(model)
    model.eval()
    try:
        yield
    finally:
        if before[model]:
            model.train()  # for modules that override `train`
        for module, training in before.items():
            module.training = training
