"""Casts to many actors, and their replies, through a tree of host agents.

The tree is only the fast way, and may lose things when a relay dies or is cut off. Both ends keep
what they sent until it is known to have arrived: the origin its cast, and each proc its reply. At
any doubt the origin *flattens* that cast: it sends it to each host directly, and asks for the
replies again. Casts are numbered for each host and lane, so that each still arrives once, in order.

`origin.py` is the caller's part, `relay.py` an agent's, and `answers.py` a receiving proc's.

Threads: a cast starts on its caller's thread, and all the rest runs on I/O threads.

Lock: every method needs it held.
"""

from monarch.runtime.routing.tree.answers import Answers
from monarch.runtime.routing.tree.branching import DIRECT_REPLIES_MAX, FAN_OUT
from monarch.runtime.routing.tree.origin import TreeOrigin
from monarch.runtime.routing.tree.relay import TreeRelay

__all__ = ["DIRECT_REPLIES_MAX", "FAN_OUT", "Answers", "TreeOrigin", "TreeRelay"]
