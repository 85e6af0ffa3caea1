"""The I/O loop, and what the operating system offers for processes, signals, CPUs and memory.

Threads: `IoLoop` is the I/O thread, and any thread may give it work. In a proc, a thread that waits
may read in its place (`readers`, `waiting`). The rest runs on its caller's.

Lock: nothing here uses it.
"""

from monarch.backends.system import (
    binding,
    cgroups,
    interrupt,
    notices,
    processes,
    signal_handlers,
    syscalls,
)
from monarch.backends.system.io_loop import IoLoop, Timer
from monarch.backends.system.processes import close_in_forks
from monarch.backends.system.waiting import ReadingDoorbell, ReadingLoop, SpinningDoorbell

__all__ = [
    "IoLoop",
    "ReadingDoorbell",
    "ReadingLoop",
    "SpinningDoorbell",
    "Timer",
    "binding",
    "cgroups",
    "close_in_forks",
    "interrupt",
    "notices",
    "processes",
    "signal_handlers",
    "syscalls",
]
