"""Carries OpenTelemetry's context with a call, so that the callee's spans join the caller's trace.

Nothing here imports OpenTelemetry in a program that has not used it.
"""

import sys
from typing import Any

from monarch.telemetry._extra import library


def pack() -> dict[str, str] | None:
    get_current = getattr(sys.modules["opentelemetry.context"], "get_current", None)
    if get_current is None or not get_current():  # another thread may be importing it
        return None
    headers: dict[str, str] = {}
    library("opentelemetry.propagate").inject(headers)
    return headers or None


def enter(headers: dict[str, str]) -> Any:
    """Returns what `leave` takes."""
    try:
        contexts = library("opentelemetry.context")
    except ModuleNotFoundError:  # this machine lacks it, and so has no spans to join
        return None
    outer = contexts.get_current()
    contexts.attach(library("opentelemetry.propagate").extract(headers))
    return outer


def leave(outer: Any) -> None:
    # Not `detach`, which insists on the task that the call began in.
    if outer is not None:
        library("opentelemetry.context").attach(outer)


def current_span_id() -> str | None:
    if (current := getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)) and (
        ids := current().get_span_context()
    ).is_valid:
        return f"{ids.span_id:016x}"
    return None
