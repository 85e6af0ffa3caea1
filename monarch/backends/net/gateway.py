"""How a connection passes through a gateway: a worker that connects a client to other workers.

    gateway:  BANNER, and whether it uses TLS
    dialler:  THROUGH, in place of an extension
    both:     the handshake, on the user's token
    dialler:  the length and the text of a worker's address
    gateway:  OPEN, REFUSED or UNREACHABLE

After OPEN the gateway only copies bytes, so the job's own handshake and TLS run from end to end. It
keeps nothing, and any worker can take its place. No I/O happens here.
"""

import struct
from typing import Final

from monarch.backends.net import handover
from monarch.backends.trust import BANNER, TOKEN_VARIABLE, Handshake, Rejected, handshake
from monarch.runtime import ids

THROUGH: Final = b"\xff" * handover.EXTENSION_BYTES
LENGTH: Final = struct.Struct("<H")
OPEN, REFUSED, UNREACHABLE = b"o", b"r", b"u"


class Passage(Handshake):
    """The dialler's side of those steps, and then of the handshake with whoever is beyond."""

    def __init__(self, users_token: bytes, address: str, then: Handshake | None) -> None:
        super().__init__(users_token, handshake.GATEWAY, THROUGH.hex())
        self._worker, self.gateway = ids.split_gateway(address)
        self._then = then
        self._has_asked = False
        self._rejection = ""
        self.verdict = b""

    def step(self, data: bytes) -> bytes:
        if self.verdict == OPEN:
            assert self._then is not None
            reply = self._then.step(data)
            self.wanted = self._then.wanted
            return reply
        if self._has_asked:
            self.verdict = data
            if data != OPEN:
                raise Rejected
            self.wanted = self._then.wanted if self._then else 0
            return b""
        is_banner = not self.heard
        try:
            reply = super().step(data)
        except Rejected:
            self._rejection = (
                f"is not a Monarch worker of protocol {BANNER[-1]}"
                if is_banner
                else f"has another token ({TOKEN_VARIABLE} or ~/.monarch/token)"
            )
            raise
        if self.wanted:
            return reply
        self._has_asked, self.wanted = True, len(OPEN)
        request = self._worker.encode(errors="surrogateescape")
        return reply + LENGTH.pack(len(request)) + request

    @property
    def is_rejected(self) -> bool:
        """Trying again would not help."""
        return bool(self._rejection)

    @property
    def problem(self) -> str:
        """Why it did not get as far as the worker's machine. Empty if it did."""
        if self.verdict in (OPEN, REFUSED):
            return ""
        why = "finds no Monarch worker there" if self.verdict else "cannot be reached"
        return f"the gateway at {self.gateway} {self._rejection or why}"
