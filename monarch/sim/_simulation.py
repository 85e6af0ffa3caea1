"""`Simulation`: one seeded run, as its user holds it."""

import asyncio
import atexit
import contextlib
import inspect
import math
from collections.abc import Awaitable, Callable, Mapping
from types import TracebackType
from typing import Any, Literal, Self, TypeVar, overload

from monarch.runtime import context
from monarch.runtime.client import Client, start_client
from monarch.runtime.errors import STOPPED, Cause
from monarch.runtime.settings import settings
from monarch.sim import _patching, _process_state
from monarch.sim._backend import SimHost, SimProc
from monarch.sim._carriers import here
from monarch.sim._choices import Choices
from monarch.sim._network import Network
from monarch.sim._observer import DEFAULT_CALL_TIME_S, CallTime
from monarch.sim._process_state import ProcessState
from monarch.sim._scheduler import NS_PER_S, nanoseconds
from monarch.sim._trace import Trace
from monarch.sim._world import World

T = TypeVar("T")

_entered: "Simulation | None" = None
_ambient: "Simulation | None" = None


class Simulation:
    """Inside `with Simulation():`, every mesh is simulated and the caller is on its clock."""

    def __init__(
        self,
        seed: int = 0,
        *,
        network: Network = Network(),  # noqa: B008
        call_time: CallTime = DEFAULT_CALL_TIME_S,
        max_time: float | None = None,
        carrier: Literal["auto", "thread", "greenlet"] = "auto",
    ) -> None:
        if not isinstance(seed, int):
            raise TypeError(f"seed must be an int, not {seed!r}")
        if not isinstance(network, Network):
            raise TypeError(f"network must be a monarch.sim.Network, not {network!r}")
        if carrier not in ("auto", "thread", "greenlet"):
            raise ValueError(f'carrier must be "auto", "thread" or "greenlet", not {carrier!r}')
        for seconds in call_time.values() if isinstance(call_time, Mapping) else (call_time,):
            _require_seconds("call_time", seconds)
        max_time_ns = (
            None if max_time is None else nanoseconds(_require_seconds("max_time", max_time))
        )
        self.seed = seed
        self._world = World(Choices(seed), network, call_time, max_time_ns, carrier)
        host = SimHost(self._world)
        self._proc = SimProc(host, "controller")
        self._proc.is_controller = True
        self._proc.on_greenlets = carrier == "greenlet"
        self._controller: Client = start_client(self._proc, host.id)
        self._proc.runtime = self._controller.proc
        self._world.controller_id = self._controller.proc.id
        self._undo: contextlib.ExitStack | None = None
        self._ended_ns: int | None = None

    @property
    def now(self) -> float:
        """Virtual seconds since the start."""
        return (
            self._world.scheduler.now_ns if self._ended_ns is None else self._ended_ns
        ) / NS_PER_S

    @property
    def trace(self) -> Trace:
        return self._world.observer.trace

    def sleep(self, seconds: float) -> None:
        """Lets that much virtual time pass."""
        self._world.sleep(nanoseconds(_require_seconds("sleep", seconds)), "a sleep to end")

    @overload
    def run(self, program: Awaitable[T], /) -> T: ...
    @overload
    def run(self, program: Callable[..., Awaitable[T]], /, *args: Any) -> T: ...
    @overload
    def run(self, program: Callable[..., T], /, *args: Any) -> T: ...

    def run(self, program: Any, /, *args: Any) -> Any:
        """Runs a function or coroutine as the controller, entering the simulation if need be."""
        if not callable(program) and (args or not inspect.isawaitable(program)):
            raise TypeError(f"run takes a function and its arguments, or a coroutine: {program!r}")
        with contextlib.ExitStack() as stack:
            stack.enter_context(_hiding_running_loop())
            if self._undo is None:
                stack.enter_context(self)
            result = program(*args) if callable(program) else program
            if inspect.iscoroutine(result) or not callable(program):
                with asyncio.Runner(loop_factory=self._proc.new_event_loop) as runner:
                    return runner.run(_awaiting(result))
            return result

    def kill(self, mesh: object) -> None:
        """SIGKILL for the procs of a proc or actor mesh, or for all of a host mesh's hosts."""
        for proc in self._procs_of(mesh):
            self._world.observer.note("fault", proc.name, "kill")
            proc.die()
        if here.proc is not None:
            here.proc.halt_if_dead()

    def __enter__(self) -> Self:
        global _entered
        if _entered is not None or here.carrier is not None:
            raise RuntimeError("simulations do not nest: another Simulation is already running")
        if self._undo is not None or self._world.closed:
            raise RuntimeError(
                "a Simulation is entered only once; make a new one with the same seed"
            )
        if asyncio.events._get_running_loop() is not None:
            raise RuntimeError(
                "`with Simulation()` cannot take over a running event loop. Mark the test with"
                " @pytest.mark.sim, or pass the async function to Simulation().run(...)."
            )
        undo = self._open()
        self._proc.state = ProcessState(self._world.choices.number("user controller"), None)
        undo.callback(_process_state.activate, _process_state.activate(self._proc.state))
        context.default_roots.append(self._controller)
        undo.callback(context.default_roots.remove, self._controller)
        # It may be inside a real actor, which is not who speaks in here.
        undo.callback(context.instance_var.reset, context.instance_var.set(None))
        _entered, here.proc = self, self._proc
        undo.callback(_leave)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(orderly=error is None)

    def __repr__(self) -> str:
        return f"<Simulation seed={self.seed} at {self.now:g} s>"

    def _open(self) -> contextlib.ExitStack:
        self._undo = contextlib.ExitStack()
        _patching.open_world(self._world)
        self._undo.callback(_patching.close_world, self._world)
        return self._undo

    def _close(self, orderly: bool) -> None:
        """An orderly end stops what is left, as the exit of a real controller does."""
        world = self._world
        if self._undo is None or world.closed:
            return
        self._ended_ns = world.scheduler.now_ns
        world.observer.stop()
        world.max_time_ns = math.inf
        with self._undo:
            try:
                if orderly:
                    with _hiding_running_loop():
                        world.sleep(0, "the fault hook")
                        self._controller.shut_down(settings.stop_timeout).get()
            finally:
                self._controller.ending = self._controller.ending or Cause(STOPPED, "ended")
                world.close()

    def _procs_of(self, mesh: Any) -> list[SimProc]:
        world = self._world
        if not hasattr(mesh, "_node_ids"):
            raise TypeError(f"expected a host, proc or actor mesh, not {mesh!r}")
        if mesh._home.job != world.job:
            raise ValueError(f"{mesh!r} belongs to {mesh._home.job}, not to {world.job}")
        return world.find(mesh._node_ids())


def current() -> Simulation:
    """The Simulation that has been entered, or else the ambient one, which this starts."""
    global _ambient
    if _entered is not None:
        return _entered
    if _ambient is None or _ambient._controller.ending is not None:
        close_ambient()
        _ambient = Simulation()
        _ambient._open()
    return _ambient


@atexit.register
def close_ambient(orderly: bool = True) -> None:
    global _ambient
    if _ambient is not None:
        ambient, _ambient = _ambient, None
        ambient._close(orderly)


def _leave() -> None:
    global _entered
    _entered, here.proc = None, None


def _require_seconds(what: str, seconds: object) -> float:
    if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise ValueError(f"{what} takes seconds, a finite number of at least 0; got {seconds!r}")
    return seconds


@contextlib.contextmanager
def _hiding_running_loop() -> Any:
    loop = asyncio.events._get_running_loop()
    asyncio.events._set_running_loop(None)
    try:
        yield
    finally:
        asyncio.events._set_running_loop(loop)


async def _awaiting(awaitable: Awaitable[T]) -> T:
    return await awaitable
