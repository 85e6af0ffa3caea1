"""Sends to a slice of a mesh, directly or through host agents, without losing order.

For each sender, an actor of a large mesh listens to one route at a time: at first, the relay.
A sender that changes route sends SWITCH down the old one. The actor holds back what the other
route brings until that SWITCH arrives, so nobody waits for an acknowledgement, and a frozen
proc holds up no other.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from monarch.runtime import ids
from monarch.runtime.errors import Cause
from monarch.runtime.messages import (
    CALL,
    DETAIL,
    DIRECT,
    FLOOR,
    KIND,
    NO_REPLY,
    ONLY_ROUTE,
    RELAYED,
    ROUTE,
    SENDER,
    STOP,
    SWITCH,
    Addressed,
    Audience,
    Envelope,
    Relay,
)
from monarch.runtime.roster import ProcRoster, Target
from monarch.runtime.routing.tree import FAN_OUT, TreeOrigin
from monarch.runtime.transport import Mailbox
from monarch.runtime.util import Payload


class Router:
    def __init__(self, mailbox: Mailbox, tree: TreeOrigin, ports: Iterator[int]) -> None:
        self._mailbox = mailbox
        self._tree = tree
        self._ports = ports
        # By key, then sender: the procs whose actor is on the direct route.
        self._on_direct: dict[str, dict[str, dict[str, None]]] = {}
        self._switches = itertools.count(1)
        self._unfinished_switch: Callable[[], None] | None = None  # if Ctrl-C cut one short
        mailbox.on_gone.append(self._on_gone)

    def send(
        self, target: Target, kind: int, sender: str, port: int, detail: Any, payload: Payload
    ) -> list[tuple[int, Cause]]:
        """Returns the positions that are already known to be gone, and why."""
        assert self._mailbox.is_locked()
        if self._unfinished_switch is not None:
            self._unfinished_switch()
        mailbox = self._mailbox
        origin = mailbox.id
        itinerary = target.itinerary or target.make_itinerary()
        missed = []
        parcels = None
        if target.count > 1 and isinstance(payload, list):
            receivers = [proc for _, proc, _, _ in itinerary.direct]
            parcels = mailbox.offers.send_parcels(receivers, payload, (sender, target.roster.key))
        for position, proc, key, relayable in itinerary.direct:
            route = ONLY_ROUTE
            if relayable and kind == CALL:
                route = DIRECT
                self._switch_to_direct(target, proc, key, sender)
            carried = parcels.get(proc, payload) if parcels else payload
            envelope = (kind, key, position, route, origin, sender, port, detail, carried)
            if not mailbox.send(proc, envelope, None if kind == STOP else (sender, key)):
                missed.append((position, self._cause(proc)))
        if not itinerary.relays:
            return missed

        key, ranks = target.roster.key, target.ranks
        if kind == CALL:
            self._switch_to_relay(target, sender)
        route = RELAYED if kind == CALL else ONLY_ROUTE
        message = Addressed(kind, key, 0, route, origin, sender, port, detail, payload)
        audience = Audience(ranks.offset, ranks.sizes, ranks.strides, itinerary.skipped)
        procs, living = target.roster.procs, {}
        for host, count in itinerary.relays.items():
            launch = ids.launch_id(host, procs.launch)
            mailbox.watch(launch)
            if not mailbox.fate(launch):
                living[host] = count
                continue
            for position in target.positions_in(launch):
                missed.append((position, self._cause(procs.proc(ranks[position]))))
        self._relay(procs, living, audience, message)
        return missed

    def _relay(
        self, procs: ProcRoster, hosts: dict[str, int], audience: Audience, message: Addressed
    ) -> None:
        """Calls to a mesh of many hosts may take different ways to one, so all are numbered."""
        relay, lane = Relay.of(procs.launch, audience, message), message.lane
        is_numbered = message.route == RELAYED and len(procs.hosts) > FAN_OUT
        is_pooled = message.kind == CALL and bool(message.detail[FLOOR])
        if is_numbered or is_pooled:
            id = message.port or next(self._ports)
            self._tree.send(id, relay, hosts, is_numbered, is_pooled)
            return
        for host in hosts:
            self._mailbox.send(host, relay, lane)

    def forget(self, proc: str, key: str) -> None:
        """That actor has ended."""
        senders = self._on_direct.get(key, {})
        for sender, procs in list(senders.items()):
            procs.pop(proc, None)
            if not procs:
                del senders[sender]
        if not senders:
            self._on_direct.pop(key, None)

    def _cause(self, proc: str) -> Cause:
        cause = self._mailbox.fate(proc)
        assert cause is not None
        return cause

    def _switch(self, target: Target, proc: str, key: str, sender: str, leaving: int) -> None:
        """Safe to repeat, since the receiver heeds each numbered SWITCH once."""
        assert (proc in self._direct_procs(key, sender)) == (leaving == DIRECT)
        number, origin = next(self._switches), self._mailbox.id
        message = Addressed(SWITCH, key, 0, leaving, origin, sender, NO_REPLY, number, b"")
        if leaving == RELAYED:
            self._mailbox.watch(ids.launch_of(proc))

        def finish() -> None:
            if leaving == RELAYED:
                audience = Audience(ids.rank_of(proc), (), ())
                self._relay(target.roster.procs, {ids.host_of(proc): 1}, audience, message)
            else:
                self._mailbox.send(proc, message, message.lane)
            procs = self._on_direct.setdefault(key, {}).setdefault(sender, {})
            if leaving == RELAYED:
                procs[proc] = None
            else:
                procs.pop(proc, None)
            self._unfinished_switch = None

        self._unfinished_switch = finish
        finish()

    def _direct_procs(self, key: str, sender: str) -> dict[str, None]:
        return self._on_direct.get(key, {}).get(sender, {})

    def _switch_to_direct(self, target: Target, proc: str, key: str, sender: str) -> None:
        if proc not in self._direct_procs(key, sender) and not self._mailbox.fate(proc):
            self._switch(target, proc, key, sender, leaving=RELAYED)

    def _switch_to_relay(self, target: Target, sender: str) -> None:
        key = target.roster.key
        for proc in [p for p in self._direct_procs(key, sender) if ids.rank_of(p) in target.ranks]:
            self._switch(target, proc, key, sender, leaving=DIRECT)

    def _on_gone(self, id: str, cause: Cause) -> None:
        if not ids.is_proc(id):
            for key, senders in list(self._on_direct.items()):
                for proc in [p for procs in senders.values() for p in procs if ids.contains(id, p)]:
                    self.forget(proc, key)


class RouteMerger:
    """An actor's side: puts each sender's two routes back in the order of sending."""

    def __init__(self, deliver: Callable[[Envelope], None]) -> None:
        self._deliver = deliver
        self._on_direct: set[str] = set()
        self._last_switch: dict[str, int] = {}
        self._held: dict[str, deque[Envelope]] = {}

    def add(self, message: Envelope) -> None:
        assert message[KIND] in (CALL, SWITCH) and message[ROUTE] in (DIRECT, RELAYED)
        sender = message[SENDER]
        if message[KIND] == SWITCH and message[DETAIL] <= self._last_switch.get(sender, 0):
            return
        if (message[ROUTE] == DIRECT) != (sender in self._on_direct):
            self._held.setdefault(sender, deque()).append(message)
        elif message[KIND] != SWITCH:
            self._deliver(message)
        else:
            self._on_direct ^= {sender}
            self._last_switch[sender] = message[DETAIL]
            for held in self._held.pop(sender, ()):
                self.add(held)
