"""Who is where. A roster is what a mesh reference holds: O(hosts + replaced ranks) of plain data.

A *rank* here is a proc's place in the mesh that launched it, and shapes list ranks. A *position*
is a place within one such shape.
"""

import pickle
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache
from typing import Any, Final, NamedTuple

from monarch.runtime import ids, messages
from monarch.runtime.errors import Cause, MeshFailure
from monarch.runtime.messages import LINK_QUEUE, RELAY_QUEUE
from monarch.runtime.util import new_packer, one_line
from monarch.shape import NDSlice, Point, Shape

DIRECT_CAST_MAX: Final = 8  # a cast to more actors goes through their hosts' agents


def one_rank(rank: int) -> Shape:
    return Shape([], NDSlice(offset=rank, sizes=[], strides=[]))


@dataclass(frozen=True, eq=False)
class ProcRoster:
    job: str
    name: str
    shape: Shape
    launch: str
    hosts: tuple[str, ...]
    per_host: int
    replaced: dict[int, str] = field(default_factory=dict)

    @staticmethod
    def of_one(job: str, name: str, proc: str) -> "ProcRoster":
        rank = ids.rank_of(proc)
        return ProcRoster(job, name, one_rank(rank), proc, (), 1, {rank: proc})

    def proc(self, rank: int) -> str:
        return self.replaced.get(rank) or ids.proc_id(
            self.hosts[rank // self.per_host], self.launch, rank
        )

    def nodes(self) -> Iterator[str]:
        """Its hosts, and the procs that are on others."""
        yield from self.hosts
        yield from self.replaced.values()

    @cached_property
    def _host_indices(self) -> dict[str, int]:
        return {host: index for index, host in enumerate(self.hosts)}

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcRoster, tuple(getattr(self, f.name) for f in fields(self))

    def ranks_in(self, id: str) -> list[int]:
        """The ranks that end with that proc, launch or host."""
        if ids.is_proc(id):
            rank = ids.rank_of(id)
            return [rank] if rank in self.shape.ndslice and self.proc(rank) == id else []
        ranks = [rank for rank, proc in self.replaced.items() if ids.contains(id, proc)]
        host = ids.host_of(id)
        if id in (host, ids.launch_id(host, self.launch)) and host in self._host_indices:
            first = self._host_indices[host] * self.per_host
            ranks += [r for r in range(first, first + self.per_host) if r not in self.replaced]
        return ranks


class Creator(NamedTuple):
    """The actor that spawned a mesh, and so owns it."""

    actor_id: str
    proc_id: str
    name: str
    rank: Point
    chain: str

    def __str__(self) -> str:
        return self.chain


@dataclass(frozen=True, eq=False)
class Roster:
    """The actors of one spawn; or, under PROC_KEY, the procs themselves."""

    procs: ProcRoster
    shape: Shape
    name: str
    key: str = messages.PROC_KEY
    class_name: str = ""
    creator: Creator | None = None
    rekeyed: dict[int, str] = field(default_factory=dict)  # replaced ranks

    @staticmethod
    def of_procs(procs: ProcRoster) -> "Roster":
        return Roster(procs, procs.shape, procs.name)

    def address(self, rank: int) -> tuple[str, str]:
        return self.procs.proc(rank), self.rekeyed.get(rank, self.key)

    def point(self, rank: int) -> Point:
        return Point(self.shape.ndslice.index(rank), self.shape)

    def describe(self, rank: int) -> str:
        if self.creator is None:
            return one_line(f"{self.name}{self.point(rank)}")
        return one_line(f"{self.creator}.<{self.class_name} {self.name}{self.point(rank)}>")

    def failure(self, rank: int, cause: Cause) -> MeshFailure:
        subject = f"{'proc' if self.creator is None else 'actor'} {self.describe(rank)}"
        mesh_name = self.key or f"{self.name}-{self.procs.launch}"
        generation = hash((*self.rekeyed.values(), *self.procs.replaced.values()))
        return MeshFailure(mesh_name, self.point(rank).rank, subject, cause, generation)


def pack_roster(roster: Roster) -> bytes:
    """Every actor of a spawn gets this, and a long list of hosts is very regular."""
    return zlib.compress(pickle.dumps(roster))


@lru_cache(maxsize=4)  # procs that share an interpreter then share one copy
def unpack_roster(packed: bytes) -> Roster:
    roster: Roster = pickle.loads(zlib.decompress(packed))
    return roster


@dataclass(frozen=True, slots=True)
class Itinerary:
    """How to reach a target: some actors one by one, the rest through their hosts' agents."""

    direct: list[tuple[int, str, str, bool]]  # position, proc, key, can also be reached by relay
    relays: dict[str, int]  # by host, how many actors
    skipped: tuple[int, ...]  # ranks that the agents must leave out
    extent: bytes


class Target:
    """The slice of a roster that a message addresses."""

    def __init__(self, roster: Roster, shape: Shape) -> None:
        self.roster = roster
        self.shape = shape
        self.ranks = shape.ndslice
        self.count = len(self.ranks)
        self.itinerary: Itinerary | None = None

    def make_itinerary(self) -> Itinerary:
        roster, ranks, procs = self.roster, self.ranks, self.roster.procs
        replaced = procs.replaced.keys() | roster.rekeyed.keys()
        extent = new_packer()((self.shape.labels, ranks.sizes))
        if self.count <= DIRECT_CAST_MAX:
            large = len(roster.shape) > DIRECT_CAST_MAX
            direct = [
                (position, *roster.address(rank), large and rank not in replaced)
                for position, rank in enumerate(ranks)
            ]
            self.itinerary = Itinerary(direct, {}, (), extent)
        else:
            skipped = tuple(rank for rank in sorted(replaced) if rank in ranks)
            direct = [(ranks.index(rank), *roster.address(rank), False) for rank in skipped]
            relays = Counter(procs.hosts[r // procs.per_host] for r in ranks if r not in replaced)
            self.itinerary = Itinerary(direct, relays, skipped, extent)
        return self.itinerary

    def pick(self, position: int) -> "Target":
        """One of these actors, which still sees its place among them all."""
        one = Target(self.roster, one_rank(self.ranks[position]))
        _, proc, key, relayable = one.make_itinerary().direct[0]
        extent = (self.itinerary or self.make_itinerary()).extent
        one.itinerary = Itinerary([(position, proc, key, relayable)], {}, (), extent)
        return one

    def positions_in(self, id: str, key: str | None = None) -> list[int]:
        """Those that end with that proc, launch or host; or only with the actor `key` there."""
        return [
            self.ranks.index(rank)
            for rank in self.roster.procs.ranks_in(id)
            if rank in self.ranks and key in (None, self.roster.rekeyed.get(rank, self.roster.key))
        ]

    def uses_queue(self, peer: str, queue: str | int) -> bool:
        if ids.is_host(peer):
            return peer in (self.itinerary or self.make_itinerary()).relays
        whole_proc = queue in (LINK_QUEUE, RELAY_QUEUE)
        return bool(self.positions_in(peer, None if whole_proc else str(queue)))
