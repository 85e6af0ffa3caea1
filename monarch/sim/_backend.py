"""The simulated `Backend` and `Launcher`: procs, hosts and their doorbells."""

import asyncio
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from functools import cached_property, partial
from random import Random
from typing import TYPE_CHECKING, Final, TypeVar

from monarch.faults import calls
from monarch.runtime import ids
from monarch.runtime.errors import Cause, MeshFailure, exit_cause
from monarch.runtime.nodes import HostAgent, launched
from monarch.runtime.proc import Proc, context
from monarch.runtime.seam import (
    Backend,
    Cancellable,
    Connection,
    Launcher,
    LaunchSpec,
    ProcOptions,
    Receiver,
)
from monarch.runtime.settings import Settings
from monarch.runtime.util import Payload
from monarch.sim._carriers import Carrier, ThreadCarrier, here
from monarch.sim._channel import Channel, Stays
from monarch.sim._errors import UnhandledFailure
from monarch.sim._event_loop import SimLoop
from monarch.sim._inspection import SimInspector
from monarch.sim._isolation.process import ProcProcess
from monarch.sim._network import SilenceWatch, SimConnection
from monarch.sim._outside import OutsideThreads
from monarch.sim._process_state import REAL, ProcessState, Script
from monarch.sim._scheduler import NS_PER_S, Node, Timer, nanoseconds
from monarch.sim._signals import Signals

if TYPE_CHECKING:
    from monarch.sim._devices import SimDevices
    from monarch.sim._torch.cuda import Gpus
    from monarch.sim._world import World

T = TypeVar("T")

FIRST_PID: Final = 5_000_000  # Linux stops at 4,194,304
_CLOCK_READS_MAX: Final = 10_000
_SPIN_NS: Final = 10_000_000
_PROC_START_NS: Final = 5_000_000
_PROC_START_JITTER_NS: Final = 1_000_000


class SimDoorbell(Stays):
    def __init__(self, world: "World") -> None:
        self.rung = False
        self._world = world
        self._waiter: Carrier | None = None

    def ring(self) -> None:
        self.rung = True
        if self._waiter is not None:
            self._wake()

    def wait(self, timeout_s: float | None, reason: object) -> bool:
        if reason is not None and here.carrier is not None and type(reason) is not SimLoop:
            calls.pause()
        return self.block(timeout_s, reason)

    def block(self, timeout_s: float | None, reason: object) -> bool:
        """A wait that does not count as a pause of the call."""
        if not self.rung:
            world, carrier = self._world, here.carrier
            timeout_ns = None if timeout_s is None else nanoseconds(timeout_s)
            if carrier is None or carrier.proc.world is not world:
                world.drive(self, timeout_ns, reason)
            else:
                end_ns = None if timeout_ns is None else world.scheduler.now_ns + timeout_ns
                while True:
                    timer: Timer | None = None
                    if timeout_ns is not None:
                        timer = world.scheduler.timer(timeout_ns, carrier.proc, self._wake)
                    self._waiter = carrier
                    try:
                        carrier.park(reason)
                    finally:
                        self._waiter = None
                        if timer is not None:
                            timer.cancel()
                    if not carrier.is_interrupted:
                        break
                    timeout_ns = carrier.handle_signals(end_ns)
                    if self.rung or timeout_ns == 0:
                        break
        rung, self.rung = self.rung, False
        return rung

    def _wake(self) -> None:
        if self._waiter is not None:
            carrier, self._waiter = self._waiter, None
            self._world.wake(carrier)


