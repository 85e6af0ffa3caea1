"""The receiver's side of flow control: a queue that is too long asks its senders to pause."""

from monarch.runtime.messages import Pause, Resume
from monarch.runtime.transport.flow import weight
from monarch.runtime.transport.mailbox import Mailbox
from monarch.runtime.util import Payload


class Gauge:
    """Weighs a receiver's queue. Past the limit its senders pause, until it is half empty."""

    def __init__(self, mailbox: Mailbox, queue: str | int) -> None:
        self._mailbox = mailbox
        self._settings = mailbox.settings
        self._queue = queue
        self._bytes = 0
        self._count = 0
        self._paused: dict[str, None] = {}

    @property
    def has_paused(self) -> bool:
        return bool(self._paused)

    def add(self, origin: str, payload: Payload) -> None:
        self._bytes += weight(payload, self._settings)
        self._count += 1
        if self._bytes > self._settings.max_queued_bytes and origin not in self._paused:
            self._paused[origin] = None
            self._mailbox.send(origin, Pause(self._mailbox.id, self._queue))

    def remove(self, payload: Payload) -> None:
        assert self._count > 0
        self._count -= 1
        # A weight can change with the settings, so an empty queue starts afresh.
        self._bytes = self._bytes - weight(payload, self._settings) if self._count else 0
        if self._paused and self._bytes <= self._settings.max_queued_bytes // 2:
            self.release()

    def release(self) -> None:
        for origin in self._paused:
            self._mailbox.send(origin, Resume(self._mailbox.id, self._queue))
        self._paused.clear()
