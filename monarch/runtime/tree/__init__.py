"""Casts to many actors, and their replies, through a tree of host agents.

The tree is only the fast way, and may lose things when a relay dies or is cut off. Both ends keep
what they sent until it is known to have arrived: the origin its cast, and each proc its reply. At
any doubt the origin *flattens* that cast: it sends it to each host directly, and asks for the
replies again. Casts are numbered for each host and lane, so that each still arrives once, in order.

`origin.py` is the caller's part, `relay.py` an agent's, and `answers.py` a receiving proc's.
"""

from collections.abc import Iterator, Sequence
from typing import Final

FAN_OUT: Final = 24  # each child costs a relay one message out and two in
DIRECT_REPLIES_MAX: Final = 64

# A host, the cast's number there or 0 if it has none, and how many of its procs will reply.
Stop = tuple[str, int, int]


def branches(stops: Sequence[Stop]) -> Iterator[Sequence[Stop]]:
    """The first of each is a child, and the rest lie below it."""
    size = max(1, -(-len(stops) // FAN_OUT))
    return (stops[start : start + size] for start in range(0, len(stops), size))
