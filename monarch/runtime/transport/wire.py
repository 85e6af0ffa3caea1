"""Frames: how a byte stream is cut up. No I/O happens here."""

import struct
from typing import Final

from monarch.runtime.util import Buffer

HEADER = struct.Struct("<IBQ")  # body length, kind, how many numbered frames the sender has had
HEADER_BYTES: Final = HEADER.size
BODY_BYTES_MAX: Final = 8 << 20

# Numbered frames: counted, acknowledged and sent again after a reset.
MESSAGE: Final = 0  # an envelope
BULK: Final = 1  # bulk id, buffer sizes, an envelope less its payload, an offer or nil
ANSWER: Final = 2  # bulk id, and the answer to its offer
CHUNK: Final = 3  # bulk id, then the next bytes of its buffers
# Frames about the connection itself.
HELLO: Final = 4  # from, to, attempt, number of the frame that follows
ACK: Final = 5
ACK_REQUEST: Final = 6
REFUSE: Final = 7  # why: do not dial again

# Answers: the payload was taken as offered, send it in chunks, or send this and all later ones.
TAKEN, SEND_IT, SEND_ALL = range(3)

Frame = tuple[int, int, Buffer]


class ProtocolError(Exception):
    """The peer sent something that no mailbox would."""


def encode(kind: int, ack: int, body: bytes = b"") -> bytes:
    if len(body) > BODY_BYTES_MAX:
        raise ValueError(f"an envelope of {len(body)} bytes is over the limit of {BODY_BYTES_MAX}")
    return HEADER.pack(len(body), kind, ack) + body


class Decoder:
    def __init__(self) -> None:
        self.partial = bytearray()
        self._wanted = 0  # how long `partial` must be before it is worth another look

    def take_unfinished(self, kind: int, body_bytes_min: int) -> tuple[int, int, memoryview] | None:
        """Hands over a frame of that kind that has begun: its length, its ack, its body so far."""
        if len(self.partial) < HEADER_BYTES + body_bytes_min:
            return None
        length, its_kind, ack = HEADER.unpack_from(self.partial)
        if its_kind != kind:
            return None
        partial, self.partial = self.partial, bytearray()
        return length, ack, memoryview(partial)[HEADER_BYTES:]

    def feed(self, data: Buffer) -> list[Frame]:
        """The frames that `data` completes. Their bodies may be views of `data`."""
        if self.partial:
            self.partial += data
            if len(self.partial) < self._wanted:
                return []
            data, self.partial = self.partial, bytearray()
        elif HEADER_BYTES <= (size := len(data)) <= BODY_BYTES_MAX:
            length, kind, ack = HEADER.unpack_from(data)
            if kind == MESSAGE and length == size - HEADER_BYTES:  # as most reads are
                return [(kind, ack, data[HEADER_BYTES:])]
        view = memoryview(data)
        frames: list[Frame] = []
        start, size, wanted = 0, len(view), HEADER_BYTES
        while size - start >= HEADER_BYTES:
            length, kind, ack = HEADER.unpack_from(view, start)
            if length > BODY_BYTES_MAX or kind > REFUSE:
                raise ProtocolError(f"a frame of kind {kind} and {length} bytes")
            end = start + HEADER_BYTES + length
            if end > size:
                wanted += length
                break
            frames.append((kind, ack, view[start + HEADER_BYTES : end]))
            start = end
        if start < size:
            self.partial += view[start:]
            self._wanted = wanted
        return frames
