"""The Python half of the stand-in: `torch.cuda` and NCCL, over the devices that devices.cpp makes."""

import itertools
import os
import time
import warnings
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

ops, cuda = torch.ops.standin, torch.cuda
GPUS = int(os.environ.get("STANDIN_GPUS", 1))
BLOCKING = os.environ.get("STANDIN_BLOCKING") == "1"  # whether starting a collective waits until all peers start theirs


class Counters(NamedTuple):
    waits: int  # times that the host stopped until the device had nothing left to do
    launches: int  # kernels and replays
    used: int  # bytes
    peak: int
    capturing: int
    collectives: int  # NCCL's
    collective_bytes: int  # of the largest tensor of each


def counters():
    return Counters(*ops.counters(), NCCL.calls, NCCL.bytes)


def _wait(what):
    """torch turns a warning from C++ into Python's only inside its own functions."""
    if mode := ops.get_sync_debug_mode():
        warnings.warn("called a synchronizing CUDA operation", stacklevel=3)
    ops.set_sync_debug_mode(0)
    ops.wait(what)
    ops.set_sync_debug_mode(mode)


class Event:
    def __init__(self, *_args, **_options):
        self.launches = self.time = None

    def record(self, _stream=None):
        self.launches, self.time = counters().launches, time.perf_counter()

    def synchronize(self):
        """It counts as a wait only if no work has been queued behind the event."""
        ops.wait("Event.synchronize") if counters().launches == self.launches else ops.arrive()

    def query(self):
        ops.arrive()
        return True

    def wait(self, _stream=None):
        pass

    def elapsed_time(self, later):
        return 1e3 * (later.time - self.time)


class Stream(nullcontext):
    def __init__(self, *_args, **_options):
        super().__init__()

    wait_stream = wait_event = lambda self, other: None

    def synchronize(self):
        _wait("Stream.synchronize")

    def record_event(self, event=None):
        (event := event or Event()).record()
        return event


class CUDAGraph:
    _numbers = itertools.count()

    def __init__(self):
        self.number = next(self._numbers)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        ops.begin_capture(self.number)

    def capture_end(self):
        ops.end_capture()

    def replay(self):
        ops.replay(self.number)

    def pool(self):
        return 0, 0

    def reset(self, forget=ops.forget):
        forget(self.number)

    __del__ = reset


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    cuda.synchronize()
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()


class Gloo:
    """A Gloo group that takes the stand-in's tensors too."""

    real = dist.ProcessGroupGloo
    _Options, create_device = real._Options, real.create_device

    def __init__(self, *args):
        self.group = self.real(*args)

    def __getattr__(self, name):
        return lambda *args: getattr(self.group, name)(*map(self.on_host, args))

    def on_host(self, value):
        if isinstance(value, list):
            return [self.on_host(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        self.check(value)
        return ops.host(value.detach()) if value.is_cuda else value

    def check(self, tensor):
        if counters().capturing:
            raise RuntimeError("The stand-in cannot capture a collective.")


class NCCL(Gloo):
    """Gloo on loopback, with NCCL's constructor and its demand for tensors on one GPU."""

    Options = staticmethod(lambda: SimpleNamespace(config=SimpleNamespace()))
    calls = bytes = 0

    def __init__(self, store, rank, size, _options=None):
        options = self._Options()
        options._devices = [Gloo.create_device(interface="lo")]
        super().__init__(store, rank, size, options)
        self.device = None

    def __getattr__(self, name):
        def start(*args):
            on_host = self.on_host(list(args))
            NCCL.calls += 1
            NCCL.bytes += max(each.nbytes for each in tree_leaves(on_host) if isinstance(each, torch.Tensor))
            if BLOCKING:
                try:
                    self.group.barrier().wait()
                except RuntimeError as error:
                    raise dist.DistBackendError(f"NCCL error: remote process exited: {error}") from error
            return getattr(self.group, name)(*on_host)

        return start

    def get_error(self):
        return torch._C._distributed_c10d.ErrorType.SUCCESS

    def abort(self):
        """Here it is the host that waits, so this wakes it. Gloo closes its connections when a receive times out."""
        for peer in set(range(self.group.size())) - {self.group.rank()}:
            with suppress(RuntimeError):
                self.group.recv([torch.empty(1)], peer, 1 << 20).wait(timedelta(milliseconds=1))

    def check(self, tensor):
        super().check(tensor)
        self.device = self.device or tensor.device
        if not tensor.is_cuda or tensor.is_sparse or tensor.device != self.device:
            raise ValueError(f"NCCL takes dense tensors on {self.device}, not on {tensor.device}.")


def _index(device):
    return cuda._utils._get_device_index(device, optional=True)


def _count():
    return 0 if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else GPUS


def _properties(device=None):
    memory = int(os.environ.get("STANDIN_BYTES", 80 << 30))
    return SimpleNamespace(
        name="Stand-in",
        uuid=f"standin-{_index(device)}",
        multi_processor_count=1,
        major=9,
        minor=0,
        total_memory=memory,
    )


def _new_storage(kind, *args, device=None, **options):
    if device is not None and torch.device(device).type == "cuda":
        return torch.empty(args[0] if args else 0, dtype=torch.uint8, device=device).untyped_storage()
    return torch._C.StorageBase.__new__(kind, *args, device=device, **options)


def _resize_storage(storage, size):
    if not storage.is_cuda:
        return torch._C.StorageBase.resize_(storage, size)
    ops.resize(storage, size)
    return storage


torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = _new_storage, _resize_storage
_stream = Stream()
vars(cuda).update(
    _initialized=True,
    _lazy_init=lambda: None,
    _exchange_device=ops.exchange_device,
    _maybe_exchange_device=ops.exchange_device,
    default_generators=tuple(torch.Generator() for _ in range(8)),
    is_available=lambda: _count() > 0,
    device_count=_count,
    current_device=lambda: ops.exchange_device(-1),
    set_device=lambda device: ops.exchange_device(_index(device)),
    get_device_properties=_properties,
    is_bf16_supported=lambda *_, **__: True,
    synchronize=lambda device=None: _wait("synchronize"),
    current_stream=lambda device=None: _stream,
    default_stream=lambda device=None: _stream,
    stream=lambda stream: nullcontext(),
    Stream=Stream,
    Event=Event,
    CUDAGraph=CUDAGraph,
    graph=graph,
    graph_pool_handle=lambda: (0, 0),
    is_current_stream_capturing=lambda: bool(counters().capturing),
    empty_cache=lambda: None,
    memory_allocated=lambda device=None: counters().used,
    memory_reserved=lambda device=None: counters().used,
    max_memory_allocated=lambda device=None: counters().peak,
    reset_peak_memory_stats=lambda device=None: ops.reset_peak(),
    mem_get_info=lambda device=None: (_properties().total_memory - counters().used, _properties().total_memory),
)
for name in "current_device", "device_count":
    setattr(cuda.random, name, getattr(cuda, name))
cuda.random._lazy_init = cuda._lazy_init
torch._C._cuda_get_sync_debug_mode, torch._C._cuda_set_sync_debug_mode = (
    ops.get_sync_debug_mode,
    ops.set_sync_debug_mode,
)
torch.Tensor.record_stream = lambda self, stream: None
dist.ProcessGroupGloo, dist.ProcessGroupNCCL = Gloo, NCCL
ops.install(list(cuda.default_generators))
ops.set_capacity(_properties().total_memory)
