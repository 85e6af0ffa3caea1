"""TLS as a layer over a connection, so that a job without it pays nothing.

Both ends show a certificate that the given authority signed. Names in it are not checked: which
peer it is, and of which job, the token settles.
"""

import ssl
import threading
from typing import Final, NoReturn

from monarch.runtime.seam import Connection, Receiver
from monarch.runtime.util import Buffer, warn

Files = tuple[str, str]  # the authority's certificate; and our key, with its certificate
_READ_BYTES: Final = 1 << 16


class Contexts:
    def __init__(self, files: Files) -> None:
        """ValueError if the files will not do."""
        self.server = _load(ssl.PROTOCOL_TLS_SERVER, *files)
        self.server.num_tickets = 0
        self.client = _load(ssl.PROTOCOL_TLS_CLIENT, *files)


def _load(protocol: int, ca: str, private_key: str) -> ssl.SSLContext:
    def no_password() -> NoReturn:
        raise OSError("it is encrypted, and procs cannot ask for a password")

    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    try:
        context.load_verify_locations(ca)
    except OSError as error:
        raise ValueError(f"ca={ca!r} must be a PEM file of certificates: {error}") from None
    try:
        context.load_cert_chain(private_key, password=no_password)
    except OSError as error:
        raise ValueError(
            f"private_key={private_key!r} must be a PEM file that holds a key and its"
            f" certificate: {error}"
        ) from None
    return context


class TlsLayer:
    """A `Connection` to the receiver above it, and a `Receiver` to the connection below."""

    below: Connection
    above: Receiver

    def __init__(self, context: ssl.SSLContext) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        accepting = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=accepting)
        self._lock = threading.RLock()
        self._early: list[Buffer] | None = []  # what waits for the end of the TLS handshake
        self._broken = False

    def start(self) -> None:
        self.received(b"")

    def write(self, data: Buffer) -> None:
        with self._lock:
            if self._early is not None:
                self._early.append(data)
            elif not self._broken:
                try:
                    self._tls.write(data)
                    self._flush()
                except BaseException:
                    self.close()  # after Ctrl-C, nobody knows how much was sent
                    raise

    def copy_unsent(self) -> None:
        with self._lock:
            if self._early is not None:
                self._early = [bytes(data) for data in self._early]

    def close(self) -> None:
        self._broken = True
        self.below.close()

    def received(self, data: Buffer) -> None:
        parts = []
        with self._lock:
            if self._broken:
                return
            self._incoming.write(data)
            try:
                if self._early is not None:
                    self._tls.do_handshake()
                    early, self._early = self._early, None
                    for waiting in early:
                        self.write(waiting)
                while part := self._tls.read(_READ_BYTES):
                    parts.append(part)
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLError as error:
                warn(f"a connection of this job failed its TLS checks: {error}")
                self.close()
            self._flush()
        if parts:
            self.above.received(b"".join(parts))

    def closed(self, refused: bool, why: str = "") -> None:
        self._broken = True
        self.above.closed(refused, why)

    def _flush(self) -> None:
        if self._outgoing.pending:
            self.below.write(self._outgoing.read())
