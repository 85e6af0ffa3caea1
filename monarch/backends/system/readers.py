"""Lets a thread that waits for a message read it from the socket itself. It needs Linux.

Otherwise each message wakes the I/O thread, which then wakes the waiter, and a wake-up costs more
than all the rest. So a proc's links are in an epoll of their own. The I/O thread watches that
through a *gate*, a second epoll, which any thread can shut. A waiter becomes the *holder*, shuts
the gate, and runs the same handlers that the I/O thread would, still one at a time.
"""

import asyncio
import contextvars
import select
import socket
import sys
import threading
from collections.abc import Callable
from typing import Final

from monarch.backends.system.processes import close_in_forks
from monarch.runtime.util import uninterrupted

_EVENTS_MAX: Final = 64


class Readers:
    def __init__(self, loop: asyncio.AbstractEventLoop, read_bytes: int) -> None:
        """`loop` is the I/O thread's, and has not started."""
        self.read_buffer = memoryview(bytearray(read_bytes))
        self.holder: object = None
        self.reading_thread = 0  # the one that is in a handler now
        self._holder_yields = False
        self._loop = loop
        self._lock = threading.RLock()
        self._scope = contextvars.Context()  # handlers must not see the waiting call's
        self._sockets, self._gate = select.epoll(), select.epoll()
        self._callbacks: dict[int, Callable[[], object]] = {}
        self._bell, self._clapper = map(close_in_forks, socket.socketpair())
        for sock in (self._bell, self._clapper):
            sock.setblocking(False)
        self.add_reader(self._bell.fileno(), self._hear_bell)
        self._descriptor = self._sockets.fileno()
        self._gate.register(self._descriptor, select.EPOLLIN)
        loop.add_reader(self._gate.fileno(), self._read_unless_held)

    @staticmethod
    def are_supported() -> bool:
        return sys.platform == "linux"

    def disown(self) -> None:
        """In a fork, which shares both epolls with its parent and must leave them alone."""
        self._lock, self.holder, self.reading_thread = threading.RLock(), None, -1

    def add_reader(self, descriptor: int, callback: Callable[[], object]) -> None:
        with self._lock:
            if descriptor not in self._callbacks:
                self._sockets.register(descriptor, select.EPOLLIN)
            self._callbacks[descriptor] = callback

    def remove_reader(self, descriptor: int) -> None:
        """Once this returns, nobody is reading it."""
        with self._lock:
            if self._callbacks.pop(descriptor, None):
                self._sockets.unregister(descriptor)

    @uninterrupted
    def take(self, holder: object, yields: bool = False) -> bool:
        """One that `yields` loses its hold to whoever asks next."""
        with self._lock:
            if self.reading_thread or not (self.holder is None or self._holder_yields):
                return False
            if self.holder is None:
                self._gate.modify(self._descriptor, 0)
            self.holder, self._holder_yields = holder, yields
            return True

    @uninterrupted
    def give_back(self, holder: object) -> None:
        with self._lock:
            if self.holder is holder:
                self.holder = None
                self._gate.modify(self._descriptor, select.EPOLLIN)

    def read(self, timeout_s: float = 0) -> bool:
        """For the holder. False if nothing came in that time."""
        if events := self._sockets.poll(timeout_s, _EVENTS_MAX):
            self._handle(events)
        return bool(events)

    def wake_holder(self) -> None:
        if not self.reading_thread:  # else it looks again before it sleeps
            try:
                self._clapper.send(b".")
            except OSError:
                pass  # it has been rung often enough, or this is a fork

    def _hear_bell(self) -> None:
        try:
            self._bell.recv(1 << 12)
        except BlockingIOError:
            pass

    def _read_unless_held(self) -> None:
        with self._lock:
            if self.holder is None:
                self._handle(self._sockets.poll(0, _EVENTS_MAX))

    @uninterrupted
    def _handle(self, events: list[tuple[int, int]]) -> None:
        with self._lock:
            self.reading_thread = threading.get_ident()
            try:
                for descriptor, _ in events:
                    if callback := self._callbacks.get(descriptor):
                        self._scope.run(callback)
            except Exception as error:  # the node fails by it, and it is no error of the waiter's
                self._loop.call_exception_handler({"message": "in a handler", "exception": error})
            finally:
                self.reading_thread = 0
