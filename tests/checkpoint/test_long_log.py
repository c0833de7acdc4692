"""A log that is longer than one of the blocks in which it is read."""

import tracemalloc
import zlib

from turret.checkpoint import log


def test_a_resume_gets_every_step_and_never_holds_the_whole_file(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "_BLOCK_BYTES", 1000)
    content = b"".join(log.line(step, {"a metric with a long name": step / 7}) for step in range(1, 5001))
    (tmp_path / log.NAME).write_bytes(content)
    tracemalloc.start()
    try:
        history = log.Log(tmp_path / log.NAME).rewind(5001, {"bytes": len(content), "crc32": zlib.crc32(content)})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert history["a metric with a long name"] == [step / 7 for step in range(1, 5001)]
    assert peak < len(content) / 2
