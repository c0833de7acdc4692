"""TensorBoard's event files."""

import io
import re
import time
from pathlib import Path
from typing import Any

import numpy as np

from turret.checkpoint import files
from turret.errors import import_extra
from turret.text import printable

_BUCKETS = 64


def require(module: str) -> Any:
    """Import a module of the `tensorboard` extra."""
    return import_extra(module, "Writing for TensorBoard", "tensorboard", "tensorboard pillow")


class EventFile:
    """A new event file in a folder. It overrides what earlier files say about `first_step` and later steps."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._proto = require("tensorboard.compat.proto.event_pb2")
        self._pending = io.BytesIO()
        self._records = require("tensorboard.summary.writer.record_writer").RecordWriter(self._pending)
        with files.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            # Readers sort by name. The usual name (time in seconds, pid) does not order quick restarts.
            found = [re.match(r"events\.out\.tfevents\.(\d+)", path.name) for path in folder.iterdir()]
            stamp = max([int(time.time()), *(int(match[1]) + 1 for match in found if match)])
        self._path = folder / f"events.out.tfevents.{stamp:010d}.turret"
        self._length = 0
        self._event(0, file_version="brain.Event:2")
        self._event(first_step, session_log={"status": self._proto.SessionLog.START})
        self.flush()

    def _event(self, step: int, **content: Any) -> None:
        content.setdefault("wall_time", time.time())
        self._records.write(self._proto.Event(step=step, **content).SerializeToString())

    def _value(self, step: int, name: str, **content: Any) -> None:
        self._event(step, summary={"value": [{"tag": printable(name), **content}]})

    def scalars(self, step: int, values: dict[str, float], when: float) -> None:
        summary = {"value": [{"tag": printable(name), "simple_value": value} for name, value in values.items()]}
        self._event(step, wall_time=when, summary=summary)

    def text(self, step: int, name: str, text: str) -> None:
        block = "\n".join(f"    {line}" for line in text.splitlines())  # indented, it is not read as Markdown
        tensor = {"dtype": "DT_STRING", "string_val": [block.encode()], "tensor_shape": {"dim": [{"size": 1}]}}
        self._value(step, name, tensor=tensor, metadata={"plugin_data": {"plugin_name": "text"}})

    def image(self, step: int, name: str, pixels: np.ndarray) -> None:
        """`pixels` is uint8, of shape (height, width, channels)."""
        height, width, channels = pixels.shape
        png = io.BytesIO()
        require("PIL.Image").fromarray(pixels[..., 0] if channels == 1 else pixels).save(png, "PNG")
        form = {"height": height, "width": width, "colorspace": channels}
        self._value(step, name, image={**form, "encoded_image_string": png.getvalue()})

    def histogram(self, step: int, name: str, values: np.ndarray) -> None:
        """Add a histogram of `values`, a flat float64 array. Values that are not finite are left out."""
        values = values[np.isfinite(values)]
        if not values.size:
            return
        low, high = values.min(), values.max()
        edges = np.linspace(low, high, _BUCKETS + 1) if low < high else np.array([low, high])
        counts = np.histogram(values, edges)[0]
        totals = {"min": low, "max": high, "num": values.size, "sum": values.sum(), "sum_squares": values @ values}
        self._value(step, name, histo={**totals, "bucket_limit": edges[1:].tolist(), "bucket": counts.tolist()})

    def flush(self) -> None:
        """Append what has been added. No file stays open in between."""
        with files.writing(self._path), self._path.open("ab") as file:
            file.truncate(self._length)  # a reader would stop at what a failed write has left
            file.write(self._pending.getvalue())
        self._length += self._pending.tell()
        self._pending.seek(0)
        self._pending.truncate()
