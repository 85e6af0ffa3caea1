"""What a client asks of a worker itself: one request and one answer to a connection.

After the banner come TLS, if it is in use, and the handshake on the user's token. A request is a
map, and its answer is the problem, or None.
"""

import asyncio
import contextlib
import functools
import socket
import struct
import sys
from typing import Any, Final

from monarch.backends.trust import Handshake, Rejected, handshake
from monarch.runtime.util import new_packer, unpack

ATTACH, DETACH, SHUT_DOWN = "attach", "detach", "shut down"
_LENGTH: Final = struct.Struct("<H")


class Problem(Exception):
    """Trying again would not help. The text says what would."""


@functools.cache
def versions() -> dict[str, str]:
    """What both ends must share. A copy of Monarch that was not installed has no version."""
    from importlib import metadata

    known = {"Python": f"{sys.version_info[0]}.{sys.version_info[1]} ({sys.implementation.name})"}
    with contextlib.suppress(metadata.PackageNotFoundError):
        known["Monarch"] = metadata.version("monarch-mesh")
    return known


class Conversation:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def shake_hands(self, token: bytes, dialling: bool) -> None:
        self._handshake = ours = Handshake(token, handshake.WORKER if dialling else None)
        self._writer.write(ours.opening)
        try:
            while ours.wanted:
                self._writer.write(ours.step(await self._reader.readexactly(ours.wanted)))
        except Rejected as rejection:
            self._writer.write(rejection.reply)
            raise
        if ours.service != handshake.WORKER:
            raise Rejected

    def mask(self, secret: bytes) -> bytes:
        return self._handshake.mask(secret)

    def send(self, message: object) -> None:
        body = new_packer()(message)
        self._writer.write(_LENGTH.pack(len(body)) + body)

    async def receive(self) -> Any:
        (size,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
        return unpack(await self._reader.readexactly(size))

    def close(self) -> None:
        self._writer.close()


async def receive_exactly(sock: socket.socket, size: int) -> bytes:
    """Reads no further, since the rest may be for another process."""
    data = b""
    while len(data) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(sock, size - len(data))):
            raise ConnectionResetError("it hung up")
        data += more
    return data


async def shake_hands(sock: socket.socket, ours: Handshake) -> None:
    """On a bare socket, of which it reads no more than the handshake. Raises Rejected."""
    send = asyncio.get_running_loop().sock_sendall
    await send(sock, ours.opening)
    try:
        while ours.wanted:
            await send(sock, ours.step(await receive_exactly(sock, ours.wanted)))
    except Rejected as rejection:
        await send(sock, rejection.reply)
        raise
