"""The sending side of a proc: its open calls, its ports, and waiting for a receiver that is behind.

Threads: a call is sent on its caller's thread, and its reply arrives on the I/O thread. The thread
that waits for the reply is the one that unpickles it.

Lock: `Calls.invoke` and the methods of ports take it for themselves, and may first wait for room
without it. `Calls.start` and `Calls.actor_ended` need it held.
"""

from monarch.runtime.proc.calling.calls import (
    Call,
    CallOnAll,
    Calls,
    Fold,
    Readiness,
    Redirected,
    Stopping,
    StreamedCall,
)
from monarch.runtime.proc.calling.ports import Port, PortReceiver, Ports
from monarch.runtime.proc.calling.queue import Claim, Queue

__all__ = [
    "Call",
    "CallOnAll",
    "Calls",
    "Claim",
    "Fold",
    "Port",
    "PortReceiver",
    "Ports",
    "Queue",
    "Readiness",
    "Redirected",
    "Stopping",
    "StreamedCall",
]
