"""Checkpoint folders: how they are named, checked, published and pruned."""

import hashlib
import json
import os
import re
import shutil
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turret.checkpoint import files, log, retention
from turret.errors import CheckpointError, logger

FORMAT = 1
FOLDER, STATE = "checkpoints", "state.json"
MODEL, OPTIMIZER, OTHER = "model.safetensors", "optimizer.safetensors", "state.safetensors"
TENSORS = MODEL, OPTIMIZER, OTHER
FILES = *TENSORS, STATE
STATE_BYTES = 256 << 20
_NAME = re.compile(r"step-(\d{9,})")
_DRAFT = re.compile(r"step-(\d{9,}|trial|renamed)\.tmp")
_REPLACED = ".replaced"  # holds a step's checkpoint while that step is saved again


class DamagedError(CheckpointError):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True)
class Saved:
    """A checkpoint that has been verified as intact. `state` is the content of its state.json."""

    path: Path
    state: dict[str, Any]
    keeper: object = None  # a download stays on the disk for as long as this lives

    @property
    def step(self) -> int:
        return self.state["step"]


def path_of(run: Path, step: int) -> Path:
    return run / FOLDER / f"step-{step:09d}"


def listing(run: Path) -> dict[int, Path]:
    """Return the published checkpoints by step, oldest first, including damaged ones."""
    folder = run / FOLDER
    found = {
        int(m[1]): path for path in (folder.iterdir() if folder.is_dir() else ()) if (m := _NAME.fullmatch(path.name))
    }
    return dict(sorted(found.items()))


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is meant as one checkpoint, intact or not, rather than as a run directory."""
    return not listing(path) and path.is_dir() and bool(_NAME.fullmatch(path.name) or (path / STATE).exists())


def _file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _has_its_size(path: Path) -> bool:
    """Whether a safetensors file is as long as its header says, which spares reading a huge one to its end."""
    if not stat.S_ISREG(path.stat().st_mode):
        return False
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, STATE_BYTES)))
    ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
    return path.stat().st_size == 8 + length + max(ends, default=0)


def _state_checksum(state: dict[str, Any]) -> str:
    content = {key: value for key, value in state.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, separators=(",", ":")).encode()).hexdigest()


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < log.MOST_STEPS


def _is_well_formed(state: dict[str, Any]) -> bool:
    """Whether state.json has what every reader takes for granted. If not, this may also raise as reading it would."""
    log.from_json(state["metrics"])
    retention.recorded(state)
    counts = [state["step"], state["log"]["bytes"], state["log"]["crc32"], state["identity"]["towers"]]
    texts = [*(state["files"][name] for name in TENSORS), *state.get("frozen", {}).values()]
    return (
        all(map(_is_count, counts))
        and state["identity"]["towers"] > 0
        and (state["best"] is None or _is_count(state["best"]))
        and all(isinstance(text, str) for text in texts)
        and all(isinstance(state[part], dict) for part in ("model", "optimizer"))
        and "state" in state
    )


def verify(path: Path, tensors: Collection[str] = TENSORS, shown_as: str | None = None) -> Saved:
    """Check state.json and the files in `tensors`. Raises DamagedError, or CheckpointError if it cannot be judged."""
    name, shown = STATE, shown_as or path
    try:
        state = json.loads(files.read(path / STATE, STATE_BYTES))
        if state["format"] > FORMAT:
            raise CheckpointError(
                f"{shown} has format version {state['format']}, but this Turret reads versions up to {FORMAT}. "
                "Upgrade Turret to open it. Nothing has been changed."
            )
        whole = state["checksum"] == _state_checksum(state) and _is_well_formed(state)
        for name in tensors if whole else ():
            if not (whole := _has_its_size(path / name) and state["files"][name] == _file_checksum(path / name)):
                break
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedError(f"{shown} is damaged: {name} is missing.") from None
    except OSError as error:
        raise CheckpointError(f"Could not read {path / name}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, AttributeError, IndexError, OverflowError, RecursionError):
        whole = False
    if not whole:
        raise DamagedError(f"{shown} is damaged: {name} is cut off, too large, or not as it was written.")
    if (named := _NAME.fullmatch(path.name)) and int(named[1]) != state["step"]:
        raise DamagedError(f"{shown} is damaged: {STATE} is that of step {state['step']}.")
    return Saved(path, state)


def newest_intact(run: Path) -> Saved | None:
    """The checkpoint to resume from; None if there has never been one."""
    found = listing(run)
    return first_intact(run, reversed(found), lambda step: verify(found[step]))


def first_intact(run: Path | str, steps: Iterable[int], verified: Callable[[int], Saved]) -> Saved | None:
    """Return the first intact checkpoint of `steps`, warning of damaged ones before it. Raises if all are damaged."""
    problems = []
    for step in steps:
        try:
            saved = verified(step)
        except DamagedError as error:
            problems.append(str(error))
            continue
        for problem in problems:
            logger.warning("%s Using %s instead.", problem, saved.path.name)
        return saved
    if problems:
        raise CheckpointError(
            "\n".join([f"No checkpoint in {run} is whole.", *problems])
            + "\nRestore one from a backup, or choose another `run_dir` to start afresh."
        )
    return None


def tidy(run: Path) -> None:
    """Clear up after a save that was cut short. Only the holder of the lock may call this."""
    for path in [*(run / FOLDER).iterdir()]:
        if _DRAFT.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)
    for path in [*(run / FOLDER).glob(f"step-*{_REPLACED}")]:
        if path.with_suffix("").exists():
            with suppress(OSError):
                _remove(path)
        else:
            path.rename(path.with_suffix(""))
    for path in run.glob(f"*{files.DRAFT}"):
        path.unlink(missing_ok=True)


def dry_run(run: Path) -> None:
    """Try the file operations that a save needs, so that an unsuitable file system fails now."""
    first, second = (run / FOLDER / f"step-{name}.tmp" for name in ("trial", "renamed"))
    advice = "A run needs to append to files and to rename folders. For a mounted bucket, pass its URL as `run_dir`"
    try:
        with files.writing(first):
            first.mkdir(exist_ok=True)
            (first / STATE).write_bytes(b"{")
        with files.writing(first, advice):
            with (first / STATE).open("ab") as file:
                file.write(b"}")
            files.sync(first / STATE)
            first.rename(second)
    finally:
        for path in (first, second):
            shutil.rmtree(path, ignore_errors=True)


def set_aside(run: Path, after: int) -> None:
    """Rename the damaged checkpoints that a resume passed over, so that they are neither used nor deleted."""
    for step, path in listing(run).items():
        if step > after:
            path.rename(files.damaged_name(path))


@contextmanager
def drafting(run: Path, step: int) -> Iterator[Path]:
    """Give the folder in which a checkpoint is written before it is published. An error removes it."""
    draft = path_of(run, step).with_suffix(".tmp")
    try:
        with files.writing(path_of(run, step)):
            draft.mkdir(parents=True, exist_ok=True)
            yield draft
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise


def publish(run: Path, state: dict[str, Any], write_tensors: Callable[[Path], object]) -> None:
    """Write a checkpoint under another name, and rename it once all of it is on the disk."""
    path = path_of(run, state["step"])
    old = path.with_suffix(_REPLACED)
    with drafting(run, state["step"]) as draft:
        write_tensors(draft)
        state = {
            "format": FORMAT,
            **state,
            "files": {n: _file_checksum(draft / n) for n in TENSORS},
        }
        text = json.dumps(state | {"checksum": _state_checksum(state)}, indent=1, allow_nan=False)
        if len(text) > STATE_BYTES:
            raise CheckpointError(
                f"{path / STATE} would be larger than {STATE_BYTES >> 20} MB. Nothing that was saved is lost. Have "
                "each `state_dict()` keep long lists of numbers in tensors or arrays."
            )
        (draft / STATE).write_text(text)
        for written in (*draft.iterdir(), draft):
            files.sync(written)
        if path.exists():  # a stream's epoch ended after this step had been saved
            path.rename(old)
        draft.rename(path)
        for folder in (path.parent, run):
            files.sync(folder)
    with suppress(OSError):
        _remove(old)


def prune(run: Path, record: retention.Record) -> None:
    """Delete the checkpoints that `record` lets go. A folder without a state.json is not known to be Turret's."""
    found = {step: path for step, path in listing(run).items() if os.path.exists(path / STATE)}
    for step in record.surplus(list(found)):
        try:
            delete(found[step])
        except CheckpointError as error:  # as on NFS, while someone has a file open
            logger.warning("Could not delete %s (%s). A later `fit` tries again.", found[step], error.__cause__)


def delete(path: Path) -> None:
    with files.writing(path):
        _remove(path)


def _remove(path: Path) -> None:
    """Delete a checkpoint, after renaming it so that half of it never looks published. Others' files in it stay."""
    if path.is_symlink():  # someone has moved the checkpoint to where they want it
        path.unlink()
    elif all(file.name in FILES for file in path.iterdir()):
        shutil.rmtree(path.rename(path.with_suffix(".tmp")))
    else:
        kept = path.rename(files.unused_name(path.with_suffix(".kept")))
        for name in FILES:
            (kept / name).unlink(missing_ok=True)
