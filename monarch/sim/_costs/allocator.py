"""How much of a GPU's memory torch's caching allocator reserves, by its rules.

It keeps what is freed for later requests on the same stream, and gives segments back only when the
GPU is full. So a job reserves more than its tensors hold, and can fail while some memory is free.
"""

import bisect
import dataclasses
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Final, TypeAlias

_MIB: Final = 2**20
_ROUNDING: Final = 512
_SMALL_MAX: Final = _MIB
_SMALL_SEGMENT: Final = 2 * _MIB
_SHARING_MAX: Final = 10 * _MIB  # a request below this gets a segment that others can share
_SHARED_SEGMENT: Final = 20 * _MIB

_Pool: TypeAlias = tuple[Hashable, bool]  # the stream, and whether it is for small requests


@dataclasses.dataclass(eq=False, slots=True)
class Chunk:
    pool: _Pool
    size_bytes: int
    address: int = 0
    is_free: bool = False
    before: "Chunk | None" = None  # its neighbours in the segment
    after: "Chunk | None" = None


class Allocator:
    def __init__(self, capacity_bytes: float) -> None:
        self.capacity_bytes = capacity_bytes
        self.allocated_bytes = self.reserved_bytes = 0
        self._free: dict[_Pool, list[Chunk]] = defaultdict(list)  # smallest first
        self._addresses = itertools.count(0, 2**48)

    def allocate(self, size_bytes: int, stream: Hashable, may_exceed: bool) -> Chunk | None:
        """None if the GPU is full, unless it may exceed its capacity."""
        size_bytes = _round_up(size_bytes, _ROUNDING)
        pool = stream, size_bytes <= _SMALL_MAX
        if self._growth(pool, size_bytes) and self._overflows(pool, size_bytes):
            self.empty_cache()
            if self._overflows(pool, size_bytes) and not may_exceed:
                return None
        growth = self._growth(pool, size_bytes)
        self.reserved_bytes += growth
        chunk = self._take(pool, size_bytes, growth)
        self.allocated_bytes += chunk.size_bytes
        return chunk

    def free(self, chunk: Chunk) -> None:
        self.allocated_bytes -= chunk.size_bytes
        if (before := chunk.before) is not None and before.is_free:
            chunk = _merged(self._unlist(before), chunk)
        if (after := chunk.after) is not None and after.is_free:
            chunk = _merged(chunk, self._unlist(after))
        self._list(chunk)

    def empty_cache(self) -> None:
        for chunks in self._free.values():
            self.reserved_bytes -= sum(
                it.size_bytes for it in chunks if not (it.before or it.after)
            )
            chunks[:] = [it for it in chunks if it.before or it.after]

    def _overflows(self, pool: _Pool, size_bytes: int) -> bool:
        return self.reserved_bytes + self._growth(pool, size_bytes) > self.capacity_bytes

    def _growth(self, pool: _Pool, size_bytes: int) -> int:
        if (chunks := self._free[pool]) and chunks[-1].size_bytes >= size_bytes:
            return 0
        if size_bytes < _SHARING_MAX:
            return _SMALL_SEGMENT if pool[1] else _SHARED_SEGMENT
        return _round_up(size_bytes, _SMALL_SEGMENT)

    def _take(self, pool: _Pool, size_bytes: int, growth: int) -> Chunk:
        if growth:
            chunk = Chunk(pool, growth, next(self._addresses))
        else:
            chunks = self._free[pool]
            chunk = self._unlist(chunks[bisect.bisect_left(chunks, (size_bytes, 0), key=_order)])
        if (left := chunk.size_bytes - size_bytes) > (0 if pool[1] else _SMALL_MAX):
            rest = Chunk(pool, left, chunk.address + size_bytes, before=chunk, after=chunk.after)
            if chunk.after is not None:
                chunk.after.before = rest
            chunk.size_bytes, chunk.after = size_bytes, rest
            self._list(rest)
        return chunk

    def _list(self, chunk: Chunk) -> None:
        chunk.is_free = True
        bisect.insort(self._free[chunk.pool], chunk, key=_order)

    def _unlist(self, chunk: Chunk) -> Chunk:
        chunks, chunk.is_free = self._free[chunk.pool], False
        return chunks.pop(bisect.bisect_left(chunks, _order(chunk), key=_order))


class ExpandingAllocator(Allocator):
    """With `expandable_segments`, a stream's memory grows by pages. We take it to have no gaps."""

    def __init__(self, capacity_bytes: float) -> None:
        super().__init__(capacity_bytes)
        self._spare_bytes: Counter[_Pool] = Counter()

    def free(self, chunk: Chunk) -> None:
        self.allocated_bytes -= chunk.size_bytes
        self._spare_bytes[chunk.pool] += chunk.size_bytes

    def empty_cache(self) -> None:
        for pool, spare_bytes in self._spare_bytes.items():
            self._spare_bytes[pool] %= _page_bytes(pool)
            self.reserved_bytes -= spare_bytes - self._spare_bytes[pool]

    def _growth(self, pool: _Pool, size_bytes: int) -> int:
        return _round_up(max(0, size_bytes - self._spare_bytes[pool]), _page_bytes(pool))

    def _take(self, pool: _Pool, size_bytes: int, growth: int) -> Chunk:
        self._spare_bytes[pool] += growth - size_bytes
        return Chunk(pool, size_bytes)


def _page_bytes(pool: _Pool) -> int:
    return _SMALL_SEGMENT if pool[1] else _SHARED_SEGMENT


def _merged(first: Chunk, second: Chunk) -> Chunk:
    first.size_bytes += second.size_bytes
    first.after = second.after
    if second.after is not None:
        second.after.before = first
    return first


def _order(chunk: Chunk) -> tuple[int, int]:
    return chunk.size_bytes, chunk.address


def _round_up(size_bytes: int, unit: int) -> int:
    return -(-size_bytes // unit) * unit


def in_units(size_bytes: float) -> str:
    power = min(3, int(math.log(min(max(size_bytes, 1), 2**40), 1024)))
    return f"{size_bytes / 1024**power:,.{2 * bool(power)}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"
