"""One entry of a trace."""

from typing import NamedTuple


class Event(NamedTuple):
    time: float
    kind: str  # docs/simulator.md lists them
    who: str
    what: str
    call: str  # ties the events of one call together; empty for the others
