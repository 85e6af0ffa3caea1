"""How a node talks to the rest of its job. Each proc and each host agent has one mailbox.

**The promise.** A message reaches its peer exactly once and in its lane's order, or else that peer
is declared gone. That verdict is final, and nothing from a gone peer is delivered after it.
Addresses and deaths both come from the host agent, to those that `watch`.

**The lock.** One re-entrant lock guards the mailbox and all the runtime state of its node.
Handlers, listeners and timers run with it held. Other callers take it first, and the methods that
need it assert so. Its holder does not wait for another node, start a process or run user code.

**Ctrl-C.** KeyboardInterrupt can land between any two lines that the main thread runs, the lock
held or not. We do not mask it, since that would cost each call two system calls. Instead a section
that changes state and then sends follows one rule: it records first, and the step that is left must
be safe to do twice. If it is interrupted, it has the I/O thread or the next send do that step, and
lets the interrupt go on. So a link keeps a frame before writing it, and resets the connection to
have it sent whole; a dial or a watch is simply tried again; and a numbered cast or switch is
repeated, since its receiver heeds each number once. The interrupted call may or may not have been
sent, and every later one works. A user's own signal handler needs none of this, since it is held
back until the lock is free (`util/critical.py`).

**Forgetting.** Most verdicts are kept only in a bounded cache. Whoever asks about one that has been
forgotten learns it again, after a timeout. A verdict that rests on silence alone is kept for good,
since that peer may be alive and come back.
"""

import traceback
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any, Final

from monarch.runtime import ids
from monarch.runtime.errors import DIED, Cause, clip, headline
from monarch.runtime.messages import (
    KINDS,
    LINK_QUEUE,
    Addressed,
    CallBack,
    Envelope,
    Found,
    GaveUp,
    Gone,
    Listening,
    M,
    Parcel,
    Pause,
    Resume,
    Watch,
)
from monarch.runtime.seam import Backend, Cancellable, Connection
from monarch.runtime.transport.bulk import Borrowed, Placement
from monarch.runtime.transport.link import Traffic
from monarch.runtime.transport.offers import Offers
from monarch.runtime.transport.peering import Peer
from monarch.runtime.transport.reader import Reader
from monarch.runtime.util import OwnLock, Recent, guarding_locks, new_packer

# How long a node that has broken down stays up, so that the cause can get out.
LAST_WORDS_S: Final = 0.5

Handler = Callable[[str, Any], None]


class _Timer:
    """Cancelling under the lock is final, even if the backend is already about to fire."""

    def __init__(self, mailbox: "Mailbox", delay_s: float, callback: Callable[[], None]) -> None:
        self._mailbox = mailbox
        self._callback: Callable[[], None] | None = callback
        self._scheduled = mailbox.backend.call_later(delay_s, self._fire)

    def cancel(self) -> None:
        self._callback = None
        self._scheduled.cancel()

    def _fire(self) -> None:
        with self._mailbox.lock:
            callback, self._callback = self._callback, None
            if callback is not None:
                callback()


class _Patience:
    """A timer that runs in short steps, so that a freeze of its own process costs it only one."""

    _STEPS: Final = 10

    def __init__(self, mailbox: "Mailbox", delay_s: float, callback: Callable[[], None]) -> None:
        self._new_step = partial(_Timer, mailbox, delay_s / self._STEPS)
        self._callback = callback
        self._steps_left = self._STEPS
        self._step = self._new_step(self._end_step)

    def cancel(self) -> None:
        self._step.cancel()

    def _end_step(self) -> None:
        self._steps_left -= 1
        if self._steps_left:
            self._step = self._new_step(self._end_step)
        else:
            self._callback()


