"""All that lives in one proc. `Proc` holds one of each part, and each part holds the `Proc`.

    serving   the actors that run here
    owning    the meshes that are owned from here, and their supervision
    calling   the calls and ports that start here
    pickling  users' values as bytes

Below those, `instance` is whoever can send and own, `context` says which instance is running, and
`future` is how anyone waits.

Threads: all of them. Users' code calls in from any thread, and messages arrive on the I/O thread.

Lock: the mailbox's lock guards the state of every part. Waiting on a Future, and pickling, happen
without it.
"""

from monarch.runtime.proc import context, future
from monarch.runtime.proc.context import running
from monarch.runtime.proc.future import (
    Future,
    Mapped,
    Promise,
    all_done,
    failed,
    on_done,
    raising,
    resolved,
)
from monarch.runtime.proc.instance import NO_POINT, Instance, unhandled
from monarch.runtime.proc.proc import Proc

__all__ = [
    "NO_POINT",
    "Future",
    "Instance",
    "Mapped",
    "Proc",
    "Promise",
    "all_done",
    "context",
    "failed",
    "future",
    "on_done",
    "raising",
    "resolved",
    "running",
    "unhandled",
]
