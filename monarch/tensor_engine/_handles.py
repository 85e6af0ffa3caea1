"""The controller's record of each value on the workers."""

import gc
import sys
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from monarch.runtime.proc.serving import gates
from monarch.shape import Shape
from monarch.tensor_engine._commands import FREE, Command
from monarch.tensor_engine._history import Fate
from monarch.tensor_engine._layout import Layout
from monarch.tensor_engine._stacks import Stack
from monarch.tensor_engine._state import state

if TYPE_CHECKING:
    from monarch.tensor_engine._borrows import Loan
    from monarch.tensor_engine._engine import Engine
    from monarch.tensor_engine._mesh import DeviceMesh
    from monarch.tensor_engine._stream import Stream


class Site:
    """A stream on a mesh. There is one of each, so they compare by identity."""

    def __init__(
        self, mesh: "DeviceMesh", stream: "Stream", name: str, ranks: Shape | None
    ) -> None:
        self.engine: Engine = mesh._engine
        self.mesh = mesh
        self.stream = stream
        self.ranks = ranks  # None for all of the engine's
        self.name = name  # the stream's, on the workers


class Storage(Fate):
    """What all aliases share."""

    restricted = False  # some attribute below needs a look before it is used
    dropped: Stack | None = None
    loans: tuple["Loan", ...] = ()  # that it has given
    origin: "Loan | None" = None  # that it came from
    constant = False  # its handles' `value`s are up to date
    views: dict[int, None] | None = None  # live refs besides the first

    def __init__(self, site: Site, ref: int) -> None:
        self.site = site
        self.ref = ref

    def end_abandoned_loans(self) -> None:
        for loan in (*self.loans, self.origin):
            if loan is not None and loan.abandoned and loan.recording is state.recording:
                loan.end()

    def review(self) -> None:
        self.restricted = bool(self.dropped is not None or self.loans or self.origin)


class Bin(deque[tuple[Site | None, Command]]):
    """Commands that free something. They may be added from any thread, at any moment."""

    def add(self, site: Site | None, command: Command) -> None:
        self.append((site, command))


NOWHERE = Bin(maxlen=0)


class Handle:
    """A ref. When the last Tensor that shares it is collected, the workers free its value."""

    bin = NOWHERE
    value: Any = None  # the controller's own copy, of a tiny constant
    generation = 0  # counts the Tensors that have left it for another

    def __init__(self, site: Site, layout: Layout | None, storage: Storage | None = None) -> None:
        engine = site.engine
        self.ref = ref = next(engine.numbers)
        self.layout = layout
        if storage is None:
            self.storage = Storage(site, ref)
            self.fates: tuple[Fate, ...] = (self.storage,)
        else:
            self.storage = storage
            self.fates = (Fate(), storage)  # making a view can fail without harm to the rest
            if storage.views is None:
                storage.views = {}
            storage.views[ref] = None
        recording = state.recording
        self.bin = engine.bin if recording is None else recording.adopt(self)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():
            return  # this module's globals may be gone
        storage = self.storage
        if storage.views:
            storage.views.pop(self.ref, None)
        self.bin.add(storage.site, (FREE, 0, (self.ref,)))


# The collector's latest phase comes last. A callback in Python would swallow Ctrl-C.
_phases: dict[str, object] = {"stop": None}
gc.callbacks += [_phases.pop, _phases.__setitem__]


def is_collecting() -> bool:
    return [*_phases][-1] == "start"


class RemoteValue:
    """A Tensor or an opaque value."""

    _handle: Handle

    @property
    def mesh(self) -> "DeviceMesh":
        return self._handle.storage.site.mesh

    @property
    def stream(self) -> "Stream":
        return self._handle.storage.site.stream

    @property
    def dropped(self) -> bool:
        return self._handle.storage.dropped is not None

    def drop(self) -> None:
        """Frees its memory after the ops already issued. No alias of it can be used again."""
        from monarch.tensor_engine._borrows import drop

        drop(self)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return gates.supplied, (carry(self).add(self),)


def carry(value: object) -> Any:
    """The arguments of the call that is being pickled."""
    if state.arguments is None:
        raise gates.NeedsGate(
            f"a {type(value).__name__} lives on the workers, and can be given only to a remote"
            " function or an actor there. For a copy of its data, use fetch_shard or inspect."
        )
    return state.arguments
