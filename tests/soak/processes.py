"""What Linux says about processes."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple


def status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return dict(line.split(":", 1) for line in lines)


def parent(pid):
    return int(status(pid)["PPid"])


def children(pid):
    found = set()
    with contextlib.suppress(OSError):  # it has ended
        for task in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{task}/children") as file:
                found.update(map(int, file.read().split()))
    return found


def descendants(pid):
    return {each for child in children(pid) for each in (child, *descendants(child))}


def describe(pid):
    try:
        facts = status(pid)
    except OSError:
        return f"pid {pid}, which has ended"
    return f"pid {pid}, a child of {facts['PPid'].strip()} in state {facts['State'].strip()}"


class Process(NamedTuple):
    """A long run uses each pid several times, so a signal must be sure of its target."""

    pid: int
    started_ticks: int

    @staticmethod
    def of(pid):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return Process(pid, int(fields[19]))

    def signal(self, number):
        """Does nothing if it has ended."""
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if Process.of(self.pid) == self:
                os.kill(self.pid, number)
