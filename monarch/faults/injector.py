"""Decides when a plan's faults strike, and whom. A backend's `Effects` carry them out."""

import dataclasses
import math
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import PurePath
from typing import Final, NamedTuple, Protocol

from monarch.faults.kinds import (
    WHOLE_HOST,
    AnyFault,
    AtMessage,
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
    Raise,
    RandomFailures,
    Slow,
    make_fault,
)
from monarch.faults.slowdowns import stretch
from monarch.runtime import ids, messages
from monarch.runtime.roster import ProcRoster
from monarch.shape import Point

Undo = Callable[[], None]

WAIT_FOR: Final[dict[type[Fault], str]] = {
    DiskError: "write in the temporary or scratch folder",
    BadGradient: "backward pass",
}
ON_CONTROLLERS_HOST: Final = (
    "its procs share the controller's host; proc_mesh() gives procs hosts of their own"
)
_RANDOM_DURATION_S: Final = (1.0, 60.0)  # of the hangs, partitions and slowdowns that it makes up


class Effects(Protocol):
    """A proc that is still starting meets its fault as soon as it exists."""

    def now(self) -> float: ...
    def after(self, delay_s: float, action: Callable[[], None]) -> None: ...
    def is_running(self, proc: str) -> bool: ...
    def is_controllers_host(self, host: str) -> bool: ...
    def crash(self, proc: str) -> None: ...
    def terminate(self, proc: str) -> None: ...
    def end_grace(self, proc: str) -> None: ...
    def freeze(self, proc: str) -> Undo: ...
    def disconnect(self, proc: str) -> None: ...
    def lose_host(self, host: str) -> Undo: ...
    def cut_off(self, hosts: Sequence[str], one_way: bool) -> Undo: ...
    def record(self, fault: Fault, procs: Sequence[str]) -> None: ...


class Fired(NamedTuple):
    """A `fault` that took effect, and the `time` in seconds at which it did."""

    time: float
    fault: Fault


class Verdict(NamedTuple):
    """What is in store for a call that is starting."""

    raises: Raise | None
    traps: list[tuple[int, int]]  # after this many pauses, `spring` the fault with this number


@dataclasses.dataclass
class KnownMesh:
    index: int
    roster: ProcRoster

    def has(self, coordinates: Mapping[str, int]) -> bool:
        extent = self.roster.shape.extent
        return all(
            label in extent and index < extent[label] for label, index in coordinates.items()
        )

    def point(self, proc: str) -> Point:
        return Point(ids.rank_of(proc), self.roster.shape)

    def procs_at(self, coordinates: Mapping[str, int]) -> list[str]:
        return list(map(self.roster.proc, self.roster.shape.index(**coordinates).ndslice))


@dataclasses.dataclass
class _Armed:
    fault: Fault
    struck: bool = False
    missed: str | None = None  # why it did not strike when its moment came
    calls: Counter[int] = dataclasses.field(default_factory=Counter)  # by rank
    aims: dict[str, bool] = dataclasses.field(default_factory=dict)  # until a mesh changes
    has_calls_in_mesh: bool = False
    passed_over: KnownMesh | None = None  # an older mesh that had those calls


@dataclasses.dataclass
class _Waiting:
    """A fault that has chosen its procs, and strikes at their next write or backward pass."""

    fault: Fault
    has_fired: bool = False


