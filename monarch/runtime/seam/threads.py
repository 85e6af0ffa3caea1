"""Running user code: the part of a backend that blocks, wakes and starts threads."""

import asyncio
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Protocol


class Doorbell(Protocol):
    """One thread waits and any thread rings. A ring before the wait is not lost."""

    def ring(self) -> None: ...

    def wait(self, timeout_s: float | None, reason: object) -> bool:
        """False if the time ran out. `str(reason)` says what is awaited; None means idle."""


class OsDoorbell(SimpleQueue[None]):
    def ring(self) -> None:
        self.put(None)

    def wait(self, timeout_s: float | None, reason: object) -> bool:
        try:
            self.get(True, None if timeout_s is None else min(timeout_s, threading.TIMEOUT_MAX))
        except Empty:
            return False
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
