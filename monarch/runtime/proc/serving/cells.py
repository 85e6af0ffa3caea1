"""The actors of one proc, and the delivery of the messages that are addressed to them.

A message names its actor by a key, which is in one of three states here. If that actor is running,
its cell gets the message. If it has ended, the message bounces. If the key is unknown, the message
waits for `message_delivery_timeout`, since a reference to a mesh can travel faster than its spawn.

A failed actor is also kept until its owner stops or replaces it. While one is, the proc refuses new
spawns, as its state may be what broke.
"""

from functools import partial
from typing import TYPE_CHECKING

from monarch.runtime import ids, messages
from monarch.runtime.errors import FAILED, REFUSED, STOPPED, Cause
from monarch.runtime.messages import (
    KEY,
    KIND,
    ORIGIN,
    ROUTE,
    Addressed,
    Envelope,
    SpawnDetail,
    StopDetail,
)
from monarch.runtime.proc.future import Future, Promise, all_done
from monarch.runtime.proc.serving.cell import Cell
from monarch.runtime.proc.serving.gates import NO_SUCH_ACTOR, Gates
from monarch.runtime.roster import unpack_roster
from monarch.runtime.seam import Cancellable
from monarch.runtime.util import Recent

if TYPE_CHECKING:
    from monarch.runtime.proc.proc import Proc


class Cells:
    def __init__(self, proc: "Proc") -> None:
        self.running: dict[str, Cell] = {}
        self._proc = proc
        self._mailbox = proc.mailbox
        self._ended: Recent[str, Cause] = Recent()
        self.failed: dict[str, Cell] = {}  # until the owner stops or replaces them
        # A reference can travel faster than the spawn, so messages for an unknown key wait.
        self._early: dict[str, tuple[list[Addressed], Cancellable]] = {}
        self._on_ended: dict[str, Promise[None]] = {}
        for kind in (messages.CALL, messages.SPAWN, messages.PING, messages.STOP, messages.SWITCH):
            proc.mailbox.handlers[kind] = self._on_message
        proc.mailbox.on_gone.append(self._on_gone)

    def start_all(self) -> None:
        for cell in list(self.running.values()):
            cell.executor.start()

    def stop_all(self, reason: str, budget_s: float) -> Future[None]:
        for key, cell in list(self.running.items()):
            self._on_ended.setdefault(key, Promise(self._proc.backend, cell))
            cell.end(Cause(STOPPED, reason), budget_s=budget_s)
        return all_done(self._proc.backend, "actors to stop", list(self._on_ended.values()))

    def fate(self, key: str) -> Cause | None:
        """Why that actor has ended, if this proc still knows."""
        return self._ended.get(key) or (self.failed[key].ending if key in self.failed else None)

    @property
    def has_forgotten(self) -> bool:
        """If so, an actor that is unknown here may have ended, rather than be on its way."""
        return self._ended.has_forgotten

    def ended(self, cell: Cell, cause: Cause) -> None:
        del self.running[cell.key]
        self._ended.remember(cell.key, cause)
        if cause.kind == FAILED and not cell.released:
            self.failed[cell.key] = cell
        if promise := self._on_ended.pop(cell.key, None):
            promise.resolve()

    def _on_message(self, _: str, envelope: Envelope) -> None:
        cell = self.running.get(envelope[KEY])
        if cell is None:
            self._for_no_cell(Addressed._make(envelope))
            return
        cell.callers[envelope[ORIGIN]] = None
        if envelope[ROUTE] != messages.ONLY_ROUTE:
            cell.routes.add(envelope)
        elif envelope[KIND] == messages.CALL:
            cell.accept(envelope)
        elif (message := Addressed._make(envelope)).kind == messages.PING:
            cell.ping(message)
        elif message.kind == messages.STOP:
            reason, budget_s = StopDetail(*message.detail)
            cell.released = True
            cell.end(Cause(STOPPED, reason), budget_s=budget_s)

    def _for_no_cell(self, message: Addressed) -> None:
        key = message.key
        if key == messages.PROC_KEY:
            self._proc.on_message(message)
        elif cause := self.fate(key):
            if message.kind == messages.STOP:
                self.failed.pop(key, None)
            self._bounce(message, cause)
        elif message.kind == messages.SPAWN:
            self._spawn(message)
        else:
            if key not in self._early:
                timeout_s = self._mailbox.settings.message_delivery_timeout
                timer = self._mailbox.give_up_after(timeout_s, partial(self._expire, key))
                self._early[key] = ([], timer)
            self._early[key][0].append(message)

    def _spawn(self, message: Addressed) -> None:
        key, detail = message.key, SpawnDetail(*message.detail)
        roster = unpack_roster(detail.roster)
        is_ours = roster.address(ids.rank_of(self._proc.id)) == (self._proc.id, key)
        assert is_ours, "a spawn reached the wrong proc"
        cell = Cell(self._proc, key, roster, detail.interleave, message.payload, detail.gate)
        if refusal := self._refusal(cell):
            self._ended.remember(key, refusal)
            self._proc.feature(Gates).actor_ended(key, refusal)
            self._bounce(message, refusal)
        else:
            self.running[key] = cell
            if observer := self._proc.backend.observer:
                observer.actor_spawned(cell.id, self._proc.id)
            if cell.owner_proc != self._proc.id:
                self._mailbox.watch(cell.owner_proc)
            if self._proc.ready or cell.owner_proc == self._proc.id:  # the bootstrap's own actors
                cell.executor.start()
        if key in self._early:
            early, timer = self._early.pop(key)
            timer.cancel()
            for waiting in early:
                self._on_message("", waiting)

    def _is_client(self) -> bool:
        return self._proc.id == ids.client_of(self._mailbox.host)

    def _refusal(self, cell: Cell) -> Cause | None:
        if self._proc.root.ending is not None:
            return self._proc.root.ending
        if cause := self._mailbox.fate(cell.owner_proc):
            return Cause(REFUSED, f"its owner is gone: {cause.summary}")
        is_replacement = cell.key != cell.roster.key
        if self.failed and not is_replacement and not self._is_client():
            failed = next(iter(self.failed.values()))
            summary = (
                f"error spawning actor mesh: {failed} has failed on this proc;"
                " stop that mesh or replace its failed ranks first"
            )
            return Cause(REFUSED, summary, str(failed.ending))
        return None

    def _expire(self, key: str) -> None:
        for message in self._early.pop(key)[0]:
            self._bounce(message, NO_SUCH_ACTOR)

    def _bounce(self, message: Addressed, cause: Cause) -> None:
        # In that actor's lane, behind any large reply that is still on its way.
        ended = messages.bounce(message, self._proc.id, cause)
        self._mailbox.send(message.origin, ended, message.key)

    def _on_gone(self, id: str, cause: Cause) -> None:
        for key in [key for key, cell in self.failed.items() if ids.contains(id, cell.owner_proc)]:
            del self.failed[key]
        for cell in list(self.running.values()):
            cell.callers.pop(id, None)
            if ids.contains(id, cell.owner_proc):
                cell.released = True
                kind = STOPPED if cause.kind == STOPPED else FAILED
                cell.end(Cause(kind, f"its owner is gone: {cause.summary}"))
