"""One run of a program under one plan, within a budget, with its output kept aside.

The clean run has a fixed budget of events. Each later run's budget, of events and of virtual time,
is a multiple of what the clean run used, so a program that retries for ever fails too. An overrun
counts even if the program catches the error.

Two failures are the same if their signatures are: the error's type, and the innermost line of the
program that it passed through. Each run's settings are undone and its folder is removed.
"""

import contextlib
import dataclasses
import glob
import io
import itertools
import re
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any, Final

from monarch.faults.injector import WAIT_FOR
from monarch.faults.kinds import WHOLE_HOST, AtCollective, AtStep, AtWrite, Fault, Moment
from monarch.faults.plan import FaultPlan
from monarch.runtime.settings import settings
from monarch.runtime.util import author_of
from monarch.shape import Extent, Point
from monarch.sim._lines import Line, Lines
from monarch.sim._observer import CallCount
from monarch.sim._simulation import Simulation

Program = Callable[[], object]

# A run with faults may take this many times as long as the clean one, and then some.
_ALLOWANCE: Final = 20
_SPARE_TIME_S: Final = 3600.0
_SPARE_EVENTS: Final = 100_000
_CLEAN_RUN_EVENTS_MAX: Final = 5_000_000
# The events whose order tells runs apart. The others name ids, or follow from these.
_TELLING: Final = ("call", "raise", "end", "exit", "fault", "heal")
_VARYING: Final = re.compile(
    r"(?<=monarch-sim-)\w{8}|(?<=tmp)\w{8}|[0-9a-f]{8,}|\d+"
)  # in a file's name


@dataclasses.dataclass
class MeshSeen:
    name: str
    sizes: dict[str, int]
    on_controllers_host: bool

    @property
    def extent(self) -> Extent:
        return Extent(list(self.sizes), list(self.sizes.values()))

    def can_meet(self, kind: type[Fault]) -> bool:
        return not (self.on_controllers_host and kind in WHOLE_HOST)

    def target(self, kind: type[Fault], rank: int) -> dict[str, int]:
        on = dict(Point(rank, self.extent))
        return {"hosts": on["hosts"]} if kind in WHOLE_HOST and "hosts" in on else on


@dataclasses.dataclass
class Profile:
    """What a run did."""

    seconds: float
    events: int
    deliveries: int
    messages: int
    meshes: list[MeshSeen]
    calls: dict[tuple[int, int, str], CallCount]
    moments: list[tuple[int, int, Moment]]  # by mesh and rank, the last of each kind
    exposed: dict[str, list[tuple[int, int]]]  # who did what each waiting kind of fault waits for

    @property
    def is_script(self) -> bool:
        """The procs ran no endpoint of the user's, as under `torchrun`."""
        return not self.calls

    def beyond(self, clean: "Profile") -> "Profile":
        """Only the calls and moments that the clean run did not have."""
        known = {(mesh, type(at), getattr(at, "pattern", "")) for mesh, _, at in clean.moments}
        moments = [
            (mesh, rank, at)
            for mesh, rank, at in self.moments
            if (mesh, type(at), getattr(at, "pattern", "")) not in known
        ]
        calls = {key: count for key, count in self.calls.items() if key not in clean.calls}
        return dataclasses.replace(self, calls=calls, moments=moments)


