"""Stand-ins for the functions through which code sees its clock, identity, chance and disk.

Each asks which simulated proc is running on this thread, and if none is, calls the original.
"""

from monarch.sim._stand_ins import clock, disk, executors, process

__all__ = ["clock", "disk", "executors", "process"]
