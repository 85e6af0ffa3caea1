"""One simulated job: its clock, network, hosts and carriers, and the loop that drives them."""

import gc
import itertools
import math
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Final, NoReturn

from monarch.faults.injector import Injector
from monarch.runtime.proc import Future
from monarch.runtime.seam import LaunchSpec
from monarch.runtime.util import OwnLock
from monarch.sim import _generators, _process_state, _waits
from monarch.sim._backend import FIRST_PID, SimDoorbell, SimHost, SimProc
from monarch.sim._carriers import (
    route_ctrl_c_to_controller,
)
from monarch.sim._channel import Stays
from monarch.sim._choices import Choices
from monarch.sim._durability import Unsynced
from monarch.sim._effects import SimEffects
from monarch.sim._errors import Abandoned, Deadlock
from monarch.sim._folder import Folder
from monarch.sim._foreign_loops import ForeignLoops
from monarch.sim._lines import Lines
from monarch.sim._local_world import LocalWorld
from monarch.sim._network import Fabric, Network
from monarch.sim._observer import CallTime, SimObserver
from monarch.sim._scheduler import NS_PER_S, Scheduler
from monarch.sim._shared_globals import SharedGlobals, first_change

if TYPE_CHECKING:
    from monarch.sim._costs.device import Device
    from monarch.sim._torch.meeting import Meeting
    from monarch.sim._torch.sample import Sample
    from monarch.sim._torch.stores import Servers

THREAD_CARRIER_PROCS_MAX: Final = 256
_DEAD_ENDS_MAX: Final = 100  # a controller that swallows more is in a retry loop
_OUTSIDE_POLL_S: Final = 0.002
_real_sleep = time.sleep
_MANY_PROCS: Final = 512
_GC_THRESHOLD_MIN: Final = 500_000
_OBJECTS_A_PROC: Final = 400
_simulations_made = itertools.count(1)


def _torch_state_aside() -> AbstractContextManager[None] | None:
    """Events and greenlets run on the controller's thread, but not under its torch modes."""
    if "torch" not in _generators.loaded:
        return None
    from monarch.sim._torch import thread_state

    return None if thread_state.is_plain() else thread_state.set_aside()