@dataclasses.dataclass
class Outcome:
    signature: tuple[str, str, int] | None  # the error's type and line; None if it passed
    fired: list[Fault]
    written_elsewhere: str | None
    output: str = ""
    error: BaseException | None = None
    # The rest is only of a run that was studied.
    profile: Profile | None = None
    miss: str | None = None  # a fault that did not strike, and why
    lines: list[tuple[Line, bool]] = dataclasses.field(default_factory=list)  # new in its process
    orders: set[tuple[str, str]] = dataclasses.field(default_factory=set)
    marks: dict[str, bool] = dataclasses.field(default_factory=dict)
    written_unseen: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Trials:
    program: Program
    options: Mapping[str, Any]  # for Simulation
    profile: Profile | None = None
    lines: Lines | None = None

    def learn(self, seed: int) -> Outcome:
        sim = Simulation(faults=FaultPlan(seed=seed), **self.options)
        sim._world.events_max = _CLEAN_RUN_EVENTS_MAX
        try:
            outcome = self._study(sim)
            outcome.written_unseen = sim._world.folder.written_unseen()
        finally:
            sim._world.folder.remove()
        self.profile = outcome.profile
        return outcome

    def max_time(self, plan: FaultPlan) -> float:
        assert self.profile is not None
        if (chosen := self.options.get("max_time")) is not None:
            return float(chosen)
        stretch = max([1.0, *(getattr(fault, "factor", 1.0) for fault in plan)])
        delays_s = sum(getattr(fault, "duration", None) or 0.0 for fault in plan)
        return float(round(self.profile.seconds * stretch * _ALLOWANCE + delays_s + _SPARE_TIME_S))

    def run(self, plan: FaultPlan, studied: bool = False) -> Outcome:
        assert self.profile is not None
        drawn = FaultPlan._drawn(plan, plan.seed, plan.schedule)
        sim = Simulation(faults=drawn, **{**self.options, "max_time": self.max_time(plan)})
        sim._world.shared_globals = None  # the clean run has looked
        sim._world.events_max = self.profile.events * _ALLOWANCE + _SPARE_EVENTS
        try:
            return self._study(sim) if studied else self._run(sim)
        finally:
            sim._world.folder.remove()

    def _study(self, sim: Simulation) -> Outcome:
        world = sim._world
        calls = world.observer.census = {}
        census = world.injector.census = Counter()
        world.lines = self.lines
        with self.lines.watching() if self.lines else contextlib.nullcontext():
            outcome = self._run(sim)
        meshes = [
            MeshSeen(
                mesh.roster.name,
                dict(mesh.roster.shape.extent),
                world.controller.host.id in mesh.roster.hosts,
            )
            for mesh in world.injector.meshes.values()
        ]
        counts = (world.scheduler.events_run, world.injector.deliveries, world.messages_in_run)
        exposed = {
            kind.__name__: [key[:2] for key in census if key[2] == kind.__name__]
            for kind in WAIT_FOR
        }
        outcome.profile = Profile(sim.now, *counts, meshes, calls, _last_moments(census), exposed)
        outcome.miss = next((f"{it} missed: {why}" for it, why, _ in sim._misses), None)
        outcome.lines = self.lines.take_news() if self.lines else []
        outcome.orders, outcome.marks = _orders(sim), world.marks
        return outcome

    def _run(self, sim: Simulation) -> Outcome:
        output, overrides = _Output(), settings.overrides
        error: BaseException | None = None
        try:
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
                sim.run(self.program)
        except KeyboardInterrupt:
            raise
        except BaseException as raised:
            error = None if isinstance(raised, SystemExit) and not raised.code else raised
        finally:
            settings.reset(overrides)
        error = error or sim._world.overrun  # which the program may have caught
        signature = None if error is None else _signature(error)
        elsewhere = sim._world.folder.written_elsewhere
        return Outcome(
            signature, [it.fault for it in sim.fired], elsewhere, output.getvalue(), error
        )


class _Output(io.StringIO):
    def close(self) -> None:
        """A program may close its stdout, and we still read it afterwards."""


def _orders(sim: Simulation) -> set[tuple[str, str]]:
    """Each two kinds of event that came one just after the other."""
    kinds = (f"{e.kind} {e.what.partition('(')[0]}" for e in sim.trace.events if e.kind in _TELLING)
    return set(itertools.pairwise(kinds))


def _pattern(name: str) -> str:
    return re.sub(r"\*+", "*", _VARYING.sub("*", glob.escape(name)))


def _last_moments(census: Counter[tuple[int, int, str, str]]) -> list[tuple[int, int, Moment]]:
    last: dict[tuple[int, int, Moment], None] = {}
    for (mesh, rank, moment, path), count in census.items():
        if moment == AtWrite.__name__:
            last[mesh, rank, AtWrite(_pattern(PurePath(path).name))] = None
        elif moment in (AtStep.__name__, AtCollective.__name__):
            last[mesh, rank, (AtStep if moment == AtStep.__name__ else AtCollective)(count)] = None
    writes = defaultdict(list)
    for (mesh, rank, moment, path), count in census.items():
        if moment == AtWrite.__name__:
            writes[mesh, rank].append((PurePath(path), count))
    return [(mesh, rank, _counted(writes[mesh, rank], moment)) for mesh, rank, moment in last]


def _counted(writes: list[tuple[PurePath, int]], at: Moment) -> Moment:
    if not isinstance(at, AtWrite):
        return at
    return AtWrite(at.pattern, sum(n for path, n in writes if path.match(at.pattern)))


def _signature(error: BaseException) -> tuple[str, str, int]:
    if of_a_rank := vars(error).get("_monarch_signature"):
        return of_a_rank  # type: ignore[no-any-return]
    places = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    path, line = next(
        (place for place in reversed(places) if author_of(place[0]).is_program), ("", 0)
    )
    return type(error).__name__, path, line
