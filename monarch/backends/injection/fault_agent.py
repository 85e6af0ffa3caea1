"""A real node's part in `monarch run --faults`: it reports to the director, and obeys it."""

import functools
import itertools
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any, Final

from monarch.backends.net import Network, SocketConnection
from monarch.backends.node import RealBackend
from monarch.backends.trust import handshake
from monarch.faults import calls, files
from monarch.runtime.proc import context
from monarch.runtime.roster import ProcRoster
from monarch.runtime.seam import Doorbell, Observer
from monarch.runtime.util import Buffer, new_packer, new_unpacker

# To the director. The last two are requests, whose first field is a number for the ANSWER.
HELLO, MESH, OBEYED, CALL, SPRING = range(5)
# From it.
ANSWER, HOLD, RESET = range(3)

_stretch_var: ContextVar[tuple[float, float]] = ContextVar("monarch_stretch", default=(0.0, 1.0))
_real_sleep: Final = time.sleep


class FaultAgent(Observer):
    """Observes the node's calls, and receives the director's messages."""

    def __init__(self, backend: RealBackend, id: str, director: str) -> None:
        address, token = director.split()
        self._backend = backend
        self._id = id
        self._messages = new_unpacker()
        self._numbers = itertools.count()
        self._answers: dict[int, SimpleQueue[Any]] = {}
        self._held_outward: list[str] = []  # addresses
        self._held_inward: list[str] = []
        self._handlers: dict[int, Callable[..., None]] = {
            ANSWER: self._on_answer,
            HOLD: self._on_hold,
            RESET: self._on_reset,
        }
        network = Network(backend.io, bytes.fromhex(token))
        self._connection = network.dial(address, handshake.FAULTS, self)
        self._tell(HELLO, id, os.getpid(), backend.address)
        backend.add_observer(self)
        backend.network.on_dial = self._hold

    def received(self, data: Buffer) -> None:
        self._messages.feed(data)
        for kind, *fields in self._messages:
            self._handlers[kind](*fields)

    def _on_answer(self, number: int, answer: object) -> None:
        self._answers.pop(number).put(answer)

    def _on_hold(self, outward: list[str], inward: list[str]) -> None:
        self._held_outward, self._held_inward = outward, inward
        for connection, address in list(self._backend.network.connections.items()):
            self._hold(connection, address)
        self._tell(OBEYED)

    def _on_reset(self) -> None:
        for connection in list(self._backend.network.connections):
            connection.reset()
        self._tell(OBEYED)

    def closed(self, refused: bool, why: str = "") -> None:
        while self._answers:
            self._answers.popitem()[1].put(None)

    def procs_changed(self, roster: ProcRoster, running: bool) -> None:
        self._tell(MESH, pickle.dumps(roster), running)

    def call_started(self, actor: str, endpoint: str, tag: int) -> None:
        _watch_pauses(self._backend)
        if answer := self._ask(CALL, self._id, endpoint):
            raises, traps, slowdown = answer
            _stretch_var.set((time.monotonic(), slowdown))
            if traps:
                calls.Traps([*map(tuple, traps)], functools.partial(self._ask, SPRING))
            if raises:
                raise calls.injected_error(pickle.loads(raises))

    def call_finished(self, actor: str, endpoint: str, tag: int, raised: bool) -> None:
        started_s, slowdown = _stretch_var.get()
        if slowdown > 1:
            _real_sleep((time.monotonic() - started_s) * (slowdown - 1))
        calls.finish()

    def op_started(self, name: str) -> None:
        if answer := self._ask(CALL, self._id, name):
            raises, traps, _ = answer
            for _, number in traps:
                self._ask(SPRING, number)
            if raises:
                raise calls.injected_error(pickle.loads(raises))

    def _hold(self, connection: SocketConnection, address: str | None) -> None:
        # The dialler knows who is at the other end, so it holds both directions.
        connection.hold(address in self._held_outward, address in self._held_inward)

    def _tell(self, *message: object) -> None:
        self._connection.write(new_packer()(message))

    def _ask(self, kind: int, *fields: object) -> Any:
        number = next(self._numbers)
        answer = self._answers[number] = SimpleQueue()
        self._backend.io.flush_all()  # what the call has sent so far is out before it is struck
        self._tell(kind, number, *fields)
        return answer.get()


class _Disk:
    alive = True

    def covers(self, path: str) -> bool:
        return path.startswith(tempfile.tempdir or "\0")

    def before(self, size: int) -> None:
        calls.pause()


def _find_disk() -> _Disk | None:
    return None if context.call_var.get() is None else _Disk()


def _watch_pauses(backend: RealBackend) -> None:
    """So that `InCall` means the same moment here as in the simulator."""
    _watch_builtins(backend)
    if hasattr(torch := sys.modules.get("torch"), "save"):
        _watch_torch(torch)


@functools.cache
def _watch_torch(torch: Any) -> None:
    owner, name, _, stand_in = files.torch_stand_in(torch, _find_disk)
    setattr(owner, name, stand_in)


@functools.cache
def _watch_builtins(backend: RealBackend) -> None:
    tempfile.gettempdir()
    for owner, name, _, stand_in in files.stand_ins(_find_disk):
        setattr(owner, name, staticmethod(stand_in))
    time.sleep = staticmethod(_pausing_first(_real_sleep))
    new_doorbell = backend.doorbell

    def doorbell() -> Doorbell:
        bell = new_doorbell()
        bell.wait = _pausing_first(bell.wait)  # type: ignore[method-assign]
        return bell

    backend.doorbell = doorbell  # type: ignore[method-assign]


def _pausing_first(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def pausing(*args: Any) -> Any:
        calls.pause()
        return function(*args)

    return pausing
