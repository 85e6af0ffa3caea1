"""How the director reaches hosts on workers, which may be other machines.

The director listens only on loopback. A node on a worker dials the agent of the host that attached
it, as it would for any other purpose, with the job's token and TLS, and that agent relays.
"""

import contextlib
import os
import signal
import threading
from typing import NamedTuple

from monarch.backends.injection.kinds import OBEYED, SIGNALLER
from monarch.backends.net import Network
from monarch.backends.node import RealBackend
from monarch.backends.system import IoLoop
from monarch.backends.trust import handshake
from monarch.runtime.seam import Connection, Receiver
from monarch.runtime.util import Buffer, new_packer, new_unpacker


class DirectorLine(NamedTuple):
    """The way to the director: directly, with its own token, or by a relay in that job."""

    address: str
    scratch: list[str]
    token: str | None = None
    job: str | None = None

    def dial(
        self, backend: RealBackend, receiver: Receiver, io: IoLoop | None = None
    ) -> Connection:
        """On a network of its own, which no fault touches."""
        if self.token is not None:
            network = Network(io or backend.io, bytes.fromhex(self.token))
        else:
            network = Network(io or backend.io, backend.network.token, backend.network.tls)
            network.worker = backend.network.worker
        return network.dial(self.address, handshake.FAULTS, receiver)

    def relay(self, backend: RealBackend, caller: Connection) -> Receiver:
        return _Into(self.dial(backend, _Into(caller)))


class _Into:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def received(self, data: Buffer) -> None:
        self._connection.write(bytes(data))

    def closed(self, refused: bool, why: str = "") -> None:
        self._connection.close()


class Signaller:
    """Sends the director's signals on its behalf, from a thread of a host's agent.

    SIGSTOP would stop this thread too, and then nothing could undo it. So the agent itself is
    frozen by holding up its I/O thread, which looks the same from outside.
    """

    def __init__(self, backend: RealBackend, host: str, line: DirectorLine) -> None:
        self._agents_io = backend.io
        self._thawed = threading.Event()
        self._messages = new_unpacker()
        io = IoLoop()
        self._connection = line.dial(backend, self, io)
        self._connection.write(new_packer()((SIGNALLER, host)))
        io.start_thread()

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
