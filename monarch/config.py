"""Timeouts and limits. A change applies to this process and to the procs that it starts later."""

import contextlib
from collections.abc import Iterator
from typing import Any

from monarch.runtime.settings import TABLE, settings

__all__ = [
    "clear_runtime_config",
    "configure",
    "configured",
    "get_global_config",
    "get_runtime_config",
]


def configure(**changes: Any) -> None:
    """A bad value is a ValueError and changes nothing. An unknown key is stored with a warning."""
    settings.update(changes)


@contextlib.contextmanager
def configured(**changes: Any) -> Iterator[dict[str, Any]]:
    """`configure` for the length of a block. Yields all the settings."""
    before = settings.overrides
    try:
        settings.update(changes)
        yield get_global_config()
    finally:
        settings.reset(before)


def get_global_config() -> dict[str, Any]:
    return {key: default for key, (default, _) in TABLE.items()} | settings.overrides


def get_runtime_config() -> dict[str, Any]:
    """Only what has been changed."""
    return dict(settings.overrides)


def clear_runtime_config() -> None:
    settings.reset({})
