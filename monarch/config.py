"""Timeouts and limits. A change applies to this process and to the procs that it starts later."""

import contextlib
from collections.abc import Iterator
from typing import Any

from monarch.runtime.proc import context
from monarch.runtime.settings import TABLE

__all__ = [
    "clear_runtime_config",
    "configure",
    "configured",
    "get_global_config",
    "get_runtime_config",
]


def configure(**changes: Any) -> None:
    """Changes settings, or none if a value is bad. An unknown key is stored with a warning."""
    context.settings().update(changes)


@contextlib.contextmanager
def configured(**changes: Any) -> Iterator[dict[str, Any]]:
    """`configure` for the length of a block. Yields all the settings."""
    before = context.settings().overrides
    try:
        context.settings().update(changes, stacklevel=4)
        yield get_global_config()
    finally:
        context.settings().reset(before)


def get_global_config() -> dict[str, Any]:
    """Every setting, changed or not."""
    return {key: default for key, (default, _) in TABLE.items()} | context.settings().overrides


def get_runtime_config() -> dict[str, Any]:
    """Only what has been changed."""
    return dict(context.settings().overrides)


def clear_runtime_config() -> None:
    """Puts every setting back to its default."""
    context.settings().reset({})
