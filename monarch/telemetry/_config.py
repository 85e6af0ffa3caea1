"""What a user can choose about telemetry."""

import dataclasses
import math
import os
from typing import Final

from monarch._public import public

LOOPBACK: Final = "127.0.0.1"
_BYTES_MIN: Final = 1 << 20
_INTERVAL_MIN_S: Final = 0.1
_SECONDS_MAX: Final = 1e10


@public("monarch.telemetry")
@dataclasses.dataclass
class TelemetryConfig:
    """The options of `JobTrait.enable_telemetry` and `monarch.telemetry.start`.

    Args:
        retention_secs: How long messages, spans and log records are kept. With 0, only `max_bytes`
            bounds them.
        include_dashboard: Whether the controller serves the dashboard, and prints its URL.
        dashboard_port: Where it does. With 0, or if the port is taken, a free one is used.
        snapshot_interval_secs: How often each proc reports its memory and CPU time. With 0, never.
        path: The SQLite file. By default it is the `telemetry` setting's or
            .monarch/telemetry.sqlite, and a simulation keeps its history in memory.
        max_bytes: The size beyond which the oldest history is dropped.
        dashboard_host: The address that the dashboard listens on.
        metrics_host: The address that Prometheus scrapes.
        metrics_port: Its port, chosen as `dashboard_port` is.
    """

    retention_secs: float = 3600
    include_dashboard: bool = False
    dashboard_port: int = 8265
    snapshot_interval_secs: float = 30
    _: dataclasses.KW_ONLY
    path: str | os.PathLike[str] | None = None
    max_bytes: int = 256 << 20
    dashboard_host: str = LOOPBACK
    metrics_host: str = LOOPBACK
    metrics_port: int = 0

    def __post_init__(self) -> None:
        def require(name: str, is_good: bool, wanted: str) -> None:
            if not is_good:
                raise ValueError(f"{name} must be {wanted}, not {getattr(self, name)!r:.100}")

        for name, least in (("retention_secs", 1), ("snapshot_interval_secs", _INTERVAL_MIN_S)):
            value = getattr(self, name)
            is_good = _is_between(value, 0, 0) or _is_between(value, least, _SECONDS_MAX)
            require(name, is_good, f"0 or a number of seconds from {least}")
        for name in ("dashboard_port", "metrics_port"):
            value = getattr(self, name)
            require(name, type(value) is int and 0 <= value < 65536, "a port from 0 to 65535")
        for name in ("dashboard_host", "metrics_host"):
            value = getattr(self, name)
            require(name, isinstance(value, str) and bool(value), "an address or a host's name")
        require("include_dashboard", self.include_dashboard in (True, False), "True or False")
        require("max_bytes", _is_between(self.max_bytes, _BYTES_MIN, math.inf), "at least 1 MiB")
        is_path = isinstance(self.path, str | os.PathLike) and bool(os.fspath(self.path))
        require("path", self.path is None or is_path, "a file's path or None")


@public("monarch.telemetry")
@dataclasses.dataclass
class MeshAdminConfig:
    """The options of `JobTrait.enable_admin`.

    Args:
        admin_addr: Where the view listens, as "HOST:PORT". The default is a free port on loopback.
    """

    admin_addr: str | None = None

    def __post_init__(self) -> None:
        self._place()

    def _place(self) -> tuple[str, int]:
        if self.admin_addr is None:
            return LOOPBACK, 0
        host, _, port = str(self.admin_addr).rpartition(":")
        if not (host.strip("[]") and port.isdecimal() and int(port) < 65536):
            raise ValueError(f'admin_addr must be like "127.0.0.1:1729", not {self.admin_addr!r}')
        return host.strip("[]"), int(port)


def _is_between(value: object, least: float, most: float) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and least <= value <= most
