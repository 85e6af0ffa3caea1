"""Profiles of the workers, as Chrome traces.

Torch's profiler takes them. It can serve only one rank in a process, and knows no virtual time, so
elsewhere the engine records its own ops instead.
"""

import contextlib
import inspect
import json
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch.profiler import ProfilerAction

from monarch.opaque_object import OpaqueObject
from monarch.tensor_engine._calls.remote import Remote
from monarch.tensor_engine._rank.stream import StreamRunner, running_stream
from monarch.tensor_engine._sending.client import block_on
from monarch.tensor_engine._values.state import state

__all__ = ["Schedule", "profile", "record_function"]

_torch_profiler_taken = threading.Lock()
_RECORDING = (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)


class Schedule(NamedTuple):
    """Says which steps a `profile` records, as `torch.profiler.schedule` does.

    Args:
        wait: The idle steps with which each cycle begins.
        warmup: The steps after those, which are profiled and discarded.
        active: The steps after those, which are kept.
        repeat: The number of cycles, or 0 for no limit.
        skip_first: The steps before the first cycle.
    """

    wait: int
    warmup: int
    active: int
    repeat: int = 0
    skip_first: int = 0


class profile:
    """Profiles the active mesh and stream during a `with` block. Leaving the block waits until each
    rank has written its Chrome trace, `trace_<rank>.json`.

    Args:
        on_trace_ready: The folder for the traces, on each rank's own host.
        schedule: Which steps to record. The default is all.
        **options: Passed to `torch.profiler.profile` on each rank.

    Raises:
        TypeError: `on_trace_ready` is not a path, `schedule` is not a `Schedule`, or torch has no
            such option.
        ValueError: The schedule has no active step, or a negative count.
    """

    def __init__(
        self,
        *,
        on_trace_ready: str | os.PathLike[str],
        schedule: Schedule | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(on_trace_ready, str | os.PathLike):
            raise TypeError(f"on_trace_ready is the folder for the traces, not {on_trace_ready!r}")
        if not isinstance(schedule, Schedule | None):
            raise TypeError(f"schedule must be a monarch.profiler.Schedule, not {schedule!r}")
        if schedule is not None and (schedule.active < 1 or min(schedule) < 0):
            raise ValueError(f"{schedule} needs an active step, and no negative count")
        inspect.signature(torch.profiler.profile).bind(**options)
        self._running: Any = None
        self._arguments = (os.fspath(on_trace_ready), schedule, options)

    def __enter__(self) -> Self:
        self._running = OpaqueObject(_RankProfile, *self._arguments)
        return self

    def step(self) -> None:
        """Moves the schedule on by one step, in order with the stream's ops.

        Raises:
            RuntimeError: It is called outside the `with` block.
        """
        if self._running is None:
            raise RuntimeError("a profile takes steps only inside its `with` block")
        with self._running.stream.activate():
            self._running.call_method("step", "inspect")

    def __exit__(self, *_: object) -> None:
        """Waits until `trace_<rank>.json` is written."""
        running, self._running = self._running, None
        with running.mesh.activate(), running.stream.activate():
            block_on(Remote(_stop, "inspect", "profile").call(running))


@contextlib.contextmanager
def record_function(name: str, args: str | None = None) -> Iterator[None]:
    """Labels the ops of a `with` block in the profiles of the active mesh and stream. With no
    active mesh, it is `torch.profiler.record_function`.

    Args:
        name: The label.
        args: Text that torch's profiler keeps with it.
    """
    if state.mesh is None:
        with torch.profiler.record_function(name, args):
            yield
        return
    label = OpaqueObject(_Label, name, args)
    try:
        yield
    finally:
        with label.stream.activate():
            label.call_method("end", "inspect")


# The rest runs on the workers.


class _RankProfile:
    def __init__(self, folder: str, schedule: Schedule | None, options: dict[str, Any]) -> None:
        self._stream = stream = running_stream()
        self._path = Path(folder, f"trace_{stream.rank.number}.json")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._action = schedule and torch.profiler.schedule(**schedule._asdict())
        self._steps = 0
        self._events: list[dict[str, Any]] = []
        self._last_s = stream.device.now()
        self._trace: dict[str, Any] = {}
        self._torch: Any = None
        if stream.device.charge is None and _torch_profiler_taken.acquire(blocking=False):
            try:
                self._torch = torch.profiler.profile(
                    schedule=self._action, on_trace_ready=self._on_cycle, **options
                )
                self._torch.start()
            except BaseException:
                _torch_profiler_taken.release()
                raise
        else:
            stream.rank.on_results.append(self._on_results)
            stream.profile = self

    def step(self) -> None:
        self._steps += 1
        if self._torch is not None:
            self._torch.step()

    def stop(self) -> None:
        if self._torch is not None:
            try:
                self._torch.stop()
            finally:
                _torch_profiler_taken.release()
        else:
            self._stream.rank.on_results.remove(self._on_results)
            self._stream.profile = None
        self._path.write_text(json.dumps(self._trace | {"traceEvents": self._events}))

    def add(self, name: str, start_s: float) -> None:
        self._last_s = end_s = self._stream.device.now()
        if self._action is None or self._action(self._steps) in _RECORDING:
            place = {"pid": self._stream.rank.number, "tid": self._stream.name}
            times = {"ts": start_s * 1e6, "dur": (end_s - start_s) * 1e6}
            self._events.append({"name": name, "ph": "X", **place, **times})

    def _on_cycle(self, profiler: Any) -> None:
        profiler.export_chrome_trace(str(self._path))
        self._trace = json.loads(self._path.read_text())
        self._events += self._trace["traceEvents"]

    def _on_results(self, stream: StreamRunner, name: str, results: object) -> None:
        if stream is self._stream:
            self.add(name, self._last_s)


class _Label:
    def __init__(self, name: str, args: str | None) -> None:
        self._name = name
        self._start_s = running_stream().device.now()
        self._torch = torch.profiler.record_function(name, args).__enter__()

    def end(self) -> None:
        self._torch.__exit__(None, None, None)
        if running := running_stream().profile:
            running.add(self._name, self._start_s)


def _stop(running: Any) -> None:
    running.value.stop()
