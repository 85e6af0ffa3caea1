"""Calls that `os` lacks in a Python built for old systems, as conda's is, even on a new one."""

import ctypes
import os
from typing import Final

from monarch.runtime.util import standard_streams

_MFD_CLOEXEC: Final = 1
_SYS_PIDFD_OPEN: Final = 434  # on every architecture that torch runs on


def memfd_create(name: str) -> int:
    standard_streams.plug()
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    return _call("memfd_create", name.encode(), _MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    if hasattr(os, "pidfd_open"):
        return os.pidfd_open(pid)
    return _call("syscall", *map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))


def _call(function: str, *args: object) -> int:
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*args)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
