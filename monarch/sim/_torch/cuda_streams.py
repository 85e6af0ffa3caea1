"""Streams and events. Every op has run by the time it returns, so they only keep `StreamOrder`."""

import contextlib
from collections.abc import Iterator
from typing import Any, Final

import torch

from monarch.sim._carriers import here
from monarch.sim._scheduler import NS_PER_S
from monarch.sim._torch.cuda import Gpus, gpus_of
from monarch.sim._torch.stream_order import Clock, Queue

_POOL_SIZE: Final = 32  # torch hands out this many streams of each priority, and then repeats them


class CudaStream:
    device_type = 1  # CUDA's number

    def __init__(self, gpus: Gpus, index: int, stream_id: int, priority: int = 0) -> None:
        self.gpus = gpus
        self.device_index = index
        self.device = torch.device("cuda", index)
        self.stream_id = stream_id
        self.priority = priority
        self._entered: list[contextlib.AbstractContextManager[None]] = []

    @property
    def queue(self) -> Queue:
        own = _own(_running(self.gpus), self)
        return own.gpus.queue_numbered(own.device_index, own.stream_id)

    def wait_event(self, event: "CudaEvent") -> None:
        event.wait(self)

    def wait_stream(self, stream: "CudaStream") -> None:
        self.queue.wait_for(stream.queue.seen)

    def record_event(self, event: "CudaEvent | None" = None) -> "CudaEvent":
        event = event or CudaEvent(self.gpus)
        event.record(self)
        return event

    def query(self) -> bool:
        self.synchronize()
        return True

    def synchronize(self) -> None:
        _wait(_running(self.gpus), self.queue.seen)

    def __enter__(self) -> "CudaStream":
        self._entered.append(on_stream(_running(self.gpus), self))
        self._entered[-1].__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.pop().__exit__(None, None, None)

    def __repr__(self) -> str:
        return f"<simulated {self.queue.name}>"


class CudaEvent:
    def __init__(self, gpus: Gpus, enable_timing: bool = False, *_: Any, **__: Any) -> None:
        self._gpus = gpus
        self._enable_timing = enable_timing
        self._recorded_s: float | None = None
        self._clock: Clock = {}  # so, as in CUDA, to wait for it before it is recorded does nothing

    def record(self, stream: CudaStream | None = None) -> None:
        gpus = _running(self._gpus)
        queue, meter = (stream or current_stream(gpus)).queue, gpus.meter
        self._recorded_s = gpus.proc.now() if meter is None else meter.ready_ns(queue) / NS_PER_S
        self._clock = dict(queue.seen)

    def wait(self, stream: CudaStream | None = None) -> None:
        (stream or current_stream(_running(self._gpus))).queue.wait_for(self._clock)

    def query(self) -> bool:
        self.synchronize()
        return True

    def synchronize(self) -> None:
        _wait(_running(self._gpus), self._clock)

    def elapsed_time(self, end_event: "CudaEvent") -> float:
        """In virtual milliseconds."""
        if not (self._enable_timing and end_event._enable_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_s is None or end_event._recorded_s is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded_s - self._recorded_s) * 1e3


def new_stream(gpus: Gpus, device: Any = None, priority: int = 0, **_: Any) -> CudaStream:
    gpus.require_for_tensor(index := gpus.index_of_device(device))
    gpus.order.expect_side_streams()
    turn = gpus.streams_made[index, priority] % _POOL_SIZE
    gpus.streams_made[index, priority] += 1
    return _stream(gpus, index, 1 + turn + _POOL_SIZE * max(0, -priority), min(priority, 0))


def copy_stream(gpus: Gpus, device: Any) -> CudaStream | None:
    """The one on which DDP moves its inputs to the GPU."""
    if (index := gpus.index_for(device)) is None:
        return None
    if index not in gpus.copy_streams:
        gpus.copy_streams[index] = new_stream(gpus, index)
    return gpus.copy_streams[index]


def current_stream(gpus: Gpus, device: Any = None) -> CudaStream:
    return gpus.thread().streams.get(gpus.index_of_device(device)) or default_stream(gpus, device)


def default_stream(gpus: Gpus, device: Any = None) -> CudaStream:
    return _stream(gpus, gpus.index_of_device(device), 0)


def _stream(gpus: Gpus, index: int, stream_id: int, priority: int = 0) -> CudaStream:
    if (index, stream_id) not in gpus.streams:
        gpus.streams[index, stream_id] = CudaStream(gpus, index, stream_id, priority)
    return gpus.streams[index, stream_id]


def _wait(gpus: Gpus, clock: Clock) -> None:
    gpus.order.host_waits_for(clock)
    if (meter := gpus.meter) is not None:
        meter.catch_up()


def _running(maker: Gpus) -> Gpus:
    return maker if here.proc is None else gpus_of(here.proc)


def _own(gpus: Gpus, stream: CudaStream) -> CudaStream:
    """One in a module's globals may be another proc's, where a real proc would make its own."""
    if stream.gpus is gpus:
        return stream
    if stream.stream_id:
        gpus.order.expect_side_streams()
    return _stream(gpus, gpus.current, stream.stream_id, stream.priority)


def set_stream(gpus: Gpus, stream: CudaStream | None) -> None:
    """As in torch, its device becomes the current one."""
    if stream is not None:
        own, thread = _own(gpus, stream), gpus.thread()
        thread.device, thread.streams[own.device_index] = own.device_index, own


@contextlib.contextmanager
def on_stream(gpus: Gpus, stream: CudaStream | None) -> Iterator[None]:
    if stream is None:
        yield
        return
    thread = gpus.thread()
    device, previous = thread.device, current_stream(gpus, _own(gpus, stream).device_index)
    set_stream(gpus, stream)
    try:
        yield
    finally:
        thread.device, thread.streams[previous.device_index] = device, previous


def synchronize(gpus: Gpus, device: Any = None) -> None:
    """Only NCCL's collectives can still be under way."""
    for member in list(gpus.nccl_members):
        for work in list(member.unfinished):
            work.wait()
    gpus.order.host_waits_for_all()
    _wait(gpus, {})
