"""Stand-ins for the functions through which code sees its clock, identity, chance, disk and
threads.

Each asks which simulated proc is running on this thread, and if none is, calls the original.
"""

from monarch.sim._stand_ins import children, clock, disk, executors, locks, process, threads

__all__ = ["children", "clock", "disk", "executors", "locks", "process", "threads"]
