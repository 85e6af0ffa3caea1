"""`Simulator`: a simulation with fake tensors, a cost model, and a report for each step."""

import atexit
import bisect
import contextlib
import json
import math
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final, NamedTuple, Self

from monarch._public import public
from monarch.actor._constructors import _start_hosts
from monarch.runtime.messages import INTERNAL
from monarch.runtime.util import printable
from monarch.sim import Network, Simulation
from monarch.sim._costs.device import AnyDevice
from monarch.sim._devices import Span
from monarch.simulator import _reports
from monarch.simulator._reports import Memory, Op
from monarch.tensor_engine._calls.remote import Remote
from monarch.tensor_engine._objects.mesh import DeviceMesh
from monarch.tensor_engine._objects.spawning import spawn_tensor_engine
from monarch.tensor_engine._objects.stream import MAIN
from monarch.tensor_engine._rank import ledger
from monarch.tensor_engine._rank.stream import running_stream
from monarch.tensor_engine._sending.client import block_on
from monarch.tensor_engine._values.state import Activation

_SIMULATE_MODES: Final = ("simulate", "simulate_with_report_only", "command_history", "everything")
_TRACE_MODES: Final = ("stream_only", "controller_trace_only", "everything")
_FLAT_COLLECTIVE_S: Final = 100e-6

_open: "list[Simulator]" = []


class Step(NamedTuple):
    """The estimate for one step: its seconds, and the peak MB of the rank that held most."""

    seconds: float
    peak_mb: float


