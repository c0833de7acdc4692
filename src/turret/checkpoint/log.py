"""metrics.jsonl: one JSON object per step."""

import codecs
import json
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from turret.checkpoint import files
from turret.checkpoint.history import History
from turret.errors import logger

NAME = "metrics.jsonl"
_encode = json.JSONEncoder(allow_nan=False).encode
LINE_BYTES, FILE_BYTES = 16 << 20, 4 << 30
MOST_STEPS = 1 << 62  # a History counts steps in 64 bits
_BLOCK_BYTES = 1 << 18  # that are read and parsed at once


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
    if (step := int(parsed.pop("step"))) >= MOST_STEPS:
        raise OverflowError(step)
    return step, from_json(parsed)


def read(path: Path, most: int = FILE_BYTES, start: int = 0) -> Iterator[bytes]:
    """Yield the bytes from `start` up to `most` in blocks of whole lines, until a line is too long to be Turret's."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        file.seek(min(start, most))
        while block := file.read(min(_BLOCK_BYTES, most - file.tell())):
            rest = file.readline(min(LINE_BYTES, most - file.tell()))
            if len(rest) == LINE_BYTES:
                yield block[: block.rfind(b"\n") + 1]
                return
            yield block + rest


def lines_of(block: bytes) -> list[bytes]:
    return [line for line in block.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True) if not line.isspace()]


def rows(blocks: Iterable[bytes]) -> Iterator[tuple[int, dict[str, float]]]:
    """Each readable line as (step, metrics), in rising order of step. The last line may be cut off."""
    last = 0
    for block in blocks:
        for step, metrics in _parse(lines_of(block)):
            if step > last:
                last = step
                yield step, metrics


def _parse(lines: list[bytes]) -> list[tuple[int, dict[str, float]]]:
    try:
        return [_row(parsed) for parsed in json.loads(b"[" + b",".join(lines) + b"]")]
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        return [row for one in lines for row in _parse([one])] if len(lines) > 1 else []


def history_of(blocks: Iterable[bytes], before: int = MOST_STEPS) -> History:
    history = History()
    for step, metrics in rows(blocks):
        if step < before:
            history.append(step, metrics)
    return history


def _mark_of(blocks: Iterable[bytes]) -> tuple[int, int]:
    length = crc = 0
    for block in blocks:
        length, crc = length + len(block), zlib.crc32(block, crc)
    return length, crc


class Log:
    """The file holds the closed steps, and after them the latest, whose line is rewritten if it gains metrics."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: list[bytes] = []
        self._length = 0  # of the closed lines that have been handed to `flush`
        self._crc = 0
        self._backlog = b""  # used by the writer thread: closed lines that a failed write has left over
        self._end: tuple[int, bytes] | None = None  # likewise: the size and the last line that the last write has left
        self._has_warned = False

    def rewind(self, step: int, mark: dict[str, int] | None) -> History:
        """Cut the file back to the steps before `step`, which `mark` describes, and return those."""
        with files.writing(self.path):
            if self.path.exists() and not self.path.is_file():
                self.path.rename(files.damaged_name(self.path))
            self.path.touch()
            mark = mark or {"bytes": 0, "crc32": 0}
            if _mark_of(read(self.path, mark["bytes"])) == (mark["bytes"], mark["crc32"]):
                self._rescue(self._foreign_lines(mark["bytes"], step))
                self._length, self._crc = mark["bytes"], mark["crc32"]
            else:
                self._length, self._crc = self._salvage(mark["bytes"], step)
            self._lines, self._backlog, self._end = [], b"", None
            return history_of(read(self.path, self._length), before=step)

    def _foreign_lines(self, start: int, step: int) -> Iterator[bytes]:
        """Yield the lines from byte `start` on that are not those of `step` and the steps after it."""
        last = step - 1
        for one in (one for block in read(self.path, start=start) for one in lines_of(block)):
            if (row := _parse([one])) and row[0][0] > last:
                last = row[0][0]
            elif not row and not one.endswith(b"\n") and one.startswith(b'{"step": '[: len(one)]):
                logger.warning("The last line of %s was cut off. It will be written again.", self.path)
            else:
                yield one

    def _salvage(self, length: int, step: int) -> tuple[int, int]:
        """Rewrite a damaged file from its readable lines before `step`, and return its new length and CRC."""
        # A wrong step number must not hide the lines after it.
        found = (row for block in read(self.path, 2 * length + LINE_BYTES) for row in _parse(lines_of(block)))
        readable = {number: line(number, metrics) for number, metrics in found if 0 < number < step}
        kept, spare = b"".join(readable[number] for number in sorted(readable)), files.damaged_name(self.path)
        files.replace(self.path, kept, keep_as=spare)
        logger.warning(
            "%s does not match the checkpoint's checksum of it. Training is not affected, but the history keeps "
            "only the %d readable lines of %d, and one may hold a wrong value. The file as found is in %s.",
            *(self.path, len(readable), step - 1, spare),
        )
        return _mark_of([kept])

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
                self._rescue_additions(file)
                file.seek(offset)
                file.write(self._backlog + last)
                file.truncate()
            self._backlog, self._end = b"", (start + len(closed) + len(last), last)

        return write, {"bytes": self._length, "crc32": self._crc}

    def _rescue_additions(self, file: BinaryIO) -> None:
        """Keep what something else has written since the last write: the end of the file, or else all of it."""
        if self._end:
            (size, last), self._end = self._end, None
            file.seek(size - len(last))
            self._rescue(read(self.path, start=size if file.read(len(last)) == last else 0))

    def _rescue(self, foreign: Iterable[bytes]) -> None:
        spare = self.path.with_name(f"{NAME}.kept")
        for content in foreign:
            with files.writing(spare), spare.open("ab") as file:
                file.write(content)
            if not self._has_warned:
                self._has_warned = True
                logger.warning("%s is Turret's log, so what else was written to it is now in %s.", self.path, spare)

    def size(self) -> int:
        return os.path.getsize(self.path) if self.path.exists() else -1
