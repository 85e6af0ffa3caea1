"""The shape of the tree: how a list of hosts is divided among relays."""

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


def root_of(branch: Sequence[Stop]) -> str:
    """The host that relays for the rest of a branch."""
    (host, _, _), *_ = branch
    return host