class SimProc(Node, Backend, Stays):
    # With isolation, a proc has a SimProc in each of two processes, and each has one of these.
    process: "ProcProcess | None" = None  # in the controller's
    channel: Channel | None = None  # in its own

    def __init__(self, host: "SimHost", id: str, name: str) -> None:
        self.id = id
        self.name = name
        self.pid = host.world.new_pid(self)
        self._set_up(host.world, host)

    def _set_up(self, world: "World", host: "SimHost") -> None:
        Node.__init__(self)
        self.world = world
        self.host = host
        self.job = world.job
        self.add_observer(world.observer)
        self.address = ids.behind_gateway(f"{host.name}:{self.pid - FIRST_PID}", host.gateway)
        self.has_exited = False  # as opposed to being killed
        self.unwaited: set[object] = set()  # collectives, only to keep them alive
        self.is_controller = False
        self.state = REAL
        self.on_greenlets = False
        self.procs_per_host = 1
        self.gpus: Gpus | None = None  # until it asks about them
        self.runtime: Proc | None = None
        self.connections: dict[SimConnection, None] = {}
        self.open_traps: list[calls.Traps] = []
        self.main_carrier: Carrier | None = None
        self.on_exit: Callable[[int], None] = lambda returncode: None
        self.on_death: dict[Callable[[], None], None] = {}
        self.threads: dict[threading.Thread, None] = {}  # the carriers that its own code started
        self.exit_handlers: list[partial[object]] = []
        self._hosts: dict[str, SimHost] = {}
        self._has_actors = False
        self._paused = False
        self._clock_reads = (0, 0)  # at which time, and how many

    @cached_property
    def random(self) -> Random:  # type: ignore[override]
        return self.world.choices.stream(f"choose {self.name}")

    @cached_property
    def inspector(self) -> SimInspector:  # type: ignore[override]
        return SimInspector(self)

    @cached_property
    def signals(self) -> Signals:
        return Signals(self)

    @cached_property
    def outside(self) -> OutsideThreads:
        return OutsideThreads()

    @cached_property
    def entropy(self) -> Random:
        return self.world.choices.stream(f"entropy {self.name}")

    @cached_property
    def file_names(self) -> Random:
        return self.world.choices.stream(f"file names {self.name}")

    @cached_property
    def devices(self) -> "SimDevices":
        from monarch.sim._devices import SimDevices

        return SimDevices(self)

    def configure(self, seed: int, spec: LaunchSpec, options: ProcOptions) -> None:
        self.state = ProcessState(seed, spec["env"], launched.own_variables(self.id, spec, options))
        self.settings = Settings(spec["settings"])
        self.procs_per_host = spec["per_host"]

    def boot(self, spec: LaunchSpec, bootstrap: Payload) -> None:
        runtime = self.runtime = launched.boot(self, self.id, spec)
        self.state.script = Script(["-c"], launched.main_module(runtime), spec["cwd"])
        if bootstrap:
            run = partial(launched.run_bootstrap, runtime, bootstrap)
            self.start_thread("bootstrap", _as_main(run))
        else:
            runtime.become_ready()

    def in_its_process(self, function: Callable[..., T], *args: object) -> T:
        """Calls `function(proc, *args)` where this proc's own code runs."""
        if self.process is None:
            return function(self, *args)
        return self.process.call(function, self, *args)  # type: ignore[no-any-return]

    def now(self) -> float:
        return self.world.scheduler.now_ns / NS_PER_S

    def doorbell(self) -> SimDoorbell:
        return SimDoorbell(self.world)

    def start_thread(self, name: str, body: Callable[[], None]) -> None:
        def in_this_proc() -> None:
            context.instance_var.set(self.runtime.root if self.runtime else None)
            body()

        self.world.start_carrier(self, name, in_this_proc)

    def start_actor_thread(self, name: str, body: Callable[[], None]) -> None:
        is_first, self._has_actors = not self._has_actors, True
        self.start_thread(name, _as_main(body) if is_first and not self.is_controller else body)

    def new_event_loop(self) -> asyncio.AbstractEventLoop:
        return SimLoop(self)

    def on_await(self, waiter: "asyncio.Future[None]") -> None:
        if not isinstance(waiter.get_loop(), SimLoop):
            self.world.foreign_loops.drive_for(waiter)

    def unique_name(self) -> str:
        return str(next(self.world.names))

    def gpu_count(self) -> int:
        return 1

    def call_later(self, delay_s: float, callback: Callable[[], None]) -> Cancellable:
        return self.world.scheduler.timer(nanoseconds(delay_s), self, callback)

    def listen(self, accept: Callable[[Connection], Receiver]) -> str:
        self.world.fabric.listen(self, accept)
        return self.address

    def connect(self, address: str, receiver: Receiver) -> Connection:
        return self.world.fabric.connect(self, address, receiver)

    def watch_host(self, host: str, timeout_s: float, on_silent: Callable[[], None]) -> Cancellable:
        return SilenceWatch(self, self.world.hosts[ids.host_name(host)], timeout_s, on_silent)

    def start_host(self, in_process: bool) -> str:
        return self._start_host(self.host.gateway)

    def attach_host(
        self,
        worker: str,
        owner: str,
        tls: tuple[str, str] | None,
        on_attached: Callable[[str | None], None],
    ) -> str:
        self.call_later(0, lambda: on_attached(None))
        return self._start_host(ids.split_gateway(worker)[1])

    def _start_host(self, gateway: str) -> str:
        host = SimHost(self.world, gateway)
        self._hosts[host.id] = host
        return host.id

    def fence_host(self, host: str) -> None:
        """One that is only cut off stands for another machine, and is left to end itself."""
        if (doomed := self._hosts.get(host)) and doomed.agent.freezes:
            self.world.scheduler.after(0, self, doomed.die)

    def end_host(self, host: str, on_ended: Callable[[], None]) -> None:
        doomed = self._hosts.pop(host, None)

        def end() -> None:
            if doomed is not None:
                doomed.die()
            on_ended()

        self.world.scheduler.after(0, self, end)

    def exit(self, code: int) -> None:
        def finish() -> None:
            """As Python does at its exit."""
            while unfinished := [thread for thread in self.threads if not thread.daemon]:
                unfinished[0].join()
            while self.exit_handlers:
                try:
                    self.exit_handlers.pop()()
                except (Exception, SystemExit):
                    print("Exception ignored in atexit callback:", file=sys.stderr)
                    traceback.print_exc()
            self.die_in_good_order(code)

        if self.threads or self.exit_handlers:
            self.start_thread(f"the exit of {self.name}", finish)
        else:
            self.world.scheduler.after(0, self, partial(self.die_in_good_order, code))

    def die_in_good_order(self, code: int) -> None:
        self.has_exited = not self.dead
        self.die(code)

    def can_wait(self) -> bool:
        """For its own code. An event cannot, nor a finalizer that runs inside the runtime."""
        if here.carrier is None and (self.world.is_driven or self.world.closed):
            return False
        return self.runtime is None or not self.runtime.mailbox.is_locked()

    def interrupt_controller(self, failure: MeshFailure, is_over: bool) -> None:
        if not is_over:
            self.world.interrupt(UnhandledFailure(failure))

    def sleep(self, seconds: float, reason: object = "a sleep to end") -> None:
        self.world.sleep(nanoseconds(self.world.injector.stretch(self.id, seconds)), reason)

    def read_clock(self, epoch_ns: int = 0) -> int:
        """Code that spins on the clock would wait for ever, so that makes time pass."""
        now_ns = self.world.scheduler.now_ns
        reads = self._clock_reads[1] + 1 if self._clock_reads[0] == now_ns else 1
        self._clock_reads = (now_ns, reads)
        if reads > _CLOCK_READS_MAX:
            self.world.sleep(_SPIN_NS, "the clock")
        return epoch_ns + self.world.scheduler.now_ns

    def freeze(self) -> None:
        self.freezes += 1
        self.world.fabric.changed([self.host])

    def thaw(self) -> None:
        self.world.scheduler.thaw(self)
        self.world.fabric.changed([self.host])

    def pause(self) -> None:
        """Unlike freezes, pauses do not add up."""
        if not self._paused:
            self._paused = True
            self.freeze()

    def resume(self) -> None:
        if self._paused:
            self._paused = False
            self.thaw()

    def halt_if_dead(self) -> None:
        """For its own code, which must go no further once the proc is dead or frozen.

        A signal that it has just been sent is handled here.
        """
        if self.dead or self.freezes:
            self.world.sleep(0, "its proc to run again")
        if "signals" in vars(self):
            self.signals.heed()

    def die(self, returncode: int = -signal.SIGKILL) -> None:
        """Nothing of it runs again; its carriers stay parked until the simulation closes."""
        if self.dead:
            return
        self.dead = True
        self.overdue.clear()
        self.world.fabric.unlisten(self)
        for connection in list(self.connections):
            connection.close()
        for notify in list(self.on_death):
            notify()
        while self._hosts:
            self._hosts.popitem()[1].die()
        self.on_exit(returncode)
        if self.process is not None:
            self.process.end()


