"""Finds orphans and leaks.

Each phase is measured twice: once after a warm-up that fills the runtime's bounded caches, and
once at its end. Growth in between, in any process that lives through the phase, is a leak.
"""

import os
import sys
import time
from typing import NamedTuple

from soak import processes, watchdog

SETTLE_S = 10
CACHED_IDS = 1024  # a proc remembers this many ended actors, and as many ended procs


class Usage(NamedTuple):
    memory_kib: int
    descriptors: int
    threads: int

    @staticmethod
    def of(pid):
        status = processes.status(pid)
        descriptors = len(os.listdir(f"/proc/{pid}/fd"))
        return Usage(int(status["VmRSS"].split()[0]), descriptors, int(status["Threads"]))


# What an allocator keeps for itself, and a connection or thread that is still closing.
GROWTH_ALLOWED = Usage(memory_kib=4096, descriptors=2, threads=1)


def require(condition, problem):
    if not condition:
        sys.exit(problem)


def eventually(problems, patience_s=SETTLE_S):
    """Waits for `problems()` to be empty, and gives what is left of them."""
    deadline_s = time.monotonic() + patience_s
    while (found := problems()) and time.monotonic() < deadline_s:
        time.sleep(0.005)
    return found


def everyone():
    """The pids of the run, including any whose parent has gone."""
    return processes.descendants(watchdog.PID)


def require_no_orphans(expected, after, patience_s=SETTLE_S):
    orphans = eventually(lambda: everyone() - expected, patience_s)
    require(not orphans, f"left after {after}: {'; '.join(map(processes.describe, orphans))}")


class Growth:
    """Keeps the leaks until the end, so that one does not hide what later phases would find."""

    def __init__(self):
        self.leaks = []

    def compare(self, phase, before, usage):
        """`usage()` gives each process's `Usage` by its name, and gave `before` earlier."""

        def grown():
            return [
                f"{phase}: the {process}'s {measure} grew from {old} to {new}"
                for process, now in usage().items()
                for measure, old, new, allowed in zip(
                    Usage._fields, before[process], now, GROWTH_ALLOWED, strict=True
                )
                if new - old > allowed
            ]

        self.leaks += eventually(grown)
        for process, after in usage().items():
            changes = zip(Usage._fields, before[process], after, strict=True)
            print(f"  {process:14}", *(f" {what} {old} -> {new}" for what, old, new in changes))

    def require_none(self):
        require(not self.leaks, "\n".join(["leaks", *self.leaks]))
