"""Compute metrics that are not means: the chief gives exposed values to the user's scorers."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import nn

from turret import seeding
from turret.data.source import describe
from turret.errors import TurretError, listed
from turret.objects.trees import branches, map_tensors
from turret.step.joining import Joiner, joined
from turret.step.reordering import Exposed, in_data_order
from turret.tower.binding import sketch

_MOST_NUMBERS = 1000  # in a vector, each of which becomes a metric


class Scores(dict[str, float]):
    """An evaluation's metrics. `weightless` names the means that it lacks because all their weights were 0."""

    weightless: frozenset[str] = frozenset()


def _is_incremental(scorer: Any) -> bool:
    return all(callable(getattr(scorer, method, None)) for method in ("update", "compute", "reset"))


def checked_scorers(metrics: Any) -> dict[str, Any]:
    """The argument `metrics` as a dict, or an error."""
    example = 'as in {"scores": BinaryAUROC()} for turret.expose("scores", (logits, labels))'
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping) or _is_incremental(metrics):
        raise TurretError(f"`metrics` must map exposed names to scorers, {example}, not be a {type(metrics).__name__}.")
    for name, scorer in metrics.items():
        if not isinstance(name, str) or isinstance(scorer, type) or not (_is_incremental(scorer) or callable(scorer)):
            raise TurretError(
                f"`metrics` maps {name!r} to {scorer!r}. It must map an exposed name to a function, or to an object "
                f"with update, compute and reset, {example}."
            )
    owners = [id(scorer) for scorer in metrics.values() if _is_incremental(scorer)]
    if len(set(owners)) < len(owners):
        raise TurretError("`metrics` has one object under two names, which would mix their values. Make one for each.")
    return dict(metrics)


class Scoring:
    """The scorers of one evaluation. Within `running`, `add` each batch, and then take the `results`."""

    def __init__(self, scorers: dict[str, Any], seed: int, device: torch.device) -> None:
        self._scorers = scorers
        self._joiners: dict[str, Joiner] = {}
        self._key = seeding.base(seed, "scoring")
        self._device = device

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as undo:
            for name, scorer in self._scorers.items():
                if _is_incremental(scorer):
                    with self._calling(name):
                        scorer.reset()
                    undo.callback(scorer.reset)
                for part in _modules(scorer):
                    # torchmetrics would wait for the other ranks of a process group that the script has made.
                    if hasattr(part, "distributed_available_fn"):
                        undo.callback(setattr, part, "distributed_available_fn", part.distributed_available_fn)
                        part.distributed_available_fn = _no  # type: ignore[assignment]
            yield

    @contextmanager
    def _calling(self, name: str) -> Iterator[None]:
        self._key += 1
        try:
            with seeding.preserved(self._device), torch.no_grad():
                seeding.seed_all(self._key, self._device)  # or its draws would depend on the chief's last tower
                yield
        except Exception as error:
            raise TurretError(f"The scorer of `{name}` raised {describe(error)}") from error

    def add(self, towers: list[Exposed]) -> None:
        """Take in what each tower of one batch has exposed."""
        for name, scorer in self._scorers.items():
            ordered = in_data_order(name, towers, needs_order=not _is_incremental(scorer))
            pieces = [map_tensors(_widened, piece) for piece in ordered]
            if _is_incremental(scorer):
                self._feed(name, scorer, pieces)
                continue
            for piece in pieces:
                if name in self._joiners:
                    self._joiners[name].add(piece)
                else:
                    self._joiners[name] = Joiner(name, piece, ragged=True)

    def _feed(self, name: str, scorer: Any, pieces: list[Any]) -> None:
        if len(set(map(_row_shapes, pieces))) == 1:  # each tower may have padded its own examples
            pieces = [joined(name, pieces)]
        with self._calling(name):
            for piece in pieces:
                scorer.update(*_arguments(scorer, piece))

    def results(self, logged: Mapping[str, float]) -> dict[str, float]:
        """Return the scorers' metrics. Raise if a name is used twice, or is among the `logged`."""
        metrics: dict[str, float] = {}
        for name, scorer in self._scorers.items():
            whole = self._joiners.pop(name).result() if name in self._joiners else None
            with self._calling(name):
                result = scorer.compute() if _is_incremental(scorer) else scorer(*_arguments(scorer, whole))
            found: dict[str, float] = {}
            for key, value in result.items() if isinstance(result, Mapping) else [(name, result)]:
                found |= _numbers(name, key, value)
            if taken := [key for key in found if key in metrics or key in logged]:
                raise TurretError(
                    f"The scorer of `{name}` gives {listed(taken)}, which this evaluation has already. Rename one."
                )
            metrics |= found
        return metrics


def _row_shapes(value: Any) -> frozenset[Any]:
    if isinstance(value, torch.Tensor | np.ndarray):
        return frozenset([tuple(value.shape[1:])])
    found = None if isinstance(value, list) else branches(value)
    return frozenset(zip(found[0], map(_row_shapes, found[1]), strict=True) if found else ())


def _no() -> bool:
    return False


def _modules(scorer: Any) -> list[nn.Module]:
    return list(scorer.modules()) if isinstance(scorer, nn.Module) else []


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """Cast half precision to float32, since NumPy has no bfloat16 and a sigmoid in half precision makes ties."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _arguments(scorer: Any, value: Any) -> tuple[Any, ...]:
    devices = (getattr(part, "device", None) for part in _modules(scorer))
    if device := next((each for each in devices if isinstance(each, torch.device)), None):
        value = map_tensors(lambda tensor: tensor.to(device), value)
    return value if isinstance(value, tuple) else (value,)


def _numbers(scorer: str, key: Any, value: Any) -> dict[str, float]:
    plain = value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value
    is_vector = isinstance(plain, list) and len(plain) <= _MOST_NUMBERS
    found: dict[str, Any] = {f"{key}_{at}": item for at, item in enumerate(plain)} if is_vector else {str(key): plain}
    if not all(isinstance(item, Real) for item in found.values()):
        raise TurretError(
            f"The scorer of `{scorer}` gave {sketch(value)} for {key!r}. It must give a number, a vector of at most "
            f"{_MOST_NUMBERS}, or a dict of those. For anything else, use trainer.predict."
        )
    return {name: float(item) for name, item in found.items()}