def _as_main(body: Callable[[], None]) -> Callable[[], None]:
    """A real proc runs it on its main thread, so the threads that it starts are no daemons."""

    def run() -> None:
        assert here.proc is not None
        here.proc.main_carrier = here.carrier
        if isinstance(here.carrier, ThreadCarrier):
            threading.current_thread()._daemonic = False  # type: ignore[attr-defined]
        body()

    return run


class SimHost(Launcher, Stays):
    def __init__(self, world: "World", gateway: str = "") -> None:
        self.world = world
        self.gateway = gateway
        self.name = f"host{len(world.hosts)}"
        world.hosts[self.name] = self
        self.procs: dict[str, SimProc] = {}
        self.launched: set[str] = set()
        self.awaiting_launch: dict[str, list[Callable[[SimProc], None]]] = {}
        self.kernel = SimProc(self, "", "kernel")  # refuses connections to where nothing listens
        self.agent = SimProc(self, "", f"the agent of {self.name}")
        self.agent.on_exit = self._on_agent_exit
        self.id = self.agent.id = ids.host_id(self.name, self.agent.address)
        HostAgent(self.agent, self.id, self)

    def launch(
        self,
        proc: str,
        spec: LaunchSpec,
        options: ProcOptions,
        bootstrap: Payload,
        on_exit: Callable[[Cause], None],
    ) -> None:
        world = self.world
        _, launch, rank = proc.split("|")
        node = self.procs[proc] = SimProc(self, proc, f"{spec['name']}-{launch}[{rank}]")
        node.configure(world.choices.number(f"user {node.name}"), spec, options)
        node.on_greenlets = world.wants_greenlets(spec)

        def exited(returncode: int) -> None:
            del self.procs[proc]
            world.observer.note("exit", proc, str(returncode))
            cause = exit_cause(returncode, self.name, node.pid)
            world.scheduler.after(0, self.agent, lambda: on_exit(cause))

        def boot() -> None:
            if world.isolates:
                ProcProcess(node, spec, options, bootstrap)
            else:
                node.boot(spec, bootstrap)

        node.on_exit = exited
        self.launched.add(proc)
        delay_ns = _PROC_START_NS + int(world.choices.jitter() * _PROC_START_JITTER_NS)
        world.scheduler.after(delay_ns, node, boot)
        for action in self.awaiting_launch.pop(proc, ()):
            action(node)

    def kill(self, proc: str) -> None:
        if node := self.procs.get(proc):
            self.world.scheduler.after(0, None, node.die)

    def die(self) -> None:
        self.agent.die()

    def _on_agent_exit(self, returncode: int) -> None:
        for node in list(self.procs.values()):
            node.die()
        if self.agent.freezes:  # its silence is over: its sockets now refuse
            self.agent.freezes = 0
            self.world.fabric.changed([self])
