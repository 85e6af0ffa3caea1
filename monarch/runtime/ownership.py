"""The owner's side of supervision: which meshes a proc owns, and what it knows of their ranks."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Final

from monarch.runtime import ids
from monarch.runtime.backend import Cancellable
from monarch.runtime.errors import Cause, MeshFailure
from monarch.runtime.future import Future, Promise
from monarch.runtime.instance import Instance, report
from monarch.runtime.roster import Target

if TYPE_CHECKING:
    from monarch.runtime.owned_actors import OwnedActors
    from monarch.runtime.owned_procs import OwnedHosts, OwnedProcs
    from monarch.runtime.proc import Proc

# A failure that nobody supervises is printed if no caller has met it by then.
UNSEEN_REPORT_DELAY_S: Final = 1.0
# How much longer than the ranks themselves an owner waits for a stop.
STOP_SLACK_S: Final = 0.25


class Owned(ABC):
    """Its methods are called with the mailbox's lock held."""

    def __init__(self, owner: Instance) -> None:
        if owner.ended:
            raise RuntimeError(f"{owner} has ended, so nothing would ever stop what it starts")
        self.owner = owner
        self.proc = owner.proc
        self.mailbox = owner.proc.mailbox
        self.stopping: Promise[None] | None = None
        self.ended: dict[int, Cause] = {}
        self._unseen: dict[int, tuple[MeshFailure, Cancellable]] = {}
        owner.owns[self] = None

    def stop(self, reason: str, budget_s: float) -> Future[None]:
        """Ends within about `budget_s`, whatever the ranks do."""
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
        if not self.owner.supervise(failure, escalate) and not seen:
            timer = self.mailbox.call_later(UNSEEN_REPORT_DELAY_S, lambda: self._print(rank))
            self._unseen[rank] = (failure, timer)

    def _print(self, rank: int) -> None:
        report(self._unseen[rank][0].report())
        self.seen(rank)

    def _stopped(self) -> None:
        self.owner.owns.pop(self, None)
        if self.stopping is None:
            self.stopping = Promise(self.proc.backend, self)
        self.stopping.resolve()

    @abstractmethod
    def _stop(self, reason: str, budget_s: float) -> None:
        """Leads to `_stopped`."""


class OwnedMeshes:
    """All that the actors of one proc own, and the delivery of news to it."""

    def __init__(self, proc: "Proc") -> None:
        self.actors: dict[str, OwnedActors] = {}  # by key; replaced ranks add keys
        self.procs: dict[str, OwnedProcs] = {}  # by first launch
        self.hosts: dict[OwnedHosts, None] = {}
        proc.mailbox.on_gone.append(self._on_gone)

    def actors_on(self, launch: str) -> "list[OwnedActors]":
        return [mesh for mesh in self._actor_meshes() if mesh.roster.procs.launch == launch]

    def is_owner(self, instance: Instance, key: str) -> bool:
        return key in self.actors and self.actors[key].owner is instance

    def actor_ended(self, proc: str, key: str, cause: Cause) -> None:
        rank = ids.rank_of(proc)
        if (mesh := self.actors.get(key)) and mesh.roster.address(rank) == (proc, key):
            mesh.rank_ended(rank, cause)

    def seen(self, target: Target, position: int) -> None:
        """A caller has been given the failure at that position."""
        rank = target.ranks[position]
        if actors := self.actors.get(target.roster.key):
            actors.seen(rank)
        if procs := self.procs.get(target.roster.procs.launch):
            procs.seen(rank)

    def _actor_meshes(self) -> "list[OwnedActors]":
        return list(dict.fromkeys(self.actors.values()))

    def _on_gone(self, id: str, cause: Cause) -> None:
        told = set()
        for actors in self._actor_meshes():
            for rank in actors.roster.procs.ranks_in(id):
                if rank in actors.roster.shape.ndslice and actors.rank_ended(rank, cause):
                    told.add((actors.owner, actors.roster.procs.proc(rank)))
        for procs in list(self.procs.values()):
            for rank in procs.roster.ranks_in(id):
                # One death is one failure: an actor's, if the same owner had any there.
                procs.rank_ended(rank, cause, (procs.owner, procs.roster.proc(rank)) in told)
            procs.gone(id)
