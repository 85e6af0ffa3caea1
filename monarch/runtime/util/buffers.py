"""Raw memory: buffers and payloads, their addresses, and allocations that are quick to fill."""

import ctypes
import mmap
import sys
from typing import Final

Buffer = bytes | bytearray | memoryview
Payload = bytes | list[Buffer]  # a small pickle, or a pickle and its out-of-band buffers

ALIGNMENT_BYTES: Final = 64  # as torch's own memory has
HUGE_PAGE_BYTES: Final = 2 << 20
_MADV_HUGEPAGE: Final = getattr(mmap, "MADV_HUGEPAGE", None)

_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)
_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyBuffer_Release", ctypes.pythonapi))
_PyBuffer = ctypes.c_size_t * 16  # more than the struct, whose first field is the address


def size_of(payload: Payload) -> int:
    return len(payload) if isinstance(payload, bytes) else sum(map(len, payload))


def address_of(buffer: Buffer) -> int:
    """Of a contiguous buffer, read-only or not."""
    fields = _PyBuffer()
    _get_buffer(buffer, fields, 0)
    address: int = fields[0]
    _release_buffer(fields)
    return address


def view_of(address: int, size: int, owner: object) -> memoryview:
    """Writable bytes at `address`. The view keeps `owner`, which keeps the address valid."""
    # One array type for all sizes, since ctypes keeps each type that it makes.
    memory = _AnyBytes.from_address(address)
    memory.owner = owner  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")[:size]


_AnyBytes = ctypes.c_ubyte * (sys.maxsize >> 16)


def allocate(size: int) -> memoryview:
    """Writable, private memory. Unlike a bytearray's, a mapping's pages are not touched twice."""
    if size < HUGE_PAGE_BYTES:
        view = memoryview(bytearray(size + ALIGNMENT_BYTES))
        start = -address_of(view) % ALIGNMENT_BYTES
        return view[start : start + size]
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    _prefer_huge_pages(address_of(memoryview(mapping)), size)
    return memoryview(mapping)


def allocate_bytes(size: int) -> tuple[bytes, memoryview]:
    """A `bytes` that nobody has seen yet, and the means to fill it: that spares a copy."""
    data: bytes = _new_bytes(None, size)
    address = address_of(data)
    _prefer_huge_pages(address, size)
    return data, view_of(address, size, data)


def _prefer_huge_pages(address: int, size: int) -> None:
    """Page faults would otherwise cost more than the transfer."""
    if _MADV_HUGEPAGE is not None and size >= HUGE_PAGE_BYTES:
        skipped = -address % mmap.PAGESIZE
        _madvise(address + skipped, (size - skipped) & -mmap.PAGESIZE, _MADV_HUGEPAGE)
