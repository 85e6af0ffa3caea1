"""The memory calls that Python does not wrap, or wraps with the GIL held. They need Linux."""

import ctypes
import errno
import functools
import mmap
import os
import weakref
from typing import Any, Final

from monarch.runtime.util import address_of, view_of

NOT_A_REFUSAL: Final = (errno.EFAULT, errno.ESRCH)
# Past a few megabytes memmove takes a path that some alignments slow to less than half.
_COPY_STEP_BYTES: Final = 1 << 20
_PR_SET_PTRACER: Final = 0x59616D61
_MAP_FAILED: Final = ctypes.c_void_p(-1).value

_Iovec = ctypes.c_size_t * 2  # base, length


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    size, pointer, number = ctypes.c_size_t, ctypes.c_void_p, ctypes.c_int
    libc.mmap.argtypes = (pointer, size, number, number, number, ctypes.c_long)
    libc.mmap.restype = pointer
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
