"""Call a function once per device, in this process: the building block of a hand-written tower loop."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from turret.distributed.devices import Devices, resolve
from turret.errors import TurretError


def parallel_map(
    fn: Callable[..., Any] | Sequence[Callable[..., Any]], *args: Any, devices: Devices, **kwargs: Any
) -> Any:
    """Call `fn` once per device, in order, with that device as the default for new tensors.

    A list argument, or a list of functions, is scattered; anything else is repeated. Tuple and list
    results are transposed into a tuple of lists, dict results into a dict of lists. Any other results
    come back as a list. Arguments are not moved. GPUs overlap, since their kernels run asynchronously.

    >>> parallel_map(divmod, [7, 9], 2, devices=["cpu", "cpu"])
    ([3, 4], [1, 1])
    """
    places = resolve(devices)

    def for_device(name: str, value: Any) -> list[Any]:
        if not isinstance(value, list):
            return [value] * len(places)
        if len(value) != len(places):
            raise TurretError(
                f"{name} is a list of {len(value)}, but there are {len(places)} devices. "
                "Give one item per device, or a tuple to repeat it whole."
            )
        return value

    functions = for_device("`fn`", fn)
    by_position = [for_device(f"Argument {index + 1}", value) for index, value in enumerate(args)]
    by_name = {name: for_device(f"`{name}`", value) for name, value in kwargs.items()}
    results = []
    for i, place in enumerate(places):
        with place, torch.cuda.device(place) if place.type == "cuda" else nullcontext():
            results.append(functions[i](*(a[i] for a in by_position), **{k: v[i] for k, v in by_name.items()}))
    return _transposed(results)


def _transposed(results: list[Any]) -> Any:
    def form(result: Any) -> str:
        if isinstance(result, Mapping):
            return f"a dict of {sorted(map(repr, result))}"
        return f"{len(result)} values" if isinstance(result, tuple | list) else "one value"

    forms = [form(result) for result in results]
    if len(set(forms)) > 1:
        raise TurretError(f"`fn` must return the same form on every device, but it returned {forms}.")
    if isinstance(results[0], Mapping):
        return {key: [result[key] for result in results] for key in results[0]}
    if isinstance(results[0], tuple | list):
        return tuple(list(column) for column in zip(*results, strict=True))
    return results
