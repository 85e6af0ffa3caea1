"""One actor as its proc sees it: an inbox and a life that runs starting, serving, ending, ended.

The cell decides, under the mailbox's lock; its executor runs the user's code. However an actor
ends, all that it owns is stopped first, then it cleans up, and only then is anyone told. Its one
`Ended` message to each proc that ever called it answers every call still open.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Final

from monarch.runtime import ids, messages
from monarch.runtime.errors import (
    ABANDONED,
    FAILED,
    STOPPED,
    Cause,
    MeshFailure,
    SupervisionError,
    format_traceback,
    headline,
)
from monarch.runtime.messages import (
    DETAIL,
    FLOOR,
    GATE,
    KEY,
    METHOD,
    NO_REPLY,
    ORIGIN,
    PAYLOAD,
    PORT,
    POSITION,
    REDIRECT,
    ROUTE,
    SENDER,
    TAG,
    Addressed,
    Ended,
    Envelope,
)
from monarch.runtime.proc.future import Future, on_done
from monarch.runtime.proc.instance import Instance, unhandled
from monarch.runtime.proc.pickling import NONE
from monarch.runtime.proc.serving.executor import Executor
from monarch.runtime.proc.serving.gates import Gates
from monarch.runtime.roster import ProcRoster, Roster
from monarch.runtime.routing import RouteMerger
from monarch.runtime.seam import Cancellable
from monarch.runtime.transport import Gauge
from monarch.runtime.util import Payload, end_fork, report
from monarch.shape import Shape

if TYPE_CHECKING:
    from monarch.runtime.proc.proc import Proc

# Of the time left to stop, what the children get, so that a stuck one leaves time to clean up.
CHILDREN_SHARE: Final = 0.75


class Cell(Instance):
    def __init__(
        self,
        proc: "Proc",
        key: str,
        roster: Roster,
        interleave: bool,
        spawn: Payload,
        gate: str | None,
    ) -> None:
        assert roster.creator is not None
        self._rank = ids.rank_of(proc.id)
        self.point = roster.point(self._rank)
        super().__init__(proc, f"{key}[{self.point.rank}]", roster.name)
        self.key = key
        self.roster = roster
        self.class_name = roster.class_name
        self.creator = roster.creator
        self.owner_proc = roster.creator.proc_id
        self.interleave = interleave
        self.inbox: deque[Envelope] = deque()
        self.active: dict[int, tuple[str, float]] = {}  # running calls: endpoint and start
        self.on_ending: list[Callable[[], None]] = []  # called once, under the lock
        self.at_gate: dict[str, deque[Envelope]] = {}  # by sender; the first awaits its gate
        self.failures: deque[MeshFailure] = deque()  # of its meshes, for `__supervise__`
        self.has_supervisor = False
        self.error: BaseException | None = None
        self.released = False  # its owner has stopped it or is gone, so a failure need not be kept
        self.callers: dict[str, None] = {self.owner_proc: None}
        self.routes = RouteMerger(self.accept)
        self.executor = Executor(self, spawn, gate)
        self._mailbox = proc.mailbox
        self._gauge = Gauge(proc.mailbox, key)
        self._open_calls = 0
        self._last_sender, self._last_port = "", NO_REPLY
        self._pings: list[Addressed] | None = []  # None once started
        self._deadline_s = 0.0
        self._timers: list[Cancellable] = []

    def __str__(self) -> str:
        return self.roster.describe(self._rank)

    @property
    def has_started(self) -> bool:
        return self._pings is None

    @property
    def queued_calls(self) -> int:
        return len(self.inbox) + sum(map(len, self.at_gate.values()))

    def procs(self) -> tuple[ProcRoster, Shape]:
        return self.roster.procs, self.roster.shape

    def accept(self, call: Envelope) -> None:
        assert call[KEY] == self.key and not self.ended
        if port := call[PORT]:
            # A sender's ports only grow, so this notices a call that is doubled or overtaken.
            assert port > self._last_port or call[SENDER] != self._last_sender, "calls out of order"
            self._last_sender, self._last_port = call[SENDER], port
            self._open_calls += 1
        self._gauge.add(call[ORIGIN], call[PAYLOAD])
        if observer := self.proc.backend.observer:
            observer.delivered(self.id, call[DETAIL][METHOD], call[DETAIL][TAG], call[SENDER])
        if call[DETAIL][FLOOR] and call[ROUTE] == messages.RELAYED:
            self.proc.answers.expect(call[ORIGIN], call[PORT], call[DETAIL][FLOOR])
        if self.at_gate and call[SENDER] in self.at_gate:
            self.at_gate[call[SENDER]].append(call)
        elif call[DETAIL][GATE]:
            self.at_gate[call[SENDER]] = deque([call])
            self._admit(call[SENDER])
        else:
            self.inbox.append(call)
            self.executor.wake()

    def _admit(self, sender: str) -> None:
        waiting = self.at_gate.get(sender)
        while waiting:
            if gate := waiting[0][DETAIL][GATE]:
                opened = self.proc.feature(Gates).gate(gate, self.key).opened
                if not opened._ready():
                    on_done(opened, partial(self._admit, sender))
                    return
            self.inbox.append(waiting.popleft())
            self.executor.wake()
        self.at_gate.pop(sender, None)

    def ping(self, message: Addressed) -> None:
        if self._pings is None:
            self.proc.answer_ping(message)
        else:
            self._pings.append(message)

    def supervise(self, failure: MeshFailure, escalate: bool) -> bool:
        if self.ending is not None:
            return self.ending.kind != STOPPED
        if self.has_supervisor:
            self.failures.append(failure)
            self.executor.wake()
        elif escalate:
            self.end(Cause(FAILED, *unhandled(failure)))
        return self.has_supervisor or escalate

    def end(
        self, cause: Cause, error: BaseException | None = None, budget_s: float | None = None
    ) -> None:
        with self._mailbox.lock:
            if self.ended:
                return
            cause = cause._replace(host=ids.host_name(self.proc.id), pid=self.proc.backend.pid)
            # An error of its own is not hidden by a stop, but one that the stop caused is.
            own_error = error is not None and not isinstance(error, SupervisionError)
            if self.ending is None or (self.ending.kind == STOPPED and own_error):
                first, self.ending, self.error = self.ending is None, cause, error
                if first:
                    budget_s = self.proc.settings.stop_timeout if budget_s is None else budget_s
                    self._deadline_s = self.proc.backend.now() + budget_s
                    self._timers.append(self._mailbox.call_later(budget_s, self._abandon))
                    self.stop_children()
                    self.executor.wake()
                    for callback in self.on_ending.copy():
                        callback()

    def _abandon(self) -> None:
        if self.ending is not None and self.ending.kind == STOPPED:
            self.ending = self.ending._replace(detail=ABANDONED)
        self.finish()

    # The rest is for the executor, which does not hold the lock.

    def started(self) -> None:
        if self.proc.is_inherited:
            end_fork(None)
        with self._mailbox.lock:
            if self.ending is None or self.ending.kind == STOPPED:
                pings, self._pings = self._pings or [], None
                if observer := self.proc.backend.observer:
                    observer.actor_started(self.id)
                for message in pings:
                    self.proc.answer_ping(message)

    def reply(self, call: Envelope, status: int, payload: Payload | None) -> None:
        """Closes a call. With no payload, the endpoint answers on its own port."""
        mailbox, port = self._mailbox, call[PORT]
        with mailbox.lock:
            self._gauge.remove(call[PAYLOAD])
            if port == NO_REPLY or (self.ending and (self.ended or self.ending.kind != STOPPED)):
                return
            assert self._open_calls > 0, "a call was answered twice"
            self._open_calls -= 1
            if redirect := call[DETAIL][REDIRECT]:
                if payload is not None:
                    reply = (messages.REPLY, redirect[1], call[POSITION], status, payload)
                    mailbox.send(redirect[0], reply, self.key)
                status, payload = messages.VALUE, NONE
            if payload is not None:
                reply = (messages.REPLY, port, call[POSITION], status, payload)
                send = self.proc.answers.send if call[DETAIL][FLOOR] else mailbox.send
                send(call[ORIGIN], reply, self.key)

    def fail(self, error: BaseException, where: str) -> None:
        if self.proc.is_inherited:
            end_fork(error)
        cause = Cause(FAILED, f"{where} raised {headline(error)}", format_traceback(error))
        if isinstance(error, SystemExit):
            code = error.code or 0
            cause = cause._replace(exit_code=code if isinstance(code, int) else 1)
        self.end(cause, error)

    def stop_children(self) -> Future[None]:
        with self._mailbox.lock:
            left_s = max(0.0, self._deadline_s - self.proc.backend.now())
            return self.stop_owned(f"its owner, {self}, ended", left_s * CHILDREN_SHARE)

    def cleaning_up(self) -> None:
        def overdue() -> None:
            report(f"{self}: __cleanup__ was abandoned after {timeout_s:g} s (cleanup_timeout)")
            self.finish()

        timeout_s = self.proc.settings.cleanup_timeout
        with self._mailbox.lock:
            if not self.ended:
                self._timers.append(self._mailbox.call_later(timeout_s, overdue))

    def finish(self) -> None:
        if self.proc.is_inherited:
            end_fork(None)
        with self._mailbox.lock:
            if self.ended:
                return
            assert self.ending is not None
            self.ended = True
            for timer in self._timers:
                timer.cancel()
            if self.ending.kind == STOPPED:
                for failure in self.failures:
                    report(f"{self} stopped before it heard of this:\n{failure.report()}")
            self.inbox.clear()
            self.at_gate.clear()
            self.proc.feature(Gates).actor_ended(self.key, self.ending)
            self._gauge.release()
            self.stop_children()  # any that `__cleanup__` made
            cause = self.ending._replace(witnessed=self._open_calls > 0)
            self.proc.answers.before_ending(self.key)
            for caller in self.callers:
                self._mailbox.send(caller, Ended(self.proc.id, self.key, cause), self.key)
            if observer := self.proc.backend.observer:
                observer.actor_ended(self.id, cause)
            self.proc.cells.ended(self, cause)
