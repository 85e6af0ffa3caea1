"""Large payloads in shared memory, for the nodes of one Linux machine.

A sender copies a payload into a *segment*: an unnamed file, which begins with a random serial. Each
receiver opens it through /proc, takes a shared lock, checks the serial, and maps it copy-on-write.
The kernel keeps that lock for as long as the mapping lasts, in forks too, and drops it at a death.

Fresh pages cost more than the copy, so the sender keeps a pool of segments. It uses one again only
if it can lock it alone, and then under a new serial. So no mapping ever sees a second payload.
"""

import contextlib
import fcntl
import functools
import os
import weakref
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Final

from monarch.backends.system import IoLoop, Timer, cgroups, syscalls
from monarch.runtime.seam import OutOfReach, SharedPayload, Ticket
from monarch.runtime.util import (
    ALIGNMENT_BYTES,
    Buffer,
    OwnLock,
    allocate,
    linux,
    standard_streams,
    uninterrupted,
    view_of,
)

PAYLOAD_BYTES_MIN: Final = 1 << 20
SEGMENTS_MAX: Final = 32  # in one pool, each with an open file
IDLE_BYTES_MAX: Final = 2 << 30
IDLE_S: Final = 5.0
_MAPPINGS_MAX: Final = 8192  # a process may have some 65,000 of all kinds
_SERIAL_BYTES: Final = 16
_SWEEP_INTERVAL_S: Final = 1.0
_NAME: Final = "monarch-payload"

_mappings: weakref.WeakSet[object] = weakref.WeakSet()


def _layout(sizes: Sequence[int]) -> tuple[list[int], int]:
    """Where each buffer starts, and where they end."""
    starts, end = [], ALIGNMENT_BYTES
    for size in map(abs, sizes):
        starts.append(end)
        end += size + -size % ALIGNMENT_BYTES
    return starts, end


def _views(whole: memoryview, sizes: Sequence[int]) -> list[memoryview]:
    return [whole[at : at + abs(n)] for at, n in zip(_layout(sizes)[0], sizes, strict=True)]


def _as_payload(views: list[memoryview], sizes: Sequence[int], ticket: Ticket) -> SharedPayload:
    payload = SharedPayload(
        v.toreadonly() if n < 0 else v for v, n in zip(views, sizes, strict=True)
    )
    payload.ticket = ticket
    return payload


class _Lease:
    """Lives as long as any view of its segment does in the sender."""

    def __init__(self, segment: "_Segment") -> None:
        self.segment = segment


