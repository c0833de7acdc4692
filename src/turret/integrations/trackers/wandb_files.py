"""Read what a run's .wandb files hold. Only they can tell after a kill, which loses their buffered end."""

import glob
import json
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

_BLOCK = 32768  # the format is LevelDB's log, after a header
_MAGIC, _HEAD = b":W&B\xe1\xbe\x00", struct.Struct("<IHB")
_WHOLE, _FIRST, _LAST = 1, 2, 4


class Mark(NamedTuple):
    """How far a run has got."""

    step: int = 0
    keys: frozenset[str] | None = None  # the keys that it has of that step; None for all

    def __or__(self, other: "Mark") -> "Mark":
        if self.step != other.step:
            return self if self.step > other.step else other
        return Mark(self.step, None if self.keys is None or other.keys is None else self.keys | other.keys)


def logged_rows(folders: Iterable[str], run_id: str, token: str, axis: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's step and its values as JSON, oldest first.

    Each `wandb.init` wrote a file, in a folder that is named for its time. Those with `token` in the config count.
    """
    paths = {path.resolve() for folder in folders for path in Path(folder).glob(f"*/run-{glob.escape(run_id)}.wandb")}
    for path in sorted(paths, key=lambda path: path.parent.name.removeprefix("offline-")):
        is_ours = False
        for record in _records(path):
            is_ours = is_ours or any(token in item.value_json for item in record.config.update)
            row = {item.key or ".".join(item.nested_key): item.value_json for item in record.history.item}
            if is_ours and axis in row:
                yield int(json.loads(row[axis])), row


def _records(path: Path) -> Iterator[Any]:
    """Yield the file's records, up to the first that is cut off or damaged."""
    from wandb.proto import wandb_internal_pb2

    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            return
        record = b""
        while True:
            if (left := -file.tell() % _BLOCK) < _HEAD.size:
                file.read(left)
            if len(head := file.read(_HEAD.size)) < _HEAD.size:
                return
            checksum, length, kind = _HEAD.unpack(head)
            if zlib.crc32(bytes([kind]) + (data := file.read(length))) != checksum:
                return
            record = data if kind in (_WHOLE, _FIRST) else record + data
            if kind in (_WHOLE, _LAST):
                yield wandb_internal_pb2.Record.FromString(record)
