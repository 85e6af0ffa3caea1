"""Starting a host, and the procs on it.

`host_process` starts a host as processes, and `template` is the one of those that forks procs,
as `requests` describes them. `warm_template` forks them with torch already imported.
`in_process` is a host made of threads.

Threads: a host is started on its owner's thread, and its end is heard on the I/O thread. The
template has a single thread, which is what makes its forks safe.

Lock: the owner must not hold it while it starts a host, since that may block.
"""

from monarch.backends.hosts import template
from monarch.backends.hosts.host_process import HostProcess, Tenancy
from monarch.backends.hosts.in_process import (
    IN_PROCESS_PREFIX,
    InProcessBackend,
    InProcessHost,
    heard_at,
)
from monarch.backends.hosts.requests import ProcRequest, take_environment, take_place, unnamed_file

__all__ = [
    "IN_PROCESS_PREFIX",
    "HostProcess",
    "InProcessBackend",
    "InProcessHost",
    "ProcRequest",
    "Tenancy",
    "heard_at",
    "take_environment",
    "take_place",
    "template",
    "unnamed_file",
]
