"""One entry of a trace."""

from typing import NamedTuple


class Event(NamedTuple):
    """One thing that happened in a run: at `time`, in seconds, `who` did `kind` to `what`."""

    time: float
    kind: str  # docs/simulation.md lists them
    who: str
    what: str
    call: str  # ties the events of one call together; empty for the others
