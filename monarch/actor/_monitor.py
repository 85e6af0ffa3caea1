"""The events of `ProcMesh.monitor()`."""

from typing import NamedTuple, Self

from monarch._public import public
from monarch.runtime.proc.calling import Claim, Queue


class _Event(NamedTuple):
    rank: int
    reason: str


@public("monarch.actor")
class ProcEvent(_Event):
    """An event from `ProcMesh.monitor()`, which is a `ProcEvent.Crashed` or a `ProcEvent.Stopped`.

    Attributes:
        rank: The proc's rank in its mesh.
        reason: Text that says what happened.
    """

    Crashed: "type[ProcEvent]"
    Stopped: "type[ProcEvent]"


@public("monarch.actor")
class Crashed(ProcEvent):
    """The event that the proc at `rank` died, or an actor on it failed, for `reason`."""


@public("monarch.actor")
class Stopped(ProcEvent):
    """The event that the proc at `rank` ended on request, for `reason`."""


# Only ProcEvent is exported, so pickle must find these two through it.
ProcEvent.Crashed, Crashed.__qualname__ = Crashed, "ProcEvent.Crashed"
ProcEvent.Stopped, Stopped.__qualname__ = Stopped, "ProcEvent.Stopped"


class Monitor:
    """An async iterator of the `ProcEvent`s of one proc mesh, from `ProcMesh.monitor()`.

    It begins with any earlier crashes, and ends when the mesh has stopped.
    """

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
