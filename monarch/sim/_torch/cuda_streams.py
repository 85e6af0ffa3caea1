"""Streams and events. Every op has run by the time it returns, so there is nothing to order."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from monarch.sim._torch.cuda import Gpus

_current: ContextVar["CudaStream | None"] = ContextVar("monarch_cuda_stream", default=None)


class CudaStream:
    stream_id = 0  # they are all one queue
    device_type = 1  # CUDA's number

    def __init__(self, gpus: Gpus, device: Any = None, priority: int = 0, **_: Any) -> None:
        self.gpus = gpus
        self.device_index = gpus.index_for("cuda" if device is None else device)
        self.device = torch.device("cuda", self.device_index)
        self.priority = priority
        self._entered = contextlib.ExitStack()

    def wait_event(self, event: "CudaEvent") -> None:
        pass

    def wait_stream(self, stream: "CudaStream") -> None:
        pass

    def record_event(self, event: "CudaEvent | None" = None) -> "CudaEvent":
        event = event or CudaEvent(self.gpus)
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def __enter__(self) -> "CudaStream":
        self._entered.enter_context(on_stream(self.gpus, self))
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.close()


class CudaEvent:
    def __init__(self, gpus: Gpus, enable_timing: bool = False, *_: Any, **__: Any) -> None:
        self._gpus = gpus
        self._enable_timing = enable_timing
        self._recorded_s: float | None = None

    def record(self, stream: CudaStream | None = None) -> None:
        self._recorded_s = self._gpus.proc.now()

    def wait(self, stream: CudaStream | None = None) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end_event: "CudaEvent") -> float:
        """In virtual milliseconds."""
        if not (self._enable_timing and end_event._enable_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_s is None or end_event._recorded_s is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded_s - self._recorded_s) * 1e3


def current_stream(gpus: Gpus, device: Any = None) -> CudaStream:
    stream = _current.get()
    return stream if stream is not None and stream.gpus is gpus else default_stream(gpus)


def default_stream(gpus: Gpus, device: Any = None) -> CudaStream:
    if gpus.default_stream is None:
        gpus.default_stream = CudaStream(gpus)
    return gpus.default_stream


def set_stream(gpus: Gpus, stream: CudaStream | None) -> None:
    _current.set(stream or _current.get())


@contextlib.contextmanager
def on_stream(gpus: Gpus, stream: CudaStream | None) -> Iterator[None]:
    previous = _current.get()
    set_stream(gpus, stream)
    try:
        yield
    finally:
        _current.set(previous)


def synchronize(gpus: Gpus, device: Any = None) -> None:
    """Only NCCL's collectives can still be under way."""
    for member in list(gpus.nccl_members):
        for work in list(member.unfinished):
            work.wait()
