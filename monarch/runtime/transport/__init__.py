"""How an envelope reaches one peer exactly once, over connections that may break.

`mailbox` is the way in. `link` numbers frames, and resends them after a reset. `peering` dials and
redials, and `reader` takes in one connection's bytes. `wire` and `bulk` are the formats, `offers`
has the quicker ways for large payloads, and `flow` and `gauge` bound the queues.

Threads: a send is written on its caller's thread. Reads and timers run on the I/O thread.

Lock: it is the mailbox's. Readers and timers take it, so handlers run with it held. Anyone else
takes it before calling a mailbox.
"""

from monarch.runtime.transport import bulk, wire
from monarch.runtime.transport.bulk import Borrowed, Placement
from monarch.runtime.transport.gauge import Gauge
from monarch.runtime.transport.mailbox import LAST_WORDS_S, Mailbox

__all__ = ["LAST_WORDS_S", "Borrowed", "Gauge", "Mailbox", "Placement", "bulk", "wire"]
