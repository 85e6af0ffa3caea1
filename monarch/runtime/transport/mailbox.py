"""A node's door to the rest of the job. Each proc and each host agent has one.

A mailbox promises that an envelope reaches its peer exactly once and in its lane's order, or
else that the peer is declared gone. That verdict is final, and nothing from a gone peer is
delivered after it. Addresses and deaths both come from the host agent, to those that `watch`.

One lock guards the mailbox and all the runtime state of its node. Handlers, listeners and timers
run with it held; other callers take it first. Nobody blocks or runs user code while holding it.
"""

import threading
from collections.abc import Callable, Hashable
from functools import partial

from monarch.runtime import ids, messages
from monarch.runtime.errors import Cause
from monarch.runtime.messages import LINK_QUEUE, Envelope
from monarch.runtime.seam import Backend, Cancellable, Connection
from monarch.runtime.transport.bulk import Borrowed, Placement
from monarch.runtime.transport.peering import Peer
from monarch.runtime.transport.reader import Reader
from monarch.runtime.util import Recent, new_packer

Handler = Callable[[str, Envelope], None]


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


class Mailbox:
    def __init__(self, backend: Backend, id: str) -> None:
        self.backend = backend
        self.settings = backend.settings
        self.id = id
        self.host = ids.host_of(id)
        self.lock = threading.RLock()
        # Whether the calling thread holds the lock. Methods that need it assert this.
        self.is_locked: Callable[[], bool] = self.lock._is_owned  # type: ignore[attr-defined]
        self.pack = new_packer()
        self.handlers: dict[int, Handler] = {
            messages.FOUND: lambda _, m: self.found(m[1], m[2]),
            messages.GONE: lambda _, m: self.mark_gone(m[1], Cause(*m[2])),
            messages.PAUSE: lambda _, m: self._pause(m[1], m[2]),
            messages.RESUME: lambda _, m: self.unblock(m[1], m[2]),
        }
        # By kind: says where a large payload should land, given its sender and its envelope.
        self.placers: dict[int, Callable[[str, Envelope], Placement | None]] = {}
        self.on_gone: list[Callable[[str, Cause], None]] = []
        self.subscribe: Callable[[str], None] = self._ask_agent
        self.full: dict[tuple[str, str | int], None] = {}  # (peer, queue) that senders wait for
        self.waiting: list[Callable[[], bool]] = []
        self.address = ""
        self._peers: dict[str, Peer] = {}
        self._watched: dict[str, str | None] = {}  # with a proc's address, once known
        self._within: dict[str, dict[str, None]] = {}  # host or launch: the ids we hold inside it
        self._gone: Recent[str, Cause] = Recent()
        self._closed_by: Cause | None = None

    def open(self) -> None:
        """Starts listening; call it when the handlers are in place."""
        with self.lock:
            self.address = self.backend.listen(self._accept)
            if self.id != self.host:
                self.send(self.host, (messages.LISTENING, self.address, self.backend.pid))

    def close(self, cause: Cause) -> None:
        """From now on, everyone else counts as gone."""
        if self._closed_by is None:
            self._closed_by = cause
            for host in [id for id in self._within if ids.is_host(id)]:
                self._bury(host, cause)

    def send(self, peer_id: str, envelope: Envelope, lane: Hashable = None) -> bool:
        """False if the peer is gone. Never waits: see `full` for when a sender should."""
        peer = self._peers.get(peer_id)
        if peer is None:
            if self.fate(peer_id):
                return False
            try:
                peer = self._add_peer(peer_id)
                peer.dial()
            except BaseException:
                self.call_later(0, partial(self._dial_again, peer_id))  # Ctrl-C cut it short
                raise
            if peer.forgotten:
                return False
        link = peer.link
        link.send(envelope, lane)
        if (
            link.queued_bytes > self.settings.max_queued_bytes
            and (peer_id, LINK_QUEUE) not in self.full
        ):
            self.full[peer_id, LINK_QUEUE] = None
            link.request_ack()
        return True

    def recall(self, peer_id: str, payload: Borrowed) -> None:
        if peer := self._peers.get(peer_id):
            peer.link.recall(payload)

    def watch(self, id: str) -> None:
        """`on_gone` will hear when that proc, launch or host ends; for a launch, each proc too."""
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
        gone = self._gone
        if not gone:
            return self._closed_by
        outer = gone.get(ids.launch_of(id)) or gone.get(ids.host_of(id))
        return gone.get(id) or outer or self._closed_by

    def found(self, proc: str, address: str) -> None:
        if proc in self._watched:
            self._watched[proc] = address
        if peer := self._peers.get(proc):
            peer.found(address)

    def mark_gone(self, id: str, cause: Cause) -> None:
        if id == self.host:
            self.close(cause)  # without our agent, no death would ever be reported
        elif id not in self._gone and self._closed_by is None:
            self._bury(id, cause)

    def call_later(self, delay_s: float, callback: Callable[[], None]) -> Cancellable:
        return _Timer(self, delay_s, callback)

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
        self.send(self.host, (messages.WATCH, id, self.settings.host_liveness_timeout))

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

    def _bury(self, id: str, cause: Cause) -> None:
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