class World(LocalWorld, Stays):
    def __init__(
        self,
        choices: Choices,
        network: Network,
        call_time: CallTime,
        max_time_ns: int | None,
        carrier: str,
        tensors: str = "real",
        isolates: bool = False,
        needs_fsync: bool = False,
    ) -> None:
        super().__init__()
        self.isolates = isolates
        self.shared_globals = None if isolates else SharedGlobals()
        self.job = f"simulation {next(_simulations_made)}"
        self.choices = choices
        self.scheduler = Scheduler()
        self.fabric = Fabric(self, network)
        self.tensors = tensors
        # Seconds for a collective: so many bytes through each link, in so many steps.
        self.link_time: Callable[[float, int, bool], float] = self.fabric.link_time
        self.device: Device | None = None  # with one, work on GPUs takes time and memory
        self.sample: Sample | None = None  # in an estimate
        self.forming_groups: dict[str, Meeting] = {}
        # For each collective that ranks called differently: whether it still holds up a proc.
        self.disputes: list[Callable[[SimProc], bool]] = []
        self.stores: Servers | None = None
        self._warnings: set[str] = set()
        self.folder = Folder()
        self.unsynced = Unsynced(self.folder, choices.stream("disks")) if needs_fsync else None
        self.effects = SimEffects(self)
        self.serials = itertools.count()
        self.injector = Injector(
            self.effects, lambda: choices.stream(f"faults {next(self.serials)}")
        )
        self.observer = SimObserver(self, call_time)
        self.foreign_loops = ForeignLoops(self)
        self.marks: dict[str, bool] = {}  # whether each `sometimes` has been reached
        self.lines: Lines | None = None  # in a search
        self.names = itertools.count(1)
        self.hosts: dict[str, SimHost] = {}
        self.procs: list[SimProc] = []
        self.events_max = math.inf
        self.overrun: TimeoutError | None = None
        self.messages_in_run = 0
        self._dead_ends = 0
        self._gc_thresholds: tuple[int, int, int] | None = None
        self.max_time_ns = math.inf if max_time_ns is None else max_time_ns
        self.interrupts: list[BaseException] = []
        self._carrier = carrier
        self._horizon_ns: float = math.inf  # when the controller's own wait runs out
        self._awaited: SimDoorbell | None = None
        self.awaited_reason: object = None
        self._driving = OwnLock()
        self.controller = SimProc(SimHost(self), "", "the controller")
        self.controller.is_controller = True
        self.controller.on_greenlets = carrier == "greenlet"

    def new_pid(self, proc: SimProc) -> int:
        self.procs.append(proc)
        if len(self.procs) % _MANY_PROCS == 0:
            # The collector would spend most of the run going over objects that all stay alive.
            self._gc_thresholds = self._gc_thresholds or gc.get_threshold()
            gc.set_threshold(max(_GC_THRESHOLD_MIN, _OBJECTS_A_PROC * len(self.procs)))
        return FIRST_PID + len(self.procs) - 1

    def host_at(self, address: str) -> SimHost:
        return self.hosts[address.partition(":")[0]]

    def wants_greenlets(self, spec: LaunchSpec) -> bool:
        if self._carrier == "auto":
            return not self.isolates and math.prod(spec["sizes"]) > THREAD_CARRIER_PROCS_MAX
        return self._carrier == "greenlet"

    @property
    def is_driven(self) -> bool:
        return self._driving._is_owned()  # type: ignore[attr-defined, no-any-return]

    def interrupt(self, error: BaseException) -> None:
        """The controller gets it from the wait that it is in, or from its next."""
        self.interrupts.append(error)

    def skip_ahead(self, proc: SimProc, duration_ns: int) -> bool:
        """Lets that time pass for a running carrier, if nothing else would happen meanwhile."""
        scheduler, awaited = self.scheduler, self._awaited
        end_ns = scheduler.now_ns + duration_ns
        if (
            scheduler.is_idle_until(end_ns)
            and end_ns < self._horizon_ns
            and awaited is not None
            and not (awaited.rung or proc.dead or proc.freezes or self.interrupts)
            and scheduler.events_run < self.events_max
        ):
            scheduler.now_ns = end_ns
            scheduler.events_run += 1
            return True
        return False

    def proc_with_pid(self, pid: int) -> SimProc | None:
        return self.procs[pid - FIRST_PID] if pid - FIRST_PID < len(self.procs) else None

    def drive(self, bell: SimDoorbell, timeout_ns: int | None, reason: object) -> None:
        """The controller's wait: runs the world until `bell` rings or the time is up."""
        if self.closed:
            raise RuntimeError(f"cannot wait for {reason}: its simulation has ended")
        before = self.shared_globals and self.shared_globals.snapshot(self.scheduler.events_run)
        try:
            if aside := _torch_state_aside():
                with aside:
                    self._drive(bell, timeout_ns, reason)
            else:
                self._drive(bell, timeout_ns, reason)
        finally:
            if before and self.injector.meshes and (name := first_change(before)):
                self.shared_globals = None
                self.warn(
                    f"a proc or a thread assigned to {name}. Simulated procs share that global and"
                    " it outlives their crashes, unlike real ones. Give each a process with"
                    ' Simulation(isolation="process"), or --isolation process',
                    *_waits.line_to_warn_at(),
                )

    def _drive(self, bell: SimDoorbell, timeout_ns: int | None, reason: object) -> None:
        scheduler = self.scheduler
        with self._driving:
            deadline_ns, horizon_ns = math.inf, self.max_time_ns
            if timeout_ns is not None:
                deadline_ns = scheduler.now_ns + timeout_ns
                horizon_ns = min(deadline_ns, horizon_ns)
            self._horizon_ns = horizon_ns
            self._awaited, self.awaited_reason = bell, reason
            state = _process_state.active()
            try:
                while not bell.rung and not self.interrupts:
                    if self.rung_from_outside:
                        self.rung_from_outside.popleft().ring()
                        continue
                    if scheduler.events_run >= self.events_max:
                        self._give_up(f"ran {scheduler.events_run} events without an end", reason)
                    if scheduler.backstops and timeout_ns is None and self._is_plainly_stuck():
                        if self.rescued():
                            continue
                        self._dead_end(self.deadlock(reason))
                    if not scheduler.run_next(horizon_ns):
                        if timeout_ns is None and self._hears_from_outside():
                            continue
                        would_fail = deadline_ns > self.max_time_ns or timeout_ns is None
                        if (would_fail or isinstance(reason, Future)) and self.rescued():
                            continue
                        self._run_out(scheduler.next_time_ns(), deadline_ns, reason)
                        break
            finally:
                self._awaited = self.awaited_reason = None
                _process_state.activate(state)
            if self.interrupts:
                raise self.interrupts.pop(0)

    def run_some(self, enough: Callable[[], bool], reason: object) -> bool:
        """For a controller that cannot block. False if the world has come to rest."""
        with self._driving, _torch_state_aside() or nullcontext():
            state = _process_state.active()
            try:
                while not self.interrupts:
                    while self.rung_from_outside:
                        self.rung_from_outside.popleft().ring()
                    next_ns = self.scheduler.next_time_ns()
                    if next_ns is None or (self.scheduler.backstops and self._is_plainly_stuck()):
                        return False
                    if next_ns > self.max_time_ns:
                        self._run_out(next_ns, math.inf, reason)
                    self.scheduler.run_next(next_ns)
                    if enough():
                        return True
            finally:
                _process_state.activate(state)
            raise self.interrupts.pop(0)

    def mark(self, name: str, is_reached: bool) -> None:
        self.marks[name] = is_reached or self.marks.get(name, False)

    @property
    def watches_lines(self) -> bool:
        return self.lines is not None

    def warn(self, text: str, path: str, line: int) -> None:
        """Once in a run, and in the controller's process, where a test can catch it."""
        if text not in self._warnings:
            self._warnings.add(text)
            warnings.warn_explicit(text, UserWarning, path, line)

    def rescued(self) -> bool:
        """Whether the controller's last resort, before a wait fails, set something going."""
        return bool((ask := self.controller.last_resort) and ask())

    def deadlock(self, reason: object, why: str = "nothing can ever happen again") -> Deadlock:
        now_s = self.scheduler.now_ns / NS_PER_S
        waits = _waits.describe(self, reason)
        return Deadlock(f"at {now_s:.6f} s, {why}:\n{waits}")

    def wind_down(self) -> None:
        """What follows is no part of the run: no faults, no limits and no trace."""
        self.messages_in_run = self.choices.messages
        self.observer.stop()
        self.injector.stop()
        self.max_time_ns = self.events_max = math.inf

    def close(self) -> None:
        self.closed = True
        if self._has_greenlets:
            route_ctrl_c_to_controller(False)
        if self._gc_thresholds is not None:
            gc.set_threshold(*self._gc_thresholds)
        for proc in self.procs:
            proc.dead = True
        state = _process_state.active()
        try:
            while self.carriers:
                carrier, _ = self.carriers.popitem()
                _process_state.activate(carrier.proc.state)
                carrier.unwind()
        finally:
            _process_state.activate(state)
            while self.on_close:
                self.on_close.pop()()
        self.scheduler.clear()

    def _hears_from_outside(self) -> bool:
        """With no event left, it waits in real time for a thread that a proc may be waiting for."""
        waiting = [proc.outside for proc in self.procs if proc.outside.waits and not proc.dead]
        if self.scheduler.next_time_ns() is not None:
            return False
        while not self.rung_from_outside and any(it.is_any_running() for it in waiting):
            _real_sleep(_OUTSIDE_POLL_S)
        return bool(self.rung_from_outside)

    def _is_plainly_stuck(self) -> bool:
        """Only default timeouts are left, and no fault explains the silence."""
        return (
            self.scheduler.has_only_backstops()
            and not self.fabric.troubled
            and not any(proc.freezes and not proc.dead for proc in self.procs)
        )

    def _run_out(self, next_ns: int | None, deadline_ns: float, reason: object) -> None:
        """No event comes before the controller's deadline, or before max_time."""
        if next_ns is None and deadline_ns == math.inf:
            self._dead_end(self.deadlock(reason))
        self.scheduler.now_ns = int(min(deadline_ns, self.max_time_ns))
        if deadline_ns > self.max_time_ns:
            self._give_up(f"passed max_time ({self.max_time_ns / NS_PER_S:g} s)", reason)

    def _give_up(self, what: str, reason: object) -> NoReturn:
        error = TimeoutError(f"the simulation {what}:\n{_waits.describe(self, reason)}")
        self.overrun = self.overrun or error
        self._dead_end(error)

    def _dead_end(self, error: Exception) -> NoReturn:
        self._dead_ends += 1
        raise error if self._dead_ends < _DEAD_ENDS_MAX else Abandoned(error)
