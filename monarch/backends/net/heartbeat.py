"""Heartbeats between host agents, on connections of their own so that no backlog delays them.

An agent behind a gateway cannot dial one outside it. It listens for that one's beats instead.
"""

import asyncio
from collections.abc import Callable
from typing import Final

from monarch.backends.net.network import Network
from monarch.backends.system import Timer
from monarch.backends.trust import handshake
from monarch.runtime.seam import Connection
from monarch.runtime.util import Buffer, new_packer, new_unpacker, open_files

BEATS_PER_TIMEOUT: Final = 8


class Echo:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def received(self, data: Buffer) -> None:
        self._connection.write(b".")

    def closed(self, refused: bool, why: str = "") -> None:
        pass


class _Line:
    """One connection to an `Echo`. It reports each answer, and its own end."""

    def __init__(
        self,
        network: Network,
        address: str,
        report: Callable[["_Line", bool], None],
        service: int = handshake.HEARTBEAT,
    ) -> None:
        self._report = report
        self.why_closed = ""
        self.connection = network.dial(address, service, self)

    def received(self, data: Buffer) -> None:
        self._report(self, True)

    def closed(self, refused: bool, why: str = "") -> None:
        self.why_closed = why
        self._report(self, False)


async def answers(network: Network, address: str, timeout_s: float) -> bool:
    """Whether a node of this job can be reached there. On the I/O thread.

    ConnectionError if there is no telling, as for lack of open files.
    """
    reports: asyncio.Queue[bool] = asyncio.Queue()
    line = _Line(network, address, lambda _, answered: reports.put_nowait(answered))
    line.connection.write(b".")
    try:
        answered = await asyncio.wait_for(reports.get(), timeout_s)
        if line.why_closed:
            raise ConnectionError(line.why_closed)
        return answered
    except TimeoutError:
        return False
    finally:
        line.connection.close()


class Heartbeat:
    """Counts unanswered beats, not seconds: time for which we were frozen is nobody's silence.

    After a miss, each beat also tries a new connection. TCP doubles its wait with each loss, so the
    old one could stay silent for as long again after a partition has healed.
    """

    def __init__(
        self,
        network: Network,
        address: str,
        timeout_s: float,
        on_silent: Callable[[], None],
        outsider: str = "",
    ) -> None:
        """`outsider` is our own address, for a host that cannot dial it. Each beat then says it."""
        self._service = handshake.OUTSIDERS_HEARTBEAT if outsider else handshake.HEARTBEAT
        self._message = new_packer()((outsider, timeout_s)) if outsider else b"."
        self._network = network
        self._address = address
        self._interval_s = timeout_s / BEATS_PER_TIMEOUT
        self._on_silent = on_silent
        self._lines: list[_Line] = []
        self._unanswered = 0
        self._timer = Timer(network.io, 0 if outsider else self._interval_s, self._beat)

    def cancel(self) -> None:
        self._timer.cancel()
        for line in self._lines.copy():
            line.connection.close()

    def _on_report(self, line: _Line, answered: bool) -> None:
        if line not in self._lines:
            return
        self._lines.remove(line)
        if answered:
            self._unanswered = 0
            for other in self._lines:
                other.connection.close()
            self._lines = [line]
        elif open_files.RAN_OUT in line.why_closed and not self._lines:
            self._unanswered = max(0, self._unanswered - 1)  # that beat was never sent

    def _beat(self) -> None:
        if self._network.closed:
            return
        if self._unanswered >= BEATS_PER_TIMEOUT:
            self.cancel()
            self._on_silent()
            return
        if self._unanswered or not self._lines:
            self._lines.append(_Line(self._network, self._address, self._on_report, self._service))
        self._lines[-1].connection.write(self._message)
        self._unanswered += 1
        self._timer = Timer(self._network.io, self._interval_s, self._beat)


class OutsidersBeats:
    """What an agent behind a gateway has heard from the agents outside."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.latest: dict[str, tuple[str, float]] = {}  # by address. Each beat is a new tuple.

    def accept(self, connection: Connection) -> Echo:
        return _NotingEcho(connection, self)

    def watch(self, address: str, timeout_s: float, on_silent: Callable[[], None]) -> "_Vigil":
        return _Vigil(self, address, timeout_s, on_silent)


class _NotingEcho(Echo):
    def __init__(self, connection: Connection, beats: OutsidersBeats) -> None:
        super().__init__(connection)
        self._beats = beats
        self._unpacker = new_unpacker()

    def received(self, data: Buffer) -> None:
        self._unpacker.feed(data)
        self._beats.latest.update((beat[0], beat) for beat in self._unpacker)
        super().received(data)


class _Vigil:
    """Counts the beats that did not come. Of the two sides' timeouts, the longer holds."""

    def __init__(
        self, beats: OutsidersBeats, address: str, timeout_s: float, on_silent: Callable[[], None]
    ) -> None:
        self._beats = beats
        self._address = address
        self._timeout_s = timeout_s
        self._on_silent = on_silent
        self._seen: tuple[str, float] | None = None
        self._missed = 0
        self._check()

    def cancel(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        network, beat = self._beats.network, self._beats.latest.get(self._address)
        self._missed, self._seen = self._missed + 1 if beat is self._seen else 0, beat
        if network.closed:
            return
        if self._missed > BEATS_PER_TIMEOUT:
            self._on_silent()
            return
        timeout_s = max(self._timeout_s, beat[1] if beat else 0)
        self._timer: Timer = Timer(network.io, timeout_s / BEATS_PER_TIMEOUT, self._check)
