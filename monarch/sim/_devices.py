"""Simulated devices for the tensor engine: ops that take virtual time, and show in the trace."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Final, NamedTuple

import torch

from monarch.runtime import ids
from monarch.runtime.seam import span
from monarch.sim._costs.ops import op_seconds
from monarch.sim._torch import cuda, fake, groups, known

if TYPE_CHECKING:
    from monarch.sim._backend import SimProc

OP_TIME_S: Final = 1e-5


class Span(NamedTuple):
    rank: int
    stream: str
    name: str
    seq: int
    start_s: float
    end_s: float


class SimDevices:
    has_gpus = False

    def __init__(self, proc: "SimProc") -> None:
        self.proc = proc
        self.streams = 0
        self.device = proc.world.device
        self._seconds: dict[int, tuple[Any, float]] = {}

    def queue(self, stream: str, local_rank: int) -> "SimQueue":
        self.streams += 1
        gpus = cuda.gpus_of(self.proc)
        gpus.starting_device = gpus.thread().device = min(local_rank, max(gpus.count - 1, 0))
        gpus.thread().is_metered = False
        return SimQueue(self, stream)

    def op_seconds(self, kernel: Any) -> float:
        """A kernel of None is a remote function, whose work is unknown."""
        if self.device is None or kernel is None:
            return OP_TIME_S if self.device is None else self.device.op_latency
        if id(kernel) not in self._seconds:
            with known.unseen():
                seconds = op_seconds(self.device, *kernel.rehearse()) if kernel.uses_cuda else 0.0
            self._seconds[id(kernel)] = kernel, seconds
        return self._seconds[id(kernel)][1]

    def abort(self, groups: Sequence[Any]) -> None:
        pass

    def has_failed(self, group: Any) -> bool:
        return False  # the wait for it raises

    def open_store(self) -> tuple[str, object]:
        return "", None  # groups meet by name


class SimQueue:
    """Ops run at once and owe their time, which spares a switch of carrier for each."""

    is_gpu = False

    def __init__(self, devices: SimDevices, stream: str) -> None:
        self._devices = devices
        self._proc = proc = devices.proc
        self.shapes_only = proc.world.tensors == "fake"
        self.charge: Callable[[str, int, Any], None] | None = self._charge
        self._stream = stream
        self._rank = ids.rank_of(proc.id)
        self._swimlane = f"stream {stream} of {proc.name}"
        self._observer = proc.world.observer
        self._record = self._observer.on_engine_op
        self.capacity_bytes = math.inf if devices.device is None else devices.device.memory
        self._device = torch.device("meta" if self.shapes_only else "cpu")
        self._owed_s = 0.0
        self._ops = 0
        self._observer.actor_spawned(self._swimlane, proc.id)

    def now(self) -> float:
        return self._proc.now() + self._owed_s

    def cuda(self) -> Any:
        return self._device

    def is_cuda(self, tensor: Any) -> bool:
        return cuda.is_cuda(tensor)

    def present(self, tensor: Any) -> None:
        cuda.mark_cuda(tensor, cuda.gpus_of(self._proc).starting_device)

    def warn_of_zeros(self) -> None:
        fake.warn_of_zeros(self._proc.world)

    def settle(self) -> None:
        if self._ops:
            name, owed_s = f"{self._ops} op{'s' * (self._ops > 1)}", self._owed_s
            self._ops, self._owed_s = 0, 0.0
            with span(self._observer.note, self._swimlane, name):
                self._proc.sleep(owed_s, "its ops to finish")

    @contextlib.contextmanager
    def meeting(self, name: str, seq: int) -> Iterator[None]:
        self.settle()
        start_s = self.now()
        with span(self._observer.note, self._swimlane, name):
            yield
        if self._record is not None and self.now() > start_s:
            self._record(Span(self._rank, self._stream, name, seq, start_s, self.now()))

    def drawing(self) -> contextlib.AbstractContextManager[None]:
        return cuda.gpus_of(self._proc).generator.drawing()

    @contextlib.contextmanager
    def keeping_generators(self) -> Iterator[None]:
        generator = cuda.gpus_of(self._proc).generator
        place, cpu_state = (generator.seed, generator.offset), torch.get_rng_state()
        try:
            yield
        finally:
            generator.set(*place)
            torch.set_rng_state(cpu_state)

    def record_event(self) -> object:
        return None

    def wait_event(self, event: object) -> None:
        pass

    def adopt(self, value: object) -> None:
        pass

    def finish(self) -> None:
        pass

    def is_ruined(self) -> bool:
        return False

    def synchronize(self) -> None:
        pass

    def group(
        self, name: str, rank: int, size: int, cuda: bool | None, store: Callable[[], str]
    ) -> Any:
        return groups.new_group(self._proc, name, rank, size)

    def _charge(self, name: str, seq: int, kernel: Any) -> None:
        if self._record is not None and self._devices.streams > 1:
            self.settle()  # peak memory depends on how the streams interleave
        start_s = self.now()
        self._ops += 1
        self._owed_s += self._devices.op_seconds(kernel)
        if self._record is not None:
            self._record(Span(self._rank, self._stream, name, seq, start_s, self.now()))
