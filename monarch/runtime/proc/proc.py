"""One proc's runtime: its mailbox and everything that hangs on it."""

import itertools
import os
import weakref
from collections.abc import Callable
from typing import Any, Final, NoReturn, TypeVar

from monarch.runtime import messages
from monarch.runtime.errors import FAILED, STOPPED, Cause
from monarch.runtime.messages import (
    Addressed,
    Dying,
    StopDetail,
)
from monarch.runtime.proc import context
from monarch.runtime.proc.calling import Calls, Ports
from monarch.runtime.proc.future import Future, all_done, on_done
from monarch.runtime.proc.instance import Instance
from monarch.runtime.proc.owning import ACTORS_SHARE, OwnedMeshes
from monarch.runtime.proc.pickling import NONE, Serializer
from monarch.runtime.proc.serving import Cells
from monarch.runtime.roster import ProcRoster
from monarch.runtime.routing import Router
from monarch.runtime.routing.tree import Answers, TreeOrigin
from monarch.runtime.seam import Backend
from monarch.runtime.transport import Mailbox

T = TypeVar("T")

_DRAIN_TIMEOUT_S: Final = 1.0


FORKED: Final = (
    "this process is a fork, such as a DataLoader's worker. It can call its parent's actors, but"
    " the Futures and receivers that it inherited, and the right to stop a mesh, stay with the"
    " parent"
)
_procs: "weakref.WeakSet[Proc]" = weakref.WeakSet()


def _refuse(*_: object) -> NoReturn:
    raise RuntimeError(FORKED)


class _Refusal:
    __enter__ = __exit__ = _refuse


def _disown_procs() -> None:
    for proc in _procs:
        proc.disown()


def _prepare_to_fork() -> None:
    if (running := context.running()) is not None:
        running.proc.serializer.scripts.prepare_to_fork()


os.register_at_fork(before=_prepare_to_fork, after_in_child=_disown_procs)


class Proc:
    is_inherited = False  # this is a fork's copy of it
    gpu: int | None = None  # the one that its bootstrap chose, on which its actors start
    log_level: int | None = None  # from `logging_option`

    def __init__(
        self,
        backend: Backend,
        id: str,
        controller: str,
        launcher: str,
        make_root: Callable[["Proc"], Instance],
    ) -> None:
        self.backend = backend
        self.settings = backend.settings
        self.id = id
        self.job = backend.job
        self.controller = controller
        self.ready = False  # its bootstrap has run
        self.port_numbers = itertools.count(1)
        self.mailbox = Mailbox(backend, id)
        backend.machine = backend.machine or self.mailbox.host
        self.serializer = Serializer(self, launcher)
        self.tree = TreeOrigin(self.mailbox, lambda port: self.calls.is_awaited(port))
        self.router = Router(self.mailbox, self.tree, self.port_numbers)
        self.answers = Answers(self.mailbox)
        self.owned = OwnedMeshes(self)  # before the calls, so that a caller can replace at once
        self.calls = Calls(self)
        self.ports = Ports(self)
        self.cells = Cells(self)
        self.root = make_root(self)
        self.roster = ProcRoster.of_one(self.job, self.root.name, id)
        self.passed_on: dict[str, Any] = {}  # settings for new procs, whatever its own become
        self._features: dict[object, Any] = {}
        self._pings: list[Addressed] = []
        _procs.add(self)
        self.before_exit: list[Callable[[], None]] = []  # called once everything has stopped

    def feature(self, kind: Callable[["Proc"], T]) -> T:
        """This proc's one instance of a part that is built on the runtime, such as RDMA."""
        if kind not in self._features:
            with self.mailbox.lock:
                if kind not in self._features:
                    self._features[kind] = kind(self)
        feature: T = self._features[kind]
        return feature

    def disown(self) -> None:
        """In a fork, where a handle speaks as a new proc. What needs this one's lock raises."""
        self.is_inherited = True
        self._features = {}
        self.mailbox.lock._at_fork_reinit()  # type: ignore[attr-defined]
        self.mailbox.lock = _Refusal()  # type: ignore[assignment]
        vars(self.backend).update(doorbell=_refuse, on_await=_refuse)

    def become_ready(self) -> None:
        with self.mailbox.lock:
            self.ready = True
            self.cells.start_all()
            while self._pings:
                self.answer_ping(self._pings.pop())

    def on_message(self, message: Addressed) -> None:
        if message.kind == messages.STOP:
            reason, budget_s = StopDetail(*message.detail)
            self.exit(Cause(STOPPED, reason), budget_s)
        elif self.ready or message.origin == self.id:
            self.answer_ping(message)
        else:
            self._pings.append(message)

    def answer_ping(self, ping: Addressed) -> None:
        reply = (messages.REPLY, ping.port, ping.position, messages.VALUE, NONE)
        self.mailbox.send(ping.origin, reply)

    def undeliverable(self, sender_id: str, key: str, cause: Cause) -> None:
        """A one-way message came back. That fails its sender, unless it owns the receiver."""
        for sender in (self.root, *self.cells.running.values()):
            if sender.id == sender_id and not self.owned.is_owner(sender, key):
                summary = f"a message that it sent to {key} was undeliverable"
                sender.end(Cause(FAILED, summary, f"{key}: {cause}"))

    def wind_down(self, cause: Cause, budget_s: float) -> Future[None]:
        """Stops all that runs here or is owned from here."""
        self.root.ending = cause
        stops = [self.root.stop_owned(cause.summary, budget_s)]
        if self.ready and cause.kind == STOPPED:  # else they die with it, which is a failure
            stops.append(self.cells.stop_all(cause.summary, budget_s))
        return all_done(self.backend, "everything to stop", stops)

    def exit(self, cause: Cause, budget_s: float) -> None:
        if self.root.ending is not None:
            return
        code = int(cause.kind != STOPPED)
        if code:
            self.mailbox.send(self.mailbox.host, Dying(cause, budget_s))

        def drain() -> None:
            for callback in self.before_exit:
                callback()
            self.mailbox.when_drained(_DRAIN_TIMEOUT_S, lambda: self.backend.exit(code))

        on_done(self.wind_down(cause, budget_s * ACTORS_SHARE), drain)
