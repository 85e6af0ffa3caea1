"""`Simulation`: one seeded run, as its user holds it."""

import asyncio
import atexit
import contextlib
import inspect
import math
import os
import re
import sys
import warnings
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self, TypeVar, overload

from monarch._public import public
from monarch.faults.injector import Fired
from monarch.faults.kinds import AnyFault, Fault
from monarch.faults.plan import FaultPlan
from monarch.runtime.errors import STOPPED, Cause, headline
from monarch.runtime.nodes import Controller, start_controller
from monarch.runtime.observe import Trace
from monarch.runtime.proc import context
from monarch.runtime.settings import settings
from monarch.runtime.util import one_line, without_loop
from monarch.sim import _patching, _process_state
from monarch.sim._by_hand import ByHand
from monarch.sim._carriers import here
from monarch.sim._choices import Choices
from monarch.sim._costs.device import AnyDevice, find
from monarch.sim._errors import Abandoned, raise_as_exception
from monarch.sim._network import Network
from monarch.sim._observer import DEFAULT_CALL_TIME_S, CallTime
from monarch.sim._process_state import ProcessState
from monarch.sim._scheduler import NS_PER_S, nanoseconds
from monarch.sim._stand_ins.registry import open_worlds
from monarch.sim._waits import users_stack_level
from monarch.sim._world import World

T = TypeVar("T")

_entered: "Simulation | None" = None
_ambient: "Simulation | None" = None
latest: "Simulation | None" = None  # the last to be opened, for a test report


