"""`monarch run --faults`: a fault plan, carried out on real processes.

`fault_director` runs in the command's process and decides. A `fault_agent` in each node reports to
it and obeys.

Threads: the director has an I/O thread of its own. A fault agent asks it from actors' threads, and
hears from it on the node's I/O thread.

Lock: none is taken here. A fault agent blocks only in the hooks that run without it.
"""

from monarch.backends.injection.fault_agent import FaultAgent
from monarch.backends.injection.fault_director import FaultDirector

__all__ = ["FaultAgent", "FaultDirector"]
