"""How a thread or an event loop waits for a message: by spinning, and by reading it itself."""

from collections.abc import Callable
from threading import get_ident
from time import monotonic
from typing import Any, Final

import uvloop

from monarch.backends.system.io_loop import IoLoop, Timer
from monarch.backends.system.readers import Readers
from monarch.backends.system.spinning import SPIN_S
from monarch.runtime.seam import OsDoorbell
from monarch.runtime.util import held_back, run_held_back, uninterrupted

# A signal's handler is held back for as long as a thread sleeps on the sockets.
_READING_S: Final = 0.02
_WATCHDOG_S: Final = 0.002
_TURNS_PER_MESSAGE: Final = 2  # that a loop takes to get from a message to the user's code


class SpinningDoorbell(OsDoorbell):
    io: IoLoop

    def wait(self, timeout_s: float | None, reason: object) -> bool:
        if self.io.unflushed:
            self.io.flush_all()
            if held_back:
                run_held_back()
        if timeout_s is None or timeout_s > SPIN_S:
            timeout_s = self._attend(timeout_s)
        return super().wait(timeout_s, reason)

    def _attend(self, timeout_s: float | None) -> float | None:
        """Gives the time that is left."""
        self.io.spinner.spin_while(self._silent.locked)
        return timeout_s


class ReadingDoorbell(SpinningDoorbell):
    readers: Readers
    is_locked: Callable[[], bool]

    def ring(self) -> None:
        try:
            self._silent.release()
        except RuntimeError:
            return  # it has rung already
        if self.readers.holder is self:
            self.readers.wake_holder()

    def _attend(self, timeout_s: float | None) -> float | None:
        # A finalizer may wait inside a critical section, where no handler must run.
        if not self._silent.locked() or self.is_locked():
            return timeout_s
        start_s = monotonic()
        self._read_until(start_s + min(timeout_s or _READING_S, _READING_S))
        if held_back:
            run_held_back()
        return timeout_s and max(0.0, timeout_s - (monotonic() - start_s))

    @uninterrupted
    def _read_until(self, end_s: float) -> None:
        readers, is_silent = self.readers, self._silent.locked
        if readers.take(self):
            try:
                self.io.spinner.spin_while(self._is_silent_after_reading)
                while is_silent() and not held_back and (left_s := end_s - monotonic()) > 0:
                    readers.read(left_s)
            finally:
                readers.give_back(self)

    def _is_silent_after_reading(self) -> bool:
        self.readers.read()
        return self._silent.locked()


class ReadingLoop(uvloop.Loop):
    """Once a message has woken it, it reads the sockets between its turns while more follow.

    The user's code may block it in that time. The I/O thread sees that, and takes the sockets back.
    """

    def __init__(self, io: IoLoop, readers: Readers) -> None:
        super().__init__()
        self._io = io
        self._readers = readers
        self._is_attending = False
        self._attending_thread = 0
        self._until_s = 0.0
        self._turns = 0
        self._next_read = 0
        self._is_watched = False

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        reader = self._readers.reading_thread
        if reader and reader == get_ident():
            if reader == self._attending_thread:
                return self.call_soon(callback, *args, context=context)
            handle = super().call_soon_threadsafe(callback, *args, context=context)
            if not self._is_attending and self._io.spinner.is_due():
                self._is_attending = True
                super().call_soon_threadsafe(self._begin)
            return handle
        return super().call_soon_threadsafe(callback, *args, context=context)

    def _begin(self) -> None:
        self._is_attending = self._readers.take(self, yields=True)
        if self._is_attending:
            self._until_s = monotonic() + SPIN_S
            if not self._is_watched:
                self._watch(-1)
            self.call_soon(self._attend)

    def _attend(self) -> None:
        readers, io = self._readers, self._io
        self._turns += 1
        if self._turns >= self._next_read:
            if io.unflushed:
                io.flush_all()
            if readers.holder is not self or monotonic() > self._until_s:
                io.spinner.missed()
                readers.give_back(self)
                self._is_attending = False
                return
            self._attending_thread = get_ident()
            try:
                has_read = readers.read()
            finally:
                self._attending_thread = 0
            if has_read:
                io.spinner.hit()
                self._until_s = monotonic() + SPIN_S
                self._next_read = self._turns + _TURNS_PER_MESSAGE + 1
            else:
                io.spinner.give_way()
        self.call_soon(self._attend)
        if held_back:
            run_held_back()

    def _watch(self, turns_before: int, after_s: float = _WATCHDOG_S) -> None:
        """Each look takes the GIL from the loop, so looks get rarer while it keeps turning."""
        self._is_watched = False
        if self._turns == turns_before:
            self._readers.give_back(self)
        elif self._readers.holder is self:
            self._is_watched, turns = True, self._turns
            Timer(self._io, after_s, lambda: self._watch(turns, min(2 * after_s, _READING_S)))
