"""What each fault does to a simulated world."""

import signal
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from monarch.faults.injector import Undo
from monarch.faults.kinds import Fault
from monarch.runtime import ids
from monarch.sim._backend import SimHost, SimProc
from monarch.sim._network import Cut
from monarch.sim._scheduler import NS_PER_S, nanoseconds
from monarch.sim._signals import deliver

if TYPE_CHECKING:
    from monarch.sim._world import World


class SimEffects:
    def __init__(self, world: "World") -> None:
        self._world = world
        self._partitions: dict[Cut, None] = {}

    def now(self) -> float:
        return self._world.scheduler.now_ns / NS_PER_S

    def after(self, delay_s: float, action: Callable[[], None]) -> None:
        self._world.scheduler.after(nanoseconds(delay_s), None, action)

    def is_running(self, proc: str) -> bool:
        host = self._host(proc)
        return proc in host.procs or not (proc in host.launched or host.agent.dead)

    def is_controllers_host(self, host: str) -> bool:
        return self._host(host) is self._world.controller.host

    def crash(self, proc: str) -> None:
        self.on_node(proc, SimProc.die)

    def terminate(self, proc: str) -> None:
        self.on_node(proc, lambda node: node.in_its_process(deliver, signal.SIGTERM))

    def end_grace(self, proc: str) -> None:
        """Ranks that wait in different collectives are a bug, which the kill would hide."""
        world, node = self._world, self._host(proc).procs.get(proc)
        if node is not None and any(holds_up(node) for holds_up in world.disputes):
            why = "only the SIGKILL of a preemption ends the wait of ranks in different collectives"
            world.interrupt(world.deadlock(world.awaited_reason, why))
        self.crash(proc)

    def freeze(self, proc: str) -> Undo:
        def thaw() -> None:
            self.on_node(proc, SimProc.thaw)
            self._note("heal", [proc], "")

        self.on_node(proc, SimProc.freeze)
        return thaw

    def disconnect(self, proc: str) -> None:
        def reset(node: SimProc) -> None:
            for connection in list(node.connections):
                connection.reset()

        self.on_node(proc, reset)

    def lose_host(self, host: str) -> Undo:
        silence = Cut(frozenset([self._host(host)]))
        self._world.fabric.cut(silence)
        self._host(host).die()
        if self._world.unsynced is not None:
            self._world.unsynced.lose(self._host(host))
        return lambda: self._world.fabric.mend(silence)

    def cut_off(
        self, hosts: Sequence[str], one_way: bool, others: Sequence[str] | None = None
    ) -> Undo:
        beyond = None if others is None else frozenset(map(self._host, others))
        cut = Cut(frozenset(map(self._host, hosts)), beyond, one_way)
        self._partitions[cut] = None
        self._world.fabric.cut(cut)
        return lambda: self._mend(cut)

    def heal(self) -> None:
        for cut in list(self._partitions):
            self._mend(cut)

    def record(self, fault: Fault, procs: Sequence[str]) -> None:
        self._note("fault", procs, repr(fault))

    def on_node(self, id: str, action: Callable[[SimProc], None]) -> None:
        """Acts on a host's agent or on a proc: now, or as soon as it has been launched."""
        host = self._host(id)
        if ids.is_host(id):
            action(host.agent)
        elif id in host.procs:
            action(host.procs[id])
        elif id not in host.launched:
            host.awaiting_launch.setdefault(id, []).append(action)

    def _mend(self, cut: Cut) -> None:
        if cut in self._partitions:
            del self._partitions[cut]
            self._world.fabric.mend(cut)
            cut_off = [host for host in self._world.hosts.values() if host in cut.hosts]
            self._note("heal", [proc for host in cut_off for proc in host.procs], "")

    def _note(self, kind: str, procs: Sequence[str], what: str) -> None:
        for proc in procs:
            self._world.observer.note(kind, proc, what)

    def _host(self, id: str) -> SimHost:
        return self._world.hosts[ids.host_name(id)]
