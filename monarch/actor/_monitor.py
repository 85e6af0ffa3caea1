"""The events of `ProcMesh.monitor()`."""

from typing import NamedTuple, Self

from monarch.runtime.proc.calling import Claim, Queue


class _Event(NamedTuple):
    rank: int
    reason: str


class ProcEvent(_Event):
    """`ProcEvent.Crashed` or `ProcEvent.Stopped`: a pair of rank and reason."""

    Crashed: "type[ProcEvent]"
    Stopped: "type[ProcEvent]"


class Crashed(ProcEvent):
    """The proc died, or an actor on it failed."""


class Stopped(ProcEvent):
    """The proc ended on request."""


ProcEvent.Crashed = Crashed
ProcEvent.Stopped = Stopped


class Monitor:
    """Ends when the mesh has stopped."""

    def __init__(self, events: Queue) -> None:
        self._events = events

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ProcEvent:
        event = await Claim(self._events, lambda event: event)
        if event is None:
            self._events.put(None)  # for whoever asks again
            raise StopAsyncIteration
        crashed, rank, reason = event
        return (Crashed if crashed else Stopped)(rank, reason)
