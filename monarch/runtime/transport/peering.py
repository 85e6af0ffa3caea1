"""Keeps a link connected: dialling, redialling and timed acknowledgements.

The side that first dialled a link always redials it. If two mailboxes dial each other at once,
they have two links, and each sends on one only.

A node behind a gateway cannot dial one outside it. It asks to be dialled instead, so every
connection between the two sides is opened from outside, and is redialled from there as any other.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Final

from monarch.runtime import ids
from monarch.runtime.errors import DIED, LOST, Cause
from monarch.runtime.messages import KIND, REPLY, CallBack, Envelope, to_record
from monarch.runtime.seam import Connection
from monarch.runtime.transport import wire
from monarch.runtime.transport.bulk import Placement
from monarch.runtime.transport.link import Link
from monarch.runtime.transport.offers import Answer
from monarch.runtime.transport.reader import Reader

if TYPE_CHECKING:
    from monarch.runtime.transport.mailbox import Mailbox

ACK_DELAY_S: Final = 0.05
REDIAL_DELAY_MAX_S: Final = 1.0
_ASK_AGAIN_MAX_S: Final = 60.0


class Peer:
    """All that a mailbox holds about another."""

    def __init__(self, mailbox: "Mailbox", id: str) -> None:
        self.mailbox = mailbox
        self.id = id
        self.address = ids.host_address(id) if ids.is_host(id) else None
        self.link = self._new_link()  # the one that we send on
        self.forgotten = False
        self._dialled: Link | None = None
        self._accepted: Link | None = None
        self._awaits_address = False
        self._awaits_call = False
        # A host on a worker has its id before it listens, so at first a refusal proves nothing.
        self._has_listened = not ids.worker_of(id)
        self._our_attempt = 0
        self._their_attempt = 0
        self._redialling_for_s = 0.0
        self._because = ""  # why dialling fails, if the backend knows
        self.ack_timer_set = False

    def connect(self) -> None:
        """Dials, unless we have."""
        if self._dialled is None:
            self.dial()

    def dial(self) -> None:
        """Connects, or asks for the address and is called again."""
        if self.forgotten:
            return
        if not ids.can_dial(self.mailbox.id, self.id):
            if not self._awaits_call:
                self._ask_for_call(REDIAL_DELAY_MAX_S)
            return
        self._awaits_address = self.address is None
        if self.address is None:
            self.mailbox.watch(self.id)
            return
        if self._dialled is None:
            self._dialled = self._new_link() if self.link is self._accepted else self.link
        self._our_attempt += 1
        reader = Reader(self.mailbox, self, self._dialled)
        reader.connection = self.mailbox.backend.connect(self.address, reader)
        self._dialled.attach(reader.connection, (self.mailbox.id, self.id, self._our_attempt))

    def found(self, address: str) -> None:
        self.address = address
        if self._awaits_address:
            self.dial()

    def accept(self, connection: Connection, attempt: int) -> Link:
        if attempt <= self._their_attempt:
            raise wire.ProtocolError("a connection that its dialler has given up")
        self._their_attempt = attempt
        self._has_listened = True
        self._awaits_address = False  # this connection will do
        if self._accepted is None:
            self._accepted = self._new_link() if self.link is self._dialled else self.link
        elif self._accepted.connection is not None:
            self._accepted.connection.close()
        self._accepted.attach(connection, (self.mailbox.id, self.id, attempt))
        return self._accepted

    def greeted(self) -> None:
        self._has_listened = True
        self._redialling_for_s = 0.0
        self._because = ""

    def disconnected(self, link: Link, refused: bool, why: str) -> None:
        link.connection = None
        if why:
            self._because = f", because {why}"
        if link is not self._dialled:
            self.mailbox.call_later(REDIAL_DELAY_MAX_S, self._check_on_dialler)
        elif refused and ids.is_host(self.id) and self._has_listened:
            self.give_up("its host's agent has exited", presumed=False)
        elif self._redialling_for_s > self.mailbox.settings.message_delivery_timeout:
            # A dead proc is reported by its agent, with the cause, long before this.
            why = f"{self.address} could not be reached within message_delivery_timeout"
            self.give_up(why + self._because)
            why = f"it could not reach us at {self.address} within message_delivery_timeout"
            self.mailbox.tell_given_up(self.id, why + self._because)
        else:
            delay_s = min(max(self._redialling_for_s, 0.001), REDIAL_DELAY_MAX_S)
            self._redialling_for_s += delay_s
            self.mailbox.call_later(delay_s, self.dial)

    def give_up(self, why: str, presumed: bool = True) -> None:
        kind = LOST if ids.is_host(self.id) else DIED
        self.mailbox.mark_gone(
            self.id, Cause(kind, why, host=ids.host_name(self.id), presumed=presumed)
        )

    def ack_soon(self) -> None:
        self.ack_timer_set = True
        self.mailbox.call_later(ACK_DELAY_S, self._ack)

    def forget(self) -> None:
        self.forgotten = True
        for link in (self._dialled, self._accepted):
            if link is not None and link.connection is not None:
                link.connection.close()
                link.connection = None

    def _ask_for_call(self, again_s: float) -> None:
        """Until it comes, since an agent that was to pass the request on may be lost."""
        self._awaits_call = not self.forgotten and self.link.connection is None
        if self._awaits_call:
            us = self.mailbox
            us.call_later(again_s, lambda: self._ask_for_call(min(2 * again_s, _ASK_AGAIN_MAX_S)))
            us.watch(self.id)
            us.ask_for_call(CallBack(self.id, us.id))

    def _new_link(self) -> Link:
        us = self.mailbox
        segments = us.backend.segments if us.id == us.host else None  # an agent passes payloads on
        return Link(
            us.pack,
            self._deliver,
            us.settings,
            self._place,
            self._soon,
            us.traffic,
            self._take,
            segments,
        )

    def _take(self, offer: object, sizes: Sequence[int], answer: Answer) -> None:
        self.mailbox.offers.take(self.id, offer, sizes, answer)

    def _deliver(self, envelope: Envelope) -> None:
        if not self.forgotten:
            kind = envelope[KIND]
            self.mailbox.handlers[kind](self.id, envelope if kind <= REPLY else to_record(envelope))

    def _place(self, head: Envelope) -> Placement | None:
        placer = self.mailbox.placers.get(head[KIND])
        return None if placer is None else placer(self.id, to_record((*head, b"")))

    def _soon(self, action: Callable[[], None]) -> None:
        self.mailbox.call_later(0, action)

    def _ack(self) -> None:
        self.ack_timer_set = False
        for link in (self._dialled, self._accepted):
            if link is not None and link.owes_ack:
                link.send_ack()

    def _check_on_dialler(self) -> None:
        # It may have exited or given us up for dead, and only a dial of our own would tell.
        if self._dialled is None and self._accepted and self._accepted.connection is None:
            self.dial()
