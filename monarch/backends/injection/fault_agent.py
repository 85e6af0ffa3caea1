"""A real node's part in `monarch run --faults`: it reports to the director, and obeys it."""

import functools
import itertools
import os
import pickle
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any, Final

from monarch.backends.injection.from_afar import DirectorLine, SpareLine, serve_far_host
from monarch.backends.injection.kinds import (
    ANSWER,
    CALL,
    HELLO,
    HOLD,
    MESH,
    MOMENT,
    OBEYED,
    REACH,
    RESET,
    SPRING,
    TAKE,
)
from monarch.backends.net import SocketConnection
from monarch.backends.node import RealBackend
from monarch.faults import calls, files, gradients, moments, writers
from monarch.faults.imports import ImportWatcher
from monarch.faults.kinds import AtWrite, BadGradient, DiskError, Fault
from monarch.faults.slowdowns import stretch
from monarch.runtime import ids
from monarch.runtime.proc import context
from monarch.runtime.roster import ProcRoster
from monarch.runtime.seam import Doorbell, Observer
from monarch.runtime.util import Buffer, new_packer, new_unpacker, set_attribute, uninterrupted

_stretch_var: ContextVar[tuple[float, Any]] = ContextVar("monarch_stretch", default=(0.0, ()))
_real_sleep: Final = time.sleep


class FaultAgent(Observer):
    """Observes the node's calls, and receives the director's messages."""

    def __init__(self, backend: RealBackend, id: str, line: DirectorLine) -> None:
        self.scratch = line.scratch
        self.open_traps: list[calls.Traps] = []
        self._backend = backend
        self._id = id
        self._pid = os.getpid()
        self._messages = new_unpacker()
        self._numbers = itertools.count()
        self._answers: dict[int, SimpleQueue[Any]] = {}
        self._held_outward: list[str] = []  # addresses
        self._held_inward: list[str] = []
        self._handlers: dict[int, Callable[..., object]] = {
            ANSWER: self._on_answer,
            HOLD: self._on_hold,
            RESET: self._on_reset,
            REACH: lambda host: SpareLine(backend, host, line),
        }
        self._is_closed = False
        if (is_far := line.job is not None) and ids.is_host(id):
            serve_far_host(backend, id, line)
        self._connection = line.dial(backend, self)
        self._tell(HELLO, id, os.getpid(), backend.address, is_far)
        backend.network.under_faults = {"scratch": line.scratch, "job": backend.job}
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
        self._is_closed = True
        while self._answers:
            self._answers.popitem()[1].put(None)

    def procs_changed(self, roster: ProcRoster, running: bool) -> None:
        self._tell(MESH, pickle.dumps(roster), running)

    def call_started(self, actor: str, endpoint: str, tag: int) -> None:
        _watch(self, self._backend)
        if answer := self._ask(CALL, self._id, endpoint):
            raises, traps, slowdowns = answer
            _stretch_var.set((time.monotonic(), slowdowns))
            if traps:
                calls.Traps(
                    [*map(tuple, traps)], functools.partial(self._ask, SPRING), self.open_traps
                )
            if raises:
                raise calls.injected_error(pickle.loads(raises))

    def call_finished(self, actor: str, endpoint: str, tag: int, raised: bool) -> None:
        started_s, slowdowns = _stretch_var.get()
        if slowdowns:
            taken_s = time.monotonic() - started_s
            _real_sleep(max(0.0, stretch(taken_s, slowdowns) - taken_s))
        calls.finish()

    def op_started(self, name: str) -> None:
        self._meet(self._ask(CALL, self._id, name))

    def can_ask(self) -> bool:
        """Neither the I/O thread, a fork, nor a main thread that is exiting would be answered."""
        if os.getpid() != self._pid or self._backend.io.is_handling():
            return False
        is_main = threading.current_thread() is threading.main_thread()
        return context.call_var.get() is not None or not is_main

    def reached(self, moment: str, path: str = "") -> None:
        if self.can_ask():
            self._meet(self._ask(MOMENT, self._id, moment, os.fsencode(path)))

    def take(self, kind: type[Fault], takes: bool = True) -> Fault | None:
        answer = self.can_ask() and self._ask(TAKE, self._id, kind.__name__, takes)
        return kind({}, **pickle.loads(answer)) if answer else None

    def _meet(self, answer: Any) -> None:
        if answer:
            raises, traps, _ = answer
            for _, number in traps:
                self._ask(SPRING, number)
            if raises:
                raise calls.injected_error(pickle.loads(raises))

    def _hold(self, connection: SocketConnection, address: str | None) -> None:
        # The dialler knows who is at the other end, so it holds both directions.
        connection.hold(address in self._held_outward, address in self._held_inward)

    @uninterrupted  # a handler that raised in here would reset a connection that nobody redials
    def _tell(self, *message: object) -> None:
        self._connection.write(new_packer()(message))

    def _ask(self, kind: int, *fields: object) -> Any:
        if self._is_closed:
            return None
        number = next(self._numbers)
        answer = self._answers[number] = SimpleQueue()
        self._backend.io.flush_all()  # what the call has sent so far is out before it is struck
        self._tell(kind, number, *fields)
        return None if self._is_closed else answer.get()


class _Disk:
    alive = True

    def __init__(self, agent: FaultAgent) -> None:
        self._agent = agent

    def covers(self, path: str) -> bool:
        in_scratch = any(f"{path}/".startswith(f"{folder}/") for folder in self._agent.scratch)
        return in_scratch or path.startswith(tempfile.tempdir or "\0")

    def before(self, size: int, path: str) -> None:
        calls.pause_for_disk(self._agent.open_traps)
        self._agent.reached(AtWrite.__name__, path)
        if size:
            files.fail_if_struck(self._agent.take(DiskError))

    def making(self, change: str, path: str, source: str = "") -> AbstractContextManager[None]:
        return nullcontext()

    def writing(self, descriptor: int, size: int, offset: int | None) -> None:
        """A real disk needs no record of what has been synced."""


def _watch_library(agent: FaultAgent, find_disk: files.FindDisk, module: Any) -> None:
    stand_ins = [writers.STAND_INS[module.__name__](module, find_disk)]
    if module.__name__ == "torch":
        stand_ins += moments.torch_stand_ins(module, agent.reached)
        stand_ins.append(
            gradients.torch_stand_in(module, lambda takes: bool(agent.take(BadGradient, takes)))
        )
    for owner, name, _, stand_in in stand_ins:
        set_attribute(owner, name, stand_in)


@functools.cache
def _watch(agent: FaultAgent, backend: RealBackend) -> None:
    """So that a trigger means the same moment here as in the simulator."""
    tempfile.gettempdir()
    find_disk = writers.except_aside(lambda: _Disk(agent) if agent.can_ask() else None)
    for owner, name, _, stand_in in files.stand_ins(find_disk):
        setattr(owner, name, staticmethod(stand_in))
    watcher = ImportWatcher(writers.STAND_INS, functools.partial(_watch_library, agent, find_disk))
    sys.meta_path.insert(0, watcher)
    watcher.catch_up()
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
