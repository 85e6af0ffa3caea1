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
    """Changes settings, for this process and for the procs that it starts afterwards.

    Args:
        **changes: The new values by name, such as `stop_timeout="1m"`. docs/configuration.md lists
            the settings. An unknown name is stored, with a warning.

    Raises:
        ValueError: A value is bad, in which case nothing is changed.
    """
    context.settings().update(changes)


@contextlib.contextmanager
def configured(**changes: Any) -> Iterator[dict[str, Any]]:
    """Changes settings as `configure` does, until the end of a `with` block.

    Args:
        **changes: The new values by name.

    Yields:
        Every setting, as `get_global_config` gives them.

    Raises:
        ValueError: A value is bad, in which case nothing is changed.
    """
    before = context.settings().overrides
    try:
        context.settings().update(changes, stacklevel=4)
        yield get_global_config()
    finally:
        context.settings().reset(before)


def get_global_config() -> dict[str, Any]:
    """Returns a dict of every setting, with its default or the value that it was given."""
    return {key: default for key, (default, _) in TABLE.items()} | context.settings().overrides


def get_runtime_config() -> dict[str, Any]:
    """Returns a dict of only the settings that have been given a value."""
    return dict(context.settings().overrides)


def clear_runtime_config() -> None:
    """Puts every setting back to its default."""
    context.settings().reset({})
