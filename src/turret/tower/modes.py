"""Set the modes that a tower runs in, for a while."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import nn

from turret.strategies.released import is_released
from turret.strategies.weights import Weights
from turret.torch_internals import patch

PRECISIONS = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}
_UNCHANGED = nullcontext()


def autocast(precision: str | None, device: torch.device, *, cache: bool = True) -> AbstractContextManager[object]:
    """Return autocast for `precision`. Interleaved towers clear each other's weight `cache`, which changes rounding."""
    return torch.autocast(device.type, PRECISIONS[precision], cache_enabled=cache) if precision else _UNCHANGED


def recurrent_layers(model: nn.Module) -> set[int]:
    """Return the `id` of each RNN module in the model."""
    return {id(module) for module in model.modules() if isinstance(module, nn.RNNBase)}


def weights_in_place(recurrent: set[int]) -> AbstractContextManager[object]:
    """Make `flatten_parameters` do nothing for these `recurrent_layers`, within the block.

    Under cuDNN it moves the weights to new memory, which changes no result, while the strategy steps the old memory.
    """
    if not recurrent:
        return _UNCHANGED
    flatten, undo = nn.RNNBase.flatten_parameters, ExitStack()
    undo.callback(patch(nn.RNNBase, "flatten_parameters", lambda rnn: None if id(rnn) in recurrent else flatten(rnn)))
    return undo


def flags(model: nn.Module) -> list[tuple[nn.Module, bool]]:
    """Each module, with its train/eval flag. A module's hash may change, so this is no dict."""
    return [(module, module.training) for module in model.modules()]


@contextmanager
def evaluating(model: nn.Module, *, weights: Weights | None = None) -> Iterator[None]:
    """Put the model in eval mode for the block, and then restore each module's own mode.

    A module's own `train` may write weights, as LoRA's merges them. With `weights`, it is therefore collective.
    """
    before, was_training = flags(model), model.training
    discards = weights is not None and not weights.keeps_writes
    custom = [module for module, _ in before if type(module).train is not nn.Module.train]
    parameters = {parameter for module in custom for parameter in module.parameters() if not is_released(parameter)}
    around: Callable[[], AbstractContextManager[object]] = weights.writing if weights and custom else nullcontext
    with around(), _in_place(parameters, discards):
        model.eval()
    try:
        yield
    except BaseException as error:
        if weights and error is not weights.group.shared_error:  # the other workers will not come
            around = nullcontext
        raise
    finally:
        if was_training:
            with around(), _in_place(parameters, discards):
                model.train()
        for module, training in before:
            module.training = training


@contextmanager
def _in_place(parameters: set[nn.Parameter], discard: bool) -> Iterator[None]:
    """Put parameters back afterwards in the memory that the strategy steps. Writes to them stay, unless `discard`."""
    homes = {parameter: parameter.data for parameter in parameters if not nn.parameter.is_lazy(parameter)}
    for parameter, home in homes.items() if discard else ():
        parameter.data = home.clone()
    try:
        yield
    finally:
        for parameter, home in homes.items():
            if parameter.data_ptr() != home.data_ptr():
                parameter.data = home if discard else home.copy_(parameter.data)
