"""What `enable_telemetry` and `enable_admin` ask for, and what a job's state then has."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Final, TypeVar

from monarch.actor import _backend_choice
from monarch.runtime.proc import context
from monarch.telemetry import MeshAdminConfig, TelemetryConfig
from monarch.telemetry._telemetry import controllers_switch

C = TypeVar("C", TelemetryConfig, MeshAdminConfig)

NOTHING: Final = dict.fromkeys(("query_engine_client", "dashboard_url", "admin_url", "metrics_url"))


def config_from(Config: type[C], args: Sequence[object], kwargs: Mapping[str, Any]) -> C:
    """These methods once took anything, so what they do not know is only warned of."""
    fields = {field.name for field in dataclasses.fields(Config)}
    given = [it for it in (*args, kwargs.get("config")) if it is not None]
    config = next((it for it in given if isinstance(it, Config)), Config())
    unknown = [f"{it!r:.60}" for it in given if it is not config]
    if unknown := unknown + sorted(kwargs.keys() - fields - {"config"}):
        text = f"ignoring {', '.join(unknown)}: this takes a {Config.__name__}, or its fields"
        warnings.warn(text, stacklevel=3)
    return dataclasses.replace(config, **{name: kwargs[name] for name in kwargs.keys() & fields})


def turn_on(
    config: TelemetryConfig | None, admin: MeshAdminConfig | None, allocation: str | None
) -> dict[str, Any]:
    """Returns the state's attributes."""
    if config is None and admin is None and not context.settings().telemetry:
        return NOTHING
    proc = _backend_choice.latest().proc
    if proc.id != proc.controller:
        if config or admin:
            warnings.warn("telemetry is for the controller to turn on, not an actor", stacklevel=4)
        return NOTHING
    switch = controllers_switch()
    attributes = NOTHING | {"admin_url": admin and switch.serve_admin(admin)}
    if config is not None or proc.settings.telemetry:
        telemetry = attributes["query_engine_client"] = switch.turn_on(config, allocation)
        for name in ("dashboard_url", "admin_url", "metrics_url"):
            attributes[name] = getattr(telemetry, name)
    return attributes