class Mailbox:
    def __init__(self, backend: Backend, id: str) -> None:
        self.backend = backend
        self.settings = backend.settings
        self.id = id
        self.host = ids.host_of(id)
        self.lock = OwnLock()
        # Whether the calling thread holds the lock. Methods that need it assert this.
        self.is_locked: Callable[[], bool] = self.lock._is_owned  # type: ignore[attr-defined]
        backend.is_locked = self.is_locked
        guarding_locks.add(self.lock)
        self.pack = new_packer()
        self.traffic = Traffic()
        # By kind. `on` fills them for records, and calls and replies come as they are.
        self.handlers: dict[int, Handler] = {}
        self.placers: dict[int, Callable[[str, Any], Placement | None]] = {}
        self.on(Found, lambda _, found: self.found(found.proc, found.address))
        self.on(Gone, lambda _, gone: self.mark_gone(gone.id, gone.cause))
        self.on(Pause, lambda _, pause: self._pause(pause.proc, pause.queue))
        self.on(Resume, lambda _, resume: self.unblock(resume.proc, resume.queue))
        self.on(Parcel, lambda _, parcel: self.offers.on_parcel(parcel))
        self.on(CallBack, lambda _, request: self.call_back(request.insider))
        self.ask_for_call: Callable[[CallBack], object] = partial(self.send, self.host)
        self.on_gone: list[Callable[[str, Cause], None]] = []
        self.subscribe: Callable[[str], None] = self._ask_agent
        self.full: dict[tuple[str, str | int], None] = {}  # (peer, queue) that senders wait for
        self.waiting: list[Callable[[], bool]] = []
        self.address = ""
        self.is_broken = False
        self.on_broken: Callable[[Cause], None] = self.close
        self._peers: dict[str, Peer] = {}
        self._watched: dict[str, str | None] = {}  # with a proc's address, once known
        self._within: dict[str, dict[str, None]] = {}  # host or launch: the ids we hold inside it
        self._gone: Recent[str, Cause] = Recent()
        self._presumed_gone: dict[str, Cause] = {}
        self._closed_by: Cause | None = None

    @cached_property
    def offers(self) -> Offers:
        return Offers(self)

    def on(self, record: type[M], handler: Callable[[str, M], None]) -> None:
        """Gives each message of that kind to `handler`, after the id of the peer that sent it."""
        self.handlers[KINDS[record]] = handler

    def place(self, record: type[M], placer: Callable[[str, M], Placement | None]) -> None:
        """Lets `placer` say where a large payload should land. It sees the message without one."""
        self.placers[KINDS[record]] = placer

    def open(self) -> None:
        """Starts listening; call it when the handlers are in place."""
        with self.lock:
            self.address = self.backend.listen(self._accept)
            if self.id != self.host:
                self.send(self.host, Listening(self.address, self.backend.pid))

    def close(self, cause: Cause) -> None:
        """From now on, everyone else counts as gone."""
        assert self.is_locked()
        if self._closed_by is None:
            self._closed_by = cause
            for host in [id for id in self._within if ids.is_host(id)]:
                self._bury(host, cause)

    def send(self, peer_id: str, message: Envelope, lane: Hashable = None) -> bool:
        """False if the peer is gone. Never waits: see `full` for when a sender should."""
        assert self.is_locked()
        if type(message) is not tuple and type(message) is not Addressed:
            message = (KINDS[type(message)], *message)
        peer = self._peers.get(peer_id)
        if peer is None:
            if self.fate(peer_id):
                return False
            try:
                peer = self._add_peer(peer_id)
                peer.connect()
            except BaseException:
                self.call_later(0, partial(self._dial_again, peer_id))  # Ctrl-C cut it short
                raise
            if peer.forgotten:
                return False
        link = peer.link
        link.send(message, lane)
        if (
            link.queued_bytes > self.settings.max_queued_bytes
            and (peer_id, LINK_QUEUE) not in self.full
        ):
            self.full[peer_id, LINK_QUEUE] = None
            link.request_ack()
        return True

    def connect(self, peer_id: str) -> None:
        """Opens a link with nothing to send on it yet."""
        assert self.is_locked()
        if not self.fate(peer_id):
            (self._peers.get(peer_id) or self._add_peer(peer_id)).connect()

    def call_back(self, insider: str) -> None:
        if cause := self.fate(insider):
            self.tell_given_up(insider, f"it gave this side up for dead: {cause.summary}")
        self.connect(insider)

    def recall(self, peer_id: str, payload: Borrowed) -> None:
        assert self.is_locked()
        if peer := self._peers.get(peer_id):
            peer.link.recall(payload)

    def watch(self, id: str) -> None:
        """`on_gone` will hear when that proc, launch or host ends; for a launch, each proc too."""
        assert self.is_locked()
        if id not in self._watched and not self.fate(id):
            try:
                self._watched[id] = None
                self._index(id)
                self.subscribe(id)
            except BaseException:
                self.call_later(0, partial(self.subscribe, id))  # asking twice does no harm
                raise

    def fate(self, id: str) -> Cause | None:
        """Why it is gone, if we know that it is."""
        if self._gone or self._presumed_gone:
            for each in (id, ids.launch_of(id), ids.host_of(id)):
                if cause := self._verdict(each):
                    return cause
        return self._closed_by

    def found(self, proc: str, address: str) -> None:
        if proc in self._watched:
            self._watched[proc] = address
        if peer := self._peers.get(proc):
            peer.found(address)

    def mark_gone(self, id: str, cause: Cause) -> None:
        assert self.is_locked()
        if id == self.host:
            self.close(cause)  # without our agent, no death would ever be reported
        elif not self._verdict(id) and self._closed_by is None:
            self._bury(id, cause)

    def call_later(self, delay_s: float, callback: Callable[[], None]) -> Cancellable:
        return _Timer(self, delay_s, callback)

    def give_up_after(self, delay_s: float, callback: Callable[[], None]) -> Cancellable:
        """As `call_later`, for a wait for a message, which a frozen node could not have read."""
        return _Patience(self, delay_s, callback)

    def once_within(self, timeout_s: float, then: Callable[[], None]) -> Callable[[], None]:
        """`then` runs once: at the first call of the result, or when the time is up."""
        due = [then]

        def now() -> None:
            timer.cancel()
            if due:
                due.pop()()

        timer = self.call_later(timeout_s, now)
        return now

    def when(self, check: Callable[[], bool]) -> None:
        """Calls `check` now and whenever a queue may have shrunk, until it returns True."""
        assert self.is_locked()
        if not check():
            self.waiting.append(check)

    def when_drained(self, timeout_s: float, then: Callable[[], None]) -> None:
        """Calls back once all that was sent has arrived, or the time is up."""
        links = [peer for peer in self._peers.values() if not peer.link.drained]
        for peer in links:
            peer.link.request_ack()

        def finish() -> None:
            links.clear()
            then()

        def check() -> bool:
            while links and (links[-1].forgotten or links[-1].link.drained):
                links.pop()
            if not links:
                drained()
            return not links

        drained = self.once_within(timeout_s, finish)
        self.when(check)

    def unblock(self, peer_id: str, queue: str | int) -> None:
        self.full.pop((peer_id, queue), None)
        self._recheck()

    # The rest serves peering.py and reader.py.

    def break_down(self, error: Exception) -> None:
        """Taking in a message raised, through a bug of ours or for lack of memory.

        That message is lost and its sender is not to blame. So it is this node that fails, and
        until it has, it takes in nothing that could pass the lost message.
        """
        if not self.is_broken:
            self.is_broken = True
            summary = f"Monarch could not handle a message in {self.id}: {headline(error)}"
            detail, host = clip("".join(traceback.format_exception(error))), ids.host_name(self.id)
            self.on_broken(Cause(DIED, summary, detail, host, self.backend.pid))

    def tell_given_up(self, id: str, why: str) -> None:
        """Through the agents. It may have reached us by relay alone, and would wait for ever."""
        if ids.is_proc(id) and ids.is_proc(self.id):
            cause = Cause(
                DIED, why, host=ids.host_name(self.id), pid=self.backend.pid, presumed=True
            )
            self.send(self.host, GaveUp(id, self.id, cause))

    def acknowledged(self, peer: Peer) -> None:
        if peer.link.queued_bytes <= self.settings.max_queued_bytes // 2:
            self.unblock(peer.id, LINK_QUEUE)

    def peer_calling(self, id: str) -> Peer:
        peer = self._peers.get(id)
        if peer is None:
            peer = self._add_peer(id)
            if not ids.is_host(id) and ids.launch_of(id) not in self._watched:
                self.watch(id)
        return peer

    def _accept(self, connection: Connection) -> Reader:
        reader = Reader(self)
        reader.connection = connection
        return reader

    def _add_peer(self, id: str) -> Peer:
        assert id not in self._peers
        peer = self._peers[id] = Peer(self, id)
        self._index(id)
        if id == self.id:
            peer.address = self.address
        elif not ids.is_host(id):
            peer.address = self._watched.get(id)
        elif id != self.host:
            self.watch(id)
        return peer

    def _dial_again(self, id: str) -> None:
        if (peer := self._peers.get(id)) and peer.link.connection is None:
            peer.dial()

    def _ask_agent(self, id: str) -> None:
        self.send(self.host, Watch(id, self.settings.host_liveness_timeout))

    def _pause(self, peer_id: str, queue: str | int) -> None:
        if not self.fate(peer_id):
            self.full[peer_id, queue] = None

    def _recheck(self) -> None:
        checks, self.waiting = self.waiting, []
        for check in checks:
            self.when(check)

    def _index(self, id: str) -> None:
        while id:
            outer = ids.launch_of(id)  # a launch's is its host, and a host's is empty
            self._within.setdefault(outer or id, {})[id] = None
            id = outer

    def _unindex(self, id: str) -> None:
        outer = ids.launch_of(id)
        siblings = self._within.get(outer, {})
        siblings.pop(id, None)
        # Nobody will tell us of the end of a launch or host that we do not watch.
        if outer and not siblings and outer not in self._watched:
            self._within.pop(outer, None)
            self._unindex(outer)

    def _verdict(self, id: str) -> Cause | None:
        return self._gone.get(id) or self._presumed_gone.get(id)

    def _bury(self, id: str, cause: Cause) -> None:
        if cause.presumed:
            self._presumed_gone[id] = cause
        else:
            self._gone.remember(id, cause)
        self._drop(id)
        self._unindex(id)
        for key in [key for key in self.full if ids.contains(id, key[0])]:
            del self.full[key]
        for listener in self.on_gone:
            listener(id, cause)
        self._recheck()

    def _drop(self, id: str) -> None:
        self._watched.pop(id, None)
        if peer := self._peers.pop(id, None):
            peer.forget()
        for inner in self._within.pop(id, ()):
            self._drop(inner)
