"""One-sided transfers between the processes of one Linux machine.

Each owner keeps a table in an unnamed segment, with a slot per buffer that holds the buffer's
serial number. Peers reach that segment, and those of the data, through /proc. A transfer takes a
shared lock on its slot, checks the serial, and copies. To revoke, the owner clears the slot and
waits until nobody holds its lock. So no write lands in memory that was let go, the owner's GIL is
never needed, and a peer that dies in mid-transfer releases its lock by dying.
"""

import fcntl
import itertools
import mmap
import os
import secrets
import select
import struct
import sys
import threading
import weakref
from collections import Counter
from typing import Final

from monarch.backends.system import IoLoop, Timer, syscalls
from monarch.runtime.seam import Region, Ticket
from monarch.runtime.settings import CROSS_MEMORY, MESSAGES, SHARED_MEMORY
from monarch.runtime.util import linux, uninterrupted

_SLOTS: Final = 1 << 16
_SLOT_BYTES: Final = 8
_MAPPINGS_MAX: Final = 4096
_SWEEP_INTERVAL_S: Final = 0.2
_FLOCK: Final = struct.Struct("hhqqi4x")


def _flock(descriptor: int, command: int, kind: int, slot: int) -> bytes:
    return fcntl.fcntl(descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, slot, 1, 0))


class _OwnTable:
    def __init__(self) -> None:
        self.name = f"monarch-{secrets.token_hex(8)}"
        self.descriptor = linux.memfd_create(self.name)
        os.ftruncate(self.descriptor, _SLOTS * _SLOT_BYTES)
        self.slots = memoryview(mmap.mmap(self.descriptor, 0)).cast("Q")
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.released: list[int] = []
        self.unused = iter(range(_SLOTS))
        self.serials = itertools.count(1)


class _Exposure:
    def __init__(self, table: _OwnTable, slot: int, *place: object) -> None:
        self._table = table
        self._slot: int | None = slot
        serial = table.slots[slot] = next(table.serials)
        self.ticket: Ticket = ((os.getpid(), table.descriptor, table.name), slot, serial, *place)

    def revoke(self) -> bool:
        if self._slot is not None:
            self._table.slots[self._slot] = 0
            holder = _flock(self._table.descriptor, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, self._slot)
            if _FLOCK.unpack(holder)[0] == fcntl.F_UNLCK:
                self._table.released.append(self._slot)
                self._slot = None
        return self._slot is None


class _Owner:
    """Another process's table, or our own, as a peer holds it."""

    def __init__(self, pid: int, descriptor: int, name: str) -> None:
        """OSError if that process is not on this machine, or is not ours to look into."""
        self.pid = pid
        self.mappings: dict[tuple[int, int], memoryview] = {}  # by slot and serial
        self.allows_cross_memory: bool | None = None
        self._holders: Counter[int] = Counter()  # threads share our one lock on a slot
        self._lock = threading.Lock()
        self._descriptors: list[int] = []
        self._descriptors.append(linux.pidfd_open(pid))  # first: the name below vouches for it
        path = f"/proc/{pid}/fd/{descriptor}"
        if not os.readlink(path).startswith(f"/memfd:{name} "):
            raise FileNotFoundError(path)
        self._table = os.open(path, os.O_RDONLY)
        self._descriptors.append(self._table)
        self.slots = syscalls.map_shared(self._table, 0, _SLOTS * _SLOT_BYTES, False).cast("Q")

    def __del__(self) -> None:
        for descriptor in self._descriptors:
            os.close(descriptor)

    def is_alive(self) -> bool:
        exited = select.poll()
        exited.register(self._descriptors[0], select.POLLIN)
        return not exited.poll(0)

    @uninterrupted
    def hold(self, slot: int, change: int) -> None:
        with self._lock:
            holders = self._holders[slot] = self._holders[slot] + change
            _flock(
                self._table, fcntl.F_OFD_SETLK, fcntl.F_RDLCK if holders else fcntl.F_UNLCK, slot
            )
            if not holders:
                del self._holders[slot]

    def mapping(self, slot: int, serial: int, segment: tuple[int, int], size: int) -> memoryview:
        """Hold the slot, which keeps the owner's descriptor open."""
        mapping = self.mappings.get((slot, serial))
        if mapping is None:
            self.sweep()
            descriptor = os.open(f"/proc/{self.pid}/fd/{segment[0]}", os.O_RDWR)
            try:
                mapping = syscalls.map_shared(descriptor, segment[1], size, True)
            finally:
                os.close(descriptor)
            if len(self.mappings) < _MAPPINGS_MAX:
                self.mappings[slot, serial] = mapping
        return mapping

    def sweep(self) -> None:
        for slot, serial in list(self.mappings):
            if self.slots[slot] != serial:
                self.mappings.pop((slot, serial), None)


