"""`tcp://host:port`, `ipc://path` and `advertised@bound`, and the sockets behind them."""

import secrets
import socket
import sys
from typing import Any
from urllib.parse import urlsplit

LOOPBACK = "tcp://127.0.0.1:0"
_ABSTRACT = "ipc://#"  # a Linux socket with no file, so nothing is left behind
_BACKLOG = 1024


def fresh_ipc() -> str:
    return f"{_ABSTRACT}monarch-{secrets.token_hex(8)}" if sys.platform == "linux" else LOOPBACK


def parse(address: str) -> tuple[socket.AddressFamily, Any]:
    if address.startswith(_ABSTRACT):
        return socket.AF_UNIX, "\0" + address.removeprefix(_ABSTRACT)
    if address.startswith("ipc://") and address != "ipc://" and "|" not in address:
        return socket.AF_UNIX, address.removeprefix("ipc://")
    try:
        url = urlsplit(address)
        if url.scheme == "tcp" and url.hostname and url.port is not None and not url.path:
            family = socket.AF_INET6 if ":" in url.hostname else socket.AF_INET
            return family, (url.hostname, url.port)
    except ValueError:
        pass
    raise ValueError(f"{address!r} is not an address like tcp://host:port or ipc://path")


def split(address: str) -> tuple[str, str]:
    """What others dial, and what is bound."""
    advertised, _, bound = address.partition("@")
    return advertised, bound or advertised


def beside(address: str) -> str:
    """Where to bind another listener that is reachable in the same way."""
    if address.startswith("ipc://"):
        return fresh_ipc()
    return "@".join(f"{part.rpartition(':')[0]}:0" for part in split(address))


def bind(address: str) -> tuple[socket.socket, str]:
    """A listening socket, and the address to dial it at."""
    advertised, bound = split(address)
    family, location = parse(bound)
    try:
        listener = socket.create_server(location, family=family, backlog=_BACKLOG)
    except OSError as error:
        error.add_note(f"while listening at {bound}; enable_transport() chooses that address")
        raise
    if family != socket.AF_UNIX and advertised.endswith(":0"):
        advertised = f"{advertised[:-1]}{listener.getsockname()[1]}"
    return listener, advertised
