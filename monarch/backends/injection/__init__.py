"""`monarch run --faults`: a fault plan, carried out on real processes.

`fault_director` runs in the command's process and decides. A `fault_agent` in each node reports to
it and obeys. `from_afar` carries that to hosts on workers.

Threads: the director has an I/O thread of its own. A fault agent asks it from actors' threads, and
hears from it on the node's I/O thread. On a worker, each host's agent has one more for this.

Lock: none is taken here. A fault agent blocks only in the hooks that run without it.
"""

from monarch.backends.injection.fault_agent import FaultAgent
from monarch.backends.injection.fault_director import FaultDirector
from monarch.backends.injection.from_afar import DirectorLine, switchboard_of

__all__ = ["DirectorLine", "FaultAgent", "FaultDirector", "switchboard_of"]
