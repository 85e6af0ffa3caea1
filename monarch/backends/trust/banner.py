"""The first bytes that a worker sends, which tell a client what it has reached."""

from typing import Final

PRODUCT: Final = b"MONARCHW"
BANNER: Final = PRODUCT + b"\x02"  # the last byte is the protocol's version
BANNER_BYTES: Final = len(BANNER) + 1
