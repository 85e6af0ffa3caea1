"""Both ends prove that they hold the job's token, before either decodes anything else.

    listener: MAGIC, nonce
    dialler:  MAGIC, nonce, service, proof
    listener: proof, or zeros

Every message has a fixed size. No I/O happens here.
"""

import hmac
import os
from collections.abc import Callable
from typing import Final

from monarch.backends.trust.banner import BANNER, BANNER_BYTES

MAGIC: Final = b"MONARCH\x01"  # the last byte is the protocol's version
MAILBOX: Final = 0
HEARTBEAT: Final = 1
FAULTS: Final = 2
WORKER: Final = 3
GATEWAY: Final = 4
OUTSIDERS_HEARTBEAT: Final = 5
JOIN: Final = 6
_NONCE_BYTES: Final = 16
_PROOF_BYTES: Final = 32


class Rejected(Exception):
    def __init__(self, reply: bytes = b"") -> None:
        self.reply = reply


class Handshake:
    """Feed `step` exactly `wanted` bytes, and send what it returns, until `wanted` is 0."""

    def __init__(self, token: bytes, service: int | None = None, extension: str = "") -> None:
        """The dialler names a service, and an extension if the listener is behind a worker."""
        self.service = service
        self._token = token
        self._dialling = service is not None
        self._greeting = MAGIC + os.urandom(_NONCE_BYTES)
        self._expected = b""
        self.join_key: Callable[[], bytes] | None = None  # a listener's token for JOIN
        self._extension = extension
        self.pad = b""  # at the end, a secret that is this connection's alone
        self.heard = b""  # the latest message, which may say why it is no greeting
        self.opening = b"" if self._dialling else self._greeting
        self.wanted = len(self._greeting) + (0 if self._dialling else 1 + _PROOF_BYTES)
        if extension:
            self.wanted = BANNER_BYTES

    def step(self, data: bytes) -> bytes:
        self.heard = data
        if self._extension:
            if not data.startswith(BANNER):
                raise Rejected
            extension, self._extension, self.wanted = self._extension, "", len(self._greeting)
            return bytes.fromhex(extension)
        if self._expected:
            if not hmac.compare_digest(data, self._expected):
                raise Rejected
            self.wanted = 0
            return b""
        if not data.startswith(MAGIC):
            raise Rejected
        return self._answer(data) if self._dialling else self._verify(data)

    def mask(self, secret: bytes) -> bytes:
        """Hides a job's token under a pad that only this connection's ends know, or reveals it."""
        return bytes(a ^ b for a, b in zip(secret, self.pad, strict=True))

    def _answer(self, challenge: bytes) -> bytes:
        assert self.service is not None
        claim = self._greeting + bytes([self.service])
        self._expected = self._proof(b"listener", challenge + claim)
        self.pad = self._proof(b"pad", challenge + claim)
        self.wanted = _PROOF_BYTES
        return claim + self._proof(b"dialler", challenge + claim)

    def _verify(self, answer: bytes) -> bytes:
        claim, proof = answer[:-_PROOF_BYTES], answer[-_PROOF_BYTES:]
        if claim[-1] == JOIN and self.join_key is not None:
            self._token = self.join_key()
        if not hmac.compare_digest(proof, self._proof(b"dialler", self._greeting + claim)):
            raise Rejected(bytes(_PROOF_BYTES))
        self.service, self.wanted = claim[-1], 0
        self.pad = self._proof(b"pad", self._greeting + claim)
        return self._proof(b"listener", self._greeting + claim)

    def _proof(self, role: bytes, transcript: bytes) -> bytes:
        return hmac.digest(self._token, role + transcript, "sha256")
