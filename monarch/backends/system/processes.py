"""What the operating system offers for keeping track of descendants. Most of it needs Linux."""

import contextlib
import ctypes
import os
import resource
import signal
import sys
from pathlib import Path

from monarch.backends.system import cgroups

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def die_with_parent() -> None:
    if _libc is not None:
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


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
