"""A simulated proc's GPUs.

Until a proc first asks for one, torch runs there untouched. From then on each of its threads has
`CudaMode` at the bottom of its stack of function modes.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Final, TypeVar

import torch
from torch.overrides import _pop_mode, _push_mode

from monarch.sim import _process_state
from monarch.sim._backend import SimProc
from monarch.sim._carriers import here
from monarch.sim._torch import known, labels
from monarch.sim._torch.cuda_mode import CudaMode

if TYPE_CHECKING:
    from monarch.sim._torch.cuda_streams import CudaStream
    from monarch.sim._torch.meeting import Member

T = TypeVar("T", bound=torch.Tensor)

_VISIBLE: Final = "CUDA_VISIBLE_DEVICES"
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


class Gpus:
    def __init__(self, proc: SimProc) -> None:
        self.proc = proc
        self.fake = proc.world.tensors == "fake"
        self.backing = torch.device("meta" if self.fake else "cpu")
        self.in_use = False
        self.current = 0
        self.has_chosen = False
        self.ledger = labels.Ledger()
        self.generator = CudaGenerator(proc.world.choices.number(f"cuda {proc.name}"))
        self.default_stream: CudaStream | None = None
        self.nccl_members: dict[Member, None] = {}
        self.mode = CudaMode(self)
        self._shown_to: set[object] = set()  # carriers, and None for the controller's own thread

    @property
    def count(self) -> int:
        """One for each of its mesh's procs on the host. The real machine has no say."""
        visible = os.environ.get(_VISIBLE)
        if visible is None or visible == _process_state.real_variable(_VISIBLE):
            return self.proc.procs_per_host
        return len([name for name in visible.split(",") if name.strip() not in ("", "-1")])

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
