"""A simulated proc's GPUs.

Until a proc first asks for one, torch runs there untouched. From then on each of its threads has
`CudaMode` at the bottom of its stack of function modes.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Final, TypeVar

import torch
from torch.overrides import _pop_mode, _push_mode

from monarch.sim import _process_state
from monarch.sim._backend import SimProc
from monarch.sim._carriers import UsersThread, here
from monarch.sim._torch import fake, known, labels
from monarch.sim._torch.cuda_mode import CudaMode
from monarch.sim._torch.meter import Meter, Placing
from monarch.sim._torch.stream_order import TIME, Op, Queue, StreamOrder

if TYPE_CHECKING:
    from monarch.sim._torch.cuda_streams import CudaStream
    from monarch.sim._torch.meeting import Member

T = TypeVar("T", bound=torch.Tensor)

_VISIBLE: Final = "CUDA_VISIBLE_DEVICES"
_FULL_HOST: Final = 8
_UINT64: Final = 2**64
_ODD_MULTIPLIER: Final = 0x9E3779B97F4A7C15
_OFFSET_STEP: Final = 4  # torch insists on multiples of it


def mark_cuda(tensor: T, index: int | None = None) -> T:
    """From now on it looks like a CUDA tensor to the running proc's code."""
    assert here.proc is not None
    gpus = gpus_of(here.proc).use()
    if gpus.fake:  # the tensor engine's ops do not keep values up to date
        with known.unseen():
            known.forget(tensor)
    labels.attach(labels.memory_of(tensor), gpus.current if index is None else index, gpus.ledger)
    return tensor


def is_cuda(tensor: torch.Tensor) -> bool:
    return labels.index_of(labels.memory_of(tensor)) is not None


def gpus_of(proc: SimProc) -> "Gpus":
    if proc.gpus is None:
        proc.gpus = Gpus(proc)
    return proc.gpus


