"""Load data ahead of the towers, in forked processes."""

import copy
import fcntl
import gc
import multiprocessing
import os
import pickle
import re
import shutil
import signal
import stat
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn, TypeVar

from torch.utils.data import DataLoader, get_worker_info

from turret import torch_internals
from turret.distributed.processes.lifeline import die_with, leave_no_sockets
from turret.errors import TurretError, logger

T = TypeVar("T")
_Files = dict[int, tuple[os.stat_result, int]]

_AHEAD = 2  # batches to prefetch, for a dataset that has no DataLoader to set that
_REPLACEMENTS = 2  # of dead loader processes, for one batch
_DEATH = re.compile(r"DataLoader worker \(pid")  # torch has no class for that
_OPEN_FILES = "/proc/self/fd"


class _Forking(threading.local):
    collects: bool | None = None  # while this thread starts loader processes: whether the collector was on
    is_loading = False  # whether a process that this thread forks is one that loads data
    files: _Files | None = None  # as they were just before such a fork


_forking = _Forking()


def _collect_again() -> None:
    collects, _forking.collects = _forking.collects, None
    if collects:
        gc.enable()


def _freeze_inherited() -> None:
    """A fork must not collect its parent's garbage, whose destructors may need threads that only exist there."""
    if _forking.collects is not None:
        gc.freeze()
        _collect_again()


def _note_files() -> None:
    _forking.files = _files_being_read() if _forking.is_loading else None


def _set_up_fork() -> None:
    """Give a loader process its own position in each file, or all forks would seek and read at a shared one."""
    if _forking.files is None:
        return
    for number, (file, position) in _forking.files.items():
        with suppress(OSError), open(f"{_OPEN_FILES}/{number}", "rb", 0) as own:
            if os.path.samestat(file, os.fstat(number)):
                own.seek(position)
                os.dup2(own.fileno(), number, os.get_inheritable(number))
    _report_unpicklable()


os.register_at_fork(after_in_child=_freeze_inherited)
os.register_at_fork(before=_note_files, after_in_child=_set_up_fork)


@contextmanager
def loading() -> Iterator[None]:
    """Treat any process that is forked within this context as a loader's. A generator may hide a DataLoader."""
    before, _forking.is_loading = _forking.is_loading, True
    try:
        yield
    finally:
        _forking.is_loading = before


def _refuse_batch(cause: str) -> NoReturn:
    raise TurretError(
        f"A loader process cannot hand over its batch: {cause}\n"
        "Load only what can be pickled, with tensors detached and on the CPU, or set num_workers=0."
    )


