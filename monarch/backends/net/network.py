"""The sockets of one node: its listener, the connections it dials, and their end."""

import errno
import socket
from collections.abc import Callable
from functools import cached_property
from typing import Any, Final

from monarch.backends.net import addresses, handover, overflow
from monarch.backends.net.connection import SocketConnection
from monarch.backends.net.gateway import Passage
from monarch.backends.system import IoLoop, Timer, close_in_forks
from monarch.backends.trust import JOIN, Contexts, Handshake, TlsLayer, user_token
from monarch.runtime import ids
from monarch.runtime.seam import Connection, Receiver
from monarch.runtime.util import Buffer, open_files, standard_streams

HANDSHAKE_TIMEOUT_S: Final = 10.0
HANDSHAKES_MAX: Final = 256  # then the oldest is dropped, so idle strangers cannot starve us
_ACCEPT_RETRY_S: Final = 1.0
_HANDOVER_RETRY_S: Final = 0.02

Accept = Callable[[Connection], Receiver]


class _NoConnection(Connection):
    def write(self, data: Buffer) -> None:
        pass

    def close(self) -> None:
        pass


class Network:
    def __init__(self, io: IoLoop, token: bytes, tls: Contexts | None = None) -> None:
        self.io = io
        self.token = token
        self.tls = tls
        self.worker: str | None = None  # the one that this node is on
        self.connections: dict[SocketConnection, str | None] = {}  # with the address dialled
        self.on_dial: Callable[[SocketConnection, str], None] | None = None
        self.services: dict[int, Accept] = {}
        self.under_faults: Any = None  # what hosts on workers are told of `monarch run --faults`
        self.join_key: Callable[[], bytes] | None = None
        self.closed = False
        self._listener: socket.socket | None = None
        self._reserve: overflow.Reserve | None = None
        self._handshakes: dict[SocketConnection, Timer] = {}

    def serve(self, listener: socket.socket, services: dict[int, Accept]) -> None:
        listener.setblocking(False)
        self._listener = close_in_forks(listener)
        self._reserve = overflow.Reserve()
        self.services |= services
        self.io.call_soon(self._start_accepting)

    def dial(self, address: str, service: int, receiver: Receiver) -> Connection:
        if self.tls is None:
            return self._dial(address, service, receiver)
        layer = TlsLayer(self.tls.client)
        layer.above = receiver
        layer.below = self._dial(address, service, layer)
        layer.start()
        return layer

    def passage_to(self, address: str, then: Handshake | None = None) -> Passage | None:
        """None if it is dialled directly. Only the client's own machine uses a gateway."""
        if self.worker is None and ids.split_gateway(address)[1]:
            return Passage(self._users_token, address, then)
        return None

    @cached_property
    def _users_token(self) -> bytes:
        return user_token()

    def _dial(self, address: str, service: int, receiver: Receiver) -> Connection:
        def on_close(connection: SocketConnection, refused: bool) -> None:
            self.connections.pop(connection, None)
            if not self.closed:
                why = overflow.reason(handshake.heard, address)
                why = why or (passage.problem if passage else "")
                receiver.closed(refused and not why, why)

        if self.closed:
            return _NoConnection()
        worker, extension = ids.split_extension(address)
        # A worker's address may lead to it only from outside, so neighbours do without it.
        next_door = worker == self.worker
        handshake = Handshake(self.token, service, "" if next_door else extension)
        standard_streams.plug()
        try:
            passage = self.passage_to(address, handshake)
            family, location = addresses.parse(passage.gateway if passage else address)
            sock, theirs = socket.socketpair() if next_door else (socket.socket(family), None)
        except OSError as error:
            self.io.call_soon(receiver.closed, False, open_files.shortage(error) or str(error))
            return _NoConnection()
        connection = SocketConnection(
            self.io, sock, passage or handshake, lambda _: receiver, on_close
        )
        self.connections[connection] = address
        if self.on_dial is not None:
            self.on_dial(connection, address)
        if theirs is not None:
            self._hand_over(connection, theirs, extension)
            return connection
        try:
            status = sock.connect_ex(location)
        except OSError:
            status = errno.EHOSTUNREACH
        if status in (0, errno.EINPROGRESS):
            self.io.call_soon(connection.start)
        else:
            connection.close(refused=status in (errno.ECONNREFUSED, errno.ENOENT))
        return connection

    def _hand_over(
        self, connection: SocketConnection, theirs: socket.socket, extension: str
    ) -> None:
        try:
            if connection in self.connections:
                handover.give(theirs, extension)
                self.io.call_soon(connection.start)
        except BlockingIOError:
            Timer(
                self.io, _HANDOVER_RETRY_S, lambda: self._hand_over(connection, theirs, extension)
            )
            return
        except OSError as error:
            if notice := overflow.notice(error):
                theirs.send(notice)
                self.io.call_soon(connection.start)
            else:
                connection.close(refused=error.errno in (errno.ECONNREFUSED, errno.ENOENT))
        theirs.close()

    def close(self) -> None:
        """On the I/O thread. Receivers hear no more."""
        self.closed = True
        if self._listener is not None:
            self.io.loop.remove_reader(self._listener.fileno())
            self._listener.close()
            self._listener = None
        if self._reserve is not None:
            self._reserve.close()
        for connection in list(self.connections):
            connection.flush()
            connection.receiver = None
            connection.close()

    def _start_accepting(self) -> None:
        if self._listener is not None:
            self.io.loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        assert self._listener is not None and self._reserve is not None
        self._reserve.refill()
        try:
            sock = handover.accept(self._listener)
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            if not self._reserve.turn_away(self._listener, error):
                self.io.loop.remove_reader(self._listener.fileno())
                Timer(self.io, _ACCEPT_RETRY_S, self._start_accepting)
            return
        if len(self._handshakes) >= HANDSHAKES_MAX:
            oldest = next(iter(self._handshakes))
            self._end_handshake(oldest)
            oldest.close()
        handshake = Handshake(self.token)
        handshake.join_key = self.join_key
        connection = SocketConnection(self.io, sock, handshake, self._on_trusted, self._on_close)
        self.connections[connection] = None
        self._handshakes[connection] = Timer(self.io, HANDSHAKE_TIMEOUT_S, connection.close)
        connection.start()

    def _end_handshake(self, connection: SocketConnection) -> None:
        if timer := self._handshakes.pop(connection, None):
            timer.cancel()

    def _on_trusted(self, connection: SocketConnection) -> Receiver | None:
        self._end_handshake(connection)
        assert connection.handshake is not None and connection.handshake.service is not None
        accept = self.services.get(connection.handshake.service)
        # One who joins has yet to learn of TLS, and without a certificate the token is no use.
        if accept is None or self.tls is None or connection.handshake.service == JOIN:
            return accept(connection) if accept else None
        layer = TlsLayer(self.tls.server)
        layer.below = connection
        layer.above = accept(layer)
        return layer

    def _on_close(self, connection: SocketConnection, refused: bool) -> None:
        self._end_handshake(connection)
        self.connections.pop(connection, None)
        if connection.receiver is not None:
            connection.receiver.closed(False)
