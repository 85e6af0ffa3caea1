"""The engine's own record of a rank's live tensors, for where CUDA's allocator keeps none."""

import itertools
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, Final, NamedTuple, Protocol

import torch

from monarch.runtime.seam import DeviceQueue

_EVENTS_KEPT_MAX: Final = 200_000
_ATTRIBUTE: Final = "_monarch_ledger"


class Holder(Protocol):
    """A stream, which holds tensors."""

    name: str
    values: dict[int, Any]
    device: DeviceQueue


class Block(NamedTuple):
    address: int  # made up, and never reused
    size_bytes: int
    stream: int
    op: str


class MemoryEvent(NamedTuple):
    time_s: float
    is_free: bool
    block: Block
    held_bytes: int


class _Lease:
    """It sits on a storage, and so ends with it."""

    def __init__(self, ledger: "Ledger", block: Block, stream: Holder) -> None:
        self._end = partial(ledger.note, block, stream, is_free=True)

    def __del__(self) -> None:
        self._end()


class Ledger:
    def __init__(self, meta_only: bool, capacity_bytes: float) -> None:
        """`meta_only` counts just the cuda tensors of a simulation whose tensors are fake."""
        self.held_bytes = self.peak_bytes = 0
        self.blocks: dict[Block, None] = {}
        self.events: deque[MemoryEvent] = deque(maxlen=_EVENTS_KEPT_MAX)
        self._meta_only = meta_only
        self._capacity_bytes = capacity_bytes
        self._next_address = 1 << 20
        self._streams: dict[str, int] = {}

    def add(self, stream: Holder, op: str, results: Sequence[Any]) -> None:
        with torch._C.DisableTorchFunction():
            for tensor in results:
                if isinstance(tensor, torch.Tensor) and (tensor.is_meta or not self._meta_only):
                    storage = tensor.untyped_storage()
                    if _ATTRIBUTE not in vars(storage) and storage.nbytes():
                        block = self._allocate(stream, op, storage.nbytes())
                        setattr(storage, _ATTRIBUTE, _Lease(self, block, stream))

    def note(self, block: Block, stream: Holder, is_free: bool) -> None:
        if is_free:
            del self.blocks[block]
        else:
            self.blocks[block] = None
        self.held_bytes += -block.size_bytes if is_free else block.size_bytes
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)
        self.events.append(MemoryEvent(stream.device.now(), is_free, block, self.held_bytes))

    def _allocate(self, stream: Holder, op: str, size_bytes: int) -> Block:
        if self.held_bytes + size_bytes > self._capacity_bytes:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory (simulated). {op} tried to allocate {size_bytes / 1e6:,.1f}"
                f" MB, with {self.held_bytes / 1e6:,.1f} of {self._capacity_bytes / 1e6:,.1f} MB"
                " in use."
            )
        number = self._streams.setdefault(stream.name, len(self._streams))
        block = Block(self._next_address, size_bytes, number, op)
        self._next_address += size_bytes
        self.note(block, stream, is_free=False)
        return block


def snapshot(live: Sequence[Block], events: Sequence[MemoryEvent]) -> dict[str, Any]:
    """In the form of `torch.cuda.memory._snapshot`, with each op's name for its stack."""

    def frames(block: Block) -> list[dict[str, Any]]:
        return [{"filename": "monarch.py", "line": 0, "name": block.op}]

    def segment(block: Block) -> dict[str, Any]:
        sizes = ("total_size", "allocated_size", "active_size", "requested_size")
        inside = {"address": block.address, "state": "active_allocated", "frames": frames(block)}
        return {
            "device": 0,
            "address": block.address,
            "stream": block.stream,
            "segment_type": "large",
            "segment_pool_id": (0, 0),
            "frames": frames(block),
            "blocks": [inside | dict.fromkeys(("size", "requested_size"), block.size_bytes)],
        } | dict.fromkeys(sizes, block.size_bytes)

    def entries(event: MemoryEvent) -> list[dict[str, Any]]:
        block = event.block
        facts = {"addr": block.address, "size": block.size_bytes, "stream": block.stream}
        facts |= {"time_us": round(event.time_s * 1e6)}
        freeing = ("free_requested", "free_completed", "segment_free")
        actions = freeing if event.is_free else ("segment_alloc", "alloc")
        return [{"action": action, "frames": frames(block), **facts} for action in actions]

    trace = list(itertools.chain.from_iterable(map(entries, events)))
    return {"segments": [*map(segment, live)], "device_traces": [trace]}
