"""`RealBackend`, with its devices, its inspector and its shared memory.

Threads: it is called from any thread, and calls back on the I/O thread.

Lock: it never takes the mailbox's. Shared memory has small locks of its own.
"""

from monarch.backends.node import inspection
from monarch.backends.node.backend import FAULT_DIRECTOR_VARIABLE, RealBackend

__all__ = ["FAULT_DIRECTOR_VARIABLE", "RealBackend", "inspection"]
