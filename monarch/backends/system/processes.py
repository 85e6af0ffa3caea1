"""What the operating system offers for keeping track of descendants. Most of it needs Linux."""

import contextlib
import ctypes
import os
import resource
import signal
import socket
import sys
import weakref
from pathlib import Path

from monarch.backends.system import cgroups

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def when_parent_dies(number: signal.Signals) -> None:
    """The kernel then sends us that signal."""
    if _libc is not None:
        _libc.prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0)


def adopt_orphans() -> None:
    """A descendant whose parent exits becomes our child, and so can still be found."""
    if _libc is not None:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def allow_many_descriptors() -> None:
    with contextlib.suppress(ValueError, OSError):
        _, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))


def children() -> list[int]:
    """Of this process, which has one thread."""
    pid = os.getpid()
    with contextlib.suppress(OSError):
        return [
            int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        ]
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == pid:
                found.append(int(stat.parent.name))
    return found


def kill_with_group(pid: int) -> None:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def end_all_descendants() -> None:
    """For a process that adopts orphans: each one killed may leave more behind."""
    with contextlib.suppress(ChildProcessError):
        while True:
            for pid in children():
                kill_with_group(pid)
            os.wait()


def cpu_count() -> int:
    """How many this process can keep busy."""
    cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cpus, cgroups.cpu_quota() or cpus)


def close_in_forks(sock: socket.socket) -> socket.socket:
    """A fork's copy would keep it open after we had closed it or died, unknown to its peer."""
    _not_for_forks.add(sock)
    return sock


def _close_inherited() -> None:
    for sock in _not_for_forks:
        sock.close()


_not_for_forks: weakref.WeakSet[socket.socket] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_inherited)
