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
import re
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any, Final

from monarch.faults.kinds import AtCollective, AtStep, AtWrite, Moment
from monarch.faults.plan import FaultPlan
from monarch.runtime.settings import settings
from monarch.runtime.util import author_of
from monarch.sim._observer import CallCount
from monarch.sim._simulation import Simulation

Program = Callable[[], object]

# A run with faults may take this many times as long as the clean one, and then some.
_ALLOWANCE: Final = 20
_SPARE_TIME_S: Final = 3600.0
_SPARE_EVENTS: Final = 100_000
_CLEAN_RUN_EVENTS_MAX: Final = 5_000_000
_SCRIPT_ENDPOINT: Final = "_monarch_script"  # see spmd/_torchrun.py
_VARYING: Final = re.compile(r"(?<=tmp)\w{8}|[0-9a-f]{8,}|\d+")  # in a file's name


@dataclasses.dataclass
class MeshSeen:
    name: str
    sizes: dict[str, int]
    on_controllers_host: bool


@dataclasses.dataclass
class Profile:
    """What a run with no faults did."""

    seconds: float
    events: int
    deliveries: int
    messages: int
    meshes: list[MeshSeen]
    calls: dict[tuple[int, int, str], CallCount]
    # By mesh and rank, the last of each kind of moment. Only for a script that `torchrun` runs,
    # which is all one call.
    moments: list[tuple[int, int, Moment]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Outcome:
    signature: tuple[str, str, int] | None  # the error's type and line; None if it passed
    fired: int
    written_elsewhere: str | None
    output: str = ""
    error: BaseException | None = None


@dataclasses.dataclass
class Trials:
    program: Program
    options: Mapping[str, Any]  # for Simulation
    profile: Profile | None = None

    def learn(self, seed: int) -> Outcome:
        sim = Simulation(faults=FaultPlan(seed=seed), **self.options)
        world = sim._world
        world.events_max = _CLEAN_RUN_EVENTS_MAX
        census = world.observer.census = {}
        moments = world.injector.census = Counter()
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
        self.profile = Profile(sim.now, *counts, meshes, census)
        if any(endpoint == _SCRIPT_ENDPOINT for _, _, endpoint in census):
            self.profile.moments = _last_moments(moments)
        return outcome

    def max_time(self, plan: FaultPlan) -> float:
        assert self.profile is not None
        if (chosen := self.options.get("max_time")) is not None:
            return float(chosen)
        stretch = max([1.0, *(getattr(fault, "factor", 1.0) for fault in plan)])
        delays_s = sum(getattr(fault, "duration", None) or 0.0 for fault in plan)
        return float(round(self.profile.seconds * stretch * _ALLOWANCE + delays_s + _SPARE_TIME_S))

    def run(self, plan: FaultPlan) -> Outcome:
        assert self.profile is not None
        drawn = FaultPlan._drawn(plan, plan.seed, plan.schedule)
        sim = Simulation(faults=drawn, **{**self.options, "max_time": self.max_time(plan)})
        sim._world.events_max = self.profile.events * _ALLOWANCE + _SPARE_EVENTS
        return self._run(sim)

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
            sim._world.folder.remove()
        error = error or sim._world.overrun  # which the program may have caught
        signature = None if error is None else _signature(error)
        elsewhere = sim._world.folder.written_elsewhere
        return Outcome(signature, len(sim.fired), elsewhere, output.getvalue(), error)


class _Output(io.StringIO):
    def close(self) -> None:
        """A program may close its stdout, and we still read it afterwards."""


def _last_moments(census: Counter[tuple[int, int, str, str]]) -> list[tuple[int, int, Moment]]:
    last: dict[tuple[int, int, Moment], None] = {}
    for (mesh, rank, moment, path), count in census.items():
        if moment != AtWrite.__name__:
            last[mesh, rank, (AtStep if moment == AtStep.__name__ else AtCollective)(count)] = None
            continue
        pattern = re.sub(r"\*+", "*", _VARYING.sub("*", glob.escape(PurePath(path).name)))
        last[mesh, rank, AtWrite(pattern)] = None
    return [(mesh, rank, _counted(census, mesh, rank, moment)) for mesh, rank, moment in last]


def _counted(
    census: Counter[tuple[int, int, str, str]], mesh: int, rank: int, at: Moment
) -> Moment:
    if not isinstance(at, AtWrite):
        return at
    writes = [(key[3], n) for key, n in census.items() if key[:3] == (mesh, rank, AtWrite.__name__)]
    return AtWrite(at.pattern, sum(n for path, n in writes if PurePath(path).match(at.pattern)))


def _signature(error: BaseException) -> tuple[str, str, int]:
    if of_a_rank := vars(error).get("_monarch_signature"):
        return of_a_rank  # type: ignore[no-any-return]
    places = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    path, line = next(
        (place for place in reversed(places) if author_of(place[0]).is_program), ("", 0)
    )
    return type(error).__name__, path, line