class _Segment:
    def __init__(self, size: int) -> None:
        """Raises OSError."""
        self.size = size
        self.descriptor = linux.memfd_create(_NAME)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.ftruncate(self.descriptor, size)
        self.address, self._mapping = syscalls.map_aligned(self.descriptor, size, private=False)
        self.lease: Callable[[], _Lease | None] = lambda: None
        self.used_s = 0.0

    def renew(self) -> bytes | None:
        """Gives its new serial, unless a receiver still has it mapped."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        try:
            os.pwrite(self.descriptor, serial := os.urandom(_SERIAL_BYTES), 0)
        finally:
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        return serial


class SegmentPool:
    """The real `Segments`."""

    def __init__(self, io: IoLoop) -> None:
        self._io = io
        self._segments: list[_Segment] = []  # the most recently used is last
        self._lock = OwnLock()
        self._sweep_due = False

    def copy_in(self, buffers: Sequence[memoryview], sizes: Sequence[int]) -> SharedPayload | None:
        if (room := self.make_room(sizes)) is None:
            return None
        for hole, buffer in zip(room[1], buffers, strict=True):
            syscalls.copy(hole, buffer)
        return room[0]

    def make_room(self, sizes: Sequence[int]) -> tuple[SharedPayload, list[memoryview]] | None:
        _, size = _layout(sizes)
        if size < PAYLOAD_BYTES_MIN or not _locks_last() or (leased := self._lease(size)) is None:
            return None
        lease, serial = leased
        views = _views(view_of(lease.segment.address, size, lease), sizes)
        return _as_payload(views, sizes, (os.getpid(), lease.segment.descriptor, serial)), views

    def open(self, ticket: Ticket, sizes: Sequence[int], to_pass_on: bool) -> list[Buffer] | None:
        pid, theirs, serial = ticket
        path, (_, size) = f"/proc/{pid}/fd/{theirs}", _layout(sizes)
        try:
            is_segment = os.readlink(path).startswith(f"/memfd:{_NAME} ")
        except OSError:
            is_segment = False
        if not (is_segment and _locks_last()):
            raise OutOfReach
        if len(_mappings) >= _MAPPINGS_MAX:
            return None
        standard_streams.plug()
        with contextlib.suppress(OSError), contextlib.ExitStack() as closing:
            descriptor = os.open(path, os.O_RDONLY)
            closing.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if os.pread(descriptor, _SERIAL_BYTES, 0) != serial:
                return None
            address, mapping = syscalls.map_aligned(descriptor, size, private=True)
            _mappings.add(mapping)
            views = _views(view_of(address, size, mapping), sizes)
            payload = _as_payload(views, sizes, (os.getpid(), descriptor, serial))
            if to_pass_on:
                weakref.finalize(mapping, closing.pop_all().close).atexit = False
                return payload
            # Or a scrap that is kept would keep the whole segment.
            scrap_bytes = size // (16 * len(sizes))
            return [_own_copy(it) if len(it) < scrap_bytes else it for it in payload]
        return None

    @uninterrupted
    def _lease(self, needed: int) -> tuple[_Lease, bytes] | None:
        step = 1 << (needed.bit_length() - 5)  # few sizes, so that segments are used again
        size = needed + -needed % step
        with self._lock:
            for segment in reversed(self._idle()):
                if segment.size == size and (serial := segment.renew()):
                    self._segments.remove(segment)
                    return self._use(segment), serial
            if (fresh := self._new_segment(size)) is None:
                return None
            lease = self._use(fresh)
        try:
            syscalls.fill_with_pages(fresh.descriptor, fresh.address, size)
            serial = fresh.renew()
        except OSError:
            serial = None
        if serial is None:
            with self._lock:
                self._segments.remove(fresh)
            return None
        return lease, serial

    def _new_segment(self, size: int) -> _Segment | None:
        is_short = 4 * size > cgroups.free_memory_bytes()
        self._trim(0 if is_short else IDLE_BYTES_MAX, SEGMENTS_MAX - 1)
        if is_short or len(self._segments) >= SEGMENTS_MAX:
            return None
        try:
            return _Segment(size)
        except OSError:
            return None

    def _use(self, segment: _Segment) -> _Lease:
        lease = _Lease(segment)
        segment.lease, segment.used_s = weakref.ref(lease), monotonic()
        self._segments.append(segment)
        self._sweep_soon()
        return lease

    def _idle(self) -> list[_Segment]:
        return [segment for segment in self._segments if segment.lease() is None]

    def _trim(self, idle_bytes_max: int, count_max: int) -> None:
        """A segment that receivers still have mapped lives on until they let go."""
        idle, stale_s = self._idle(), monotonic() - IDLE_S
        idle_bytes = sum(segment.size for segment in idle)
        for segment in idle:
            is_over = idle_bytes > idle_bytes_max or len(self._segments) > count_max
            if is_over or segment.used_s < stale_s:
                idle_bytes -= segment.size
                self._segments.remove(segment)

    def _sweep_soon(self) -> None:
        if not self._sweep_due:
            self._sweep_due = True
            Timer(self._io, _SWEEP_INTERVAL_S, self._sweep)

    def _sweep(self) -> None:
        with self._lock:
            self._sweep_due = False
            self._trim(IDLE_BYTES_MAX, SEGMENTS_MAX)
            if self._segments:
                self._sweep_soon()

    def close(self) -> None:
        with self._lock:
            self._segments.clear()


def _own_copy(buffer: Buffer) -> Buffer:
    if memoryview(buffer).readonly:
        return bytes(buffer)
    copy = allocate(len(buffer))
    copy[:] = buffer
    return copy


@functools.cache
def _locks_last() -> bool:
    """Whether a mapping keeps its file's lock, which a sandbox's kernel might not see to."""
    try:
        segment = _Segment(ALIGNMENT_BYTES)
        with open(f"/proc/self/fd/{segment.descriptor}", "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            _, _mapping = syscalls.map_aligned(file.fileno(), segment.size, private=True)
        return segment.renew() is None
    except OSError:
        return False
