"""The memory calls that Python does not wrap, or wraps with the GIL held. They need Linux."""

import ctypes
import errno
import functools
import mmap
import os
import weakref
from typing import Any, Final

from monarch.runtime.util import HUGE_PAGE_BYTES, address_of, view_of

NOT_A_REFUSAL: Final = (errno.EFAULT, errno.ESRCH)
# Past a few megabytes memmove takes a path that some alignments slow to less than half.
_COPY_STEP_BYTES: Final = 1 << 20
_PR_SET_PTRACER: Final = 0x59616D61
_MAP_FIXED: Final = 0x10
_MADV_POPULATE_WRITE: Final = 23
_MADV_COLLAPSE: Final = 25
_MAP_FAILED: Final = ctypes.c_void_p(-1).value

_Iovec = ctypes.c_size_t * 2  # base, length


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    size, pointer, number = ctypes.c_size_t, ctypes.c_void_p, ctypes.c_int
    libc.mmap.argtypes = (pointer, size, number, number, number, ctypes.c_long)
    libc.mmap.restype = pointer
    libc.madvise.argtypes = (pointer, size, number)
    libc.munmap.argtypes = (pointer, size)
    for function in (libc.process_vm_readv, libc.process_vm_writev):
        function.argtypes = (number, _Iovec, size, _Iovec, size, size)
        function.restype = ctypes.c_ssize_t
    return libc


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class _Mapping:
    """Unmapped with its last view. Python's own would hold a descriptor for each."""


def map_shared(descriptor: int, offset: int, size: int, for_data: bool) -> memoryview:
    skipped = offset % mmap.PAGESIZE
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if for_data else 0)
    flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if for_data else 0)
    address = _libc().mmap(None, skipped + size, protection, flags, descriptor, offset - skipped)
    if address == _MAP_FAILED:
        raise _last_error()
    mapping = _Mapping()
    weakref.finalize(mapping, _libc().munmap, address, skipped + size).atexit = False
    return view_of(address + skipped, size, mapping)


def map_aligned(descriptor: int, size: int, private: bool) -> tuple[int, object]:
    """Writable, and placed so that it can use huge pages. Gives its address and its owner."""
    libc, span = _libc(), size + HUGE_PAGE_BYTES
    start = libc.mmap(None, span, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if start == _MAP_FAILED:
        raise _last_error()
    mapping = _Mapping()
    weakref.finalize(mapping, libc.munmap, start, span).atexit = False
    address: int = start + -start % HUGE_PAGE_BYTES
    flags = _MAP_FIXED | (mmap.MAP_PRIVATE if private else mmap.MAP_SHARED)
    if libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0) != address:
        raise _last_error()
    return address, mapping


def fill_with_pages(descriptor: int, address: int, size: int) -> None:
    """Gives a new file that is mapped there its memory, so that no write to it can fail.

    Huge pages, where the kernel will make them, spare all who map it most of their faults.
    """
    huge_bytes = size - size % HUGE_PAGE_BYTES
    for offset in range(0, huge_bytes, HUGE_PAGE_BYTES):
        os.pwrite(descriptor, b"\0", offset)  # the kernel skips a stretch that has no page
    if huge_bytes:
        _libc().madvise(address, huge_bytes, _MADV_COLLAPSE)
    os.posix_fallocate(descriptor, 0, size)
    _libc().madvise(address, size, _MADV_POPULATE_WRITE)


def copy(destination: memoryview, source: memoryview) -> None:
    size = len(source)
    if size <= _COPY_STEP_BYTES // 16:
        destination[:] = source
        return
    to, start = address_of(destination), address_of(source)
    steps = range(0, size, _COPY_STEP_BYTES)
    for done in reversed(steps) if start < to < start + size else steps:
        ctypes.memmove(to + done, start + done, min(_COPY_STEP_BYTES, size - done))


def cross_copy(pid: int, address: int, local: memoryview, write: bool) -> None:
    function = _libc().process_vm_writev if write else _libc().process_vm_readv
    here, left = address_of(local), len(local)
    while left:
        done = function(pid, _Iovec(here, left), 1, _Iovec(address, left), 1, 0)
        if done <= 0:
            raise _last_error()
        here, address, left = here + done, address + done, left - done


def allow_cross_memory_access(pid: int) -> None:
    """Where Yama lets only ancestors in, this lets in that process and its descendants."""
    _libc().prctl(_PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)
