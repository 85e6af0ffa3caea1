"""A user's own metrics. They go to OpenTelemetry, and also to Prometheus if telemetry is on."""

import math
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, Final

from monarch.telemetry import _fields, _probe
from monarch.telemetry._extra import library

COUNTER, UP_DOWN, GAUGE, HISTOGRAM = "counter", "up_down_counter", "gauge", "histogram"
_METHODS: Final = {COUNTER: "add", UP_DOWN: "add", GAUGE: "set", HISTOGRAM: "record"}


def get_meter() -> Any:
    """Returns an OpenTelemetry meter, as in `get_meter().create_counter("tokens").add(512)`.

    What its instruments record goes to your own exporter if you have set one up. With telemetry on,
    its counters, gauges and histograms are also among the job's Prometheus metrics.

    Raises:
        ModuleNotFoundError: The `telemetry` extra is not installed.
    """
    library("opentelemetry.metrics")
    return _Meter()


def _their_meter() -> Any:
    return library("opentelemetry.metrics").get_meter("monarch")


class _Meter:
    """It holds nothing, so it travels with the script's globals."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name.startswith("create_") and (kind := name.removeprefix("create_")) in _METHODS:
            return partial(_create, kind)
        return getattr(_their_meter(), name)


def _create(
    kind: str, /, name: str, unit: str = "", description: str = "", **options: Any
) -> "_Instrument":
    if not (isinstance(name, str) and name):
        raise TypeError(f"an instrument's name is a string, not {name!r:.100}")
    return _Instrument(kind, name, unit, description, options)


class _Instrument:
    def __init__(
        self, kind: str, name: str, unit: str, description: str, options: dict[str, Any]
    ) -> None:
        self._recipe = (kind, name, unit, description, options)
        setattr(self, _METHODS[kind], self._record)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Instrument, self._recipe

    @cached_property
    def _theirs(self) -> Any:
        kind, name, unit, description, options = self._recipe
        create = getattr(_their_meter(), f"create_{kind}")
        return getattr(create(name, unit, description, **options), _METHODS[kind])

    def _record(
        self, amount: float, attributes: Mapping[str, Any] | None = None, context: object = None
    ) -> None:
        kind, name, _, description, _ = self._recipe
        self._theirs(amount, attributes, *([] if context is None else [context]))
        if (here := _probe.here()) is None:
            return
        value = float(amount)
        if kind != GAUGE and not (math.isfinite(value) and (value >= 0 or kind == UP_DOWN)):
            return  # as OpenTelemetry has it, since one such value would spoil the sum for good
        limit = _fields.NAME_CHARACTERS_MAX
        labels = {"mesh": here[1].name, **(attributes or {})}
        pairs = tuple(sorted((str(key)[:limit], str(it)[:limit]) for key, it in labels.items()))
        here[0].measure((kind, name[:limit], str(description), pairs), value, kind == GAUGE)
