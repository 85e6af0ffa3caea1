"""The one event loop per process that reads sockets and runs timers."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable
from typing import Protocol

import uvloop

from monarch.backends.system.readers import Readers
from monarch.backends.system.spinning import Spinner
from monarch.runtime.util import open_files, standard_streams, uninterrupted

READ_BYTES_MAX = 256 << 10


class Flushable(Protocol):
    def flush(self) -> None: ...


class Timer:
    """Can be set and cancelled from any thread."""

    def __init__(self, io: "IoLoop", delay_s: float, callback: Callable[[], None]) -> None:
        self._io = io
        self._callback: Callable[[], None] | None = callback
        self._handle: asyncio.Handle | None = None
        if io.is_current():
            self._arm(delay_s)
        else:
            io.call_soon(self._arm, delay_s)

    def cancel(self) -> None:
        self._callback = None
        if self._handle is not None:
            self._io.call_soon(self._handle.cancel)

    def _arm(self, delay_s: float) -> None:
        if self._callback is not None:
            self._handle = self._io.loop.call_later(delay_s, self._fire)

    def _fire(self) -> None:
        callback, self._callback, self._handle = self._callback, None, None
        if callback is not None:
            callback()


class IoLoop:
    def __init__(self, shares_reading: bool = False) -> None:
        """With `shares_reading`, threads that wait may read its links: see `readers.py`."""
        standard_streams.plug()
        open_files.require(
            12 + 4 * shares_reading
        )  # libuv aborts the process if it runs out as it starts
        self.loop = uvloop.new_event_loop()
        self.read_buffer = memoryview(bytearray(READ_BYTES_MAX))
        is_shared = shares_reading and Readers.are_supported()
        self.readers = Readers(self.loop, READ_BYTES_MAX) if is_shared else None
        self.unflushed: dict[Flushable, None] = {}
        self.spinner = Spinner()  # for the threads that wait on this one
        self._thread = threading.current_thread()
        self._ident = threading.get_ident()
        self._is_inherited = False
        _loops.add(self)

    def start_thread(self) -> None:
        self._thread = threading.Thread(target=self._run, name="monarch-io", daemon=True)
        self._ident = 0
        self._thread.start()

    def stop_thread(self) -> None:
        self.flush_all()
        # Two turns of the loop, so that sockets that are closing get theirs.
        self.call_soon(self.loop.call_soon, self.loop.stop)
        self._thread.join(timeout=1.0)

    def is_current(self) -> bool:
        return threading.get_ident() == self._ident

    def is_handling(self) -> bool:
        """Whether the caller is the I/O thread, or is reading in its place."""
        reader = self.readers and self.readers.reading_thread
        return threading.get_ident() in (self._ident, reader)

    def call_soon(self, callback: Callable[..., object], *args: object) -> None:
        if self._is_inherited:
            return
        try:
            self.loop.call_soon_threadsafe(callback, *args)
        except RuntimeError:
            pass  # the loop has closed, and all its sockets with it

    def flush_soon(self, connection: Flushable) -> None:
        if connection not in self.unflushed:
            self.unflushed[connection] = None
            self.call_soon(self.flush_all)

    @uninterrupted
    def flush_all(self) -> None:
        for connection in list(self.unflushed):
            self.unflushed.pop(connection, None)
            connection.flush()

    def _run(self) -> None:
        self._ident = threading.get_ident()
        self.loop.run_forever()
        self.loop.close()


_loops: weakref.WeakSet[IoLoop] = weakref.WeakSet()
_inherited: list[
    IoLoop
] = []  # kept for good: closing one would take its parent's sockets off epoll


def _disown_loops() -> None:
    for io in _loops:
        io._is_inherited, io._ident = True, 0
        io.unflushed.clear()
        if io.readers is not None:
            io.readers.disown()
        _inherited.append(io)


os.register_at_fork(after_in_child=_disown_loops)
