"""How all the nodes on a worker share its one port.

    worker:  BANNER, and whether it uses TLS
    dialler: an extension

The worker then passes the socket itself to the node that listens on that extension, and takes no
further part. That node demands the job's token as any listener does, so an extension is no secret.
"""

import os
import socket
import sys
import tempfile
from typing import Final

from monarch.runtime.util import open_files, standard_streams

EXTENSION_BYTES: Final = 8
TO_THE_WORKER: Final = bytes(EXTENSION_BYTES)
NO_SUCH_EXTENSION: Final = bytes(24)  # as long as the greeting that the dialler waits for


def listen(extension: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        listener.bind(_location(extension))
    except OSError:
        listener.close()
        raise
    return listener


def give(sock: socket.socket, extension: str) -> None:
    """BlockingIOError if that node is behind, and another OSError if there is none."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as courier:
        courier.setblocking(False)
        courier.connect(_location(extension))
        socket.send_fds(courier, [b"."], [sock.fileno()])


def accept(listener: socket.socket) -> socket.socket:
    """The next connection, from either kind of listener."""
    standard_streams.plug()
    if listener.type != socket.SOCK_DGRAM:
        return listener.accept()[0]
    open_files.require(1)  # without one, the kernel would silently drop the connection
    _, descriptors, _, _ = socket.recv_fds(listener, 1, 1)
    try:
        (descriptor,) = descriptors
        os.set_inheritable(descriptor, False)
        return socket.socket(fileno=descriptor)
    except (ValueError, OSError):
        for descriptor in descriptors:
            os.close(descriptor)
        raise ConnectionAbortedError from None


def _location(extension: str) -> str:
    name = f"monarch-extension-{extension}"
    return f"\0{name}" if sys.platform == "linux" else os.path.join(tempfile.gettempdir(), name)
