"""pandas' frames and series: tell whether one has changed, and give it a form that a checkpoint can hold."""

import importlib
import pickle
import sys
import zlib
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from turret.checksums import checksum


def kinds() -> tuple[Any, ...]:
    """The classes of frames and series, or an empty tuple if the user's code has not imported pandas."""
    pandas: Any = sys.modules.get("pandas")
    return (pandas.DataFrame, pandas.Series) if hasattr(pandas, "Series") else ()


def cost(frame: Any) -> int:
    """Estimate the cost of comparing a frame, as the size in bytes of an array that takes as long."""
    dtypes = frame.dtypes.tolist() if frame.ndim == 2 else [frame.dtype]
    return len(frame) * sum(256 if dtype == np.dtype(object) else 8 for dtype in dtypes)


class _WithoutCaches(pickle.Pickler):
    """Leaves out the caches that pandas adds to its arrays and dtypes when they are read."""

    def reducer_override(self, value: Any) -> Any:
        if not type(value).__module__.startswith("pandas."):
            return NotImplemented
        recipe = value.__reduce_ex__(5)
        if isinstance(recipe, str):
            return NotImplemented
        state = recipe[2] if len(recipe) > 2 else None
        parts = state if type(state) is tuple else [state]
        kept = [{k: v for k, v in part.items() if k != "_cache"} if type(part) is dict else part for part in parts]
        return *recipe[:2], [part for part in kept if not (part is None or (type(part) is dict and not part))]


def stamp(frame: Any) -> int:
    """Return a checksum that is valid within one process. Numeric and Arrow string columns are not copied."""
    sums: list[int] = []
    file = SimpleNamespace(write=lambda data: sums.append(zlib.crc32(data)))
    pickler = _WithoutCaches(file, 5, buffer_callback=lambda buffer: file.write(buffer.raw()))
    pickler.fast = True  # no memo: it must not matter whether equal cells are one object
    with suppress(Exception):  # a cell cannot be pickled
        pickler.dump(frame)
        return hash(tuple(sums))
    return fingerprint(frame)


def fingerprint(frame: Any) -> int:
    """Return a checksum that is the same in every process."""
    by_row = sys.modules["pandas"].util.hash_pandas_object
    try:
        return checksum(by_row(frame).to_numpy())
    except TypeError:  # a cell is a list
        return checksum(by_row(frame.astype(str)).to_numpy())


def overwrite(frame: Any, other: Any) -> None:
    type(frame).__init__(frame, other.copy())


def to_plain(frame: Any) -> dict[str, Any] | None:
    """Return the frame as plain data, or None if `from_plain` could not rebuild it exactly."""
    with suppress(Exception):
        table = frame if frame.ndim == 2 else frame.to_frame()
        plain = {
            "index": _axis(table.index),
            "labels": _axis(table.columns),
            "columns": [_column(table.iloc[:, at]) for at in range(table.shape[1])],
        } | ({} if frame.ndim == 2 else {"name": frame.name})
        again = from_plain(plain)
        if type(again) is type(frame) and again.equals(frame) and not frame.attrs:
            return plain
    return None


def _axis(index: Any) -> dict[str, Any]:
    return {"levels": [_column(index.get_level_values(at)) for at in range(index.nlevels)], "names": list(index.names)}


def _column(column: Any) -> dict[str, Any]:
    dtype = column.dtype
    if dtype.name == "category":
        return {"categories": _column(dtype.categories), "ordered": dtype.ordered, "codes": column.array.codes}
    if isinstance(dtype, np.dtype) and not dtype.hasobject:
        return {"dtype": dtype.str, "array": column.to_numpy().view(np.int64 if dtype.kind in "mM" else dtype)}
    missing = {} if isinstance(dtype, np.dtype) else {"na_value": None}
    return {"dtype": str(dtype), "items": column.to_numpy(object, **missing).tolist()}


def from_plain(plain: dict[str, Any]) -> Any:
    pd: Any = importlib.import_module("pandas")

    def column(saved: dict[str, Any]) -> Any:
        if "codes" in saved:
            return pd.Series(pd.Categorical.from_codes(saved["codes"], column(saved["categories"]), saved["ordered"]))
        values = saved["array"].view(saved["dtype"]) if "array" in saved else saved["items"]
        return pd.Series(values, dtype=saved["dtype"])

    def axis(saved: dict[str, Any]) -> Any:
        levels, names = [pd.Index(column(level)) for level in saved["levels"]], saved["names"]
        return levels[0].rename(names[0]) if len(levels) == 1 else pd.MultiIndex.from_arrays(levels, names=names)

    table = pd.DataFrame(dict(enumerate(map(column, plain["columns"]))))
    table.index, table.columns = axis(plain["index"]), axis(plain["labels"])
    return table.iloc[:, 0].rename(plain["name"]) if "name" in plain else table
