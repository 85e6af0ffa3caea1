"""Both sides of a controller's door: see `runtime/seam/control.py`.

After the handshake each side sends msgpack pairs of a kind and a body. The visitor's first
message names the service. Nothing here is ever unpickled.
"""

import contextlib
import logging
import os
import secrets
import shlex
import socket
import sys
import threading
import time
from queue import Empty, Queue
from typing import Any, Final

import msgpack

from monarch.backends.control.discovery import Listing, RunningJob, running_jobs
from monarch.backends.net import (
    HANDSHAKE_TIMEOUT_S,
    Accept,
    Network,
    addresses,
    blocking,
)
from monarch.backends.system import IoLoop
from monarch.backends.trust import JOIN, TOKEN_VARIABLE, Handshake, Rejected, user_token
from monarch.runtime.proc import Instance, context
from monarch.runtime.seam import Connection, Visit, services
from monarch.runtime.util import Buffer, new_packer

__all__ = [
    "ControlError",
    "RealControlServer",
    "RunningJob",
    "running_jobs",
    "visit",
    "visit_address",
]

_HANDSHAKE_SERVICE: Final = 16  # a new version of this protocol takes a new number
_MESSAGE, _ERROR, _GOODBYE = range(3)
_COMMAND_CHARACTERS_MAX: Final = 200
_READ_BYTES: Final = 1 << 16

logger = logging.getLogger("monarch")


class ControlError(ConnectionError):
    """The job cannot be reached, refuses us, or could not do what we asked."""


class _Visit:
    """Is fed bytes by one thread, and read by another."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._unpacker = msgpack.Unpacker(
            use_list=False, unicode_errors="surrogatepass", strict_map_key=False
        )
        self._inbox: Queue[tuple[int, Any]] = Queue()

    def send(self, message: object, kind: int = _MESSAGE) -> None:
        self._connection.write(new_packer()((kind, message)))

    def receive(self, timeout_s: float | None = None) -> Any:
        try:
            kind, body = self._inbox.get(timeout=timeout_s)
        except Empty:
            raise TimeoutError(f"no answer within {timeout_s:g} s") from None
        if kind == _MESSAGE:
            return body
        self.closed()
        raise ControlError(body) if kind == _ERROR else EOFError("the other end has left")

    def close(self) -> None:
        # The other end hangs up, because closing here would drop what is still unsent.
        self.send(None, _GOODBYE)
        self.closed()

    def received(self, data: Buffer) -> None:
        try:
            self._unpacker.feed(data)
            for kind, body in self._unpacker:
                self._inbox.put((kind, body))
                if kind != _MESSAGE:
                    self._connection.close()
        except (ValueError, TypeError, msgpack.UnpackException):
            self._connection.close()

    def closed(self, refused: bool = False, why: str = "") -> None:
        self._inbox.put((_GOODBYE, None))


class RealControlServer:
    """A job that cannot be listed still runs. It just cannot be found."""

    def __init__(self, io: IoLoop, controller: Instance, bind: str, admit: Accept) -> None:
        self._io = io
        self._admit = admit
        self._controller = controller
        self._networks: list[Network] = []
        self._listing: Listing | None = None
        key = secrets.token_bytes(32)
        command = shlex.join(sys.orig_argv[1:] or sys.orig_argv)
        command = " ".join(command.split())[:_COMMAND_CHARACTERS_MAX]
        self._job = RunningJob(
            controller.proc.job, os.getpid(), command, time.time(), "", key.hex(), {}
        )
        try:
            self._job = self._job._replace(address=self._listen(bind, key, None))
            self._listing = Listing(self._job)
        except OSError as error:
            logger.info("`monarch status` will not find this job: %s", error)

    def open_port(self, service: str, host: str, port: int) -> int:
        address = self._listen(addresses.tcp(host, port), user_token(), service)
        self._job.ports[service] = address
        if self._listing is not None:
            with contextlib.suppress(OSError):
                self._listing.update(self._job)
        return int(address.rpartition(":")[2])

    def close(self) -> None:
        listing, self._listing = self._listing, None
        if listing is not None:
            listing.remove()
        for network in self._networks:
            self._io.call_soon(network.close)

    def _listen(self, bind: str, token: bytes, only: str | None) -> str:
        def accept(connection: Connection) -> _Visit:
            visit = _Visit(connection)
            self._controller.proc.backend.start_thread("visit", lambda: self._serve(visit, only))
            return visit

        listener, address = addresses.bind(bind)
        network = Network(self._io, token)
        joining = {JOIN: self._admit} if only is None else {}
        network.serve(listener, {_HANDSHAKE_SERVICE: accept, **joining})
        self._networks.append(network)
        return address

    def _serve(self, visit: _Visit, only: str | None) -> None:
        context.instance_var.set(self._controller)
        try:
            name = visit.receive(HANDSHAKE_TIMEOUT_S)
            if name not in services or only not in (None, name):
                raise LookupError(f"this job does not offer {name!r} here")
            services[name](visit)
        except EOFError:
            pass
        except Exception as error:
            visit.send(f"{type(error).__name__}: {error}", _ERROR)
        visit.close()


def visit(job: RunningJob, service: str) -> Visit:
    """Enters a job from `running_jobs()`. Raises ControlError."""
    return visit_address(job.address, service, bytes.fromhex(job.key))


def visit_address(address: str, service: str, token: bytes) -> Visit:
    family, location = addresses.parse(address)
    sock = socket.socket(family)
    try:
        sock.settimeout(HANDSHAKE_TIMEOUT_S)
        sock.connect(location)
        blocking.shake_hands(sock, Handshake(token, _HANDSHAKE_SERVICE))
    except (OSError, Rejected) as error:
        sock.close()
        raise ControlError(f"cannot enter the job at {address}: {_why(error)}") from None
    sock.settimeout(None)
    connection = _BlockingConnection(sock)
    entered = _Visit(connection)
    threading.Thread(target=connection.read_into, args=[entered], daemon=True).start()
    entered.send(service)
    return entered


def _why(error: Exception) -> str:
    if isinstance(error, Rejected):
        return (
            "it is not a job that has your token"
            f" ({TOKEN_VARIABLE} or ~/.monarch/token must be the same for both)"
        )
    if isinstance(error, TimeoutError):
        return f"no answer within {HANDSHAKE_TIMEOUT_S:g} s; it may be stopped, or hold the GIL"
    if isinstance(error, ConnectionRefusedError):
        return "nothing listens there"
    return getattr(error, "strerror", None) or str(error)


class _BlockingConnection(Connection):
    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._writing = threading.Lock()

    def write(self, data: Buffer) -> None:
        with self._writing, contextlib.suppress(OSError):  # the reader will see the end
            self._sock.sendall(data)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)

    def read_into(self, visit: _Visit) -> None:
        with contextlib.suppress(OSError):
            while data := self._sock.recv(_READ_BYTES):
                visit.received(data)
        with self._writing:
            self._sock.close()
        visit.closed()
