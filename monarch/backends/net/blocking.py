"""A handshake on a blocking socket, for a process that has no I/O thread."""

import socket

from monarch.backends.trust import Handshake


def receive_exactly(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := sock.recv(size - len(data))):
            raise ConnectionResetError("it hung up")
        data += more
    return data


def shake_hands(sock: socket.socket, handshake: Handshake) -> None:
    """As the dialler. Raises OSError or Rejected."""
    while handshake.wanted:
        sock.sendall(handshake.step(receive_exactly(sock, handshake.wanted)))
