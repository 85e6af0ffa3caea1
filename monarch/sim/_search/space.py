"""Draws plans that aim at what a clean run was seen to do.

A fault is a moment, a target and a kind. The moment is most often inside a call that the profile
saw, and otherwise a delivery or a time within the run, so that most faults strike. A script that
`torchrun` runs is all one call, so there it is most often a step, a collective or a write. A plan
also has its own seed and may delay a few messages, which varies the order of events.

Drawing runs nothing and keeps no state, so any process can draw the plan of any run.
"""

import dataclasses
import random
from collections import Counter
from collections.abc import Sequence
from typing import Final

from monarch.faults.kinds import (
    AtMessage,
    AtWrite,
    Crash,
    Disconnect,
    Fault,
    Hang,
    HostLoss,
    InCall,
    Moment,
    Partition,
    Slow,
    Trigger,
    make_fault,
)
from monarch.faults.plan import FaultPlan
from monarch.shape import Extent, Point
from monarch.sim._search.trial import Profile

# Mildest first. Raise is left out, since most programs rightly stop at an error of their own.
DEFAULT_KINDS: Final = (Crash, Disconnect, Slow, Hang, Partition, HostLoss)
# On both sides of the timeouts that programs tend to choose, and of host_liveness_timeout.
DURATIONS_S: Final = (0.1, 1.0, 3.0, 8.0, 15.0, 25.0, 45.0, 120.0)
FACTORS: Final = (2.0, 10.0, 100.0)
DELAYS_S: Final = (0.001, 0.01, 0.1)
WHOLE_HOST: Final = (HostLoss, Partition)
_FIRST_CALLS: Final = 4
_FIRST_MOMENTS: Final = 16
_FIRST_WRITES: Final = 32
# What leaves two sides alive and out of touch finds more than a reset or a straggler does.
_WEIGHTS: Final[dict[type[Fault], int]] = {Crash: 4, Hang: 2, Partition: 3}


@dataclasses.dataclass
class Space:
    profile: Profile
    seed: int
    kinds: tuple[type[Fault], ...]
    max_faults: int

    def plan(self, run: int) -> FaultPlan:
        """Depends on the run's number alone, so that parallel searches find the same."""
        chance = random.Random(f"{self.seed} {run}")
        count = 0
        if self.profile.meshes and self.max_faults and chance.random() > 0.05:
            count = 1 if chance.random() < 0.4 else chance.randint(1, self.max_faults)
        faults: list[Fault] = []
        for _ in range(count):
            if fault := self._fault(chance, faults):
                faults.append(fault)
        delayed = chance.choice((0, 0, 1, 3) if faults else (1, 3, 6))
        numbers = {chance.randint(1, max(1, self.profile.messages)) for _ in range(delayed)}
        schedule = [(number, chance.choice(DELAYS_S)) for number in sorted(numbers)]
        return FaultPlan(faults, chance.randrange(1 << 16), schedule)

    def dimensions(self, fault: Fault) -> dict[str, int]:
        index = self._mesh_of(fault)
        return {} if index is None else self.profile.meshes[index].sizes

    def first_calls(self, fault: Fault) -> Sequence[InCall | Moment]:
        """The early calls on the fault's mesh, or a script's early moments, earliest first."""
        index = self._mesh_of(fault)
        if lasts := [last for mesh, _, last in self.profile.moments if mesh == index]:
            early = range(1, _FIRST_MOMENTS + 1)
            return [dataclasses.replace(last, n=n) for n in early for last in lasts if n <= last.n]
        counts: Counter[str] = Counter()
        for (mesh, _, endpoint), count in self.profile.calls.items():
            if mesh == index:
                counts[endpoint] = max(counts[endpoint], count.calls)
        numbers = range(1, _FIRST_CALLS + 1)
        return [InCall(name, n) for n in numbers for name in sorted(counts) if n <= counts[name]]

    def first_writes(self, fault: Fault) -> list[tuple[dict[str, int], AtWrite]]:
        """A script's early writes on the fault's mesh, each with the coordinates of its writer."""
        index, sizes = self._mesh_of(fault), self.dimensions(fault)
        extent = Extent(list(sizes), list(sizes.values()))
        return [
            (dict(Point(rank, extent)), AtWrite(last.pattern, n))
            for n in range(1, _FIRST_MOMENTS + 1)
            for mesh, rank, last in self.profile.moments
            if mesh == index and isinstance(last, AtWrite) and n <= last.n
        ][:_FIRST_WRITES]

    def _mesh_of(self, fault: Fault) -> int | None:
        for index, mesh in reversed(list(enumerate(self.profile.meshes))):
            if fault.mesh in (None, index, mesh.name) and fault.on.keys() <= mesh.sizes.keys():
                return index
        return None

    def _fault(self, chance: random.Random, earlier: list[Fault]) -> Fault | None:
        index, rank, trigger = self._moment(chance, earlier)
        mesh = self.profile.meshes[index]
        kinds = [k for k in self.kinds if not (mesh.on_controllers_host and k in WHOLE_HOST)]
        if not kinds:
            return None
        kind = chance.choices(kinds, [_WEIGHTS.get(kind, 1) for kind in kinds])[0]
        on = dict(Point(rank, Extent(list(mesh.sizes), list(mesh.sizes.values()))))
        if kind in WHOLE_HOST and "hosts" in on:
            on = {"hosts": on["hosts"]}
        duration_s = chance.choice(DURATIONS_S)
        if self.profile.seconds > DURATIONS_S[-1] and chance.random() < 0.3:
            duration_s = float(round(chance.random() * self.profile.seconds))
        factor, one_way = chance.choice(FACTORS), chance.random() < 0.2
        return make_fault(kind, on, trigger, duration_s, factor, one_way, self._name(index))

    def _moment(self, chance: random.Random, earlier: list[Fault]) -> tuple[int, int, Trigger]:
        profile, which = self.profile, chance.random()
        if profile.moments and which < 0.9:
            # By kind first, or the many steps would crowd out the few writes.
            kind = chance.choice(sorted({type(last).__name__ for _, _, last in profile.moments}))
            of_kind = [it for it in profile.moments if type(it[2]).__name__ == kind]
            index, rank, last = chance.choice(of_kind)
            n = chance.randint(1, last.n + bool(earlier))
            return index, rank, dataclasses.replace(last, n=n)
        if profile.calls and which < 0.65:
            # By endpoint first: the rare ones, such as a save, are where the bugs are.
            endpoint = chance.choice(sorted({endpoint for _, _, endpoint in profile.calls}))
            index, rank, _ = key = chance.choice([k for k in profile.calls if k[2] == endpoint])
            count = profile.calls[key]
            n = chance.randint(1, count.calls + bool(earlier))  # recovery repeats calls
            return index, rank, InCall(endpoint, n, chance.randint(0, count.pauses_max))
        index = chance.randrange(len(profile.meshes))
        sizes = profile.meshes[index].sizes
        rank = chance.randrange(Extent(list(sizes), list(sizes.values())).nelements)
        if profile.deliveries and which < 0.8:
            return index, rank, AtMessage(chance.randint(1, profile.deliveries))
        return index, rank, round(chance.random() * profile.seconds * (1 + len(earlier) / 2), 6)

    def _name(self, index: int) -> str | int | None:
        """A name also fits the mesh that a program starts in place of a failed one."""
        meshes = self.profile.meshes
        if len(meshes) == 1:
            return None
        name = meshes[index].name
        return name if Counter(mesh.name for mesh in meshes)[name] == 1 else index
