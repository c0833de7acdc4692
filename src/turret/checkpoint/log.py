"""metrics.jsonl: one JSON object per step."""

import codecs
import json
import math
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from turret.checkpoint import files
from turret.checkpoint.history import History
from turret.errors import logger

NAME = "metrics.jsonl"
_encode = json.JSONEncoder(allow_nan=False).encode
LINE_BYTES, FILE_BYTES = 16 << 20, 4 << 30
_BLOCK = 2000  # lines that are parsed at once


def as_json(metrics: dict[str, float]) -> dict[str, float | str]:
    """JSON has no NaN or infinity, so those become the strings that `float` reads."""
    return {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}


def from_json(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in metrics.items()}


def line(step: int, metrics: dict[str, float]) -> bytes:
    try:
        return (_encode({"step": step, **metrics}) + "\n").encode()
    except ValueError:
        return (_encode({"step": step, **as_json(metrics)}) + "\n").encode()


def _row(parsed: Any) -> tuple[int, dict[str, float]]:
    return int(parsed.pop("step")), from_json(parsed)


def read(path: Path, most: int = FILE_BYTES) -> bytes:
    """Read the file's lines until one is too long to be Turret's, or until `most` bytes have been read."""
    lines = bytearray()
    if path.is_file():
        with path.open("rb") as file:
            while len(lines) < most and 0 < len(line := file.readline(LINE_BYTES + 1)) <= LINE_BYTES:
                lines += line
    return bytes(lines)


def rows(content: bytes) -> Iterator[tuple[int, dict[str, float]]]:
    """Each readable line as (step, metrics), in rising order of step. The last line may be cut off."""
    lines, last = content.removeprefix(codecs.BOM_UTF8).splitlines(), 0
    for start in range(0, len(lines), _BLOCK):
        for step, metrics in _parse(lines[start : start + _BLOCK]):
            if step > last:
                last = step
                yield step, metrics


def _parse(lines: list[bytes]) -> list[tuple[int, dict[str, float]]]:
    try:
        return [_row(parsed) for parsed in json.loads(b"[" + b",".join(lines) + b"]")]
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        return [row for one in lines for row in _parse([one])] if len(lines) > 1 else []


def history_of(content: bytes) -> History:
    history = History()
    for step, metrics in rows(content):
        history.append(step, metrics)
    return history


class Log:
    """The file holds the closed steps, and after them the latest, whose line is rewritten if it gains metrics."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: list[bytes] = []
        self._length = 0  # of the closed lines that have been handed to `flush`
        self._crc = 0
        self._backlog = b""  # used by the writer thread: closed lines that a failed write has left over

    def rewind(self, step: int, mark: dict[str, int] | None) -> History:
        """Cut the file back to the steps before `step`, which `mark` describes, and return those."""
        with files.writing(self.path):
            if self.path.exists() and not self.path.is_file():
                self.path.rename(files.damaged_name(self.path))
            self.path.touch()
            content = read(self.path, (mark["bytes"] if mark else 0) + 4 * LINE_BYTES)
        kept = content[: mark["bytes"]] if mark else b""
        if content and not content.endswith(b"\n"):
            logger.warning("The last line of %s was cut off. It will be written again.", self.path)
        if mark and (len(kept), zlib.crc32(kept)) != (mark["bytes"], mark["crc32"]):
            spare = files.damaged_name(self.path)
            # A wrong step number must not hide the lines after it.
            readable = dict(_parse(content.removeprefix(codecs.BOM_UTF8).splitlines()))
            kept = b"".join(line(number, readable[number]) for number in sorted(readable) if 0 < number < step)
            files.replace(self.path, kept, keep_as=spare)
            logger.warning(
                "%s does not match the checkpoint's checksum of it. Training is not affected, but the history keeps "
                "only the %d readable lines of %d, and one may hold a wrong value. The file as found is in %s.",
                *(self.path, kept.count(b"\n"), step - 1, spare),
            )
        self._lines, self._length, self._crc, self._backlog = [], len(kept), zlib.crc32(kept), b""
        return history_of(kept)

    def close_step(self, step: int, metrics: dict[str, float]) -> None:
        self._lines.append(line(step, metrics))

    def flush(self, step: int, latest: dict[str, float]) -> tuple[Callable[[], None], dict[str, int]]:
        """A function that brings the file up to date, and the mark for a checkpoint of `step`."""
        closed, start = b"".join(self._lines), self._length
        self._lines, self._length, self._crc = [], start + len(closed), zlib.crc32(closed, self._crc)
        last = line(step, latest) if step else b""

        def write() -> None:
            offset = start - len(self._backlog)
            self._backlog += closed
            with files.writing(self.path), self.path.open("r+b") as file:
                file.seek(offset)
                file.write(self._backlog + last)
                file.truncate()
            self._backlog = b""

        return write, {"bytes": self._length, "crc32": self._crc}

    def size(self) -> int:
        return os.path.getsize(self.path) if self.path.exists() else -1
