"""The hooks through which traces and fault injection see what actors do."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

from monarch.runtime.errors import Cause
from monarch.runtime.roster import ProcRoster, Roster, Target


class Answerable(Protocol):
    on_finished: Callable[[], None] | None


class Observer:
    """Overrides the hooks that it wants. `Backend.add_observer` takes any number of them.

    A *tag* is a number that travels with a call, and so ties its events together. A hook may run
    on any thread and with the lock held, so it must not block unless it says that it may.
    """

    def mark(
        self, sender: str, target: Target, endpoint: str, call: Answerable | None
    ) -> tuple[int, object]:
        """Gives a new call its tag and baggage, by the next three hooks.

        An observer may override this with a cheaper way, for when it is the only one.
        """
        tag = self.sent(sender, what := f"{target.roster.name}.{endpoint}", 0)
        if call is not None:
            call.on_finished = partial(self.answered, sender, what, tag)
        return tag, self.addressed(sender, target, endpoint, tag)

    def sent(self, sender: str, what: str, tag: int) -> int:
        """Returns the call's tag. It may choose one if `tag` is still 0."""
        return tag

    def addressed(self, sender: str, target: Target, endpoint: str, tag: int) -> object:
        """Follows `sent`, in the sender's context. Returns the call's BAGGAGE: plain data."""
        return None

    def answered(self, sender: str, what: str, tag: int) -> None:
        """The caller has all the replies that it wants, or a failure."""

    def delivered(self, actor: str, endpoint: str, tag: int, sender: str) -> None:
        """The call has reached that actor's inbox."""

    def call_started(self, actor: str, endpoint: str, tag: int) -> None:
        """Runs on the actor's thread, as part of the call: it may block or raise."""

    def call_finished(self, actor: str, endpoint: str, tag: int, raised: bool) -> None:
        """Runs on the actor's thread, before the reply leaves: it may block."""

    def op_started(self, name: str) -> None:
        """Runs on a stream's thread, as part of a tensor op: it may block or raise."""

    def note(self, kind: str, who: str, what: str) -> None:
        """An event that belongs to no call, such as the start of a collective."""

    def actor_spawned(self, actor: str, proc: str) -> None:
        """That proc has made a cell for the actor, which has not yet run."""

    def actor_started(self, actor: str) -> None:
        """Its constructor has returned."""

    def actor_ended(self, actor: str, cause: Cause) -> None:
        """It has cleaned up, and its callers have been told."""

    def procs_changed(self, roster: ProcRoster, running: bool) -> None:
        """A proc mesh was launched, had ranks replaced, or was told to stop."""

    def ranks_started(self, owner: str, roster: Roster, ranks: Iterable[int]) -> None:
        """An owner in this proc asks for those procs or actors: a new mesh's, or replacements."""

    def rank_ended(self, roster: Roster, rank: int, cause: Cause) -> None:
        """An owner in this proc has first heard of that end, which a dead proc cannot tell."""

    def actors_stopped(self, roster: Roster) -> None:
        """An actor mesh that is owned in this proc has stopped, so no rank will be replaced."""

    def transferred(self, operation: str, route: str, size: int) -> None:
        """An RDMA read or write of so many bytes has been started."""


class ObserverPair(Observer):
    """Two observers as one. The later is outermost: it sees a call start first, and finish last.

    So a recorder that was added after a fault injector still sees the call that a fault strikes.
    """

    def __init__(self, earlier: Observer, later: Observer) -> None:
        self._both = (earlier, later)

    def sent(self, sender: str, what: str, tag: int) -> int:
        for observer in self._both:
            tag = observer.sent(sender, what, tag)
        return tag

    def answered(self, sender: str, what: str, tag: int) -> None:
        for observer in self._both:
            observer.answered(sender, what, tag)

    def addressed(self, sender: str, target: Target, endpoint: str, tag: int) -> object:
        earlier, later = self._both
        baggage = earlier.addressed(sender, target, endpoint, tag)
        return later.addressed(sender, target, endpoint, tag) or baggage

    def delivered(self, actor: str, endpoint: str, tag: int, sender: str) -> None:
        for observer in self._both:
            observer.delivered(actor, endpoint, tag, sender)

    def call_started(self, actor: str, endpoint: str, tag: int) -> None:
        for observer in reversed(self._both):
            observer.call_started(actor, endpoint, tag)

    def call_finished(self, actor: str, endpoint: str, tag: int, raised: bool) -> None:
        for observer in self._both:
            observer.call_finished(actor, endpoint, tag, raised)

    def op_started(self, name: str) -> None:
        for observer in reversed(self._both):
            observer.op_started(name)

    def note(self, kind: str, who: str, what: str) -> None:
        for observer in self._both:
            observer.note(kind, who, what)

    def actor_spawned(self, actor: str, proc: str) -> None:
        for observer in self._both:
            observer.actor_spawned(actor, proc)

    def actor_started(self, actor: str) -> None:
        for observer in self._both:
            observer.actor_started(actor)

    def actor_ended(self, actor: str, cause: Cause) -> None:
        for observer in self._both:
            observer.actor_ended(actor, cause)

    def procs_changed(self, roster: ProcRoster, running: bool) -> None:
        for observer in self._both:
            observer.procs_changed(roster, running)

    def ranks_started(self, owner: str, roster: Roster, ranks: Iterable[int]) -> None:
        for observer in self._both:
            observer.ranks_started(owner, roster, ranks)

    def rank_ended(self, roster: Roster, rank: int, cause: Cause) -> None:
        for observer in self._both:
            observer.rank_ended(roster, rank, cause)

    def actors_stopped(self, roster: Roster) -> None:
        for observer in self._both:
            observer.actors_stopped(roster)

    def transferred(self, operation: str, route: str, size: int) -> None:
        for observer in self._both:
            observer.transferred(operation, route, size)
