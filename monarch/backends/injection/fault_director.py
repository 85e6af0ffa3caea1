"""Carries out a fault plan on the real processes of a job.

Every node connects to the director, apart from the job's own links, so that a partition cannot
cut that off. Actors ask it at the start of each call what is in store for them.
"""

import atexit
import contextlib
import json
import os
import pickle
import random
import secrets
import signal
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final

import cloudpickle

from monarch.backends.injection import kinds
from monarch.backends.net import Network, addresses
from monarch.backends.node import FAULT_DIRECTOR_VARIABLE
from monarch.backends.system import IoLoop, Timer
from monarch.backends.trust import handshake
from monarch.faults.injector import Injector, Undo
from monarch.faults.kinds import Fault, FaultWithError
from monarch.faults.plan import FaultPlan
from monarch.runtime import ids
from monarch.runtime.roster import ProcRoster
from monarch.runtime.seam import Connection
from monarch.runtime.util import Buffer, new_packer, new_unpacker

# Before a struck call goes on, signals get a moment to land, and nodes some more to obey.
_SETTLE_S: Final = 0.05
_SETTLE_MAX_S: Final = 2.0


class _Node:
    id = ""
    pid = 0
    address = ""
    is_far = False  # on a worker, where its pid means another process than it does here
    orders_due = 0

    def __init__(self, director: "FaultDirector", connection: Connection) -> None:
        self._director = director
        self._connection = connection
        self._messages = new_unpacker()

    def received(self, data: Buffer) -> None:
        self._messages.feed(data)
        for kind, *fields in self._messages:
            self._director.handlers[kind](self, *fields)

    def closed(self, refused: bool, why: str = "") -> None:
        self._director.forget(self)

    def tell(self, *message: object) -> None:
        self._connection.write(new_packer()(message))

    def order(self, *message: object) -> None:
        self.orders_due += 1
        self.tell(*message)

    def obeyed(self) -> None:
        self.orders_due -= 1

    def signal(self, number: signal.Signals) -> None:
        if self.is_far:  # by name, since the numbers differ between systems
            self._director.on_node(
                _signaller_of(ids.host_of(self.id)),
                lambda signaller: signaller.order(kinds.SIGNAL, self.pid, number.name),
            )
        else:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _signaller_of(host: str) -> str:
    return f"signaller of {host}"


