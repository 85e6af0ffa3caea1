"""The owner's side of supervision: which meshes a proc owns, and what it knows of their ranks."""

from abc import ABC, abstractmethod
from typing import Any, Final

from monarch.runtime.errors import Cause, MeshFailure
from monarch.runtime.proc.future import Future, Promise
from monarch.runtime.proc.instance import Instance
from monarch.runtime.seam import Cancellable
from monarch.runtime.util import report

# A failure that nobody supervises is printed if no caller has met it by then.
UNSEEN_REPORT_DELAY_S: Final = 1.0
# How much longer than the ranks themselves an owner waits for a stop.
STOP_SLACK_S: Final = 0.25
# Of the time that a proc has to stop, what its actors get. The rest is for exit handlers.
ACTORS_SHARE: Final = 0.7


class Owned(ABC):
    """Its methods are called with the mailbox's lock held."""

    def __init__(self, owner: Instance) -> None:
        assert owner.proc.mailbox.is_locked()
        if owner.ended:
            raise RuntimeError(f"{owner} has ended, so nothing would ever stop what it starts")
        self.owner = owner
        self.proc = owner.proc
        self.mailbox = owner.proc.mailbox
        self.stopping: Promise[None] | None = None
        self.handle: Any = None  # the public mesh by which its owner holds it
        self.ended: dict[int, Cause] = {}
        self.places: dict[str, None] = {}  # the launches and hosts that it has had a part in
        self.lost_hosts: set[str] = set()
        self._unseen: dict[int, tuple[MeshFailure, Cancellable]] = {}
        owner.owns[self] = None

    def stop(self, reason: str, budget_s: float) -> Future[None]:
        """Ends within about `budget_s`, whatever the ranks do."""
        assert self.mailbox.is_locked()
        if self.stopping is None:
            self.stopping = Promise(self.proc.backend, f"{self} to stop")
            for rank in list(self._unseen):
                self._print(rank)
            try:
                self._stop(str(reason), budget_s)
            except BaseException:
                self.stopping = None  # after Ctrl-C, the next stop starts over
                raise
        return self.stopping

    def seen(self, rank: int) -> None:
        if entry := self._unseen.pop(rank, None):
            entry[1].cancel()

    def _tell_owner(self, rank: int, failure: MeshFailure, escalate: bool, seen: bool) -> None:
        failure.mesh = self.handle
        if not self.owner.supervise(failure, escalate) and not seen:
            timer = self.mailbox.call_later(UNSEEN_REPORT_DELAY_S, lambda: self._print(rank))
            self._unseen[rank] = (failure, timer)

    def _print(self, rank: int) -> None:
        report(self._unseen[rank][0].report())
        self.seen(rank)

    def _stopped(self) -> None:
        self.handle = None
        self.owner.owns.pop(self, None)
        self.proc.owned.remove(self)
        if self.stopping is None:
            self.stopping = Promise(self.proc.backend, self)
        self.stopping.resolve()

    @abstractmethod
    def _stop(self, reason: str, budget_s: float) -> None:
        """Leads to `_stopped`."""
