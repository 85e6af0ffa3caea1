"""Flow control: what a queued message weighs, and a queue's request that its senders pause."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from monarch.runtime import messages
from monarch.runtime.backend import Payload
from monarch.runtime.bulk import Borrowed
from monarch.runtime.errors import QueueFullError
from monarch.runtime.future import Promise
from monarch.runtime.settings import Settings

if TYPE_CHECKING:
    from monarch.runtime.mailbox import Mailbox

MESSAGE_OVERHEAD_BYTES: Final = 256
LARGE_MESSAGES_THAT_FIT: Final = 8

# Besides an actor's key or a port's number, a full queue can be one of these.
LINK_QUEUE: Final = "<link>"
RELAY_QUEUE: Final = "<relay>"


def size_of(payload: Payload) -> int:
    return len(payload) if isinstance(payload, bytes) else sum(map(len, payload))


def weight(payload: Payload, settings: Settings) -> int:
    if isinstance(payload, bytes):
        return len(payload) + MESSAGE_OVERHEAD_BYTES
    if isinstance(payload, Borrowed):
        return MESSAGE_OVERHEAD_BYTES
    return min(size_of(payload), settings.max_queued_bytes // LARGE_MESSAGES_THAT_FIT)


class Gauge:
    """Weighs a receiver's queue. Past the limit its senders pause, until it is half empty."""

    def __init__(self, mailbox: "Mailbox", queue: str | int) -> None:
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
            self._mailbox.send(origin, (messages.PAUSE, self._mailbox.id, self._queue))

    def remove(self, payload: Payload) -> None:
        self._count -= 1
        # A weight can change with the settings, so an empty queue starts afresh.
        self._bytes = self._bytes - weight(payload, self._settings) if self._count else 0
        if self._paused and self._bytes <= self._settings.max_queued_bytes // 2:
            self.release()

    def release(self) -> None:
        for origin in self._paused:
            self._mailbox.send(origin, (messages.RESUME, self._mailbox.id, self._queue))
        self._paused.clear()


def wait_for_room(
    mailbox: "Mailbox",
    uses: Callable[[str, str | int], bool],
    own_queue: str,
    receiver: str,
) -> None:
    """Blocks while a queue that this message `uses` is full. Call it without the lock."""
    room: Promise[None] = Promise(mailbox.backend, f"room in the queue of {receiver}")

    def check() -> bool:
        if any(uses(*entry) for entry in mailbox.full):
            return False
        room.resolve()
        return True

    with mailbox.lock:
        if check():
            return
        to_itself = (mailbox.id, own_queue) in mailbox.full and uses(mailbox.id, own_queue)
        if to_itself or asyncio.events._get_running_loop() is not None:
            limit = mailbox.settings.max_queued_bytes
            waiter = "an actor that sends to itself" if to_itself else "async code"
            raise QueueFullError(
                f"{receiver} is behind by more than max_queued_bytes ({limit}),"
                f" and {waiter} cannot block until there is room. Nothing was sent. Wait for"
                " earlier calls before making more, or raise that setting."
            )
        mailbox.when(check)
    room.get()
