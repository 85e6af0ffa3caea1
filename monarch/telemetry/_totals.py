"""The job's metrics, and their text for Prometheus.

A mesh is labelled by the name that it was given, so neither ranks nor restarts add a series.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Final

from monarch.telemetry import _meters
from monarch.telemetry._extra import library
from monarch.telemetry._probe import OTHERS
from monarch.telemetry._records import BOUNDS_S, RAISED, TOTAL_NS, Measured, new_timing
from monarch.telemetry._store import encodable

SERIES_MAX: Final = 1000  # of one metric; a program may make up a name for each mesh or endpoint

Labels = tuple[str, ...]

COUNTERS: Final = {
    "failures": ("mesh kind", "Actors and procs that have failed."),
    "replacements": ("mesh kind", "Actors and procs that were started in place of failed ones."),
    "sent_bytes": ("mesh", "Bytes of messages that the procs of a mesh have sent."),
    "resends": ("mesh", "Frames that the procs of a mesh sent again on a new connection."),
    "rdma_transfers": ("mesh operation route", "RDMA reads and writes that were started."),
    "rdma_bytes": ("mesh operation route", "Bytes of those reads and writes."),
    "proc_cpu_seconds": ("mesh", "CPU time of the procs of a mesh."),
    "telemetry_skipped": ("name", "Rows that sampling left out of the history."),
}
GAUGES: Final = {
    "ranks": ("mesh kind state", "Ranks of the meshes that have not been stopped."),
    "queued_calls": ("mesh", "Calls that wait for the actors of a mesh."),
    "proc_memory_bytes": ("mesh", "Resident memory of all the procs of a mesh."),
    "proc_memory_max_bytes": ("mesh", "Resident memory of the largest proc of a mesh."),
}
_USERS_TYPES: Final = {_meters.COUNTER: "counter", _meters.HISTOGRAM: "summary"}


class Totals:
    def __init__(self) -> None:
        self._counters: dict[str, dict[Labels, float]] = {name: {} for name in COUNTERS}
        self._timings: dict[Labels, list[int]] = {}
        self._users: dict[str, tuple[str, str, dict[Any, list[float]]]] = {}
        self._users_series = 0

    def count(self, metric: str, labels: Labels, amount: float = 1) -> None:
        series = self._counters[metric]
        labels = _bounded(series, labels)
        series[labels] = series.get(labels, 0) + amount

    def time(self, mesh: str, endpoint: str, timing: Sequence[int]) -> None:
        labels = _bounded(self._timings, (mesh, endpoint))
        total = self._timings.get(labels) or new_timing()
        self._timings[labels] = [a + b for a, b in zip(total, timing, strict=True)]

    def measure(self, measured: Measured) -> bool:
        """False if it had to be left out."""
        name = _identifier(measured.name).removesuffix("_total")
        name = f"user_{name}" if name.startswith("monarch_") else name
        labels = tuple((_identifier(key), value) for key, value in measured.labels)
        kind, _, series = self._users.get(name) or (measured.kind, "", {})
        if kind != measured.kind or (labels not in series and self._users_series >= SERIES_MAX):
            return False
        self._users.setdefault(name, (kind, measured.description, series))
        self._users_series += labels not in series
        value, times = series.get(labels, (0.0, 0))
        value = measured.value if kind == _meters.GAUGE else value + measured.value
        series[labels] = [value, times + measured.times]
        return True

    def text(self, gauges: dict[str, Counter[Labels]]) -> str:
        client = library("prometheus_client")
        families = list(self._families(library("prometheus_client.core").Metric, gauges))

        class Snapshot:
            def collect(self) -> list[Any]:
                return families

        return str(client.generate_latest(Snapshot()).decode())

    def _families(self, Metric: Any, gauges: dict[str, Counter[Labels]]) -> Iterator[Any]:
        def add(family: Any, suffix: str, names: str, labels: Labels, value: float) -> None:
            named = dict(zip(names.split(), map(encodable, labels), strict=True))
            family.add_sample(family.name + suffix, named, value)

        calls = Metric("monarch_calls", "Calls, once for each actor that handled one.", "counter")
        latency = Metric("monarch_call_duration_seconds", "How long endpoints ran.", "histogram")
        for labels, timing in self._timings.items():
            count, raised = sum(timing[:RAISED]), timing[RAISED]
            for outcome, its in (("returned", count - raised), ("raised", raised)):
                add(calls, "_total", "mesh endpoint outcome", (*labels, outcome), its)
            bounds = [*map(str, map(float, BOUNDS_S)), "+Inf"]
            for bound, within in zip(bounds, itertools.accumulate(timing[:RAISED]), strict=True):
                add(latency, "_bucket", "mesh endpoint le", (*labels, bound), within)
            add(latency, "_count", "mesh endpoint", labels, count)
            add(latency, "_sum", "mesh endpoint", labels, timing[TOTAL_NS] / 1e9)
        yield from (calls, latency)
        for kind, suffix, metrics, values in (
            ("counter", "_total", COUNTERS, self._counters),
            ("gauge", "", GAUGES, gauges),
        ):
            for name, (names, meaning) in metrics.items():
                family = Metric(f"monarch_{name}", meaning, kind)
                for labels, value in itertools.islice(values[name].items(), SERIES_MAX + 1):
                    add(family, suffix, names, labels, value)
                yield family
        for name, (kind, description, series) in self._users.items():
            family = Metric(name, encodable(description or name), _USERS_TYPES.get(kind, "gauge"))
            suffix = {"counter": "_total", "summary": "_sum"}.get(family.type, "")
            for pairs, (value, times) in series.items():
                names, labels = " ".join(key for key, _ in pairs), tuple(it for _, it in pairs)
                add(family, suffix, names, labels, value)
                if family.type == "summary":
                    add(family, "_count", names, labels, times)
            yield family


def _bounded(series: dict[Labels, Any], labels: Labels) -> Labels:
    return labels if labels in series or len(series) < SERIES_MAX else (OTHERS,) * len(labels)


def _identifier(name: str) -> str:
    """Prometheus keeps names that begin with two underscores for itself."""
    name = re.sub(r"[^a-zA-Z0-9]+", "_", name)
    return name if re.match(r"[a-zA-Z]", name) else f"x{name}"
