"""Heartbeats between host agents, on connections of their own so that no backlog delays them."""

from collections.abc import Callable
from typing import Final

from monarch.backends import handshake
from monarch.backends.io_loop import Timer
from monarch.backends.network import Network
from monarch.runtime.backend import Buffer, Connection

BEATS_PER_TIMEOUT: Final = 8


class Echo:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def received(self, data: Buffer) -> None:
        self._connection.write(b".")

    def closed(self, refused: bool) -> None:
        pass


class Heartbeat:
    """Counts unanswered beats, not seconds: time for which we were frozen is nobody's silence."""

    def __init__(
        self, network: Network, address: str, timeout_s: float, on_silent: Callable[[], None]
    ) -> None:
        self._network = network
        self._address = address
        self._interval_s = timeout_s / BEATS_PER_TIMEOUT
        self._on_silent = on_silent
        self._connection: Connection | None = None
        self._unanswered = 0
        self._timer = Timer(network.io, self._interval_s, self._beat)

    def cancel(self) -> None:
        self._timer.cancel()
        if self._connection is not None:
            self._connection.close()

    def received(self, data: Buffer) -> None:
        self._unanswered = 0

    def closed(self, refused: bool) -> None:
        self._connection = None

    def _beat(self) -> None:
        if self._network.closed:
            return
        if self._unanswered >= BEATS_PER_TIMEOUT:
            self.cancel()
            self._on_silent()
            return
        if self._connection is None:
            self._connection = self._network.dial(self._address, handshake.HEARTBEAT, self)
        self._connection.write(b".")
        self._unanswered += 1
        self._timer = Timer(self._network.io, self._interval_s, self._beat)
