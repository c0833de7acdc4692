"""Recognise the kind of the `data` argument, and refuse what cannot be trained on."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from turret.data.datasets import DatasetSource
from turret.data.fields import collate_loosely, dimensions_by_field, is_array
from turret.data.iterables import IterableSource
from turret.data.lengths import GivenLengths, Lengths
from turret.data.per_tower import PerTower, PerTowerSource
from turret.data.rollouts import Rollouts
from turret.data.source import DEFAULT_BATCH_SIZE, Source
from turret.data.tensors import TensorSource
from turret.errors import TurretError, logger, whole_number


def _is_fields(data: Any) -> bool:
    return is_array(data) or isinstance(data, tuple | Mapping)


def _is_map_style(data: Any) -> bool:
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, IterableDataset)


def holds_examples(data: Any) -> bool:
    """Whether `data` can be indexed by example."""
    return _is_fields(data) or _is_map_style(data)


def source_of(data: Any, batch_size: int | None, lengths: GivenLengths = None) -> Source:
    """The source for `data`."""
    source = _filled(data, batch_size, lengths)
    if isinstance(data, IterableDataset) and batch_size is None:
        logger.warning(
            "Without `batch_size`, each item of this IterableDataset is taken for a whole batch, and cut along its "
            "first dimension. If that is meant, say so with DataLoader(data, batch_size=None)."
        )
    if source.batches == 0:
        raise TurretError(
            f"`data` is a DataLoader that gives no batch of its {source.length} examples. "
            "Lower its batch size, or set drop_last=False."
        )
    return source


def source_of_prompts(rollouts: Rollouts) -> Source:
    """The source whose batches are the prompts of the rounds."""
    prompts = rollouts.prompts
    if isinstance(prompts, PerTower):
        raise TurretError("The `prompts` of Rollouts cannot be a PerTower. Pass one dataset or stream of prompts.")
    if isinstance(prompts, DataLoader) and _batch_size_of(prompts) != rollouts.size:
        raise TurretError(
            f"The `size` of Rollouts is {rollouts.size}, but the DataLoader of its `prompts` has the batch size "
            f"{_batch_size_of(prompts)}. A batch is a round's prompts, so make the two equal."
        )
    try:
        source = source_of(prompts, rollouts.size)
    except TurretError as error:
        raise TurretError(f"In the `prompts` of Rollouts: {error}") from None
    source.collate = collate_loosely
    return source


def _filled(data: Any, batch_size: int | None, lengths: GivenLengths) -> Source:
    source = _recognise(data, None if batch_size is None else whole_number("batch_size", batch_size))
    if source.length == 0:
        raise TurretError("`data` is empty. Check the path or the filter that it came from.")
    if lengths is not None:
        source.cut_by(Lengths(lengths))
    return source


def source_beside(main: Source, data: Any, batch_size: int | None, lengths: GivenLengths) -> Source:
    """The source for other data of the same run. Data that holds examples takes the main batch size by default."""
    if batch_size is None and not isinstance(data, DataLoader | PerTower):  # those make their own batches
        may_hold_batches = isinstance(data, list) or not (holds_examples(data) or isinstance(data, tuple(BY_CLASS)))
        batch_size = main.batch_size_beside(data) if may_hold_batches else main.batch_size or DEFAULT_BATCH_SIZE
    return _filled(data, batch_size, lengths)


def source_to_evaluate(main: Source, data: Any, batch_size: int | None, lengths: GivenLengths) -> Source:
    """As `source_beside`, but a stream's first item may still show whether it is an example or a batch."""
    source = source_beside(main, data, batch_size, lengths)
    if batch_size is not None or lengths is not None or isinstance(data, DataLoader):
        return source
    # Only a collated training batch shows for sure whether a list's matrices are batches.
    if type(data) is list and main.runs_user_code and max(dimensions_by_field(data[0]).values(), default=0) > 1:
        source = IterableSource(data, source.batch_size)
    if isinstance(source, IterableSource):
        source.main = main
    return source


def _recognise(data: Any, batch_size: int | None) -> Source:
    for kind, make_source in BY_CLASS.items():
        if isinstance(data, kind):
            return make_source(data, batch_size)
    if isinstance(data, Rollouts):
        raise TurretError(
            "Rollouts can only be the Trainer's own `data`. Give an Objective data of its own. To evaluate or predict, "
            "pass the prompts, and a `tower` that generates."
        )
    if isinstance(data, str | bytes) or not (holds_examples(data) or isinstance(data, Iterable)):
        raise TurretError(
            f"`data` is a {type(data).__name__}. Pass tensors or arrays, a dataset, a DataLoader, an iterable "
            "or a turret.PerTower."
        )
    if hasattr(data, "iloc"):
        raise TurretError(f"`data` is a pandas {type(data).__name__}. Pass its columns as arrays, from to_numpy().")
    if isinstance(data, Mapping) and any(hasattr(split, "column_names") for split in data.values()):
        raise TurretError(f"`data` holds the splits {list(data)}. Pass one of them, as in data[{next(iter(data))!r}].")
    if batch_size is not None and holds_examples(data):
        return TensorSource(data, batch_size) if _is_fields(data) else DatasetSource(data, batch_size)
    if holds_examples(data) and not isinstance(data, list):
        raise TurretError("Pass `batch_size`, the number of examples in a step over all towers.")
    return IterableSource(data, batch_size)


def _batch_size_of(loader: DataLoader[Any]) -> int | None:
    return loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)


def _from_loader(loader: DataLoader[Any], batch_size: int | None) -> Source:
    samplers = (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
    if any(isinstance(sampler, DistributedSampler) for sampler in samplers):
        raise TurretError(
            "`data` has a DistributedSampler, but Turret splits each batch itself, so the data would be split "
            "twice. Remove the sampler (use shuffle=True), and give the loader the global batch size."
        )
    own = _batch_size_of(loader)
    if batch_size not in (None, own):
        raise TurretError(
            f"`batch_size` is {batch_size}, but the DataLoader has its own ({own}), which is the global batch. "
            "Leave `batch_size` out."
        )
    makes_own_batches = type(loader).__iter__ is not DataLoader.__iter__ or loader.batch_sampler is None
    if makes_own_batches or isinstance(loader.dataset, IterableDataset):
        return IterableSource(loader, None)
    return DatasetSource(loader.dataset, own, loader)


# Kinds of data recognised by class. Each function makes a `Source` from the data and its `batch_size`.
BY_CLASS: dict[type, Callable[[Any, int | None], Source]] = {DataLoader: _from_loader, PerTower: PerTowerSource}
