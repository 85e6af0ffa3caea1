"""What a proc's work on its GPUs costs, when the simulation has a `device`.

Ops still run at once. Each stream keeps the time at which its last op would end, as one more entry
of its vector clock, so whatever orders two streams also makes one wait for the other. The host runs
ahead, as it does of a GPU, and virtual time passes when it waits.
"""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Final, NamedTuple, Protocol

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from monarch.sim._costs import ops
from monarch.sim._costs.device import Device
from monarch.sim._scheduler import NS_PER_S, nanoseconds
from monarch.sim._torch import labels, memory
from monarch.sim._torch.memory import GpuMemory
from monarch.sim._torch.stream_order import TIME, Queue

if TYPE_CHECKING:
    from monarch.sim._torch.cuda import Gpus

_QUEUED_OPS_MAX: Final = 1024  # CUDA blocks a host that is this far ahead
_aten: Any = torch.ops.aten
_COPIES: Final = (_aten._to_copy.default, _aten.copy_.default, _aten.clone.default)


class Span(NamedTuple):
    stream: str
    name: str
    start_ns: int
    end_ns: int
    is_communication: bool


class Placing(NamedTuple):
    """Where the call that is running puts its results."""

    gpu: int | None  # None is the host, or the true meta device
    was_asked: bool  # otherwise they follow its inputs
    use: str | None  # of their memory, if that is known


class Recorder(memory.Watcher, Protocol):
    """Is told what an estimate needs to know."""

    def ran(self, span: Span) -> None: ...

    def guessed(self, what: str) -> None:
        """The program got a made-up "shape", "counts" or "choice", "compiled" or "saved"."""


class Meter:
    def __init__(self, gpus: "Gpus", device: Device) -> None:
        self.device = device
        self.recorder: Recorder | None = None
        self._gpus = gpus
        self._memories: dict[int, GpuMemory] = {}
        self._host_ns = 0
        self._issue_ns = nanoseconds(device.host_latency)
        self._queued: deque[int] = deque()  # when each op ends
        gpus.order.on_host_wait = self._host_waited

    @property
    def host_ns(self) -> int:
        """It may be ahead of the simulation's clock, by the time that issuing ops has taken."""
        return max(self._host_ns, self._gpus.proc.world.scheduler.now_ns)

    def ready_ns(self, queue: Queue) -> int:
        """When an op that is issued now could start there."""
        return max(queue.seen.get(TIME, 0), self.host_ns)

    def memory(self, index: int) -> GpuMemory:
        if index not in self._memories:
            self._memories[index] = GpuMemory(index, self.device.memory, self.recorder)
        return self._memories[index]

    def empty_cache(self) -> None:
        for each in self._memories.values():
            each.allocator.empty_cache()

    def hold(self, storage: Any, index: int, use: str | None = None) -> None:
        self.memory(index).hold(storage, self._gpus.queue(index), use)

    def note(self, span: Span) -> None:
        if self.recorder is not None:
            self.recorder.ran(span)

    def guessed(self, what: str) -> None:
        if self.recorder is not None:
            self.recorder.guessed(what)

    @contextlib.contextmanager
    def placing(
        self, index: int | None, was_asked: bool = False, use: str | None = None
    ) -> Iterator[None]:
        """Counts the ops of a call. With fake tensors, `fake.reading_zeros` must be on too."""
        thread = self._gpus.thread()
        outer, thread.placing = thread.placing, Placing(index, was_asked, use)
        needs_mode = not self._gpus.fake and not any(
            type(mode) is _Counting for mode in _get_current_dispatch_mode_stack()
        )
        if needs_mode:
            torch._C._push_on_torch_dispatch_stack(mode := _Counting(self))
        try:
            yield
        finally:
            thread.placing = outer
            if needs_mode:
                torch._C._pop_torch_dispatch_stack(None)
                del mode  # only now: torch 2.6 crashes if it pops the last reference
        if outer is None and len(self._queued) > _QUEUED_OPS_MAX:
            ended = [
                self._queued.popleft() for _ in range(len(self._queued) - _QUEUED_OPS_MAX // 2)
            ]
            self._gpus.order.host_waits_for({TIME: max(ended)})

    def count(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """The op has just run. Torch's function modes must be off."""
        gpus = self._gpus
        if (placing := gpus.thread().placing) is None or getattr(op, "is_view", True):
            return
        inputs = list(labels.tensors_in((*args, *kwargs.values())))
        outputs = list(labels.tensors_in((result,)))
        if any(type(it) not in labels.PLAIN for it in outputs):  # DTensor works shapes out so
            return
        storages = [labels.memory_of(it) for it in inputs]
        places = [_index_of(it) for it in storages]
        source = next((it for it in places if it is not None), None)
        if placing.was_asked or not inputs:
            target = placing.gpu
        else:
            target = placing.gpu if source is None and gpus.fake else source
        held = 0
        for tensor in outputs if target is not None else ():
            storage = labels.memory_of(tensor)
            # One of the inputs may have been resized.
            if (tensor.is_meta or not gpus.fake) and (
                storage not in storages or _index_of(storage) == target
            ):
                self.hold(storage, target, placing.use)  # type: ignore[arg-type]
                held += 1
        if (index := target if held else source) is None:
            return
        if op in _COPIES and (None in places or not held):
            seconds = self.device.op_latency + ops.size_bytes(outputs) / self.device.host_bandwidth
        else:
            seconds = ops.op_seconds(self.device, op, args, kwargs, result)
        if seconds:
            self._launch(gpus.queue(index), op, seconds)

    def catch_up(self) -> None:
        """Lets virtual time pass, up to the host's own."""
        proc = self._gpus.proc
        if (owed_ns := self._host_ns - proc.world.scheduler.now_ns) > 0 and proc.can_wait():
            proc.sleep(owed_ns / NS_PER_S, "its GPU's work to end")

    def _launch(self, queue: Queue, op: Any, seconds: float) -> None:
        self._host_ns = self.host_ns + self._issue_ns
        start_ns = max(queue.seen.get(TIME, 0), self._host_ns)
        end_ns = queue.seen[TIME] = start_ns + nanoseconds(seconds)
        self._queued.append(end_ns)
        if self.recorder is not None:
            self.recorder.ran(Span(queue.name, op.overloadpacket.__name__, start_ns, end_ns, False))

    def _host_waited(self, until_ns: int) -> None:
        self._host_ns = max(self._host_ns, until_ns)
        if not self._gpus.proc.on_greenlets:  # which may not take turns inside torch's C++
            self.catch_up()


def _index_of(storage: Any) -> int | None:
    """What C++ made, as in a backward pass, has memory but no label."""
    owner = memory.owner_of(storage)
    return labels.index_of(storage) if owner is None else owner.memory.index


class _Counting(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (*labels.PLAIN, torch._subclasses.FakeTensor) for kind in types):
            return NotImplemented  # the subclass goes first, and its plain ops come back here
        with torch._C.DisableTorchFunction():
            result = func(*args, **kwargs or {})
            self._meter.count(func, args, kwargs or {}, result)
        return result