class Injector:
    def __init__(self, effects: Effects, chance: Callable[[], random.Random]) -> None:
        self.fired: list[Fired] = []
        self.meshes: dict[str, KnownMesh] = {}  # by launch, oldest first
        self.watches_calls = False
        self.step_time_s = 0.0
        # For a search to aim with, if it asks: by mesh index, rank, trigger and path.
        self.census: Counter[tuple[int, int, str, str]] | None = None
        self._effects = effects
        self._new_chance = chance
        self._running: dict[str, KnownMesh] = {}
        self._armed: list[_Armed] = []
        self._by_endpoint: dict[str, list[int]] = {}
        self._by_moment: dict[str, list[int]] = {}
        self._by_message: dict[int, list[int]] = {}
        self.deliveries = 0
        self._errors: dict[str, list[Raise]] = {}
        self._waiting: list[_Waiting] = []
        self._waiting_at: dict[tuple[str, str], list[_Waiting]] = {}  # by proc and kind
        self._slowdowns: dict[str, list[tuple[float, float]]] = {}  # each a factor and its end
        self._idle_arrivals: list[Callable[[], None]] = []
        self._stopped = False

    def add(self, fault: AnyFault, at_once: bool = False) -> None:
        """With `at_once`, a fault without a trigger strikes now, or raises ValueError."""
        if isinstance(fault, RandomFailures):
            self._await_arrival(fault, self._new_chance())
            return
        number, trigger = len(self._armed), fault.at
        self._armed.append(_Armed(fault))
        if isinstance(trigger, InCall):
            self._by_endpoint.setdefault(trigger.endpoint, []).append(number)
            self.watches_calls = True
        elif isinstance(trigger, Moment):
            self._by_moment.setdefault(type(trigger).__name__, []).append(number)
        elif isinstance(trigger, AtMessage):
            self._by_message.setdefault(trigger.n, []).append(number)
        elif trigger is None and at_once:
            self.spring(number)
            if missed := self._armed.pop().missed:
                raise ValueError(f"{fault} cannot strike: {missed}")
        else:
            delay_s = max(0.0, (trigger or 0.0) - self._effects.now())
            self._effects.after(delay_s, lambda: self.spring(number))

    def stop(self) -> None:
        self._stopped = True

    def mesh_changed(self, roster: ProcRoster, running: bool) -> None:
        mesh = self.meshes.setdefault(roster.launch, KnownMesh(len(self.meshes), roster))
        mesh.roster = roster
        for armed in self._armed:
            armed.aims.clear()
        if running:
            self._running[roster.launch] = mesh
            arrivals, self._idle_arrivals = self._idle_arrivals, []
            for resume in arrivals:
                resume()
        else:
            self._running.pop(roster.launch, None)

    def mesh_of(self, proc: str) -> KnownMesh | None:
        return next((m for m in self._running.values() if m.roster.ranks_in(proc)), None)

    def victims(self) -> list[tuple[KnownMesh, str]]:
        """Every running proc."""
        return [
            (mesh, proc)
            for mesh in self._running.values()
            for proc in mesh.procs_at({})
            if self._effects.is_running(proc)
        ]

    def delivered(self) -> Sequence[int]:
        """The faults to `spring` now."""
        self.deliveries += 1
        return self._by_message.pop(self.deliveries, ())

    def call_started(self, proc: str, endpoint: str) -> Verdict:
        traps = []
        for number in self._by_endpoint.get(endpoint, ()):
            armed = self._armed[number]
            fault, trigger = armed.fault, armed.fault.at
            assert isinstance(trigger, InCall)
            if self._count(armed, proc) == trigger.n:
                # These act on the whole call.
                if isinstance(fault, Raise | Slow) or (
                    type(fault) in WAIT_FOR and not trigger.after
                ):
                    self.spring(number)
                else:
                    traps.append((trigger.after, number))
        # An error is meant for the user's code, not for the calls that carry tensor ops.
        errors = None if endpoint.startswith(messages.INTERNAL) else self._errors.get(proc)
        return Verdict(errors.pop(0) if errors else None, traps)

    def reached(self, proc: str, moment: str, path: str) -> Verdict:
        """That proc is at a step, a collective or a write. `moment` names the trigger's class."""
        self._note(proc, moment, path)
        raises, traps = None, []
        for number in self._by_moment.get(moment, ()):
            armed = self._armed[number]
            fault, trigger = armed.fault, armed.fault.at
            assert isinstance(trigger, Moment)
            if isinstance(trigger, AtWrite) and not PurePath(path).match(trigger.pattern):
                continue
            if self._count(armed, proc) != trigger.n:
                continue
            if isinstance(fault, Raise):
                self.spring(number)
                if fault in self._errors.get(proc, ()):
                    self._errors[proc].remove(raises := fault)
            else:
                traps.append((0, number))
        return Verdict(raises, traps)

    def take(self, proc: str, kind: str, takes: bool = True) -> Fault | None:
        """That proc is at what faults of this class wait for. Returns one that strikes now.

        Unless it `takes` it, the fault goes on waiting.
        """
        self._note(proc, kind, "")
        if self._stopped or not (queue := self._waiting_at.get((proc, kind))):
            return None
        if not takes:
            return queue[0].fault
        waiting = queue.pop(0)
        if not waiting.has_fired:
            waiting.has_fired = True
            self.fired.append(Fired(self._effects.now(), waiting.fault))
        self._effects.record(waiting.fault, [proc])
        return waiting.fault

    def _note(self, proc: str, what: str, path: str) -> None:
        if self.census is not None and not self._stopped and (mesh := self.mesh_of(proc)):
            self.census[mesh.index, ids.rank_of(proc), what, path] += 1

    def step_time(self) -> float:
        return self.step_time_s

    def _count(self, armed: _Armed, proc: str) -> int:
        """One more of what the trigger counts, or 0 if the fault is not waiting for that proc."""
        if not armed.struck and proc not in armed.aims:
            armed.aims[proc] = self._take_aim(armed, proc)
        if armed.struck or not armed.aims[proc]:
            return 0
        armed.calls[ids.rank_of(proc)] += 1
        return armed.calls[ids.rank_of(proc)]

    def slowdowns(self, proc: str) -> list[tuple[float, float]]:
        """Each factor that is in force there, with the seconds that it has left."""
        now_s = self._effects.now()
        return [(factor, end_s - now_s) for factor, end_s in self._slowdowns.get(proc, ())]

    def stretch(self, proc: str, seconds: float) -> float:
        return stretch(seconds, self.slowdowns(proc)) if proc in self._slowdowns else seconds

    def spring(self, number: int) -> None:
        armed = self._armed[number]
        if armed.struck or self._stopped:
            return
        mesh = self._mesh_for(armed.fault)
        if mesh is None:
            armed.missed = f"at {self._effects.now():g} s, {self._why_no_mesh(armed.fault)}"
        else:
            armed.missed = self._strike(armed.fault, mesh)
            armed.struck = armed.missed is None

    def misses(self) -> list[tuple[Fault, str, bool]]:
        """Each fault that never struck, why, and whether it fits no mesh that there ever was."""
        return [
            (armed.fault, self._why_missed(armed), self._fits_no_mesh(armed.fault))
            for armed in self._armed
            if not armed.struck
        ] + [
            (waiting.fault, f"its target made no {WAIT_FOR[type(waiting.fault)]} after that", False)
            for waiting in self._waiting
            if not waiting.has_fired and any(it.fault is waiting.fault for it in self._armed)
        ]

    def blind_spots(self) -> list[str]:
        """Signs that the faults were drawn for another program."""
        return [spot for armed in self._armed if (spot := self._blind_spot(armed))]

    def _blind_spot(self, armed: _Armed) -> str | None:
        fault, meshes = armed.fault, self.meshes.values()
        named = [m for m in meshes if fault.mesh in (None, m.index, m.roster.name)]
        if meshes and not any(fault.on.keys() <= set(m.roster.shape.labels) for m in named):
            which = "" if fault.mesh is None else f" {fault.mesh!r}"
            return f"no proc mesh{which} has the dimensions {list(fault.on)}; {self._listing()}"
        if isinstance(fault.at, InCall) and armed.passed_over and not armed.has_calls_in_mesh:
            return (
                f"{fault.at.endpoint!r} was called only in mesh {armed.passed_over.index}, and a"
                f" fault aims at the newest mesh that fits it; {self._listing()}"
            )
        return None

    def _candidates(self, fault: Fault, meshes: Mapping[str, KnownMesh]) -> list[KnownMesh]:
        return [
            mesh
            for mesh in reversed(list(meshes.values()))
            if fault.mesh in (None, mesh.index, mesh.roster.name) and mesh.has(fault.on)
        ]

    def _mesh_for(self, fault: Fault) -> KnownMesh | None:
        return next(iter(self._candidates(fault, self._running)), None)

    def _take_aim(self, armed: _Armed, proc: str) -> bool:
        """Whether the fault is meant for that proc, which has had a call of its endpoint."""
        fault = armed.fault
        mesh = self._mesh_for(fault)
        if mesh is None or not mesh.roster.ranks_in(proc):
            if mesh is not None and fault.mesh is None:
                armed.passed_over = self.mesh_of(proc)
            return False
        armed.has_calls_in_mesh = True
        point = mesh.point(proc)
        return all(point[label] == index for label, index in fault.on.items())

    def _strike(self, fault: Fault, mesh: KnownMesh) -> str | None:
        """Returns why it could not."""
        effects = self._effects
        procs = [proc for proc in mesh.procs_at(fault.on) if effects.is_running(proc)]
        hosts = list(dict.fromkeys(map(ids.host_of, procs)))
        if not procs:
            return f"at {effects.now():g} s, its procs had already ended"
        if isinstance(fault, WHOLE_HOST) and any(map(effects.is_controllers_host, hosts)):
            return ON_CONTROLLERS_HOST
        if type(fault) in WAIT_FOR:
            self._waiting.append(waiting := _Waiting(fault))
            for proc in procs:
                self._waiting_at.setdefault((proc, type(fault).__name__), []).append(waiting)
            return None
        self.fired.append(Fired(effects.now(), fault))
        effects.record(fault, procs)
        undos: list[Undo] = []
        match fault:
            case HostLoss():
                undos += map(effects.lose_host, hosts)
            case Partition():
                undos.append(effects.cut_off(hosts, fault.one_way))
            case Hang():
                undos += map(effects.freeze, procs)
            case Slow():
                undos += [self._slow_down(proc, fault) for proc in procs]
            case Raise():
                self.watches_calls = True
                for proc in procs:
                    self._errors.setdefault(proc, []).append(fault)
            case Preempt():
                for proc in procs:
                    effects.terminate(proc)
                    effects.after(fault.grace, partial(effects.end_grace, proc))
            case Crash() | Disconnect():
                for proc in procs:
                    (effects.crash if isinstance(fault, Crash) else effects.disconnect)(proc)
        if (duration_s := getattr(fault, "duration", None)) is not None:
            for undo in undos:
                effects.after(duration_s, undo)
        return None

    def _slow_down(self, proc: str, fault: Slow) -> Undo:
        end_s = math.inf if fault.duration is None else self._effects.now() + fault.duration
        slowdowns = self._slowdowns.setdefault(proc, [])
        slowdowns.append((fault.factor, end_s))
        return lambda: slowdowns.remove((fault.factor, end_s))

    def _await_arrival(self, source: RandomFailures, chance: random.Random) -> None:
        def arrive() -> None:
            if self._stopped:
                return
            victims = self.victims()
            if not victims:
                # Arrivals have no memory, so pausing changes nothing, and a deadlock still shows.
                self._idle_arrivals.append(lambda: self._await_arrival(source, chance))
                return
            mesh, proc = chance.choice(victims)
            kind, duration_s = chance.choice(source.kinds), chance.uniform(*_RANDOM_DURATION_S)
            on, now_s = dict(mesh.point(proc)), self._effects.now()
            self._strike(make_fault(kind, on, now_s, duration_s, mesh=mesh.index), mesh)
            self._await_arrival(source, chance)

        self._effects.after(chance.expovariate(1 / source.mtbf), arrive)

    def _fits_no_mesh(self, fault: Fault) -> bool:
        return bool(self.meshes) and not self._candidates(fault, self.meshes)

    def _why_no_mesh(self, fault: Fault) -> str:
        if not self._fits_no_mesh(fault):
            return "no proc mesh with those coordinates was running"
        which = "no proc mesh" if fault.mesh is None else f"no proc mesh {fault.mesh!r}"
        return f"{which} has the coordinates {fault.on}; {self._listing()}"

    def _listing(self) -> str:
        shown = [
            f"{m.index}: {m.roster.name} {m.roster.shape.extent}" for m in self.meshes.values()
        ]
        return f"the meshes are {', '.join(shown[-8:])}"

    def _why_missed(self, armed: _Armed) -> str:
        trigger = armed.fault.at
        if not self.meshes:
            return "the run made no proc mesh"
        if self._fits_no_mesh(armed.fault):
            return self._why_no_mesh(armed.fault)
        if armed.missed:
            return armed.missed
        if isinstance(trigger, InCall):
            most = max(armed.calls.values(), default=0)
            if not most and (why := self._blind_spot(armed)):
                return f"{why}. Choose one with mesh="
            return f"its target had {most} call(s) of {trigger.endpoint!r}"
        if isinstance(trigger, Moment):
            return f"its target's count reached only {max(armed.calls.values(), default=0)}"
        if isinstance(trigger, AtMessage):
            return f"the run delivered {self.deliveries} message(s)"
        return f"the run ended at {self._effects.now():g} s"
