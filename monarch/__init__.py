"""Monarch: meshes of actors, on real processes or in a simulator. Start at `monarch.actor`."""

from typing import TYPE_CHECKING, Any

from monarch import _aliases

if TYPE_CHECKING:
    from monarch.actor import ActorFuture
    from monarch.config import (
        clear_runtime_config,
        configure,
        configured,
        get_global_config,
        get_runtime_config,
    )
    from monarch.shape import Extent, NDSlice, Shape

__all__ = [
    "ActorFuture",
    "Extent",
    "NDSlice",
    "Shape",
    "clear_runtime_config",
    "configure",
    "configured",
    "get_global_config",
    "get_runtime_config",
]

_aliases.install()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        return _aliases.look_up(__name__, name)
