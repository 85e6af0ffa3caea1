"""One socket. Any thread writes to it; the I/O thread reads, or else one that waits.

A write to a quiet connection goes straight to the kernel, which saves a hop between threads.
Writes that follow on its heels are batched, and leave when the batch is full, when their
thread next blocks on a Future or an inbox, or when the I/O thread gets its turn.
"""

import contextlib
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from itertools import islice
from time import monotonic
from typing import Any, Final

from monarch.backends.system import IoLoop, close_in_forks
from monarch.backends.trust import MAILBOX, Handshake, Rejected
from monarch.runtime.seam import PlacingReceiver, Receiver
from monarch.runtime.util import Buffer

_QUIET_S: Final = 100e-6
_UNBATCHED_WRITES_MAX: Final = 3
_BATCH_WRITES_MAX: Final = 64
_BATCHED_WRITE_BYTES_MAX: Final = 16 << 10
_SENDMSG_BUFFERS_MAX: Final = 512
_LOOKAHEAD_BYTES: Final = 1024

# What can stall writing, as bits.
_HANDSHAKE, _FULL, _HELD = 1, 2, 4


class SocketConnection:
    def __init__(
        self,
        io: IoLoop,
        sock: socket.socket,
        handshake: Handshake | None,
        on_open: Callable[["SocketConnection"], Receiver | None],
        on_close: Callable[["SocketConnection", bool], None],
    ) -> None:
        """`on_open` supplies the receiver once the peer is trusted. Call `start` next."""
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock = close_in_forks(sock)
        self.handshake = handshake
        self.receiver: Receiver | None = None
        self._placing: PlacingReceiver | None = None
        self._io = io
        self._poller: Any = io.loop  # or, for an open link, whichever `Readers` it has
        self._buffer = io.read_buffer
        self._on_open = on_open
        self._on_close = on_close
        self._lock = threading.RLock()
        self._pending: deque[Buffer] = deque()
        self._stalled = _HANDSHAKE
        self._deaf = False
        self._closing = False
        self._greeting = b""
        self._burst = 0
        self._last_write_s = 0.0

    def start(self) -> None:
        """On the I/O thread."""
        if self._closing:
            return
        if self.handshake is None:
            self._open()
        else:
            self._io.loop.add_reader(self.sock.fileno(), self._read_handshake)
            self._send_handshake(self.handshake.opening)

    def write(self, data: Buffer) -> None:
        with self._lock:
            if self._closing:
                return
            pending = self._pending
            pending.append(data)
            if self._stalled:
                return
            now = monotonic()
            self._burst = self._burst + 1 if now - self._last_write_s < _QUIET_S else 1
            self._last_write_s = now
            if (
                self._burst <= _UNBATCHED_WRITES_MAX
                or len(pending) >= _BATCH_WRITES_MAX
                or len(data) > _BATCHED_WRITE_BYTES_MAX
            ):
                self._send()
            elif len(pending) == 1:
                self._io.flush_soon(self)

    def copy_unsent(self) -> None:
        with self._lock:
            self._pending = deque(map(bytes, self._pending))

    def flush(self) -> None:
        with self._lock:
            if not self._stalled and not self._closing:
                self._send()

    def close(self, refused: bool = False) -> None:
        with self._lock:
            if not self._closing:
                self._closing = True
                self._pending.clear()
                self._io.call_soon(self._release, refused)

    def reset(self) -> None:
        """Closes so abruptly that both ends lose what they have not yet read."""
        with contextlib.suppress(OSError):
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()

    def hold(self, sending: bool, receiving: bool) -> None:
        """Acts out a partition: traffic waits until it is let go."""
        with self._lock:
            self._stalled |= _HELD
            if not sending:
                self._unstall(_HELD)
        self._deaf = receiving
        self._io.call_soon(self._update_reader)

    def _send(self) -> None:
        pending = self._pending
        try:
            while pending:
                if len(pending) == 1:
                    if (sent := self.sock.send(pending[0])) == len(pending[0]):
                        pending.clear()
                        return
                else:
                    sent = self.sock.sendmsg(list(islice(pending, _SENDMSG_BUFFERS_MAX)))
                while pending and sent >= len(pending[0]):
                    sent -= len(pending.popleft())
                if sent:
                    pending[0] = memoryview(pending[0])[sent:]
        except BlockingIOError:
            self._stalled |= _FULL
            self._io.call_soon(self._await_room)
        except OSError:
            self.close()
        except BaseException:
            self.close()  # after Ctrl-C, nobody knows how much was sent
            raise

    def _await_room(self) -> None:
        if not self._closing:
            self._io.loop.add_writer(self.sock.fileno(), self._on_room)

    def _on_room(self) -> None:
        self._io.loop.remove_writer(self.sock.fileno())
        self._unstall(_FULL)

    def _unstall(self, reason: int) -> None:
        with self._lock:
            self._stalled &= ~reason
            self.flush()

    def _update_reader(self) -> None:
        if self._closing or self.receiver is None:
            return
        if self._deaf:
            self._poller.remove_reader(self.sock.fileno())
        else:
            self._poller.add_reader(self.sock.fileno(), self._read)

    def _read(self) -> None:
        buffer, placing, placed = self._buffer, self._placing, 0
        try:
            if placing is not None and placing.in_chunk and (hole := placing.destination()):
                # A little more, to learn where the chunk after this one belongs.
                size = self.sock.recvmsg_into([hole, buffer[:_LOOKAHEAD_BYTES]])[0]
                placed = min(size, len(hole))
            else:
                size = self.sock.recv_into(buffer)
        except BlockingIOError:
            return
        except OSError:
            size = 0
        if size == 0:
            self._poller.remove_reader(self.sock.fileno())  # or a waiter would read it again
            self.close()
        elif self.receiver is not None:
            self._burst = 0
            try:
                if placing is not None and placed:
                    placing.received(buffer[: size - placed], placed)
                else:
                    self.receiver.received(buffer[:size])
            except BaseException:
                self.close()  # the rest of these bytes will be sent again
                raise

    def _read_handshake(self) -> None:
        handshake = self.handshake
        assert handshake is not None
        try:
            data = self.sock.recv(handshake.wanted - len(self._greeting))
            self._greeting += data
            if not data:
                self.close()
            elif len(self._greeting) == handshake.wanted:
                greeting, self._greeting = self._greeting, b""
                self._send_handshake(handshake.step(greeting))
                if handshake.wanted == 0:
                    self._open()
        except BlockingIOError:
            pass
        except Rejected as rejection:
            self._send_handshake(rejection.reply)
            self.close(refused=True)
        except OSError as error:
            self.close(refused=isinstance(error, ConnectionRefusedError))

    def _send_handshake(self, data: bytes) -> None:
        try:
            if data:
                self.sock.sendall(data)  # a new socket has room for this much
        except OSError:
            self.close()

    def _open(self) -> None:
        self.receiver = self._on_open(self)
        self._placing = self.receiver if isinstance(self.receiver, PlacingReceiver) else None
        if self.receiver is None:
            self.close()
        elif (readers := self._io.readers) and self.handshake and self.handshake.service == MAILBOX:
            self._io.loop.remove_reader(self.sock.fileno())
            self._poller, self._buffer = readers, readers.read_buffer
        self._update_reader()
        self._unstall(_HANDSHAKE)

    def _release(self, refused: bool) -> None:
        self._poller.remove_reader(self.sock.fileno())
        self._io.loop.remove_writer(self.sock.fileno())
        self.sock.close()
        self._on_close(self, refused)
