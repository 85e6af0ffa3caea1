"""The two ways in which a large payload can arrive other than in chunks from its sender.

The sender's link makes an *offer*, and holds that lane until the receiver answers. An offer is the
ticket of a segment of shared memory, which a receiver on the same machine maps, or it is the number
of a *parcel*. A parcel is a cast's payload that goes once to another host's agent, and from there
to each receiver on that host. The cast itself goes directly, and so keeps its order.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from monarch.runtime import ids
from monarch.runtime.errors import Cause
from monarch.runtime.messages import Parcel
from monarch.runtime.seam import OutOfReach
from monarch.runtime.transport import wire
from monarch.runtime.transport.bulk import Parcelled
from monarch.runtime.util import Buffer, Payload

if TYPE_CHECKING:
    from monarch.runtime.transport.mailbox import Mailbox

Answer = Callable[[int, Payload], None]  # with the payload, if it was taken


class Offers:
    def __init__(self, mailbox: "Mailbox") -> None:
        self._mailbox = mailbox
        self._numbers = itertools.count()
        # By origin and number. A parcel and its offer may arrive in either order.
        self._parcels: dict[tuple[str, int], Payload] = {}
        self._unanswered: dict[tuple[str, int], Answer] = {}
        mailbox.on_gone.append(self._on_gone)

    def send_parcels(
        self, procs: Sequence[str], payload: list[Buffer], lane: tuple[str, str]
    ) -> dict[str, Payload]:
        """Gives the payload to send to each of those procs that will get it by parcel."""
        mailbox, by_host, payloads = self._mailbox, dict[str, list[str]](), dict[str, Payload]()
        for proc in procs:
            by_host.setdefault(ids.host_of(proc), []).append(proc)
        for host, there in by_host.items():
            if host != mailbox.host and len(there) > 1:
                parcelled = Parcelled(payload)
                parcelled.number = next(self._numbers)
                mailbox.send(host, Parcel(mailbox.id, parcelled.number, there, payload), lane)
                payloads.update(dict.fromkeys(there, parcelled))
        return payloads

    def take(self, peer: str, offer: Any, sizes: Sequence[int], answer: Answer) -> None:
        if not isinstance(offer, int):
            answer(*self._open_segment(offer, sizes))
        elif (peer, offer) in self._parcels:
            answer(wire.TAKEN, self._parcels.pop((peer, offer)))
        else:
            self._unanswered[peer, offer] = answer

    def on_parcel(self, parcel: Parcel) -> None:
        mailbox, key = self._mailbox, (parcel.origin, parcel.number)
        for proc in parcel.procs:
            mailbox.send(proc, parcel._replace(procs=()), parcel.origin)
        if answer := self._unanswered.pop(key, None):
            answer(wire.TAKEN, parcel.payload)
        elif not parcel.procs and not mailbox.fate(parcel.origin):
            self._parcels[key] = parcel.payload
            mailbox.watch(parcel.origin)

    def _open_segment(self, ticket: Any, sizes: Sequence[int]) -> tuple[int, Payload]:
        if (segments := self._mailbox.backend.segments) is None:
            return wire.SEND_ALL, b""
        try:
            payload = segments.open(ticket, sizes, to_pass_on=ids.is_host(self._mailbox.id))
        except OutOfReach:
            return wire.SEND_ALL, b""
        return (wire.SEND_IT, b"") if payload is None else (wire.TAKEN, payload)

    def _on_gone(self, id: str, cause: Cause) -> None:
        for kept in (self._parcels, self._unanswered):
            for key in [key for key in kept if ids.contains(id, key[0])]:
                del kept[key]
