"""What host, proc and actor meshes have in common: readiness, and the right to stop."""

import builtins
import copy
from collections.abc import Callable, Generator
from functools import cached_property
from typing import Any, Generic, Self, SupportsIndex, TypeVar

from monarch.actor._status import TIMEOUT_S, MeshStatus, Survey
from monarch.runtime.errors import STOPPED
from monarch.runtime.observe import rank_list, record_if_asked
from monarch.runtime.proc import Future, Mapped, Proc, context
from monarch.runtime.proc.owning import Owned
from monarch.runtime.roster import Target
from monarch.shape import MeshTrait, Shape

OwnedT = TypeVar("OwnedT", bound=Owned)
M = TypeVar("M")


class Deed(Generic[OwnedT]):
    """Ownership of a mesh. Its reshaped views share one; `replace_failed` issues the next."""

    def __init__(self, owned: OwnedT) -> None:
        self.owned = owned
        self.superseded = False

    def stop(self, reason: str | None) -> Future[None]:
        with self.owned.mailbox.lock:
            return self.owned.stop(
                reason or "stop() was called", self.owned.proc.settings.stop_timeout
            )

    def pass_on(self, ready: list[Future[None]], done: Future[None], heir: M) -> Future[M]:
        """If the new ranks fail to start, this deed stays good for another try."""

        def finish(_: object) -> M:
            for future in ready:
                future.get()
            self.superseded = True
            if self.owned.stopping is None:
                self.owned.handle = heir
            return heir

        return Mapped(done, finish)


class Mesh(MeshTrait, Generic[OwnedT]):
    _target: Target  # a host mesh has none

    def __init__(self, home: Proc, shape: Shape, deed: Deed[OwnedT] | None) -> None:
        self._home = home
        self._shape = shape
        self._deed = deed
        self._sliced = False
        if deed is not None and deed.owned.handle is None and deed.owned.stopping is None:
            deed.owned.handle = self
        record_if_asked(home)

    def slice(self, /, **selections: SupportsIndex | builtins.slice) -> Self:
        """Returns a part of this mesh, as in `mesh.slice(hosts=0, gpus=slice(0, 4))`.

        The part can be used like the whole, except that it cannot be shut down or replaced, and a
        part of a proc or actor mesh cannot be stopped.

        Args:
            **selections: For each dimension to narrow, an int, which removes the dimension, or a
                `slice`, which keeps it.

        Raises:
            TypeError: The mesh has no such dimension.
            IndexError: An int is negative or out of range.
            ValueError: A slice is empty, or has a negative step.
        """
        part = super().slice(**selections)
        part._sliced = True
        return part

    @cached_property
    def initialized(self) -> Future[Any]:
        """A Future that resolves once every rank has started, or raises what kept one from it.

        There is no need to wait for it before using the mesh.
        """
        return self._initialized

    def get(self, timeout: float | None = None) -> Self:
        """Waits until every rank has started, and returns this mesh. `await mesh` does the same.

        It raises what `initialized` raises, except that it returns if an actor's `__init__` failed:
        that failure goes to the mesh's owner and to its callers.

        Args:
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            TimeoutError: The time ran out. The mesh goes on starting.
        """
        return Mapped(self._initialized, self._when_ready).get(timeout)

    def status(self, stacks: bool = False, *, timeout: float = TIMEOUT_S) -> Future[MeshStatus]:
        """Finds out what this mesh's hosts, procs and actors are doing, even if they are stuck.

        Args:
            stacks: Whether to collect the Python stack of each busy thread and task too.
            timeout: Seconds to wait for a proc, after which it is described from outside.

        Returns:
            A Future of a `MeshStatus`, which prints as a tree.
        """
        survey = Survey(context.speaker(self._home).proc, stacks, timeout)
        if "_target" not in vars(self):
            return survey.of_hosts(self._node_ids())
        roster = self._target.roster
        if roster.creator is None:
            return survey.of_procs(roster.procs, self._shape.ndslice)
        return survey.of_actors(roster, self._shape.ndslice)

    def __await__(self) -> Generator[Any, None, Self]:
        return Mapped(self._initialized, self._when_ready).__await__()

    def __deepcopy__(self, memo: object) -> Self:
        return copy.copy(self)

    def __copy__(self) -> Self:
        return self._new_with_shape(self._shape)

    @cached_property
    def _initialized(self) -> Future[Any]:
        return self._ask_if_ready()

    def _ask_if_ready(self) -> Future[Any]:
        raise NotImplementedError

    def _when_ready(self, initialized: Future[Any]) -> Self:
        initialized.get()
        return self

    def _new_with_shape(self, shape: Shape) -> Self:
        view = self._with_shape(shape)
        view._sliced = self._sliced
        return view

    def _with_shape(self, shape: Shape) -> Self:
        raise NotImplementedError

    def _node_ids(self) -> list[str]:
        """Its procs; or, for a host mesh, its hosts."""
        raise NotImplementedError

    def _condition(self) -> str:
        """For the repr of a mesh of procs or actors: what is known without asking."""
        roster, ranks = self._target.roster, self._shape.ndslice
        facts = []
        if len(ranks) < len(roster.shape):
            facts.append(f"ranks {rank_list(map(roster.shape.ndslice.index, ranks))}")
        if self._deed is not None and not self._deed.superseded:
            owned = self._deed.owned
            failed = [r for r, c in owned.ended.copy().items() if r in ranks and c.kind != STOPPED]
            if owned.stopping is not None:
                facts.append("stopped")
            elif failed:
                facts.append(f"failed: {rank_list(map(roster.shape.ndslice.index, failed))}")
        return "".join(f", {fact}" for fact in facts)

    def _as_spares(self) -> tuple[str, ...]:
        raise TypeError(f"spares must be a HostMesh, not {self!r}")

    def _spare_hosts(self, spares: object) -> tuple[str, ...]:
        if spares is None:
            return ()
        if not isinstance(spares, Mesh) or spares._home.job != self._home.job:
            raise TypeError(f"spares must be a HostMesh of the same job, not {spares!r}")
        return spares._as_spares()

    def _require_deed(self, verb: str, error: Callable[[str], Exception]) -> Deed[OwnedT]:
        if self._deed is None:
            problem = "it is a reference, and only the mesh's owner can do that"
        elif self._sliced:
            problem = "it is a slice, and only a whole mesh can do that"
        elif self._deed.superseded:
            problem = "its ownership has moved to the mesh that replace_failed() returned"
        else:
            return self._deed
        raise error(f"cannot {verb} {self!r}: {problem}")
