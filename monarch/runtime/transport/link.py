"""A reliable stream of envelopes between two mailboxes, over connections that come and go.

Frames are numbered by their order alone. Each side keeps what it has sent until the other's
count, which rides on every frame, has passed it. A new connection starts with the number of the
first frame that follows, and the receiver skips what it has had: nothing is lost or doubled.

Order is promised within a *lane*. A large message holds up its own lane only: its chunks take
turns with those of other lanes, and few are in flight, so small messages pass between them. One
that may be had in a quicker way is first offered (`offers.py`), and its lane waits for the answer.

A link does no I/O and takes no lock; its mailbox does both.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, Final, NamedTuple

from monarch.runtime.messages import Envelope
from monarch.runtime.seam import Connection, Segments, SharedPayload
from monarch.runtime.settings import Settings
from monarch.runtime.transport import bulk, wire
from monarch.runtime.transport.flow import MESSAGE_OVERHEAD_BYTES, weight
from monarch.runtime.util import Buffer, Payload, size_of, unpack

CHUNKS_IN_FLIGHT_MAX: Final = 6
UNACKNOWLEDGED_FRAMES_MAX: Final = 256  # then an acknowledgement does not wait for a ride

Take = Callable[[Any, Sequence[int], Callable[[int, Payload], None]], None]


class _ChunkFrame(NamedTuple):
    header: bytes
    data: Buffer
    payload: list[Buffer]  # that it is part of


class Traffic:
    """What all the links of one mailbox have done. It is counted off the path of a send."""

    sent_bytes = 0  # as they are acknowledged
    resent_frames = 0


class Link:
    def __init__(
        self,
        pack: Callable[[object], bytes],
        deliver: Callable[[Envelope], None],
        settings: Settings,
        place: Callable[[Envelope], bulk.Placement | None] = lambda head: None,
        soon: Callable[[Callable[[], None]], object] = lambda action: action(),
        traffic: Traffic | None = None,
        take: Take = lambda offer, sizes, answer: answer(wire.SEND_ALL, b""),
        segments: Segments | None = None,
    ):
        """`take` answers the peer's offers. With `segments`, large payloads are received there."""
        self._take = take
        self._segments = segments
        self._traffic = traffic or Traffic()
        self._was_attached = False
        self._settings = settings
        self._pack = pack
        self._deliver = deliver
        self._place = place
        self._soon = soon
        self.connection: Connection | None = None
        self.queued_bytes = 0  # the weight of all that is not yet acknowledged

        self._unacked: deque[bytes | _ChunkFrame] = deque()
        self._acked = 0
        self._chunks_in_flight = 0
        self._bulks_opened = 0
        self._lanes: dict[Hashable, deque[Iterator[None]]] = {}  # those held up by a large message
        self._offering: dict[Hashable, int] = {}  # the lanes that await an answer, with bulk ids
        self._taken: set[int] = set()
        self._peer_maps_segments = True

        self._received = 0
        self._reported = 0  # the last count that we told the peer
        self._duplicates_due = 0
        self._assemblies: dict[int, bulk.Assembly] = {}

    @property
    def drained(self) -> bool:
        return not self._unacked and not self._lanes

    @property
    def owes_ack(self) -> bool:
        return self._reported < self._received

    def attach(self, connection: Connection, greeting: tuple[str, str, int]) -> None:
        self.connection = connection
        self._traffic.resent_frames += len(self._unacked) * self._was_attached
        self._was_attached = True
        self._signal(wire.HELLO, self._pack((*greeting, self._acked)))
        for frame in self._unacked:
            for part in frame[:2] if isinstance(frame, tuple) else (frame,):
                connection.write(part)

    def send(self, envelope: Envelope, lane: Hashable) -> None:
        if isinstance(envelope[-1], list):
            *head, buffers = envelope
            self._bulks_opened += 1
            sizes = bulk.describe(buffers)
            offer = self._offer_for(buffers)
            opening = self._encode(wire.BULK, (self._bulks_opened, sizes, head, offer))
            size = weight(buffers, self._settings)
            offered_on = () if offer is None else (lane,)
            self._hold(lane, self._steps(opening, size, self._bulks_opened, buffers, *offered_on))
            self._soon(self._pump)  # on the I/O thread, where Ctrl-C cannot cut a message short
        elif self._lanes and lane in self._lanes:
            frame = self._encode(wire.MESSAGE, envelope)
            self._hold(lane, self._steps(frame, len(frame) + MESSAGE_OVERHEAD_BYTES, 0, []))
        else:
            self._emit(wire.encode(wire.MESSAGE, self._received, self._pack(envelope)))
            self._reported = self._received

    def _offer_for(self, buffers: list[Buffer]) -> object:
        if isinstance(buffers, bulk.Parcelled):
            return buffers.number
        if isinstance(buffers, SharedPayload) and self._peer_maps_segments:
            return buffers.ticket
        return None

    def recall(self, payload: bulk.Borrowed) -> None:
        """Its memory is not read again. What has not left yet never will."""
        payload.recalled = True
        in_flight = False
        for index, frame in enumerate(list(self._unacked)):
            if isinstance(frame, tuple) and frame.payload is payload:
                self._unacked[index] = _ChunkFrame(frame.header, memoryview(bytes(frame.data)), [])
                in_flight = True
        if in_flight and self.connection is not None:
            self.connection.copy_unsent()

    def send_ack(self) -> None:
        self._signal(wire.ACK)

    def request_ack(self) -> None:
        self._signal(wire.ACK_REQUEST)

    def resume_from(self, first_frame: int) -> None:
        """The peer's hello on a new connection said that this frame comes next."""
        if first_frame > self._received:
            raise wire.ProtocolError(f"frames {self._received} to {first_frame} are missing")
        self._duplicates_due = self._received - first_frame

    def receive(self, frames: list[wire.Frame]) -> None:
        ack_now = False
        acked = self._acked
        for kind, ack, body in frames:
            if ack > acked:
                acked = ack
            if kind > wire.CHUNK:
                ack_now |= kind == wire.ACK_REQUEST
            elif self._duplicates_due:
                self._duplicates_due -= 1
            elif kind == wire.MESSAGE:
                self._received += 1
                self._deliver(unpack(body))
            elif kind == wire.ANSWER:
                self._received += 1
                self._answered(*unpack(body))
            else:
                self._received += 1
                self._assemble(kind, memoryview(body))
                ack_now = True
        if acked > self._acked:
            self._forget_until(acked)
        if ack_now or self._received - self._reported >= UNACKNOWLEDGED_FRAMES_MAX:
            self.send_ack()

    def hole_for(self, bulk_id: int, size: int) -> memoryview | None:
        """Where the chunk that is next on the connection belongs, so that it can be read there."""
        return None if self._duplicates_due else self._assemblies[bulk_id].hole(size)

    def receive_in_place(self, ack: int, bulk_id: int, size: int) -> None:
        """That chunk has been read into its hole, or has none."""
        if self._duplicates_due:
            self._duplicates_due -= 1
        else:
            self._received += 1
            self._advance(bulk_id, size)
        self.receive([(wire.ACK_REQUEST, ack, b"")])

    def _assemble(self, kind: int, body: memoryview) -> None:
        if kind == wire.BULK:
            bulk_id, sizes, head, offer = unpack(body)
            if offer is None:
                self._expect_chunks(bulk_id, sizes, head)
            else:
                self._take(offer, sizes, partial(self._answer, bulk_id, sizes, head))
            return
        (bulk_id,), chunk = bulk.BULK_ID.unpack_from(body), body[bulk.BULK_ID.size :]
        if (hole := self._assemblies[bulk_id].hole(len(chunk))) is not None:
            hole[:] = chunk
        self._advance(bulk_id, len(chunk))

    def _expect_chunks(self, bulk_id: int, sizes: Sequence[int], head: Envelope) -> None:
        assert bulk_id not in self._assemblies
        self._assemblies[bulk_id] = bulk.Assembly(head, sizes, self._place(head), self._segments)

    def _answer(
        self, bulk_id: int, sizes: Sequence[int], head: Envelope, answer: int, payload: Payload
    ) -> None:
        if answer == wire.TAKEN:
            self._deliver((*head, payload))
        else:
            self._expect_chunks(bulk_id, sizes, head)
        self._emit(self._encode(wire.ANSWER, (bulk_id, answer)))

    def _answered(self, bulk_id: int, answer: int) -> None:
        self._offering = {lane: id for lane, id in self._offering.items() if id != bulk_id}
        self._peer_maps_segments &= answer != wire.SEND_ALL
        if answer == wire.TAKEN:
            self._taken.add(bulk_id)
        self._pump()

    def _advance(self, bulk_id: int, size: int) -> None:
        if self._assemblies[bulk_id].advance(size):
            self._deliver(self._assemblies.pop(bulk_id).message)

    def _forget_until(self, acked: int) -> None:
        unacked = self._unacked
        if (count := acked - self._acked) > len(unacked):
            raise wire.ProtocolError(f"frame {acked} is acknowledged, but was never sent")
        self._acked = acked
        before = self.queued_bytes - count * MESSAGE_OVERHEAD_BYTES
        while count:
            count -= 1
            frame = unacked.popleft()
            if type(frame) is bytes:
                self.queued_bytes -= len(frame) + MESSAGE_OVERHEAD_BYTES
            else:
                self._chunks_in_flight -= 1
                before += len(frame[1]) + MESSAGE_OVERHEAD_BYTES  # type: ignore[arg-type]
        self._traffic.sent_bytes += before - self.queued_bytes
        if self._lanes:
            self._pump()

    def _encode(self, kind: int, body: object) -> bytes:
        return wire.encode(kind, self._received, self._pack(body))

    def _signal(self, kind: int, body: bytes = b"") -> None:
        if self.connection is not None:
            self._reported = self._received
            self.connection.write(wire.encode(kind, self._received, body))

    def _emit(self, frame: bytes | _ChunkFrame) -> None:
        connection = self.connection
        try:
            self._unacked.append(frame)
            if isinstance(frame, bytes):
                self.queued_bytes += len(frame) + MESSAGE_OVERHEAD_BYTES
                if connection is not None:
                    connection.write(frame)
            else:
                assert self._chunks_in_flight < CHUNKS_IN_FLIGHT_MAX
                self._chunks_in_flight += 1
                if connection is not None:
                    connection.write(frame.header)
                    connection.write(frame.data)
        except BaseException:
            # Ctrl-C may have cut the frame short. The next connection sends it whole.
            if connection is not None:
                connection.close()
            raise

    def _hold(self, lane: Hashable, steps: Iterator[None]) -> None:
        next(steps)
        self._lanes.setdefault(lane, deque()).append(steps)

    def _steps(
        self, first: bytes, size: int, bulk_id: int, buffers: list[Buffer], *offered_on: Hashable
    ) -> Iterator[None]:
        """A held message: counted by the first step, then sent a chunk per step."""
        self.queued_bytes += size
        yield
        self._emit(first)
        for lane in offered_on:
            self._offering[lane] = bulk_id
            yield
        if bulk_id in self._taken:
            self._taken.remove(bulk_id)
            self._traffic.sent_bytes += 0 if type(buffers) is bulk.Parcelled else size_of(buffers)
            buffers = []
        for chunk in bulk.chunks(buffers):
            yield
            recalled = isinstance(buffers, bulk.Borrowed) and buffers.recalled
            data = chunk[:0] if recalled else chunk
            header = wire.HEADER.pack(bulk.BULK_ID.size + len(data), wire.CHUNK, self._received)
            self._emit(_ChunkFrame(header + bulk.BULK_ID.pack(bulk_id), data, buffers))
            if recalled:
                break
        self.queued_bytes -= size

    def _pump(self) -> None:
        while (
            len(self._lanes) > len(self._offering) and self._chunks_in_flight < CHUNKS_IN_FLIGHT_MAX
        ):
            lane = next(lane for lane in self._lanes if lane not in self._offering)
            held = self._lanes[lane]
            if next(held[0], False) is False:
                held.popleft()
            del self._lanes[lane]
            if held:
                self._lanes[lane] = held
