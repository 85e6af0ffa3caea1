"""Every timeout and limit that a user can change. docs/configuration.md describes them."""

import enum
import math
import os
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from monarch._public import public

# The values of the `rdma_route` setting.
SHARED_MEMORY = "shm"  # mapped by both
CROSS_MEMORY = "cma"  # copied by the kernel, with process_vm_readv
MESSAGES = "tcp"  # served by the owner's I/O thread
RDMA_ROUTES = (SHARED_MEMORY, CROSS_MEMORY, MESSAGES)  # fastest first

TELEMETRY_PATH = ".monarch/telemetry.sqlite"  # unless the `telemetry` setting names another

_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
# Possessive, since trying each way to split digits or spaces between terms takes exponential time.
_TERM = r"\s*+(\d++\.?+\d*+|\.\d++)\s*+([a-z]++)\s*+"


@public("monarch.actor")
class ChannelTransport(enum.Enum):
    """The ways in which a job can listen for connections, as `enable_transport` takes them.

    Attributes:
        TcpWithHostname: TCP, at the address of this machine's name.
        Tcp: An older name for `TcpWithHostname`.
        TcpWithLocalhost: The same as "tcp".
        Unix: Unix sockets, the same as "ipc".
    """

    TcpWithHostname = "tcp-hostname"
    Tcp = TcpWithHostname
    TcpWithLocalhost = "tcp"
    Unix = "ipc"


def _quantity(value: object, units: Mapping[str, float], example: str) -> float:
    """A number in the base unit, or text such as "1m 30s"."""
    amount = math.nan
    if isinstance(value, str) and re.fullmatch(f"(?:{_TERM})++", value.lower()):
        terms = re.findall(_TERM, value.lower())
        amount = sum(float(number) * units.get(unit, math.nan) for number, unit in terms)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        amount = value
    if not 0 <= amount < math.inf:
        raise ValueError(f"expected {example}, got {value!r:.100}")
    return amount


def parse_seconds(value: object) -> float:
    return _quantity(value, _SECONDS, 'a duration such as "500ms", "30s" or "2m"')


def _timeout(value: object) -> float:
    if (seconds := parse_seconds(value)) == 0:
        raise ValueError("expected a duration above zero")
    return seconds


def _size(value: object) -> int:
    if (size := int(_quantity(value, _BYTES, 'a size such as 4096 or "64MiB"'))) < 1024:
        raise ValueError(f"expected at least 1024 bytes, got {value!r}")
    return size


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"expected True or False, got {value!r}")
    return value


def _rdma_route(value: object) -> object:
    if value not in ("auto", *RDMA_ROUTES):
        raise ValueError(f"expected one of auto, {', '.join(RDMA_ROUTES)}; got {value!r}")
    return value


def _preload(value: object) -> object:
    if isinstance(value, bool):
        return value
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(
        isinstance(name, str) and all(map(str.isidentifier, name.split("."))) for name in names
    ):
        raise ValueError(f"expected True, False or a list of modules' names, got {value!r}")
    return tuple(names) or True


def _transport(value: object) -> str | None:
    if isinstance(value, ChannelTransport):
        return str(value.value)
    if value is None or (isinstance(value, str) and (value in ("tcp", "ipc") or "://" in value)):
        return value
    raise ValueError(f'expected "tcp", "ipc", an address or a ChannelTransport, got {value!r}')


def check_trace_path(path: str | os.PathLike[str]) -> None:
    if os.path.splitext(path)[1].lower() not in (".html", ".json"):
        raise ValueError(
            f"cannot save a trace as {os.fspath(path)!r}: "
            "the name must end in .html (a timeline) or .json (for Perfetto)"
        )


def _trace_file(value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"expected a path or None, got {value!r}")
    check_trace_path(value)
    return os.fspath(value)


def _telemetry(value: object) -> bool | str:
    if isinstance(value, bool):
        return value
    if not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        raise ValueError(f"expected True, False or a file's path, got {value!r}")
    return os.fspath(value)


TABLE: dict[str, tuple[object, Callable[[object], object]]] = {
    "cleanup_timeout": ("3s", _timeout),
    "stop_timeout": ("10s", _timeout),
    "host_liveness_timeout": ("30s", _timeout),
    "message_delivery_timeout": ("30s", _timeout),
    "attach_timeout": ("10s", _timeout),
    "max_message_bytes": ("16GiB", _size),
    "max_queued_bytes": ("1GiB", _size),
    "rdma_route": ("auto", _rdma_route),
    "preload": (True, _preload),
    "default_transport": (None, _transport),
    "actor_queue_dispatch": (True, _flag),
    "prefix_python_logs_with_actor": (True, _flag),
    "trace_file": (None, _trace_file),
    "telemetry": (False, _telemetry),
}
_DEFAULTS = {key: parse(default) for key, (default, parse) in TABLE.items()}


class Settings:
    """The values in force for one node, parsed: seconds, bytes and flags."""

    cleanup_timeout: float
    stop_timeout: float
    host_liveness_timeout: float
    message_delivery_timeout: float
    attach_timeout: float
    max_message_bytes: int
    max_queued_bytes: int
    rdma_route: str
    preload: bool | tuple[str, ...]
    default_transport: str | None
    actor_queue_dispatch: bool
    prefix_python_logs_with_actor: bool
    trace_file: str | None
    telemetry: bool | str

    def __init__(self, overrides: Mapping[str, Any] | None = None) -> None:
        self.overrides: dict[str, Any] = {}
        self.reset(overrides or {})

    def reset(self, overrides: Mapping[str, Any]) -> None:
        """Makes these the only overrides. A bad value changes nothing."""
        parsed = dict(_DEFAULTS)
        for key in TABLE.keys() & overrides.keys():
            try:
                parsed[key] = TABLE[key][1](overrides[key])
            except ValueError as error:
                raise ValueError(f"setting {key}: {error}") from None
        # Not through `vars`, which would make every later read of a setting slower.
        for key, value in parsed.items():
            setattr(self, key, value)
        self.overrides = dict(overrides)

    def update(self, changes: Mapping[str, Any], stacklevel: int = 3) -> None:
        self.reset({**self.overrides, **changes})
        if unknown := [key for key in changes if key not in TABLE]:
            warnings.warn(
                f"{', '.join(unknown)}: stored, but not a setting of this implementation; "
                f"its settings are {', '.join(TABLE)}",
                stacklevel=stacklevel,
            )

    def for_new_procs(self) -> dict[str, Any]:
        return {
            key: os.fspath(value) if isinstance(value, os.PathLike) else value
            for key, value in self.overrides.items()
            if key in TABLE and key != "default_transport"  # a proc listens as its host does
        }


settings = Settings()  # of this process
