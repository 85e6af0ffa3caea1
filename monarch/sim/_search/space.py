"""Draws plans that aim at what a clean run was seen to do.

A fault is a kind, a moment and a target. The moment is most often inside a call that the profile
saw, and otherwise a step, a collective, a write, a delivery or a time within the run, so that most
faults strike. A script that `torchrun` runs makes no calls, so there it is most often one of the
first three. A plan also has its own seed and may delay a few messages, which varies the order of
events.
"""

import dataclasses
import random
from collections import Counter
from collections.abc import Sequence
from typing import Final

from monarch.faults.injector import ON_CONTROLLERS_HOST, WAIT_FOR
from monarch.faults.kinds import (
    AtMessage,
    AtStep,
    AtWrite,
    BadGradient,
    Crash,
    Disconnect,
    DiskError,
    Fault,
    Hang,
    HostLoss,
    InCall,
    Moment,
    Partition,
    Preempt,
    Slow,
    Trigger,
    make_fault,
)
from monarch.faults.plan import FaultPlan
from monarch.shape import Extent, Point
from monarch.sim._search.trial import Profile

# Plainest first. Those that cause an error are left out, since most programs rightly stop at one.
DEFAULT_KINDS: Final = (Crash, Disconnect, Slow, Hang, Partition, HostLoss, Preempt)
# On both sides of the timeouts that programs tend to choose, and of host_liveness_timeout.
DURATIONS_S: Final = (0.1, 1.0, 3.0, 8.0, 15.0, 25.0, 45.0, 120.0)
FACTORS: Final = (2.0, 10.0, 100.0)
DELAYS_S: Final = (0.001, 0.01, 0.1)
_AIMS_MAX: Final = 8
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

    def plan(self, chance: random.Random) -> FaultPlan:
        count = 0
        if self.max_faults and chance.random() > 0.05:
            count = 1 if chance.random() < 0.4 else chance.randint(1, self.max_faults)
        faults: list[Fault] = []
        for _ in range(count):
            if fault := self.fault(chance, len(faults)):
                faults.append(fault)
        delayed = chance.choice((0, 0, 1, 3) if faults else (1, 3, 6))
        numbers = {chance.randint(1, max(1, self.profile.messages)) for _ in range(delayed)}
        schedule = [(number, chance.choice(DELAYS_S)) for number in sorted(numbers)]
        return FaultPlan(faults, chance.randrange(1 << 16), schedule)

    def vary(self, plan: FaultPlan, profile: Profile, chance: random.Random) -> FaultPlan:
        """A plan like that one, whose run had this profile."""
        faults = [fault for fault in plan if isinstance(fault, Fault)]
        if chance.random() < 0.7 and self.max_faults > 1:
            theirs = dataclasses.replace(self, profile=profile)
            recovery = dataclasses.replace(self, profile=profile.beyond(self.profile))
            has_recovered = recovery.profile.calls or recovery.profile.moments
            space = recovery if has_recovered and chance.random() < 0.7 else theirs
            if added := space.fault(chance, 0):
                return FaultPlan([*faults[: self.max_faults - 1], added], plan.seed, plan.schedule)
        # Another seed also gives other ends to the collectives, and another loss to the disks.
        nudged = _nudge(faults.pop(chance.randrange(len(faults))), chance)
        return FaultPlan([*faults, nudged], chance.randrange(1 << 16), plan.schedule)

    def obstacle(self, kind: type[Fault]) -> str | None:
        """Why no fault of that kind can strike this program."""
        meshes = self.profile.meshes
        if not meshes:
            return "the program made no proc mesh"
        if not any(mesh.can_meet(kind) for mesh in meshes):
            return ON_CONTROLLERS_HOST
        if kind in WAIT_FOR and not self.profile.exposed.get(kind.__name__):
            return f"no proc made a {WAIT_FOR[kind]}"
        return None

    def fault(self, chance: random.Random, earlier: int) -> Fault | None:
        """One that comes after so many others in its plan."""
        if not (kinds := [kind for kind in self.kinds if self.obstacle(kind) is None]):
            return None
        [kind] = chance.choices(kinds, [_WEIGHTS.get(kind, 1) for kind in kinds])
        for _ in range(_AIMS_MAX):
            aim = self._opening(kind, chance) if kind in WAIT_FOR else self._moment(chance, earlier)
            index, rank, trigger = aim
            mesh = self.profile.meshes[index]
            if mesh.can_meet(kind):
                break
        else:
            return None
        on = mesh.target(kind, rank)
        duration_s = chance.choice(DURATIONS_S)
        if self.profile.seconds > DURATIONS_S[-1] and chance.random() < 0.3:
            duration_s = float(round(chance.random() * self.profile.seconds))
        factor, one_way = chance.choice(FACTORS), chance.random() < 0.2
        return make_fault(kind, on, trigger, duration_s, factor, one_way, self.name_of(index))

    def dimensions(self, fault: Fault) -> dict[str, int]:
        index = self._mesh_of(fault)
        return {} if index is None else self.profile.meshes[index].sizes

    def first_calls(self, fault: Fault) -> Sequence[InCall | Moment]:
        """The early calls on the fault's mesh, or a script's early moments, earliest first."""
        index = self._mesh_of(fault)
        lasts = [last for mesh, _, last in self.profile.moments if mesh == index]
        if lasts and self.profile.is_script:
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
            if self.profile.is_script
            and mesh == index
            and isinstance(last, AtWrite)
            and n <= last.n
        ][:_FIRST_WRITES]

    def _mesh_of(self, fault: Fault) -> int | None:
        for index, mesh in reversed(list(enumerate(self.profile.meshes))):
            if fault.mesh in (None, index, mesh.name) and fault.on.keys() <= mesh.sizes.keys():
                return index
        return None

    def _opening(self, kind: type[Fault], chance: random.Random) -> tuple[int, int, Trigger]:
        """A moment before one of the writes or backward passes that such a fault waits for."""
        profile = self.profile
        index, rank = target = chance.choice(profile.exposed[kind.__name__])
        lasts: list[InCall | Moment] = [
            last
            for *who, last in profile.moments
            if tuple(who) == target and isinstance(last, AtWrite if kind is DiskError else AtStep)
        ]
        if kind is BadGradient:
            lasts = [AtStep(last.n - 1) for last in lasts if last.n > 1]
            lasts += [
                InCall(key[2], it.calls) for key, it in profile.calls.items() if key[:2] == target
            ]
        if not lasts or (kind is BadGradient and chance.random() < 0.2):
            return index, rank, round(chance.random() * profile.seconds, 6)
        last = chance.choice(lasts)
        return index, rank, dataclasses.replace(last, n=chance.randint(1, last.n))

    def _moment(self, chance: random.Random, earlier: int) -> tuple[int, int, Trigger]:
        profile, which = self.profile, chance.random()
        if profile.moments and chance.random() < (0.9 if profile.is_script else 0.2):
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
        rank = chance.randrange(profile.meshes[index].extent.nelements)
        if profile.deliveries and which < 0.8:
            return index, rank, AtMessage(chance.randint(1, profile.deliveries))
        return index, rank, round(chance.random() * profile.seconds * (1 + earlier / 2), 6)

    def name_of(self, index: int) -> str | int | None:
        """A name also fits the mesh that a program starts in place of a failed one."""
        meshes = self.profile.meshes
        if len(meshes) == 1:
            return None
        name = meshes[index].name
        return name if Counter(mesh.name for mesh in meshes)[name] == 1 else index


def _nudge(fault: Fault, chance: random.Random) -> Fault:
    """The same fault a moment earlier or later, and for another while."""
    at, step = fault.at, chance.choice((-1, 0, 1))
    if isinstance(at, InCall) and chance.random() < 0.5:
        at = dataclasses.replace(at, after=max(0, at.after + step))
    elif isinstance(at, InCall | AtMessage | Moment):
        at = dataclasses.replace(at, n=max(1, at.n + step))
    elif at is not None:
        at = round(at * (1 + step * chance.random() / 10), 6)
    lasting = (chance.choice(DURATIONS_S), chance.choice(FACTORS), getattr(fault, "one_way", False))
    return make_fault(type(fault), fault.on, at, *lasting, fault.mesh)
