"""Supervision, on the owner's side: brings the news of each death to the mesh that it concerns.

News comes in two forms. An actor that ends sends `Ended`, and a host agent sends `Gone` for a proc,
a launch or a host. `OwnedMeshes` works out which ranks of which meshes that means, and calls their
`rank_ended`. The mesh records it and tells its owner, through `Instance.supervise`. For an actor
that is `Cell.supervise`, which queues the failure for `__supervise__` or fails the actor in its
turn. For the script it is `Controller.supervise`, which runs the fault hook.

A death is one failure for each owner, however many of its meshes had a rank there.
"""

from typing import TYPE_CHECKING, TypeVar

from monarch.runtime import ids
from monarch.runtime.errors import STOPPED, Cause
from monarch.runtime.proc.instance import Instance
from monarch.runtime.proc.owning.owned_actors import OwnedActors
from monarch.runtime.proc.owning.owned_hosts import OwnedHosts
from monarch.runtime.proc.owning.owned_procs import OwnedProcs
from monarch.runtime.proc.owning.ownership import Owned
from monarch.runtime.roster import ProcRoster, Target

if TYPE_CHECKING:
    from monarch.runtime.proc.proc import Proc


M = TypeVar("M", bound=Owned)


class OwnedMeshes:
    """All that the actors of one proc own, and the delivery of news to it."""

    def __init__(self, proc: "Proc") -> None:
        self.actors: dict[str, OwnedActors] = {}  # by first key
        self.procs: dict[str, OwnedProcs] = {}  # by first launch
        self.hosts: dict[str, OwnedHosts] = {}  # by each host's id
        self.successors: dict[str, str] = {}  # of the lost hosts whose workers have come back
        self._at: dict[str, dict[Owned, None]] = {}
        self._mailbox = proc.mailbox
        proc.mailbox.on_gone.append(self._on_gone)

    def place(self, mesh: Owned, id: str) -> None:
        """That mesh has a part in that launch or host, until it has stopped."""
        for place in (id, ids.host_of(id)):
            mesh.places[place] = None
            self._at.setdefault(place, {})[mesh] = None

    def remove(self, mesh: Owned) -> None:
        for place in mesh.places:
            self._leave(mesh, place)

    def leave_past_launches(self, mesh: Owned, roster: ProcRoster) -> None:
        """Procs stay in one while it has actors, since they must stop those too."""
        in_use = {ids.launch_of(proc) for proc in roster.replaced.values()}
        for place in list(mesh.places):
            if ids.is_host(place) or place in in_use or place.endswith(f"|{roster.launch}"):
                continue
            if isinstance(mesh, OwnedActors) or not self.at(place, OwnedActors):
                del mesh.places[place]
                self._leave(mesh, place)

    def _leave(self, mesh: Owned, place: str) -> None:
        meshes = self._at.get(place, {})
        meshes.pop(mesh, None)
        if not meshes:
            self._at.pop(place, None)

    def actors_of(self, key: str) -> OwnedActors | None:
        """The mesh that has, or had, an actor with that key."""
        return self.actors.get(ids.first_key(key))

    def at(self, place: str, kind: type[M]) -> list[M]:
        """The meshes of that kind that have, or had, a part in that launch or host."""
        return [mesh for mesh in self._at.get(place, ()) if isinstance(mesh, kind)]

    def actors_on(self, procs: OwnedProcs) -> list[OwnedActors]:
        launches = [place for place in procs.places if not ids.is_host(place)]
        return list({mesh: None for launch in launches for mesh in self.at(launch, OwnedActors)})

    def unused_hosts_of(self, procs: OwnedProcs) -> list[OwnedHosts]:
        """The transient ones that it was the last to use."""
        owned = dict.fromkeys(self.hosts.get(place) for place in procs.places)
        return [hosts for hosts in owned if hosts and hosts.transient and not hosts.users()]

    def is_lost(self, host: str) -> bool:
        """For a host that any mesh here has used, this holds however long ago it was lost."""
        recorded = any(host in mesh.lost_hosts for mesh in self._at.get(host, ()))
        return recorded or self._mailbox.fate(host) is not None

    def latest(self, host: str) -> str:
        """That host, or whichever has last taken its place."""
        while host in self.successors:
            host = self.successors[host]
        return host

    def can_come_back(self, host: str) -> bool:
        return host in self.hosts and self.hosts[host].find_again is not None

    def has_losses(self, host: str) -> bool:
        """Whether it is lost, or a mesh there has a dead proc, as after a scheduler's SIGTERM."""
        ends = [cause for mesh in self.at(host, OwnedProcs) for cause in mesh.ended.values()]
        return self.is_lost(host) or any(cause.kind != STOPPED for cause in ends)

    def is_owner(self, instance: Instance, key: str) -> bool:
        return (mesh := self.actors_of(key)) is not None and mesh.owner is instance

    def actor_ended(self, proc: str, key: str, cause: Cause) -> None:
        rank = ids.rank_of(proc)
        if (mesh := self.actors_of(key)) and mesh.roster.address(rank) == (proc, key):
            mesh.rank_ended(rank, cause)

    def seen(self, target: Target, position: int) -> None:
        """A caller has been given the failure at that position."""
        rank = target.ranks[position]
        if actors := self.actors.get(target.roster.key):
            actors.seen(rank)
        if procs := self.procs.get(target.roster.procs.launch):
            procs.seen(rank)

    def _on_gone(self, id: str, cause: Cause) -> None:
        place = ids.launch_of(id) if ids.is_proc(id) else id
        if ids.is_host(id):
            for mesh in self._at.get(id, ()):
                mesh.lost_hosts.add(id)
            if cause.presumed and id in self.hosts:  # its agent may be frozen, with procs running
                self._mailbox.backend.fence_host(id)
        told = set()
        for actors in self.at(place, OwnedActors):
            for rank in actors.roster.procs.ranks_in(id):
                if rank in actors.roster.shape.ndslice and actors.proc_ended(rank, cause):
                    told.add((actors.owner, actors.roster.procs.proc(rank)))
        for procs in self.at(place, OwnedProcs):
            for rank in procs.roster.ranks_in(id):
                # One death is one failure: an actor's, if the same owner had any there.
                procs.rank_ended(rank, cause, (procs.owner, procs.roster.proc(rank)) in told)
            procs.gone(id)
