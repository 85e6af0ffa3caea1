"""`tcp://host:port`, `ipc://path` and `advertised@bound`, and the sockets behind them.

A node on a worker has no port of its own. Its address is the worker's, then `?` and an extension:
see `handover.py`.
"""

import contextlib
import ipaddress
import secrets
import socket
import sys
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

from monarch.backends.net import handover
from monarch.runtime.ids import split_extension, split_gateway
from monarch.runtime.util import standard_streams

LOOPBACK = "tcp://127.0.0.1:0"
_ABSTRACT = "ipc://#"  # a Linux socket with no file, so nothing is left behind
_BACKLOG = 1024


def fresh_ipc() -> str:
    return f"{_ABSTRACT}monarch-{secrets.token_hex(8)}" if sys.platform == "linux" else LOOPBACK


def fresh_extension(worker: str) -> str:
    return f"{worker}?{secrets.token_hex(handover.EXTENSION_BYTES)}"


def tcp(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def parse(address: str) -> tuple[socket.AddressFamily, Any]:
    address, _ = split_gateway(address)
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
    worker, extension = split_extension(address)
    if extension:
        return fresh_extension(worker)
    if address.startswith("ipc://"):
        return fresh_ipc()
    return "@".join(f"{part.rpartition(':')[0]}:0" for part in split(address))


def bind(address: str, chosen_by: str = "enable_transport()") -> tuple[socket.socket, str]:
    """A listening socket, and the address to dial it at."""
    standard_streams.plug()
    if extension := split_extension(address)[1]:
        return handover.listen(extension), address
    advertised, bound = split(address)
    try:
        family, location = parse(resolve(bound))
        both = family == socket.AF_INET6 and location[0] == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server(
            location, family=family, backlog=_BACKLOG, dualstack_ipv6=both
        )
    except OSError as error:
        error.add_note(f"while listening at {bound}; {chosen_by} chooses that address")
        raise
    if family != socket.AF_UNIX and advertised.endswith(":0"):
        advertised = f"{advertised[:-1]}{listener.getsockname()[1]}"
    return listener, advertised


def host(address: str) -> str:
    """Empty for a Unix socket."""
    family, location = parse(address)
    return "" if family == socket.AF_UNIX else str(location[0])


def with_host(address: str, new_host: str) -> str:
    return tcp(new_host, parse(address)[1][1])


def resolve(address: str) -> str:
    """With a number for its host; IPv4, if the name has both kinds. It may block."""
    name = host(address)
    if not name or _number(name):
        return address
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise socket.gaierror(socket.EAI_NONAME, "not a valid host name") from None
    first = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return with_host(address, str(first[4][0]))


def is_wildcard(address: str) -> bool:
    number = _number(host(address))
    return number is not None and number.is_unspecified


def is_private_to_machine(address: str) -> bool:
    """Whether another machine that dialled it would reach something else. Names count as public."""
    name = host(address)
    if number := _number(name):
        return number.is_loopback or number.is_unspecified
    return name in ("", "localhost")


def is_name_for_loopback(address: str, resolved: str) -> bool:
    """Debian and others make a machine's own name mean 127.0.1.1, on that machine alone."""
    return is_private_to_machine(resolved) and not is_private_to_machine(address)


def interface_to(resolved: str) -> str | None:
    """The number that this machine would dial that address from. Nothing is sent."""
    if is_private_to_machine(resolved):
        return None
    family, (number, port) = parse(resolved)
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((number, port or 1))
        return str(probe.getsockname()[0])
    return None


def facing(workers: Iterable[str]) -> str | None:
    """The narrowest bind that those workers can reach, unless that is loopback."""
    for worker in workers:
        with contextlib.suppress(OSError):  # attaching will report it
            if interface := interface_to(resolve(worker)):
                return tcp(interface, 0)
    return None


def by_hostname() -> str | None:
    """A bind that others can reach by this machine's name, unless that does not lead here."""
    named = tcp(socket.gethostname(), 0)
    try:
        resolved = resolve(named)
    except (OSError, ValueError):
        return None
    if is_name_for_loopback(named, resolved):
        return f"{named}@tcp://0.0.0.0:0"
    return resolved if interface_to(resolved) == host(resolved) else None


def _number(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
