"""The sender's side of flow control: waiting until a full queue has room."""

import asyncio
from collections.abc import Callable

from monarch.runtime.errors import QueueFullError
from monarch.runtime.proc.future import Promise
from monarch.runtime.transport import Mailbox


def wait_for_room(
    mailbox: Mailbox,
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