class SharedMemory:
    """The real `RemoteMemory`."""

    def __init__(self, io: IoLoop, controller_pid: int) -> None:
        self._io = io
        self._controller_pid = controller_pid
        self._table: _OwnTable | None = None
        self._owners: dict[tuple[int, int, str], _Owner] = {}
        self._sweep_due = False
        self._lock = threading.Lock()

    @uninterrupted
    def expose(self, region: Region, fastest: str) -> _Exposure | None:
        with self._lock:
            if self._table is None:
                try:
                    self._table = _OwnTable()
                except OSError:
                    return None
        segment = region.share() if fastest == SHARED_MEMORY else None
        address = region.pin()
        if address is None:
            return None
        if segment is None:
            region.hold_in_place()
            syscalls.allow_cross_memory_access(self._controller_pid)
        with self._lock:
            table = self._table
            slot = table.released.pop() if table.released else next(table.unused, None)
            return None if slot is None else _Exposure(table, slot, segment, address, region.size)

    def route(self, ticket: Ticket) -> str | None:
        name, _, _, segment, address, _ = ticket
        try:
            owner = self._owner(name)
        except PermissionError:
            return MESSAGES
        except OSError:
            return None
        if segment is not None:
            return SHARED_MEMORY
        return CROSS_MEMORY if self._allows_cross_memory(owner, address) else MESSAGES

    def transfer(self, ticket: Ticket, offset: int, local: memoryview, write: bool) -> bool:
        name, slot, serial, segment, address, size = ticket
        assert 0 <= offset <= size - len(local)
        try:
            owner = self._owner(name)
            owner.hold(slot, 1)
            try:
                if owner.slots[slot] != serial or not owner.is_alive():
                    return False
                if segment is None:
                    syscalls.cross_copy(owner.pid, address + offset, local, write)
                    return True
                remote = owner.mapping(slot, serial, segment, size)[offset : offset + len(local)]
                syscalls.copy(*((remote, local) if write else (local, remote)))
                return True
            finally:
                owner.hold(slot, -1)
                self._sweep_soon()
        except OSError:
            return False

    def forget(self, ticket: Ticket) -> None:
        if owner := self._owners.get(ticket[0]):
            owner.mappings.pop(ticket[1:3], None)

    def _owner(self, name: tuple[int, int, str]) -> _Owner:
        owner = self._owners.get(name)
        if owner is None:
            self._sweep()
            owner = self._owners.setdefault(name, _Owner(*name))
        return owner

    def _allows_cross_memory(self, owner: _Owner, address: int) -> bool:
        if owner.allows_cross_memory is None:
            try:
                syscalls.cross_copy(owner.pid, address, memoryview(bytearray(1)), write=False)
                owner.allows_cross_memory = True
            except OSError as error:
                owner.allows_cross_memory = error.errno in syscalls.NOT_A_REFUSAL
        return owner.allows_cross_memory

    def _sweep_soon(self) -> None:
        if not self._sweep_due:
            self._sweep_due = True
            Timer(self._io, _SWEEP_INTERVAL_S, self._sweep_on_time)

    def _sweep_on_time(self) -> None:
        self._sweep_due = False
        self._sweep()
        if any(owner.mappings for owner in list(self._owners.values())):
            self._sweep_soon()

    def _sweep(self) -> None:
        """A mapping would keep a dropped buffer's memory in use, and nobody tells us of drops."""
        for name, owner in list(self._owners.items()):
            if owner.is_alive():
                owner.sweep()
            else:
                self._owners.pop(name, None)


def is_supported() -> bool:
    return sys.platform == "linux"
