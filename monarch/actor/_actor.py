"""The base class of users' actors."""

import builtins
import logging
from collections.abc import Generator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from monarch._public import public

if TYPE_CHECKING:
    from monarch.actor._host_mesh import HostMesh
    from monarch.runtime.proc import Future


@public("monarch.actor")
class Actor:
    """The base class of actors: objects that live in a proc (a process) and are called by message.
    Subclass it, mark methods with `@endpoint`, and pass the class to `ProcMesh.spawn`.

    A subclass may define two more methods, sync or async, which docs/failures.md describes:

    - `__supervise__(self, failure)` gets a `MeshFailure` when a mesh that this actor spawned fails.
      A truthy result means that it has been handled; otherwise this actor fails too.
    - `__cleanup__(self, exc)` runs as the actor ends. `exc` is None for a stop, and an exception
      for a failure.
    """

    @cached_property
    def logger(self) -> logging.Logger:
        """The `logging.Logger` that is named after this actor's module and class."""
        return logging.getLogger(f"{type(self).__module__}.{type(self).__name__}")

    if TYPE_CHECKING:
        # To a type checker `spawn` returns the actor's class, so that endpoints keep their types.
        # These are the mesh's members. The ones that an endpoint is apt to shadow stay untyped.
        get: Any
        size: Any
        sizes: Any
        extent: Any
        stop: Any
        initialized: Any

        def slice(self, /, **selections: int | builtins.slice) -> Self: ...
        def split(self, /, **labels_and_sizes: Sequence[str] | int) -> Self: ...
        def rename(self, /, **new_labels: str) -> Self: ...
        def flatten(self, name: str) -> Self: ...
        def replace_failed(self, spares: HostMesh | None = None) -> Future[Self]: ...
        def __len__(self) -> int: ...
        def __await__(self) -> Generator[Any, None, Self]: ...