class FaultDirector:
    """The `Effects` of the real backend. Its clock starts with the job's first proc mesh."""

    def __init__(
        self, plan: FaultPlan, announce: Callable[[str], None], scratch: Sequence[str] = ()
    ) -> None:
        self._plan = plan
        self._announce = announce
        self._io = IoLoop()
        chance = random.Random(plan.seed)
        self._injector = Injector(self, lambda: chance)
        self._started_s: float | None = None
        self._nodes: dict[str, _Node] = {}
        self._ended: set[str] = set()
        self._awaited: dict[str, list[Callable[[_Node], None]]] = {}
        self._freezes: Counter[str] = Counter()
        self._cuts: list[tuple[Sequence[str], bool]] = []
        self._lost: set[str] = set()
        self._controllers_host = ""
        self._controllers: dict[str, _Node] = {}  # by job
        self._reached: set[str] = set()  # hosts on workers
        self.handlers: dict[int, Callable[..., None]] = {
            kinds.HELLO: self._on_hello,
            kinds.SIGNALLER: self._on_signaller,
            kinds.MESH: self._on_mesh,
            kinds.OBEYED: _Node.obeyed,
            kinds.CALL: self._on_call,
            kinds.SPRING: self._on_spring,
            kinds.MOMENT: self._on_moment,
            kinds.TAKE: self._on_take,
        }
        token = secrets.token_bytes(32)
        listener, address = addresses.bind(addresses.LOOPBACK)
        Network(self._io, token).serve(listener, {handshake.FAULTS: partial(_Node, self)})
        os.environ[FAULT_DIRECTOR_VARIABLE] = json.dumps(
            {"address": address, "scratch": list(scratch), "token": token.hex()}
        )
        self._io.start_thread()
        atexit.register(self._io.stop_thread)  # after the job's own shutdown

    def finish(self) -> list[tuple[Any, str, bool]]:
        """Strikes no more. Returns what `Injector.misses` does."""
        self._injector.stop()
        if self._started_s is None:
            return [(fault, "the run made no proc mesh", False) for fault in self._plan]
        return list(self._injector.misses())

    def forget(self, node: _Node) -> None:
        self._nodes.pop(node.id, None)
        self._ended.add(node.id)

    def now(self) -> float:
        return 0.0 if self._started_s is None else time.monotonic() - self._started_s

    def after(self, delay_s: float, action: Callable[[], None]) -> None:
        Timer(self._io, delay_s, action)

    def is_running(self, proc: str) -> bool:
        return proc not in self._ended and ids.host_of(proc) not in self._ended | self._lost

    def is_controllers_host(self, host: str) -> bool:
        return host == self._controllers_host

    def crash(self, proc: str) -> None:
        self._ended.add(proc)
        self.on_node(proc, lambda node: node.signal(signal.SIGKILL))

    def terminate(self, proc: str) -> None:
        self.on_node(proc, lambda node: node.signal(signal.SIGTERM))

    def end_grace(self, proc: str) -> None:
        self.crash(proc)

    def freeze(self, proc: str) -> Undo:
        def count(change: int, node: _Node) -> None:
            self._freezes[proc] += change
            node.signal(signal.SIGSTOP if self._freezes[proc] else signal.SIGCONT)

        self.on_node(proc, partial(count, 1))
        return lambda: self.on_node(proc, partial(count, -1))

    def disconnect(self, proc: str) -> None:
        self.on_node(proc, lambda node: node.order(kinds.RESET))

    def lose_host(self, host: str) -> Undo:
        self._lost.add(host)
        for id in [id for id in self._nodes if ids.host_of(id) == host]:
            self.freeze(id)
        return lambda: self.crash(host)  # its template then kills the procs

    def cut_off(self, hosts: Sequence[str], one_way: bool) -> Undo:
        def mend() -> None:
            self._cuts.remove((hosts, one_way))
            self._send_holds()

        self._cuts.append((hosts, one_way))
        self._send_holds()
        return mend

    def record(self, fault: Fault, procs: Sequence[str]) -> None:
        self._announce(f"at {self.now():.3f} s: {fault}")

    def on_node(self, id: str, action: Callable[[_Node], None]) -> None:
        if id in self._nodes:
            action(self._nodes[id])
        else:
            self._awaited.setdefault(id, []).append(action)

    def _stops(self, source: _Node, destination: _Node) -> bool:
        for hosts, one_way in self._cuts:
            leaves, enters = (ids.host_of(node.id) in hosts for node in (source, destination))
            if leaves != enters and (leaves or not one_way):
                return True
        return False

    def _send_holds(self) -> None:
        nodes = [node for node in self._nodes.values() if node.address]
        for node in nodes:
            outward = [other.address for other in nodes if self._stops(node, other)]
            inward = [other.address for other in nodes if self._stops(other, node)]
            node.order(kinds.HOLD, outward, inward)

    def _on_hello(self, node: _Node, id: str, pid: int, address: str, is_far: bool) -> None:
        node.id, node.pid, node.address, node.is_far = id, pid, address, is_far
        self._nodes[id] = node
        if pid == os.getpid() and not is_far:
            self._controllers_host = ids.host_of(id)
        if self._cuts:
            self._send_holds()
        if ids.host_of(id) in self._lost:
            self.freeze(id)
        self._greet(node)

    def _on_signaller(self, node: _Node, host: str) -> None:
        node.id = _signaller_of(host)
        self._nodes[node.id] = node
        self._greet(node)

    def _greet(self, node: _Node) -> None:
        for action in self._awaited.pop(node.id, ()):
            action(node)

    def _on_mesh(self, node: _Node, roster: bytes, running: bool) -> None:
        mesh: ProcRoster = pickle.loads(roster)
        controller = self._controllers.setdefault(mesh.job, node)  # which makes the first mesh
        for host in {ids.host_of(proc) for proc in mesh.nodes()} - self._reached:
            if ids.worker_of(host):
                self._reached.add(host)
                controller.tell(kinds.REACH, host)
        self._injector.mesh_changed(mesh, running)
        if self._started_s is None:
            self._started_s = time.monotonic()
            for fault in self._plan:
                self._injector.add(fault)

    def _on_call(self, node: _Node, number: int, proc: str, endpoint: str) -> None:
        due = self._injector.delivered()
        for fault in due:
            self._injector.spring(fault)
        raises, traps = self._injector.call_started(proc, endpoint)
        error = raises and cloudpickle.dumps(raises.error)
        answer = (kinds.ANSWER, number, (error, traps, self._injector.slowdowns(proc)))
        if due:
            self._when_settled(lambda: node.tell(*answer))
        else:
            node.tell(*answer)

    def _on_moment(self, node: _Node, number: int, proc: str, moment: str, path: bytes) -> None:
        raises, traps = self._injector.reached(proc, moment, os.fsdecode(bytes(path)))
        error = raises and cloudpickle.dumps(raises.error)
        node.tell(kinds.ANSWER, number, (error, traps, ()))

    def _on_take(self, node: _Node, number: int, proc: str, kind: str, takes: bool) -> None:
        fault = self._injector.take(proc, kind, takes)
        fields = {"error": fault.error} if isinstance(fault, FaultWithError) else {}
        node.tell(kinds.ANSWER, number, fault and cloudpickle.dumps(fields))

    def _on_spring(self, node: _Node, number: int, fault: int) -> None:
        self._injector.spring(fault)
        self._when_settled(lambda: node.tell(kinds.ANSWER, number, None))

    def _when_settled(self, action: Callable[[], None], left_s: float = _SETTLE_MAX_S) -> None:
        def check() -> None:
            awake = (node for node in self._nodes.values() if not self._freezes[node.id])
            if left_s > 0 and any(node.orders_due for node in awake):
                self._when_settled(action, left_s - _SETTLE_S)
            else:
                action()

        self.after(_SETTLE_S, check)
