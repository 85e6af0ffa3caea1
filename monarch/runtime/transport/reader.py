"""One connection's incoming bytes, from its greeting on."""

from typing import TYPE_CHECKING

from monarch.runtime.seam import Connection
from monarch.runtime.transport import bulk, wire
from monarch.runtime.transport.link import Link
from monarch.runtime.util import Buffer, unpack

if TYPE_CHECKING:
    from monarch.runtime.transport.mailbox import Mailbox
    from monarch.runtime.transport.peering import Peer


class _Chunk:
    """One that has begun to arrive. The rest goes straight to its place, with no copy between."""

    def __init__(self, ack: int, bulk_id: int, size: int) -> None:
        self.ack = ack
        self.bulk_id = bulk_id
        self.size = size
        self.filled = 0


class Reader:
    """Receives from one connection. One that we accepted learns its peer from the first frame."""

    connection: Connection

    def __init__(self, mailbox: "Mailbox", peer: "Peer | None" = None, link: Link | None = None):
        self._mailbox = mailbox
        self._peer = peer
        self._link = link
        self._decoder = wire.Decoder()
        self.in_chunk = False
        self._chunk = _Chunk(0, 0, 0)
        self._greeted = False
        self._rejected = False

    def destination(self) -> memoryview | None:
        with self._mailbox.lock:
            chunk, link = self._chunk, self._link
            if self._rejected or link is None or link.connection is not self.connection:
                return None
            hole = link.hole_for(chunk.bulk_id, chunk.size)
            return None if hole is None else hole[chunk.filled :]

    def received(self, data: Buffer, in_destination: int = 0) -> None:
        with self._mailbox.lock:
            is_stale = self._link and self._link.connection is not self.connection
            if is_stale or self._rejected or self._mailbox.is_broken:
                return
            try:
                if self.in_chunk:
                    data = self._fill(memoryview(data), in_destination)
                frames = self._decoder.feed(data)
                if not self._greeted and not (frames and self._greet(frames[0])):
                    return
                peer, link, mailbox = self._peer, self._link, self._mailbox
                assert peer is not None and link is not None
                link.receive(frames)
                if self._decoder.partial:
                    self._begin_chunk()
                if not peer.ack_timer_set and link.owes_ack:
                    peer.ack_soon()
                if mailbox.waiting or mailbox.full:
                    mailbox.acknowledged(peer)
            except wire.ProtocolError:
                self._rejected = True
                self.connection.close()
            except Exception as error:
                self._mailbox.break_down(error)
                raise

    def _begin_chunk(self) -> None:
        if begun := self._decoder.take_unfinished(wire.CHUNK, bulk.BULK_ID.size):
            length, ack, body = begun
            (bulk_id,) = bulk.BULK_ID.unpack_from(body)
            self._chunk = _Chunk(ack, bulk_id, length - bulk.BULK_ID.size)
            self.in_chunk = True
            self._fill(body[bulk.BULK_ID.size :], 0)

    def _fill(self, data: memoryview, in_destination: int) -> memoryview:
        """Returns what follows the chunk."""
        chunk = self._chunk
        assert self._link is not None
        chunk.filled += in_destination
        part = data[: chunk.size - chunk.filled]
        if part and (hole := self._link.hole_for(chunk.bulk_id, chunk.size)) is not None:
            hole[chunk.filled : chunk.filled + len(part)] = part
        chunk.filled += len(part)
        if chunk.filled == chunk.size:
            self.in_chunk = False
            self._link.receive_in_place(chunk.ack, chunk.bulk_id, chunk.size)
        return data[len(part) :]

    def closed(self, refused: bool, why: str = "") -> None:
        with self._mailbox.lock:
            if self._peer and self._link and self._link.connection is self.connection:
                self._peer.disconnected(self._link, refused, why)

    def _greet(self, frame: wire.Frame) -> bool:
        kind, _, body = frame
        if kind == wire.REFUSE and self._peer is not None:
            self._peer.give_up(str(body, "utf-8"))
            return False
        try:
            sender, addressee, attempt, first_frame = unpack(body)
        except (ValueError, TypeError) as error:
            raise wire.ProtocolError("an unreadable greeting") from error
        if kind != wire.HELLO or not isinstance(sender, str):
            raise wire.ProtocolError("no greeting")
        if self._peer is None:
            if addressee != self._mailbox.id:
                return self._refuse("it has exited, and another has its address")
            if cause := self._mailbox.fate(sender):
                return self._refuse(f"it gave this side up for dead: {cause.summary}")
            peer = self._mailbox.peer_calling(sender)
            self._peer, self._link = peer, peer.accept(self.connection, attempt)
        else:
            self._peer.greeted()
        assert self._link is not None
        self._link.resume_from(first_frame)
        self._greeted = True
        return True

    def _refuse(self, why: str) -> bool:
        # The dialler closes once it has read this.
        self._rejected = True
        self.connection.write(wire.encode(wire.REFUSE, 0, why.encode(errors="replace")))
        return False
