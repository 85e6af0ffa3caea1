"""A worker as a gateway: it connects a client to the workers that the client cannot reach."""

import asyncio
import contextlib
import socket
from typing import Final

from monarch.backends.net import HANDSHAKE_TIMEOUT_S, addresses, gateway
from monarch.backends.trust import BANNER_BYTES, PRODUCT
from monarch.backends.workers.protocol import receive_exactly

_READ_BYTES: Final = 256 << 10
_HANG_UP_S: Final = 2.0  # for which one end may go on once the other has closed
_UNUSED_S: Final = 1.5  # longer than a client waits before it dials again


class Passages:
    def __init__(self) -> None:
        self.open = 0
        self._opened = 0

    async def serve(self, client: socket.socket) -> None:
        """For a client that has proved the token. Returns when the connection ends."""
        self.open += 1
        self._opened += 1
        try:
            with contextlib.ExitStack() as sockets:
                if worker := await _connect(client, sockets):
                    await _join(client, worker)
        finally:
            self.open -= 1

    async def wait_until_unused(self) -> None:
        while True:
            opened = self._opened if not self.open else None
            await asyncio.sleep(_UNUSED_S if opened is not None else _UNUSED_S / 10)
            if opened == self._opened:
                return


async def _connect(client: socket.socket, sockets: contextlib.ExitStack) -> socket.socket | None:
    """Only to what greets as a worker does, so that a gateway leads nowhere else."""
    loop = asyncio.get_running_loop()
    (size,) = gateway.LENGTH.unpack(await receive_exactly(client, gateway.LENGTH.size))
    address = (await receive_exactly(client, size)).decode(errors="surrogateescape")
    try:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
            family, location = addresses.parse(address)
            worker = sockets.enter_context(socket.socket(family))
            worker.setblocking(False)
            await loop.sock_connect(worker, location)
            banner = await receive_exactly(worker, BANNER_BYTES)
    except (ConnectionRefusedError, FileNotFoundError):
        await loop.sock_sendall(client, gateway.REFUSED)
        return None
    except (OSError, ValueError):
        banner = b""
    is_worker = banner.startswith(PRODUCT)
    await loop.sock_sendall(client, gateway.OPEN + banner if is_worker else gateway.UNREACHABLE)
    return worker if is_worker else None


async def _join(one: socket.socket, other: socket.socket) -> None:
    copies = [asyncio.create_task(_copy(*ends)) for ends in ((one, other), (other, one))]
    try:
        await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait(copies, timeout=_HANG_UP_S)
    finally:
        for copy in copies:
            copy.cancel()
        await asyncio.wait(copies)


async def _copy(source: socket.socket, sink: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    with contextlib.suppress(OSError):
        if sink.family != socket.AF_UNIX:
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := await loop.sock_recv(source, _READ_BYTES):
            await loop.sock_sendall(sink, data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