class ThreadState:
    """What CUDA keeps for each thread."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.streams: dict[int, CudaStream] = {}  # the current ones, by device
        self.backward: tuple[Op, dict[int, torch.Tensor]] | None = None  # with its leaves, by id
        self.is_metered = True  # the tensor engine's streams count their own ops
        self.placing: Placing | None = None
        self.futures_end_ns = 0  # of the collectives that its backward pass must wait for


class Gpus:
    def __init__(self, proc: SimProc) -> None:
        self.proc = proc
        self.fake = proc.world.tensors == "fake"
        self.backing = torch.device("meta" if self.fake else "cpu")
        self.in_use = False
        self.starting_device = 0  # of actors' threads, which is the tensor engine's once that runs
        self.has_chosen = False
        self.ledger = labels.Ledger()
        self.generator = CudaGenerator(proc.world.choices.number(f"cuda {proc.name}"))
        self.order = StreamOrder()
        self.streams: dict[tuple[int, int], CudaStream] = {}  # by device and number
        self.streams_made: Counter[tuple[int, int]] = Counter()  # by device and priority
        self.copy_streams: dict[int, CudaStream] = {}
        self.forward_queues: dict[Queue, None] = {}  # where autograd has recorded ops
        self.unwatched_backward: Op | None = None  # the last before any second stream was made
        self.nccl_members: dict[Member, None] = {}
        self.mode = CudaMode(self)
        device = proc.world.device
        self._meter = None if device is None else Meter(self, device)
        self._queues: dict[tuple[int, int], Queue] = {}
        self._threads: dict[object, ThreadState] = {}
        self._shown_to: set[object] = set()  # carriers, and None for the controller's own thread

    @property
    def count(self) -> int:
        """One for each of its mesh's procs on the host. The real machine has no say."""
        visible = _visible()
        return self.proc.procs_per_host if visible is None else len(visible)

    @property
    def meter(self) -> Meter | None:
        """The running thread's, if the simulation has a `device`."""
        return self._meter if self._meter is not None and self.thread().is_metered else None

    @contextlib.contextmanager
    def metering(self, index: int | None, use: str | None = None) -> Iterator[None]:
        """Counts ops that pass no function mode, as work on that GPU."""
        if (meter := self.meter) is None or index is None:
            yield
            return
        zeros = fake.reading_zeros(self.proc.world) if self.fake else contextlib.nullcontext()
        with meter.placing(index, use=use), zeros:
            yield

    def finish_call(self) -> None:
        """A call lasts until the work that it queued has ended."""
        if (meter := self.meter) is not None:
            self.order.host_waits_for({TIME: self.order.end_ns()})
            meter.catch_up()

    @property
    def current(self) -> int:
        return self.thread().device

    def thread(self) -> ThreadState:
        if (state := self._threads.get(carrier := here.carrier)) is None:
            device = 0 if isinstance(carrier, UsersThread) else self.starting_device
            state = self._threads[carrier] = ThreadState(device)
        return state

    def queue(self, index: int) -> Queue:
        """That of the running thread's current stream on that GPU."""
        stream = self.thread().streams.get(index)
        return self.queue_numbered(index, 0 if stream is None else stream.stream_id)

    def queue_numbered(self, index: int, number: int) -> Queue:
        if (queue := self._queues.get((index, number))) is None:
            name = f"stream {number}" if number else "the default stream"
            queue = self._queues[index, number] = self.order.new_queue(f"{name} of cuda:{index}")
        return queue

    def name_of(self, index: int) -> str:
        """What the host calls that GPU."""
        visible = _visible() or []
        return visible[index] if index < len(visible) else str(index)

    def require(self, index: int) -> int:
        if index >= (count := self.count):
            why = "one for each proc on its host" if _visible() is None else f"those in {_VISIBLE}"
            raise RuntimeError(
                f"CUDA error: invalid device ordinal. There is no cuda:{index}, since this proc"
                f" sees {count} GPU{'s' * (count != 1)}: {why}. Number a host's GPUs by LOCAL_RANK,"
                f" not RANK. To simulate more of them, list them in {_VISIBLE}."
            )
        return index

    def require_for_tensor(self, index: int) -> None:
        """Nothing says how many GPUs a lone proc's host has, so it may use those of a full one."""
        if index in self.ledger.peak:
            return
        is_lone = self.proc.procs_per_host == 1 and "LOCAL_WORLD_SIZE" not in os.environ
        if not (is_lone and _visible() is None and index < _FULL_HOST):
            self.require(index)

    def use(self) -> "Gpus":
        """Shows them to the running thread, and to the proc's others as each next runs."""
        self.in_use = True
        if here.carrier not in self._shown_to:
            self._shown_to.add(here.carrier)
            self.push_mode()
            if here.carrier is None:
                self.proc.world.on_close.append(self.remove_mode)
        return self

    def push_mode(self) -> None:
        above = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())]
        # The mode of `set_default_device`, unlike that of `with device:`, insists on being lowest.
        place = len(above) - bool(above and hasattr(above[-1], "old_device"))
        for mode in reversed([*above[:place], self.mode, *above[place:]]):
            _push_mode(mode)

    def remove_mode(self) -> bool:
        """False if it was not there, as while it handles a call."""
        modes = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())]
        for mode in reversed(modes):
            if mode is not self.mode:
                _push_mode(mode)
        return self.mode in modes

    def index_for(self, device: object) -> int | None:
        """None if that is no CUDA device."""
        if isinstance(device, int):
            return device
        if isinstance(device, str) and device.startswith("cuda"):
            with torch._C.DisableTorchFunction():
                device = torch.device(device)
        if isinstance(device, torch.device) and device.type == "cuda":
            return self.current if device.index is None else device.index
        return None

    def index_of_device(self, device: object = None) -> int:
        """For the argument of a function of `torch.cuda`."""
        index = self.current if device is None else self.index_for(device)
        if index is None:
            raise ValueError(f"Expected a cuda device, but got: {device}")
        return index


def _visible() -> list[str] | None:
    """None unless the program has said which GPUs this proc may see."""
    visible = os.environ.get(_VISIBLE)
    if visible is None or visible == _process_state.real_variable(_VISIBLE):
        return None
    return [name.strip() for name in visible.split(",") if name.strip() not in ("", "-1")]


class CudaGenerator:
    """Like CUDA's, a seed and an offset. Each draw borrows the CPU's generator."""

    def __init__(self, seed: int) -> None:
        self.seed, self.offset = seed % _UINT64, 0
        self._drawing = False

    def set(self, seed: int, offset: int = 0) -> None:
        self.seed, self.offset = seed % _UINT64, offset
        if self._drawing:  # DTensor gives each shard an offset from inside the op
            self._lend()

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        if self._drawing:
            yield
            return
        cpu_state = torch.default_generator.get_state()
        self._drawing = True
        self._lend()
        unused = torch.default_generator.get_state()
        try:
            yield
        finally:
            self._drawing = False
            if not torch.equal(unused, torch.default_generator.get_state()):
                self.offset += _OFFSET_STEP
            torch.default_generator.set_state(cpu_state)

    def _lend(self) -> None:
        # The CPU's generator heeds only the low 32 bits.
        mixed = self.seed ^ (self.seed >> 32) ^ (self.offset * _ODD_MULTIPLIER % _UINT64 >> 32)
        torch.default_generator.manual_seed(mixed)
