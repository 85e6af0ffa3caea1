"""Large messages, taken apart into chunks and put together again."""

import pickle
import struct
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple, NoReturn

from monarch.runtime.messages import KIND, PICKLED_KINDS, Envelope
from monarch.runtime.seam import Segments
from monarch.runtime.transport.wire import ProtocolError
from monarch.runtime.util import Buffer, Payload, allocate, allocate_bytes

CHUNK_BYTES: Final = 1 << 20
BULK_ID = struct.Struct("<Q")


class Borrowed(list[Buffer]):
    """A payload of views into live memory: no snapshot, and so no weight in any queue."""

    recalled = False


class Parcelled(list[Buffer]):
    """A payload that its receiver gets as the parcel with this number. See `offers.py`."""

    number: int


class Placement:
    """Memory that a receiver supplies for a payload. Once `open` is False, no more lands in it."""

    def __init__(self, buffers: Sequence[memoryview] | None) -> None:
        self.buffers = buffers or ()
        self.open = buffers is not None


def describe(buffers: Sequence[Buffer]) -> list[int]:
    """Their sizes; negative for those that should arrive as `bytes`."""
    return [-len(buffer) if memoryview(buffer).readonly else len(buffer) for buffer in buffers]


def chunks(buffers: Sequence[Buffer]) -> Iterator[memoryview]:
    for buffer in buffers:
        view = memoryview(buffer)
        for start in range(0, len(view), CHUNK_BYTES):
            yield view[start : start + CHUNK_BYTES]


def _make_room(
    kind: int, sizes: Sequence[int], segments: Segments | None
) -> tuple[Payload, Placement]:
    if segments is not None and (room := segments.make_room(sizes)):
        return room[0], Placement(room[1])
    try:
        pairs = [allocate_bytes(-n) if n < 0 else (v := allocate(n), v) for n in sizes]
    except (MemoryError, OSError):
        if kind not in PICKLED_KINDS:
            raise
        return pickle.dumps(_NoRoom(sum(map(abs, sizes)))), Placement(None)
    return [buffer for buffer, _ in pairs], Placement([view for _, view in pairs])


class _NoRoom(NamedTuple):
    """Stands for a payload that was thrown away. Unpickling it raises, and fails just one call."""

    size_bytes: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _raise_no_room, tuple(self)


def _raise_no_room(size_bytes: int) -> NoReturn:
    raise MemoryError(f"its receiver had no memory for a message of {size_bytes:,} bytes")


class Assembly:
    """A large message on its way in. Its payload is the placement, if it was given one.

    One that its sender recalled has a closed placement for a payload.
    """

    def __init__(
        self,
        head: Envelope,
        sizes: Sequence[int],
        placement: Placement | None,
        segments: Segments | None = None,
    ) -> None:
        """With `segments`, it is put where it can be passed on without a copy."""
        payload: object = placement
        if placement is None:
            payload, placement = _make_room(head[KIND], sizes, segments)
        self.message: Envelope = (*head, payload)
        self._placement = placement
        self._holes = chunks(placement.buffers)
        self._hole = next(self._holes, None)
        self._missing_bytes = sum(map(abs, sizes))

    def hole(self, size: int) -> memoryview | None:
        """Where the next chunk belongs, or None if it is to be thrown away."""
        if size == 0 or not self._placement.open:
            return None
        if self._hole is None or len(self._hole) != size:
            raise ProtocolError(f"a chunk of {size} bytes does not fit its message")
        return self._hole

    def advance(self, size: int) -> bool:
        """That chunk is in its place. True once the message is whole, or an empty one ends it."""
        if size == 0:
            self._placement.open = False
            self.message = (*self.message[:-1], self._placement)
            return True
        self._hole = next(self._holes, None)
        self._missing_bytes -= size
        return self._missing_bytes <= 0
