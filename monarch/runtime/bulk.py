"""Large messages, taken apart into chunks and put together again."""

import mmap
import struct
from collections.abc import Iterator, Sequence
from typing import Final

from monarch.runtime.backend import Buffer
from monarch.runtime.messages import Envelope
from monarch.runtime.wire import ProtocolError

CHUNK_BYTES: Final = 256 << 10
STREAM = struct.Struct("<Q")
_MAPPED_BYTES_MIN = 2 << 20


def allocate(size: int) -> memoryview:
    """Writable, private memory. Unlike a bytearray's, a mapping's pages are not touched twice."""
    if size < _MAPPED_BYTES_MIN:
        return memoryview(bytearray(size))
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    try:
        mapping.madvise(mmap.MADV_HUGEPAGE)
    except (AttributeError, OSError):
        pass  # only slower
    return memoryview(mapping)


def chunks(buffers: Sequence[Buffer]) -> Iterator[memoryview]:
    for buffer in buffers:
        view = memoryview(buffer)
        for start in range(0, len(view), CHUNK_BYTES):
            yield view[start : start + CHUNK_BYTES]


class Assembly:
    """A large message on its way in."""

    def __init__(self, envelope: Envelope, sizes: Sequence[int]) -> None:
        buffers: list[Buffer] = [allocate(size) for size in sizes]
        self.message: Envelope = (*envelope, buffers)
        self._holes = chunks(buffers)
        self._missing_bytes = sum(sizes)

    def add(self, chunk: memoryview) -> bool:
        """True once the message is whole."""
        hole = next(self._holes)
        if len(hole) != len(chunk):
            raise ProtocolError(f"a chunk of {len(chunk)} bytes where {len(hole)} were due")
        hole[:] = chunk
        self._missing_bytes -= len(chunk)
        return self._missing_bytes == 0