@public("monarch.simulator")
class Simulator:
    """Estimates the time and memory of tensor code, without a GPU. Run the code on its `mesh`, then
    call `step()`.

    It lasts until `mesh.exit()`, or the end of its `with` block.

    Args:
        hosts: The size of the mesh's dimension `host`.
        gpus: The size of its dimension `gpu`.
        device: A `Device`, the name of one in `DEVICES`, or a device file. With None, each op takes
            10 µs, each collective takes 100 µs, and memory has no limit.
        simulate_mode: Which files a step writes: the trace and memory view for "simulate", the
            history for "command_history", all three for "everything", and none for
            "simulate_with_report_only".
        trace_mode: "controller_trace_only" leaves the devices out of the trace. "stream_only" and
            "everything" keep them.
        upload_trace: Must be False, as nothing is uploaded.
        trace_path: Step n adds `_<n>` to this name for its trace, and writes `memory_view_<n>.pt`
            in the same folder.
        command_history_path: Where the history is written.
        group_workers: Whether the trace shows only one of each set of ranks that ran the same ops.
        build_ir: Whether to keep the ops for `export_ir`.

    Attributes:
        mesh: A `DeviceMesh`, whose "cuda" Tensors have shapes and no data.
        peak_mb_by_rank: Each rank's peak memory in the last step.

    Raises:
        ValueError: A size is not an int above 0, a mode or a device's name is unknown, or
            `upload_trace` is true.
    """

    def __init__(
        self,
        hosts: int,
        gpus: int,
        *,
        device: AnyDevice | None = None,
        simulate_mode: str = "simulate",
        trace_mode: str = "stream_only",
        upload_trace: bool = False,
        trace_path: str | os.PathLike[str] = "trace.json",
        command_history_path: str | os.PathLike[str] = "command_history.pkl",
        group_workers: bool = False,
        build_ir: bool = False,
    ) -> None:
        for name, count in (("hosts", hosts), ("gpus", gpus)):
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name} must be an int above 0, not {count!r}")
        self._mode = _one_of("simulate_mode", simulate_mode, _SIMULATE_MODES)
        self._trace_mode = _one_of("trace_mode", trace_mode, _TRACE_MODES)
        if upload_trace:
            raise ValueError("upload_trace is not offered; open the trace at ui.perfetto.dev")
        self._trace_path = Path(trace_path).absolute()
        self._history_path = Path(command_history_path).absolute()
        self._group_workers = group_workers
        self._keeps_ops = build_ir or self._mode in ("command_history", "everything")
        self._spans: list[Span] = []
        self._labels: list[tuple[int, tuple[str, ...]]] = [(0, ())]  # from which seq on
        self._steps = 0
        self._ops: list[Op] = []
        self._last: tuple[Step, list[Op]] | None = None
        self.peak_mb_by_rank: list[float] = []

        # Commands travel in no time, so that only the devices' own time counts.
        network = Network(latency=0, jitter=0, bandwidth=1e18)
        self._simulation = simulation = Simulation(
            tensors="fake", call_time=0, network=network, device=device
        )
        if device is None:
            simulation._world.link_time = lambda size_bytes, hops, same_host: _FLAT_COLLECTIVE_S
        simulation._world.observer.on_engine_op = self._spans.append
        simulation._open()
        _open.append(self)
        try:
            host_mesh = _start_hosts(simulation._controller, hosts, False, transient=True)
            procs = host_mesh.spawn_procs({"gpus": gpus}, escalate=False)
            self.mesh: DeviceMesh = spawn_tensor_engine(procs.rename(hosts="host", gpus="gpu"))
            self._on_every_rank(_start_ledger)
        except BaseException:
            self._close()
            raise
        self._started_s = simulation.now
        self.mesh._engine.before_exit = self._last_step
        self.mesh._engine.after_exit = self._close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.mesh.exit()

    def step(self) -> Step:
        """Runs all that was issued since the last step, and writes that step's files.

        Returns:
            A named tuple of `seconds` for the slowest rank, and `peak_mb` for the fullest. An MB is
            a million bytes.

        Raises:
            RemoteException: An op failed, as for lack of memory, and nobody has fetched that.
            RuntimeError: The mesh has exited.
        """
        engine = self.mesh._engine
        if engine.exited:
            raise RuntimeError("this Simulator's mesh has exited; make another")
        block_on(engine.close_window())
        engine.retire()
        start_s, end_s = self._started_s, self._simulation.now
        memories = self._on_every_rank(_take_memory)
        ops = [self._op(span, start_s) for span in self._spans]
        self._spans.clear()
        self._started_s = self._simulation.now
        self.peak_mb_by_rank = [memory.peak_bytes / 1e6 for memory in memories]
        step = Step(end_s - start_s, max(self.peak_mb_by_rank))
        self._last = (step, ops)
        if self._keeps_ops:
            self._ops += ops
        self._write(step, ops, memories, start_s)
        self._steps += 1
        engine.raise_unseen()
        return step

    def display(self) -> None:
        """Prints the last step's time, and each rank's peak memory and time in each stream.

        It first takes a step if any work is waiting.
        """
        if not self.mesh._engine.exited:
            self._last_step()
        assert self._last is not None
        print(printable(_reports.table(self._last[0].seconds, self._last[1], self.peak_mb_by_rank)))

    def export_ir(self, path: str | os.PathLike[str]) -> None:
        """Writes every op so far as JSON, with its step, rank, stream and times.

        It first takes a step if any work is waiting.

        Args:
            path: The file to write.

        Raises:
            RuntimeError: No ops were kept. That needs `build_ir=True`, or a mode with a history.
        """
        if not self._keeps_ops:
            raise RuntimeError("export_ir needs Simulator(build_ir=True)")
        if not self.mesh._engine.exited:
            self._last_step()
        Path(path).write_text(json.dumps(self._history()))

    def _last_step(self) -> None:
        block_on(self.mesh._engine.close_window())
        if self._spans or self._last is None:
            self.step()

    def _history(self) -> dict[str, Any]:
        return {"version": 1, "ops": [op._asdict() for op in self._ops]}

    def _op(self, span: Span, start_s: float) -> Op:
        index = bisect.bisect_right(self._labels, span.seq, key=lambda change: change[0]) - 1
        times = (span.start_s - start_s, span.end_s - span.start_s)
        return Op(self._steps, span.rank, span.stream, span.name, *times, self._labels[index][1])

    def _write(self, step: Step, ops: list[Op], memories: list[Memory], start_s: float) -> None:
        if self._mode in ("command_history", "everything"):
            self._history_path.parent.mkdir(parents=True, exist_ok=True)
            self._history_path.write_bytes(pickle.dumps(self._history()))
        if self._mode not in ("simulate", "everything"):
            return
        path, number = self._trace_path, self._steps
        path.parent.mkdir(parents=True, exist_ok=True)
        events = _reports.controller_events(number, step.seconds)
        if self._trace_mode != "controller_trace_only":
            events += _reports.device_events(ops, memories, start_s, self._group_workers)
        trace = json.dumps({"traceEvents": events})
        path.with_name(f"{path.stem}_{number}{path.suffix}").write_text(trace)
        fullest = max(memories, key=lambda memory: memory.peak_bytes)
        snapshot = ledger.snapshot(fullest.live, fullest.events)
        path.with_name(f"memory_view_{number}.pt").write_bytes(pickle.dumps(snapshot))

    def _on_every_rank(self, function: Any, *args: object) -> list[Any]:
        with self.mesh.activate(), Activation("stream", MAIN):
            call = Remote(function, "inspect", f"{INTERNAL}simulator").call(*args)
        return list(block_on(call).values())

    def _close(self) -> None:
        if self in _open:
            _open.remove(self)
            self._simulation._close(None)


@atexit.register
def _close_all() -> None:
    while _open:
        _open[-1]._close()


@contextlib.contextmanager
def set_meta(label: str) -> Iterator[None]:
    """Tags the ops of a `with` block in the files of every open `Simulator`. Blocks nest.

    Args:
        label: The tag.
    """

    def change(simulator: Simulator, labels: tuple[str, ...]) -> None:
        simulator._labels.append((next(simulator.mesh._engine.numbers), labels))

    before = [(simulator, simulator._labels[-1][1]) for simulator in _open]
    for simulator, labels in before:
        change(simulator, (*labels, str(label)))
    try:
        yield
    finally:
        for simulator, labels in before:
            change(simulator, labels)


def _one_of(what: str, value: Any, choices: tuple[str, ...]) -> str:
    for choice in choices:
        if str(getattr(value, "name", value)).lower() == choice.lower():
            return choice
    raise ValueError(f"{what} must be one of {', '.join(choices)}; got {value!r}")


# These two run on the workers.


def _start_ledger() -> None:
    if (rank := running_stream().rank).ledger is None:  # with a device it has one already
        rank.start_ledger(meta_only=True, capacity_bytes=math.inf)


def _take_memory() -> Memory:
    record = running_stream().rank.ledger
    assert record is not None
    memory = Memory(record.peak_bytes, list(record.blocks), list(record.events))
    record.peak_bytes = record.held_bytes
    record.events.clear()
    return memory