@public("monarch.sim")
class Simulation(ByHand):
    """One deterministic run of a program, in this process and on a virtual clock, with optional
    faults.

    Inside `with Simulation() as sim:`, every mesh is simulated, the calling code is the controller,
    and sleeps take no real time. The same seed and faults give the same run. Each Simulation is
    used once, and they do not nest. See docs/simulation.md.

    Args:
        seed: The seed of every random choice, including the order of events.
        faults: The faults to inject, or a `FaultPlan`, whose own seed wins if it has one.
        network: The latency, jitter and bandwidth of messages.
        tensors: Whether "cuda" tensors hold true values ("real") or only shapes ("fake").
        call_time: The virtual seconds that a call takes besides its sleeps; or a dict of those, by
            endpoint name.
        step_time: The virtual seconds that each step of a torch optimizer takes in a proc.
        max_time: The virtual seconds after which the controller gets `TimeoutError`.
        carrier: What actors run on: "thread" or "greenlet". "auto" uses greenlets only for meshes
            of over 256 procs.
        isolation: With "none", all procs share this process, and so the globals of imported
            modules. With "process", each has a real process of its own, which is slower.
        durability: What makes a write outlast a `HostLoss`: leaving Python's buffer ("flush"), or
            an `os.fsync` ("fsync").
        device: The kind of GPU: a name such as "H100", a file, or a `monarch.simulator.Device`.
            With one, work on "cuda" tensors takes virtual time, and a full GPU raises.
    """

    def __init__(
        self,
        seed: int = 0,
        *,
        faults: Iterable[AnyFault] = (),
        network: Network = Network(),  # noqa: B008
        tensors: Literal["real", "fake"] = "real",
        call_time: CallTime = DEFAULT_CALL_TIME_S,
        step_time: float = 0.0,
        max_time: float | None = None,
        carrier: Literal["auto", "thread", "greenlet"] = "auto",
        isolation: Literal["none", "process"] = "none",
        durability: Literal["flush", "fsync"] = "flush",
        device: AnyDevice | None = None,
    ) -> None:
        if not isinstance(seed, int):
            raise TypeError(f"seed must be an int, not {seed!r}")
        if not isinstance(network, Network):
            raise TypeError(f"network must be a monarch.sim.Network, not {network!r}")
        if tensors not in ("real", "fake"):
            raise ValueError(f'tensors must be "real" or "fake", not {tensors!r}')
        if carrier not in ("auto", "thread", "greenlet"):
            raise ValueError(f'carrier must be "auto", "thread" or "greenlet", not {carrier!r}')
        if isolation not in ("none", "process"):
            raise ValueError(f'isolation must be "none" or "process", not {isolation!r}')
        if durability not in ("flush", "fsync"):
            raise ValueError(f'durability must be "flush" or "fsync", not {durability!r}')
        for seconds in call_time.values() if isinstance(call_time, Mapping) else (call_time,):
            _require_seconds("call_time", seconds)
        limit_ns = None if max_time is None else nanoseconds(_require_seconds("max_time", max_time))
        plan = self._plan = faults if isinstance(faults, FaultPlan) else FaultPlan(faults)
        self.seed = seed if plan.seed is None else plan.seed
        world = self._world = World(
            Choices(self.seed, plan.schedule),
            network,
            call_time,
            limit_ns,
            carrier,
            tensors,
            isolation == "process",
            durability == "fsync",
        )
        world.device = None if device is None else find(device)
        world.injector.step_time_s = _require_seconds("step_time", step_time)
        self._controller: Controller = start_controller(world.controller, world.controller.host.id)
        world.controller.runtime = self._controller.proc
        world.controller.id = self._controller.proc.id
        self._own_state = ProcessState(world.choices.number("user controller"))
        self._is_open = False
        self._is_ambient = False
        self._failed_with: BaseException | None = None  # where `__exit__` is not told
        self._ended_ns: int | None = None
        self._misses: list[tuple[Fault, str, bool]] = []
        self._undo = contextlib.ExitStack()
        for fault in plan:
            world.injector.add(fault)

    @property
    def now(self) -> float:
        """The virtual time, in seconds since the start. It stands still once the run has ended."""
        ended_ns = self._ended_ns
        return (self._world.scheduler.now_ns if ended_ns is None else ended_ns) / NS_PER_S

    @property
    def trace(self) -> Trace:
        """The record of this run's events, which has `events`, `digest()` and `save(path)`."""
        return self._world.observer.trace

    @property
    def fired(self) -> list[Fired]:
        """A list of the faults that have struck so far, as named pairs of `time` and `fault`."""
        return list(self._world.injector.fired)

    @property
    def tmp_path(self) -> Path:
        """This run's temporary folder, where `tempfile` points too.

        Actors' writes there take virtual time, and a crash can leave one unfinished.
        """
        return self._world.folder.path

    def sleep(self, seconds: float) -> None:
        """Lets virtual time pass, while the actors run.

        Args:
            seconds: How much.

        Raises:
            ValueError: It is negative or not finite.
        """
        self._world.sleep(nanoseconds(_require_seconds("sleep", seconds)), "a sleep to end")

    @overload
    def run(self, program: Awaitable[T], /) -> T: ...
    @overload
    def run(self, program: Callable[..., Awaitable[T]], /, *args: Any) -> T: ...
    @overload
    def run(self, program: Callable[..., T], /, *args: Any) -> T: ...

    def run(self, program: Any, /, *args: Any) -> Any:
        """Runs a program as this simulation's controller, and returns its result.

        If the simulation has not been entered, this enters it and ends it afterwards. Unlike
        `with`, it works where an event loop is already running, as in a notebook.

        Args:
            program: A function, sync or async, or an awaitable.
            *args: The function's arguments.

        Raises:
            Deadlock: The program waits for something that can never happen.
            UnhandledFailure: A mesh that the program owns failed, and nothing handled it.
            TimeoutError: The run passed `max_time`.
            RuntimeError: This simulation has ended, or another is running.
        """
        if not callable(program) and (args or not inspect.isawaitable(program)):
            raise TypeError(f"run takes a function and its arguments, or a coroutine: {program!r}")
        with without_loop(), contextlib.nullcontext() if _entered is self else self:
            result = program(*args) if callable(program) else program
            if inspect.iscoroutine(result) or not callable(program):
                with asyncio.Runner(loop_factory=self._world.controller.new_event_loop) as runner:
                    return runner.run(_awaiting(result))
            return result

    def __enter__(self) -> Self:
        global _entered
        require_outside()
        if self._world.closed:
            raise RuntimeError(
                "this Simulation has ended; to replay it, make another with its seed"
            )
        if asyncio.events._get_running_loop() is not None:
            raise RuntimeError(
                "`with Simulation()` cannot take over a running event loop. Mark the test with"
                " @pytest.mark.sim, or pass the async function to sim.run(...)."
            )
        self._open()
        undo, controller = self._undo, self._world.controller
        undo.callback(setattr, controller, "state", controller.state)
        controller.state = self._own_state
        undo.callback(_process_state.activate, _process_state.activate(controller.state))
        context.default_roots.append(self._controller)
        undo.callback(context.default_roots.remove, self._controller)
        # It may be inside a real actor, which is not who speaks in here.
        undo.callback(context.instance_var.set, context.instance_var.get())
        context.instance_var.set(None)
        controller.outside.add_those_of_the_user()
        _entered, here.proc = self, controller
        undo.callback(_leave)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        _: TracebackType | None,
    ) -> None:
        if self._is_ambient:
            self._undo.close()
            return
        reason = error.reason if isinstance(error, Abandoned) else error or self._failed_with
        succeeded = reason is None or (isinstance(reason, SystemExit) and not reason.code)
        try:
            self._close(None if succeeded else reason)
        except BaseException as late:
            raise_as_exception(late)
            raise
        raise_as_exception(error)

    def __repr__(self) -> str:
        return f"<Simulation seed={self.seed} at {self.now:g} s>"

    def _open(self) -> None:
        global latest
        latest = self
        if not self._is_open:
            self._is_open = True
            _patching.open_world(self._world)

    def _settle(self) -> None:
        """Raises what is already on its way to the controller."""
        with without_loop():
            self._world.sleep(0, "the fault hook")

    def _close(self, error: BaseException | None) -> None:
        """Without an error, it stops what is left, as the exit of a real controller does."""
        world = self._world
        if world.closed:
            return
        try:
            if error is None:
                self._settle()
        except BaseException as late:
            self._close(late)
            raise
        if error is not None:
            text = re.sub(r"0x[0-9a-f]{6,}", "0x...", world.folder.conceal(headline(error)))
            world.observer.note("failure", "root", text)
        self._ended_ns = world.scheduler.now_ns
        misses = self._misses = world.injector.misses()
        world.wind_down()
        try:
            if error is None:
                with without_loop():
                    self._controller.shut_down(settings.stop_timeout).get()
        finally:
            self._controller.ending = self._controller.ending or Cause(STOPPED, "the run ended")
            try:
                world.close()
            finally:
                self._undo.close()
                _patching.close_world(world)
        if error is None and not self._plan._may_miss:
            for fault, why, fits_no_mesh in misses:
                if fits_no_mesh:
                    raise ValueError(f"{fault} cannot strike: {one_line(why)}")
                text = f"{fault} never fired: {one_line(why)}"
                warnings.warn(text, stacklevel=users_stack_level())
        elif error is None and self._plan._is_blind:
            for spot in world.injector.blind_spots():
                text = f"fault_plans drew a fault that could not strike: {spot}. Pass it meshes="
                warnings.warn(one_line(text), stacklevel=users_stack_level())


