"""The verbs with which a test causes faults itself."""

from typing import TYPE_CHECKING, Any

from monarch.faults.injector import Fired
from monarch.faults.kinds import AnyFault, Crash, Fault, Hang, Partition
from monarch.faults.plan import FaultPlan
from monarch.runtime import ids
from monarch.sim._backend import SimProc
from monarch.sim._carriers import here

if TYPE_CHECKING:
    from monarch.sim._world import World


class ByHand:
    """The methods of `Simulation` that cause a fault now, and not from a plan."""

    _world: "World"

    def inject(self, fault: AnyFault) -> None:
        """Adds a fault to the run.

        Args:
            fault: A fault such as `Crash({"gpus": 1})`. With no `at`, it strikes now.

        Raises:
            RuntimeError: This simulation has ended.
        """
        self._require_running()
        self._world.injector.add(FaultPlan([fault])[0], at_once=True)
        _halt_if_struck()

    def kill(self, mesh: object) -> None:
        """Kills a mesh's processes now, as SIGKILL would. For an actor mesh, those are its procs.

        Args:
            mesh: A host, proc or actor mesh of this simulation, or a slice of one.

        Raises:
            ValueError: The mesh is of another job, or includes the controller's proc or host.
        """
        nodes = self._nodes(mesh, "kill")
        self._record(Crash, nodes)
        for node in nodes:
            self._world.effects.crash(node)
        _halt_if_struck()

    def pause(self, mesh: object) -> None:
        """Freezes a mesh's processes until `resume`, as SIGSTOP would.

        Args:
            mesh: A host, proc or actor mesh of this simulation, or a slice of one.

        Raises:
            ValueError: The mesh is of another job, or includes the controller's proc or host.
        """
        nodes = self._nodes(mesh, "pause")
        self._record(Hang, nodes)
        for node in dict.fromkeys(nodes + self._procs_in(nodes)):
            self._world.effects.on_node(node, SimProc.pause)
        _halt_if_struck()

    def resume(self, mesh: object) -> None:
        """Lets processes that `pause` froze run again, as SIGCONT would.

        Args:
            mesh: A host, proc or actor mesh of this simulation, or a slice of one.

        Raises:
            ValueError: The mesh is of another job, or includes the controller's proc or host.
        """
        nodes = self._nodes(mesh, "resume")
        for node in dict.fromkeys(nodes + self._procs_in(nodes)):
            self._world.effects.on_node(node, SimProc.resume)
            self._world.observer.note("heal", node, "")

    def partition(self, mesh: object, other: object = None) -> None:
        """Cuts a mesh's hosts off from other hosts, and holds the traffic between them until
        `heal`.

        Args:
            mesh: A host, proc or actor mesh of this simulation, or a slice of one.
            other: A mesh whose hosts are the other side. By default that is all other hosts.

        Raises:
            ValueError: The two sides share a host; or with no `other`, the mesh is on the
                controller's host.
        """
        hosts = self._hosts(mesh)
        others = None if other is None else self._hosts(other)
        if others is None and any(map(self._world.effects.is_controllers_host, hosts)):
            raise ValueError(
                f"cannot cut off {mesh!r}: it shares the controller's host."
                " proc_mesh() gives procs hosts of their own."
            )
        if others is not None and not set(hosts).isdisjoint(others):
            raise ValueError(f"cannot part {mesh!r} from {other!r}: they share a host")
        self._record(Partition, hosts)
        self._world.effects.cut_off(hosts, False, others)

    def heal(self) -> None:
        """Ends every partition, so that the traffic that was held goes on."""
        self._world.effects.heal()

    def _require_running(self) -> None:
        if self._world.closed:
            raise RuntimeError("this Simulation has ended")

    def _ids(self, mesh: Any) -> list[str]:
        self._require_running()
        if not hasattr(type(mesh), "_node_ids"):
            raise TypeError(f"expected a host, proc or actor mesh, not {mesh!r}")
        if mesh._home.job != self._world.job:
            raise ValueError(f"{mesh!r} belongs to {mesh._home.job}, not to {self._world.job}")
        return list(mesh._node_ids())

    def _hosts(self, mesh: object) -> list[str]:
        return list(dict.fromkeys(map(ids.host_of, self._ids(mesh))))

    def _nodes(self, mesh: object, verb: str) -> list[str]:
        nodes, controller = self._ids(mesh), self._world.controller
        if controller.id in nodes or controller.host.id in nodes:
            raise ValueError(f"cannot {verb} {mesh!r}: that would take the controller with it")
        return nodes

    def _procs_in(self, nodes: list[str]) -> list[str]:
        hosts = self._world.hosts
        return [
            proc
            for node in nodes
            for proc in (hosts[ids.host_name(node)].procs if ids.is_host(node) else [node])
        ]

    def _record(self, kind: type[Fault], nodes: list[str]) -> None:
        injector, effects = self._world.injector, self._world.effects
        for proc in self._procs_in(nodes):
            if effects.is_running(proc) and (mesh := injector.mesh_of(proc)):
                fault = kind(dict(mesh.point(proc)), effects.now(), mesh=mesh.index)
                injector.fired.append(Fired(effects.now(), fault))
                effects.record(fault, [proc])


def _halt_if_struck() -> None:
    if here.proc is not None:
        here.proc.halt_if_dead()
