"""History, metrics, spans and a dashboard for a long job. See docs/telemetry.md.

Each proc has a `_probe`, which sends `_records` to the controller's `_collector`. There the
`_ledger` makes them into rows for the `_store` and into `_totals` for Prometheus. Everything that
people look at (`_views`, `_profile`, queries) reads the store alone, so it outlives the script.
"""

from monarch.telemetry._config import MeshAdminConfig, TelemetryConfig
from monarch.telemetry._history import History, QueryError
from monarch.telemetry._logs import TracingForwarder
from monarch.telemetry._meters import get_meter
from monarch.telemetry._spans import span, traced
from monarch.telemetry._telemetry import Telemetry, start

__all__ = [
    "History",
    "MeshAdminConfig",
    "QueryError",
    "Telemetry",
    "TelemetryConfig",
    "TracingForwarder",
    "get_meter",
    "span",
    "start",
    "traced",
]