def require_outside() -> None:
    if _entered is not None or here.carrier is not None:
        raise RuntimeError("simulations do not nest: another Simulation is already running")


def current() -> Simulation:
    """Returns the Simulation that has been entered, or else the ambient one.

    The ambient simulation is the one that `sim_proc_mesh()` uses outside any `with Simulation()`.
    This starts it if need be, with seed 0 or pytest's `--sim-seed`.
    """
    global _ambient
    if _entered is not None:
        return _entered
    if here.proc is not None and here.proc.channel is not None:
        raise RuntimeError("with isolation, only the controller's process has the Simulation")
    if _ambient is None or _ambient._controller.ending is not None:
        close_ambient()
        _ambient = Simulation(getattr(sys.modules.get("monarch._pytest_plugin"), "ambient_seed", 0))
        _ambient._is_ambient = True
        _ambient._open()
    return _ambient


@atexit.register
def close_ambient(error: BaseException | None = None) -> Simulation | None:
    """Returns it, if there was one."""
    global _ambient
    ambient, _ambient = _ambient, None
    if ambient is not None:
        ambient._close(error)
    return ambient


def _leave() -> None:
    global _entered
    _entered, here.proc = None, None


def _require_seconds(what: str, seconds: object) -> float:
    if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise ValueError(f"{what} takes seconds, a finite number of at least 0; got {seconds!r}")
    return seconds


async def _awaiting(awaitable: Awaitable[T]) -> T:
    return await awaitable


def _leave_in_fork() -> None:
    """A child that the program forks is a real process, and has no part in any simulation."""
    global _ambient
    _leave()
    _ambient = here.carrier = None
    for world in open_worlds:
        world.closed = True


os.register_at_fork(after_in_child=_leave_in_fork)
