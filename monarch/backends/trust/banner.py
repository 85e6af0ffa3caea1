"""The first bytes that a worker sends, which tell a client what it has reached."""

from typing import Final

from monarch.runtime.messages import PROTOCOL_VERSION

PRODUCT: Final = b"MONARCHW"
BANNER: Final = PRODUCT + bytes([PROTOCOL_VERSION])
BANNER_BYTES: Final = len(BANNER) + 1
