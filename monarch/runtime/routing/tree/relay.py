"""An agent's part: passes a cast down, puts its own host's in order, and pools what comes up."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final

from monarch.runtime import ids
from monarch.runtime.errors import Cause
from monarch.runtime.messages import (
    AnswerAgain,
    Cast,
    CastAck,
    Flatten,
    Pooled,
    Relay,
)
from monarch.runtime.routing.tree.branching import branches, root_of
from monarch.runtime.seam import Cancellable
from monarch.runtime.transport import Mailbox

# Replies that wait for stragglers go on after this, and then after twice as long each time.
_FIRST_FLUSH_S: Final = 0.25
_POOLED_BYTES_MAX: Final = 2 << 20


@dataclass
class _LaneOrder:
    next_number: int = 1
    early: dict[int, Relay] = field(default_factory=dict)


@dataclass
class _Passage:
    origin: str
    id: int
    parent: str
    children: list[str]
    acks_due: int
    replies_due: int
    count: int = 0  # of replies since the last flush, with those that went directly
    replies: list[Any] = field(default_factory=list)
    size_bytes: int = 0
    delay_s: float = _FIRST_FLUSH_S
    timer: Cancellable | None = None


class TreeRelay:
    def __init__(
        self,
        mailbox: Mailbox,
        deliver: Callable[[Relay], None],
        procs_of: Callable[[str], Iterable[str]],
    ) -> None:
        """`deliver` gives a cast to this host's procs, and `procs_of` lists a launch's."""
        self._mailbox = mailbox
        self._deliver = deliver
        self._procs_of = procs_of
        self._lanes: dict[str, dict[Hashable, _LaneOrder]] = {}  # by launch
        self._passages: dict[str, dict[int, _Passage]] = {}  # by origin and id
        mailbox.on(Cast, self._on_cast)
        mailbox.on(CastAck, self._on_ack)
        mailbox.on(Pooled, self._on_pooled)
        mailbox.on(Flatten, self._on_flatten)
        mailbox.on_gone.append(self._on_gone)

    def _on_cast(self, parent: str, cast: Cast) -> None:
        id, floor, wants_ack, stops, *_ = cast
        relay, mailbox = cast.relay, self._mailbox
        message = relay.message
        origin, lane = message.origin, message.lane
        (host, number, _), *below = stops
        assert host == mailbox.id, "a cast went down the wrong branch"
        due = self._in_order(ids.launch_id(host, relay.launch_name), (origin, lane), number, relay)
        if due is None:
            return  # it was flattened, and its direct copy came first
        while (open := self._passages.get(origin)) and (oldest := next(iter(open))) < floor:
            self._close(open[oldest])
        subtrees = list(branches(below))
        children = list(map(root_of, subtrees))
        replies_due = sum(count for _, _, count in stops)
        passage = _Passage(origin, id, parent, children, len(children), replies_due)
        if children or replies_due:
            self._passages.setdefault(origin, {})[id] = passage
        if wants_ack and not children:
            mailbox.send(parent, CastAck(origin, id))
        for child, subtree in zip(children, subtrees, strict=True):
            if not mailbox.send(child, Cast(id, floor, True, subtree, *relay), lane):
                self._give_up(passage)
                break
        for in_turn in due:
            self._deliver(in_turn)

    def _in_order(
        self, launch: str, key: Hashable, number: int, relay: Relay
    ) -> list[Relay] | None:
        """What can be delivered now; None if this one has come before."""
        if not number or self._mailbox.fate(launch):
            return [relay]
        lane = self._lanes.setdefault(launch, {}).setdefault(key, _LaneOrder())
        if number < lane.next_number or number in lane.early:
            return None
        lane.early[number] = relay
        due = []
        while lane.next_number in lane.early:
            due.append(lane.early.pop(lane.next_number))
            lane.next_number += 1
        return due

    def _on_ack(self, _: str, ack: CastAck) -> None:
        if passage := self._find(ack.origin, ack.id):
            assert passage.acks_due > 0, "a branch acknowledged a cast twice"
            passage.acks_due -= 1
            if not passage.acks_due:
                self._mailbox.send(passage.parent, ack)
                self._close_if_done(passage)

    def _on_pooled(self, sender: str, message: Pooled) -> None:
        origin, id, count, replies = message
        passage = self._find(origin, id)
        if passage is None:
            if replies:
                self._mailbox.send(origin, message)
            return
        passage.replies_due -= count
        passage.count += count
        passage.replies += replies
        passage.size_bytes += sum(len(payload) for _, payload in replies)
        if passage.replies_due <= 0 or passage.size_bytes > _POOLED_BYTES_MAX:
            self._flush(passage, passage.parent)
            self._close_if_done(passage)
        elif passage.timer is None:
            flush = partial(self._flush, passage, passage.parent)
            passage.timer = self._mailbox.call_later(passage.delay_s, flush)
            passage.delay_s *= 2

    def _on_flatten(self, _: str, message: Flatten) -> None:
        origin, id, name = message
        if passage := self._find(origin, id):
            self._close(passage)
        for proc in self._procs_of(ids.launch_id(self._mailbox.id, name)):
            self._mailbox.send(proc, AnswerAgain(origin, id))

    def _on_gone(self, gone: str, cause: Cause) -> None:
        self._lanes.pop(gone, None)
        for passage in [it for by_id in self._passages.values() for it in by_id.values()]:
            if ids.contains(gone, passage.origin):
                self._close(passage)
            elif gone == passage.parent or gone in passage.children:
                self._give_up(passage)

    def _find(self, origin: str, id: int) -> _Passage | None:
        return self._passages.get(origin, {}).get(id)

    def _flush(self, passage: _Passage, to: str) -> None:
        if passage.timer is not None:
            passage.timer.cancel()
        count, replies = passage.count, passage.replies
        passage.count, passage.replies, passage.size_bytes, passage.timer = 0, [], 0, None
        pooled = Pooled(passage.origin, passage.id, count, tuple(replies))
        if count and not self._mailbox.send(to, pooled):
            self._mailbox.send(passage.origin, pooled)

    def _close_if_done(self, passage: _Passage) -> None:
        if not passage.acks_due and passage.replies_due <= 0:
            self._close(passage)

    def _close(self, passage: _Passage) -> None:
        """Replies that come later go straight to the origin."""
        self._flush(passage, passage.origin)
        by_id = self._passages[passage.origin]
        del by_id[passage.id]
        if not by_id:
            del self._passages[passage.origin]

    def _give_up(self, passage: _Passage) -> None:
        self._close(passage)
        self._mailbox.send(passage.origin, Flatten(passage.origin, passage.id))
