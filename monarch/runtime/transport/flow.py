"""What a queued message weighs, against the limit of `max_queued_bytes`."""

from typing import Final

from monarch.runtime.settings import Settings
from monarch.runtime.transport.bulk import Borrowed
from monarch.runtime.util import Payload, size_of

MESSAGE_OVERHEAD_BYTES: Final = 256
LARGE_MESSAGES_THAT_FIT: Final = 8


def weight(payload: Payload, settings: Settings) -> int:
    if isinstance(payload, bytes):
        return len(payload) + MESSAGE_OVERHEAD_BYTES
    if isinstance(payload, Borrowed):
        return MESSAGE_OVERHEAD_BYTES
    return min(size_of(payload), settings.max_queued_bytes // LARGE_MESSAGES_THAT_FIT)
