"""Named stopwatches, one set for each proc. They time the GPU's work where there is a GPU."""

import contextlib
import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from monarch.runtime.nodes import Controller
from monarch.runtime.proc import running

__all__ = [
    "ExecutionTimer",
    "execution_timer_start",
    "execution_timer_stop",
    "get_execution_timer_average_ms",
    "get_latest_timer_measurement",
]

_DEFAULT_NAME = "default"


class _ClockSpan:
    def __init__(self) -> None:
        self._start_s = self._stop_s = time.perf_counter()

    def stop(self) -> None:
        self._stop_s = time.perf_counter()

    def is_ready(self) -> bool:
        return True

    def elapsed_ms(self) -> float:
        return (self._stop_s - self._start_s) * 1000


class _CudaSpan:
    def __init__(self) -> None:
        self._stream = torch.cuda.current_stream()
        self._start = torch.cuda.Event(enable_timing=True)
        self._stop = torch.cuda.Event(enable_timing=True)
        self._start.record(self._stream)

    def stop(self) -> None:
        self._stop.record(self._stream)

    def is_ready(self) -> bool:
        return bool(self._stop.query())

    def elapsed_ms(self) -> float:
        self._stop.synchronize()
        return float(self._start.elapsed_time(self._stop))


_Span = _ClockSpan | _CudaSpan


def _start_span(use_cpu: bool) -> _Span:
    on_gpu = not use_cpu and torch.backends.cuda.is_built() and torch.cuda.is_available()
    return _CudaSpan() if on_gpu else _ClockSpan()


@dataclass
class _Series:
    """Running totals, so that a timer in a loop takes no more memory as it goes."""

    unread: deque[_Span] = field(default_factory=deque)
    count: int = 0
    total_ms: float = 0.0
    min_ms: float = math.inf
    max_ms: float = 0.0
    latest_ms: float = 0.0

    def read(self, *, wait: bool) -> None:
        while self.unread and (wait or self.unread[0].is_ready()):
            self.latest_ms = self.unread.popleft().elapsed_ms()
            self.count += 1
            self.total_ms += self.latest_ms
            self.min_ms = min(self.min_ms, self.latest_ms)
            self.max_ms = max(self.max_ms, self.latest_ms)


class _Timers:
    def __init__(self, _proc: object = None) -> None:
        self.lock = threading.Lock()
        self.started: dict[str, list[_Span]] = {}
        self.series: dict[str, _Series] = {}

    def finish(self, name: str, span: _Span) -> None:
        span.stop()
        with self.lock:
            series = self.series.setdefault(name, _Series())
            series.unread.append(span)
            series.read(wait=False)

    def measured(self, name: str) -> _Series:
        with self.lock:
            if name not in self.series:
                raise ValueError(
                    f"timer {name!r} has no measurement in this proc; these do: {list(self.series)}"
                )
            self.series[name].read(wait=True)
            return self.series[name]


_of_the_script = _Timers()


def _timers() -> _Timers:
    instance = running()
    # A script becomes a controller at its first mesh, and its timers must carry on across that.
    if instance is None or (
        isinstance(instance.proc.root, Controller) and instance.proc.backend.pid == os.getpid()
    ):
        return _of_the_script
    return instance.proc.feature(_Timers)


def _checked(name: str | None) -> str:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"a timer's name must be a string, not {type(name).__name__}")
    return _DEFAULT_NAME if name is None else name


