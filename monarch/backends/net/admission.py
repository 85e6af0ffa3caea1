"""How a running job admits a process that it did not start.

The process dials with the service JOIN, and proves a key other than the job's token: at the control
server the one in the job's record, and at an agent one that follows from the user's token. It is
then told an `Admission`, with the job's token masked.
"""

import socket
import struct
from typing import Final, NamedTuple

from monarch.backends.net import addresses, blocking, handover
from monarch.backends.net.connection import SocketConnection
from monarch.backends.net.network import HANDSHAKE_TIMEOUT_S
from monarch.backends.trust import Credentials, Handshake, handshake
from monarch.runtime import ids
from monarch.runtime.seam import Connection
from monarch.runtime.util import Buffer, new_packer, unpack

_LENGTH: Final = struct.Struct("<I")


class Admission(NamedTuple):
    credentials: Credentials
    bind: str  # of the node that gave it, beside which one on the same machine can listen


class Admitting:
    """The receiver of such a connection, which the dialler closes."""

    def __init__(self, admission: Admission, connection: Connection) -> None:
        assert isinstance(connection, SocketConnection) and connection.handshake is not None
        credentials, bind = admission
        masked = credentials._replace(token=connection.handshake.mask(credentials.token))
        body = new_packer()((masked, bind))
        connection.write(_LENGTH.pack(len(body)) + body)

    def received(self, data: Buffer) -> None:
        pass

    def closed(self, refused: bool, why: str = "") -> None:
        pass


def ask(address: str, key: bytes) -> Admission:
    """Raises OSError or Rejected."""
    family, location = addresses.parse(address)
    with socket.socket(family) as sock:
        sock.settimeout(HANDSHAKE_TIMEOUT_S)
        sock.connect(location)
        return _converse(sock, Handshake(key, handshake.JOIN, ids.split_extension(address)[1]))


def ask_next_door(address: str, key: bytes) -> Admission | None:
    """None unless that node is on a worker of this machine."""
    ours, theirs = socket.socketpair()
    with ours:
        try:
            with theirs:
                handover.give(theirs, ids.split_extension(address)[1])
        except OSError:
            return None
        ours.settimeout(HANDSHAKE_TIMEOUT_S)
        return _converse(ours, Handshake(key, handshake.JOIN))


def _converse(sock: socket.socket, ours: Handshake) -> Admission:
    blocking.shake_hands(sock, ours)
    (size,) = _LENGTH.unpack(blocking.receive_exactly(sock, _LENGTH.size))
    fields, bind = unpack(blocking.receive_exactly(sock, size))
    masked = Credentials(*fields)
    return Admission(masked._replace(token=ours.mask(masked.token)), bind)