class _Unpicklable(str):
    """The reason why a batch could not be pickled. Unpickling it raises an error."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _refuse_batch, (str(self),)


def _report_unpicklable(then: Callable[[int], None] | None = None, index: int = 0) -> None:
    """In a loader process, send an error for what cannot be pickled. The queue would drop it, and its reader hang."""
    dumps = ForkingPickler.dumps

    def dumps_or_report(item: Any, protocol: int | None = None) -> Any:
        try:
            return dumps(item, protocol)
        except Exception as error:
            if get_worker_info() is None or threading.current_thread().name != "QueueFeederThread":
                raise
            return dumps(_Unpicklable(error), protocol)

    ForkingPickler.dumps = staticmethod(dumps_or_report)  # type: ignore[assignment, method-assign]
    if then:
        then(index)


def has_room(batch_bytes: int) -> bool:
    """Whether a loader process can hand over batches of this size, which torch passes through /dev/shm."""
    try:
        return sys.platform == "linux" and shutil.disk_usage("/dev/shm").free > 2 * (_AHEAD + 2) * batch_bytes
    except OSError:
        return False


def iterate(iterable: Iterable[Any]) -> Any:
    """Like `iter`, but each pass over a DataLoader gets new processes, whose death raises only on a read."""
    if type(iterable) is DataLoader and iterable.persistent_workers:  # they would keep their first seeds
        iterable = copy.copy(iterable)
        vars(iterable).update(persistent_workers=False, _iterator=None)
    if isinstance(iterable, DataLoader) and iterable.num_workers > 0:
        _forking.collects = gc.isenabled()
        gc.disable()  # until the fork has frozen what it inherits
    try:
        with loading(), _reporting_in_spawned(iterable):
            items: Any = iter(iterable)
    finally:
        _collect_again()
    torch_internals.unwatch_loader_processes(items)
    return items


@contextmanager
def _reporting_in_spawned(loader: Any) -> Iterator[None]:
    """Have the processes of a loader that does not fork report an unpicklable batch, too."""
    if not isinstance(loader, DataLoader) or not loader.num_workers or forks(loader):
        yield
        return
    start, loader.worker_init_fn = loader.worker_init_fn, partial(_report_unpicklable, loader.worker_init_fn)
    try:
        yield
    finally:
        loader.worker_init_fn = start


def replacing_dead(load: Callable[[], T], allowed: bool) -> T:
    """Call `load`, and retry if `allowed` and a loader process has died. Raise if one dies on every try."""
    for _ in range(_REPLACEMENTS * allowed):
        try:
            return load()
        except Exception as error:
            if not is_death(error):
                raise
            logger.warning("A loader process has died, and is replaced: %s", str(error).partition("\n")[0])
    try:
        return load()
    except (OSError, EOFError) as error:
        if is_death(error):  # in torch's words, as when it notices first
            raise RuntimeError(f"DataLoader worker (pid unknown) died as it handed over a batch: {error}") from error
        raise


def is_death(error: Exception) -> bool:
    """Whether a loader process has died. If it was handing over a batch, the connection breaks before torch knows."""
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
    if isinstance(error, RuntimeError):
        return bool(_DEATH.match(str(error)))
    return isinstance(error, OSError | EOFError) and "torch.multiprocessing.reductions" in modules


def forks(loader: DataLoader[Any]) -> bool:
    """Whether the loader has worker processes, and starts them by forking."""
    return loader.num_workers > 0 and (loader.multiprocessing_context or multiprocessing).get_start_method() == "fork"


class Loaders:
    """Processes that work out `table[task]` for each task: as many as the loader `like` has, or one."""

    def __init__(self, tasks: Iterable[Any], table: Any, dataset: Any, like: DataLoader[Any] | None) -> None:
        start = partial(_start, os.getpid(), dataset, None if like is None else like.worker_init_fn)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # the user's loader has said so
            loader = DataLoader(
                table,
                batch_size=None,
                sampler=tasks,
                collate_fn=_pickled,
                num_workers=like.num_workers if like is not None else 1,
                prefetch_factor=like.prefetch_factor if like is not None else _AHEAD,
                timeout=like.timeout if like is not None else 0,
                worker_init_fn=start,
                multiprocessing_context="fork",  # any other way would run the user's script again
            )
            self._closed = threading.Event()
            started: Future[Any] = Future()
            threading.Thread(target=self._keep, args=(loader, started), name="turret-loaders", daemon=True).start()
            self._results = started.result()

    def _keep(self, loader: DataLoader[Any], started: Future[Any]) -> None:
        """Fork the loaders and stay alive: a process dies with the thread that forked it, and the reader's may end."""
        try:
            results = iterate(loader)
        except BaseException as error:
            started.set_exception(error)
        else:
            started.set_result(results)
            self._closed.wait()

    def next(self) -> Any:
        """The next result in order, or None at the end."""
        result = next(self._results, None)
        return None if result is None else pickle.loads(result)

    def close(self) -> None:
        try:
            torch_internals.end_loader_processes(self._results)
        finally:
            self._closed.set()


def _pickled(item: Any) -> bytes:
    """Pickle `item` here, so that a failure is raised in its turn among the batches."""
    try:
        return bytes(ForkingPickler.dumps(item))
    except Exception as error:
        _refuse_batch(str(error))


def _files_being_read() -> _Files:
    """Return the status and position of each file that is open read-only, by descriptor. It works only on Linux."""
    found = {}
    for number in map(int, os.listdir(_OPEN_FILES) if os.path.isdir(_OPEN_FILES) else ()):
        with suppress(OSError):
            if (
                stat.S_ISREG((file := os.fstat(number)).st_mode)
                and not fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE
            ):
                found[number] = file, os.lseek(number, 0, os.SEEK_CUR)
    return found


def _start(parent: int, dataset: Any, then: Callable[[int], None] | None, index: int) -> None:
    die_with(parent)
    leave_no_sockets()
    # A terminal or a scheduler signals every process, but the current step still needs its data.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    object.__setattr__(get_worker_info(), "dataset", dataset)
    if then:
        then(index)
