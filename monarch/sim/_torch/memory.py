"""The memory of a proc's GPUs when the simulation has a `device`: who holds it, and its limit."""

import dataclasses
import os
import re
from collections import deque
from collections.abc import Hashable
from typing import Any, Final, Protocol

import torch

from monarch.sim._costs.allocator import Allocator, Chunk, ExpandingAllocator, in_units

_LEASE: Final = "_monarch_lease"
_SETTINGS: Final = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


@dataclasses.dataclass(eq=False, slots=True)
class Owner:
    """Stands for a storage, which may be given memory many times, as FSDP's are."""

    memory: "GpuMemory"
    use: str | None = None  # what an estimate has found it to hold


class Watcher(Protocol):
    def changed(self, owner: Owner, by_bytes: int, reserved_bytes: int) -> None: ...

    def overflowed(self, message: str) -> None:
        """The GPU is full. It goes on as if it were larger."""


class _Lease:
    """It sits on a storage, and so ends with it."""

    __slots__ = ("chunk", "owner", "size_bytes")

    def __init__(self, owner: Owner, chunk: Chunk | None, size_bytes: int) -> None:
        self.owner, self.chunk, self.size_bytes = owner, chunk, size_bytes

    def __del__(self) -> None:
        if self.chunk is not None:  # the collector may run this in the middle of an allocation
            self.owner.memory.freed.append((self.owner, self.chunk))


def owner_of(storage: Any) -> Owner | None:
    lease = storage.__dict__.get(_LEASE)
    return None if lease is None else lease.owner


class GpuMemory:
    def __init__(self, index: int, capacity_bytes: float, watcher: Watcher | None) -> None:
        self.index = index
        self.freed: deque[tuple[Owner, Chunk]] = deque()
        self.peak_allocated_bytes = self.peak_reserved_bytes = 0
        self._watcher = watcher
        settings = ",".join(os.environ.get(name, "") for name in _SETTINGS)
        expands = re.search(r"expandable_segments\s*:\s*True", settings)
        self._allocator = (ExpandingAllocator if expands else Allocator)(capacity_bytes)

    @property
    def allocator(self) -> Allocator:
        while self.freed:
            owner, chunk = self.freed.popleft()
            if self._watcher is not None:
                self._watcher.changed(owner, -chunk.size_bytes, self._allocator.reserved_bytes)
            self._allocator.free(chunk)
        return self._allocator

    def hold(self, storage: Any, stream: Hashable, use: str | None) -> None:
        """The storage has memory here from now on, as much as its size is now.

        Raises:
            torch.OutOfMemoryError: The GPU is full.
        """
        lease, size_bytes = storage.__dict__.get(_LEASE), storage.nbytes()
        if lease is not None and lease.size_bytes == size_bytes:
            return
        owner = Owner(self, use) if lease is None or lease.owner.memory is not self else lease.owner
        chunk = self._allocate(size_bytes, stream) if size_bytes else None
        storage.__dict__[_LEASE] = _Lease(owner, chunk, size_bytes)
        if chunk is not None and self._watcher is not None:
            self._watcher.changed(owner, chunk.size_bytes, self._allocator.reserved_bytes)

    def reset_peaks(self) -> None:
        self.peak_allocated_bytes = self.allocator.allocated_bytes
        self.peak_reserved_bytes = self.allocator.reserved_bytes

    def _allocate(self, size_bytes: int, stream: Hashable) -> Chunk | None:
        allocator = self.allocator
        if (chunk := allocator.allocate(size_bytes, stream, may_exceed=False)) is None:
            cached_bytes = allocator.reserved_bytes - allocator.allocated_bytes
            message = (
                f"Tried to allocate {in_units(size_bytes)} on cuda:{self.index}. Of its"
                f" {in_units(allocator.capacity_bytes)}, tensors hold"
                f" {in_units(allocator.allocated_bytes)}, and {in_units(cached_bytes)} more is"
                " reserved but in pieces."
            )
            if self._watcher is None:
                raise torch.OutOfMemoryError(f"CUDA out of memory (simulated). {message}")
            self._watcher.overflowed(message)
            chunk = allocator.allocate(size_bytes, stream, may_exceed=True)
        self.peak_allocated_bytes = max(self.peak_allocated_bytes, allocator.allocated_bytes)
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, allocator.reserved_bytes)
        return chunk
