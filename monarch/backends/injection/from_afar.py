"""How the director reaches hosts on workers, which may be other machines or behind a gateway.

The director listens only on loopback. So each such host has a `Switchboard`, which its nodes dial
in the director's place. The controller keeps a `SpareLine` open to it, with the job's token and
TLS. The switchboard joins the next node to that line, and the controller joins it to the director.
"""

import contextlib
import hashlib
import os
import signal
import threading
from collections import deque
from collections.abc import Callable
from typing import Final, NamedTuple

from monarch.backends.injection.kinds import OBEYED, SIGNALLER
from monarch.backends.net import Network, addresses, handover
from monarch.backends.node import RealBackend
from monarch.backends.system import IoLoop, Timer
from monarch.backends.trust import handshake
from monarch.runtime import ids
from monarch.runtime.seam import Connection, Receiver
from monarch.runtime.util import Buffer, new_packer, new_unpacker

_SPARE: Final = handshake.MAILBOX  # a switchboard has no mailbox, so that number is free
_TRIES_MAX: Final = 120  # a host may not have started yet
_RETRY_MAX_S: Final = 1.0


class DirectorLine(NamedTuple):
    """The way to the director: directly, with its own token, or by a switchboard of that job."""

    address: str
    scratch: list[str]
    token: str | None = None
    job: str | None = None

    def dial(
        self, backend: RealBackend, receiver: Receiver, io: IoLoop | None = None
    ) -> Connection:
        if self.token is None:
            network = _network_apart(backend, io or backend.io)
        else:
            network = Network(io or backend.io, bytes.fromhex(self.token))
        return network.dial(self.address, handshake.FAULTS, receiver)


def _network_apart(backend: RealBackend, io: IoLoop) -> Network:
    """The job's, except that no fault touches it."""
    network = Network(io, backend.network.token, backend.network.tls)
    network.worker = backend.network.worker
    return network


def switchboard_of(host: str) -> str:
    worker, _ = ids.split_extension(ids.host_address(host))
    return (
        f"{worker}?{hashlib.sha256(os.fsencode(host)).digest()[: handover.EXTENSION_BYTES].hex()}"
    )


class _End:
    """One of two connections that are to be joined. Until then, it keeps what it receives."""

    def __init__(self, connection: Connection | None = None) -> None:
        self.connection = connection
        self.is_closed = False
        self._other: _End | None = None
        self._early: list[bytes] = []

    def join(self, other: "_End") -> None:
        for one, two in ((self, other), (other, self)):
            one._other = two
            one.received(b"".join(one._early))

    def received(self, data: Buffer) -> None:
        if self._other is None:
            self._early.append(bytes(data))
        elif data and self._other.connection:
            self._other.connection.write(bytes(data))

    def closed(self, refused: bool, why: str = "") -> None:
        self.is_closed = True
        if self._other and self._other.connection:
            self._other.connection.close()


class Switchboard:
    def __init__(self, backend: RealBackend, io: IoLoop, address: str) -> None:
        self._nodes: deque[_End] = deque()
        self._spares: deque[_End] = deque()
        services: dict[int, Callable[[Connection], Receiver]] = {
            handshake.FAULTS: lambda connection: self._accept(self._nodes, connection),
            _SPARE: lambda connection: self._accept(self._spares, connection),
        }
        self._io = io
        _network_apart(backend, io).serve(addresses.bind(address)[0], services)

    def _accept(self, waiting: deque[_End], connection: Connection) -> Receiver:
        waiting.append(end := _End(connection))
        self._io.call_soon(self._pair)
        return end

    def _pair(self) -> None:
        for waiting in (self._nodes, self._spares):
            while waiting and waiting[0].is_closed:
                waiting.popleft()
        if self._nodes and self._spares:
            self._nodes.popleft().join(self._spares.popleft())
            self._pair()


class SpareLine(_End):
    """When it is taken, the next one is opened."""

    def __init__(self, backend: RealBackend, host: str, line: DirectorLine, tries: int = 0) -> None:
        super().__init__()
        self._backend, self._host, self._line, self._tries = backend, host, line, tries
        network = _network_apart(backend, backend.io)
        self.connection = network.dial(switchboard_of(host), _SPARE, self)

    def received(self, data: Buffer) -> None:
        if self._other is None:
            director = _End()
            director.connection = self._line.dial(self._backend, director)
            self.join(director)
            SpareLine(self._backend, self._host, self._line)
        super().received(data)

    def closed(self, refused: bool, why: str = "") -> None:
        super().closed(refused, why)
        if self._other is None and self._tries < _TRIES_MAX and not self._backend.network.closed:
            Timer(self._backend.io, min(0.01 * 2**self._tries, _RETRY_MAX_S), self._try_again)

    def _try_again(self) -> None:
        SpareLine(self._backend, self._host, self._line, self._tries + 1)


class Signaller:
    """Sends the director's signals on its behalf, from a thread of a host's agent.

    SIGSTOP would stop this thread too, and then nothing could undo it. So the agent itself is
    frozen by holding up its I/O thread, which looks the same from outside.
    """

    def __init__(self, backend: RealBackend, io: IoLoop, host: str, line: DirectorLine) -> None:
        self._agents_io = backend.io
        self._thawed = threading.Event()
        self._messages = new_unpacker()
        self._connection = line.dial(backend, self, io)
        self._connection.write(new_packer()((SIGNALLER, host)))

    def received(self, data: Buffer) -> None:
        self._messages.feed(data)
        for _, pid, name in self._messages:
            self._signal(pid, signal.Signals[name])
            self._connection.write(new_packer()((OBEYED,)))

    def closed(self, refused: bool, why: str = "") -> None:
        self._thawed.set()  # so that the agent can notice that its owner has gone

    def _signal(self, pid: int, number: int) -> None:
        if pid == os.getpid() and number == signal.SIGSTOP:
            self._thawed.clear()
            self._agents_io.call_soon(self._thawed.wait)
        elif pid == os.getpid() and number == signal.SIGCONT:
            self._thawed.set()
        else:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


def serve_far_host(backend: RealBackend, host: str, line: DirectorLine) -> None:
    """In its agent, and before that dials the director."""
    io = IoLoop()
    if line.address == switchboard_of(host):  # a host that a proc there has started shares it
        Switchboard(backend, io, line.address)
    Signaller(backend, io, host, line)
    io.start_thread()
