"""Workers: the daemons that lend their machines as hosts.

`server` is the worker, `attachment` is a client's hold on one, and `protocol` is what they say.
`passages` is what a worker does as a gateway.

Threads: both sides run as asyncio tasks on an I/O thread. Making an `Attachment` looks up a name on
the caller's thread.

Lock: it must not be held while an `Attachment` is made. A worker has no mailbox, and so no lock.
"""

from monarch.backends.workers.attachment import Attachment
from monarch.backends.workers.server import WorkerServer

__all__ = ["Attachment", "WorkerServer"]
