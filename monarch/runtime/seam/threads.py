"""Running user code: the part of a backend that blocks, wakes and starts threads."""

import asyncio
import threading
from collections.abc import Callable
from time import monotonic
from typing import Final, Protocol

# A signal that lands just before the main thread blocks is not handled until that thread wakes.
_SIGNAL_CHECK_S: Final = 1.0


class Doorbell(Protocol):
    """One thread waits and any thread rings. A ring before the wait is not lost."""

    def ring(self) -> None: ...

    def wait(self, timeout_s: float | None, reason: object) -> bool:
        """False if the time ran out. `str(reason)` says what is awaited; None means idle."""


class OsDoorbell:
    """A bare lock, since `SimpleQueue.get` can wait for ever if its timeout passes as it starts."""

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def ring(self) -> None:
        try:
            self._silent.release()
        except RuntimeError:
            pass  # it has rung already

    def wait(self, timeout_s: float | None, reason: object) -> bool:
        left_s = threading.TIMEOUT_MAX if timeout_s is None else timeout_s
        end_s, span_s = monotonic() + left_s, _SIGNAL_CHECK_S
        while not self._silent.acquire(True, min(left_s, span_s)):
            if (left_s := end_s - monotonic()) <= 0:
                return False
            if threading.current_thread() is not threading.main_thread():
                span_s = threading.TIMEOUT_MAX / 2
        return True


class Threads:
    """The operating system's threads and clock, unless a backend overrides them."""

    def now(self) -> float:
        return monotonic()

    def doorbell(self) -> Doorbell:
        return OsDoorbell()

    def start_thread(self, name: str, body: Callable[[], None]) -> None:
        threading.Thread(target=body, name=name, daemon=True).start()

    def new_event_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()

    def on_await(self, waiter: asyncio.Future[None]) -> None:
        """A task is about to sleep on `waiter` until this backend makes progress."""