class ExecutionTimer:
    """Measures named stretches of code, with one set of timers for each proc. Its methods are
    static.

    Where there is a GPU it times the GPU's work, with CUDA events. Starting and stopping never wait
    for the GPU; reading a measurement does.
    """

    @staticmethod
    @contextlib.contextmanager
    def time(name: str | None = None, use_cpu: bool = False) -> Iterator[None]:
        """Measures a `with` block.

        Args:
            name: The timer's name. None means "default".
            use_cpu: Whether to use the clock even where there is a GPU.
        """
        timers, name = _timers(), _checked(name)
        span = _start_span(use_cpu)
        try:
            yield
        finally:
            timers.finish(name, span)

    @staticmethod
    def start(name: str | None = None, use_cpu: bool = False) -> None:
        """Starts a measurement, which `stop` ends. Those of one name nest.

        Args:
            name: The timer's name. None means "default".
            use_cpu: Whether to use the clock even where there is a GPU.
        """
        _timers().started.setdefault(_checked(name), []).append(_start_span(use_cpu))

    @staticmethod
    def stop(name: str | None = None, use_cpu: bool = False) -> None:
        """Ends the latest measurement that `start` began under this name.

        Args:
            name: The timer's name. None means "default".
            use_cpu: Ignored, as the start chose the clock.

        Raises:
            RuntimeError: The timer is not running.
        """
        timers, name = _timers(), _checked(name)
        try:
            span = timers.started[name].pop()
        except LookupError:
            raise RuntimeError(f"timer {name!r} was stopped, but is not running") from None
        timers.finish(name, span)

    @staticmethod
    def reset() -> None:
        """Forgets every measurement of this proc. Timers that are running go on."""
        timers = _timers()
        with timers.lock:
            timers.series.clear()

    @staticmethod
    def get_latest_measurement(name: str | None = None) -> float:
        """Returns a timer's latest measurement, in milliseconds.

        Args:
            name: The timer's name. None means "default".

        Raises:
            ValueError: The timer has no measurement in this proc.
        """
        return _timers().measured(_checked(name)).latest_ms

    @staticmethod
    def summary() -> dict[str, dict[str, float]]:
        """Sums up the measurements of this proc.

        Returns:
            For each timer's name, a dict of `count`, `mean_ms`, `total_ms`, `min_ms` and `max_ms`.
        """
        timers = _timers()
        with timers.lock:
            for series in timers.series.values():
                series.read(wait=True)
            return {
                name: {
                    "count": series.count,
                    "mean_ms": series.total_ms / series.count,
                    "total_ms": series.total_ms,
                    "min_ms": series.min_ms,
                    "max_ms": series.max_ms,
                }
                for name, series in timers.series.items()
            }


def execution_timer_start(name: str | None = None, use_cpu: bool = False) -> None:
    """Starts a measurement, as `ExecutionTimer.start` does. Give it to `monarch.remote` to time the
    workers.

    Args:
        name: The timer's name. None means "default".
        use_cpu: Whether to use the clock even where there is a GPU.
    """
    ExecutionTimer.start(name, use_cpu)


def execution_timer_stop(name: str | None = None, use_cpu: bool = False) -> None:
    """Ends a measurement, as `ExecutionTimer.stop` does. Give it to `monarch.remote` to time the
    workers.

    Args:
        name: The timer's name. None means "default".
        use_cpu: Ignored, as the start chose the clock.

    Raises:
        RuntimeError: The timer is not running.
    """
    ExecutionTimer.stop(name, use_cpu)


def get_execution_timer_average_ms(name: str | None = None) -> torch.Tensor:
    """Returns a timer's mean in milliseconds, as a float64 scalar that a remote function can
    return.

    Args:
        name: The timer's name. None means "default".

    Raises:
        ValueError: The timer has no measurement in this proc.
    """
    series = _timers().measured(_checked(name))
    return torch.tensor(series.total_ms / series.count, dtype=torch.float64)


def get_latest_timer_measurement(name: str | None = None) -> torch.Tensor:
    """Returns a timer's latest measurement in milliseconds, as a float64 scalar that a remote
    function can return.

    Args:
        name: The timer's name. None means "default".

    Raises:
        ValueError: The timer has no measurement in this proc.
    """
    return torch.tensor(ExecutionTimer.get_latest_measurement(name), dtype=torch.float64)
