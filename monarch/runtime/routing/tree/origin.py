"""The caller's part: numbers each cast, and keeps it until the tree has done its job."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Final

from monarch.runtime import ids
from monarch.runtime.errors import Cause
from monarch.runtime.messages import Cast, CastAck, Flatten, Relay
from monarch.runtime.routing.tree.branching import Stop, branches, root_of
from monarch.runtime.seam import Cancellable
from monarch.runtime.transport import Mailbox
from monarch.runtime.util import size_of

ACK_TIMEOUT_S: Final = 2.0
_SLOW_BYTES_PER_S: Final = 2e6  # a relay sends a large payload to each child in turn
_OPEN_SPAN_MAX: Final = 4096  # an older call is flattened, or it would pin every later reply


@dataclass
class _OpenCast:
    launch_name: str  # , which is the same on each host
    stops: Sequence[Stop]
    lane: Hashable
    is_pooled: bool
    relay: Relay | None = None  # until every host has it
    acks_due: int = 0
    timer: Cancellable | None = None


class TreeOrigin:
    def __init__(self, mailbox: Mailbox, is_awaited: Callable[[int], bool]) -> None:
        self._mailbox = mailbox
        self._is_awaited = is_awaited
        self._numbers: dict[str, dict[Hashable, int]] = {}  # the latest, by launch and lane
        self._open: dict[int, _OpenCast] = {}
        mailbox.on(CastAck, self._on_ack)
        mailbox.on(Flatten, lambda _, flatten: self._flatten(flatten.id))
        mailbox.on_gone.append(self._on_gone)

    def send(
        self, id: int, relay: Relay, repliers: dict[str, int], is_numbered: bool, is_pooled: bool
    ) -> None:
        """`id` is the call's port, if it has one. `repliers` counts the actors on each host."""
        launch, lane = relay.launch_name, relay.message.lane
        tables = [self._numbers.setdefault(ids.launch_id(h, launch), {}) for h in repliers]
        stops = [
            (host, table.get(lane, 0) + 1 if is_numbered else 0, count * is_pooled)
            for (host, count), table in zip(repliers.items(), tables, strict=True)
        ]
        floor = self.floor(id)
        assert id not in self._open and floor <= id
        cast = _OpenCast(launch, stops, lane, is_pooled)
        subtrees = list(branches(stops))

        def commit() -> None:
            for (_, number, _), table in zip(stops, tables, strict=True):
                table[lane] = number
            cast.relay, self._open[id] = relay, cast

        try:
            commit()
            cast.acks_due = sum(len(subtree) > 1 for subtree in subtrees)
            if cast.acks_due:
                timeout_s = ACK_TIMEOUT_S + size_of(relay.payload) / _SLOW_BYTES_PER_S
                cast.timer = self._mailbox.call_later(timeout_s, partial(self._flatten, id))
            for subtree in subtrees:
                message = Cast(id, floor, len(subtree) > 1, subtree, *relay)
                self._mailbox.send(root_of(subtree), message, lane)
        except BaseException:  # Ctrl-C. A number that was never sent would hold up all later ones.
            if is_numbered:
                commit()
                self._mailbox.call_later(0, partial(self._flatten, id))
            raise
        if not cast.acks_due:
            self._delivered(id, cast)

    def floor(self, newest: int) -> int:
        """Nobody need keep anything for casts below this."""
        while self._open:
            id, cast = next(iter(self._open.items()))
            if cast.relay is None and not self._is_awaited(id):
                del self._open[id]
            elif cast.relay is None and newest - id > _OPEN_SPAN_MAX:
                self._flatten(id)
                self._open.pop(id, None)
            else:
                return id
        return newest

    def _on_ack(self, _: str, ack: CastAck) -> None:
        if (cast := self._open.get(ack.id)) and cast.acks_due:
            cast.acks_due -= 1
            if not cast.acks_due:
                self._delivered(ack.id, cast)

    def _delivered(self, id: int, cast: _OpenCast) -> None:
        cast.relay = None
        if cast.timer is not None:
            cast.timer.cancel()
        if not cast.is_pooled:
            del self._open[id]

    def _flatten(self, id: int) -> None:
        cast = self._open.get(id)
        if cast is None:
            return
        if cast.relay is None and not self._is_awaited(id):
            del self._open[id]  # or each host that is lost would have us go over all the others
            return
        mailbox = self._mailbox
        for host, number, _ in cast.stops:
            if cast.relay is not None and number:
                mailbox.send(host, Cast(id, 0, False, [(host, number, 0)], *cast.relay), cast.lane)
            if cast.is_pooled and self._is_awaited(id):
                mailbox.send(host, Flatten(mailbox.id, id, cast.launch_name), cast.lane)
        # It stays open while replies are due, or a later cast would tell procs to forget theirs.
        cast.acks_due = 0
        self._delivered(id, cast)

    def _on_gone(self, gone: str, cause: Cause) -> None:
        if not ids.is_host(gone):
            self._numbers.pop(gone, None)
            return
        for launch in [launch for launch in self._numbers if ids.contains(gone, launch)]:
            del self._numbers[launch]
        for id, cast in list(self._open.items()):
            if any(host == gone for host, _, _ in cast.stops):
                self._flatten(id)
