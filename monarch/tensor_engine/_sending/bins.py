"""Where a command goes, and where those that free something wait for the next batch."""

import gc
from collections import deque
from collections.abc import Callable

from monarch.shape import MeshTrait, Shape
from monarch.tensor_engine._wire.commands import Command


class Destination:
    """One stream, on some of an engine's ranks. They compare by identity."""

    def __init__(self, mesh: MeshTrait, name: str, ranks: Shape | None) -> None:
        self.mesh = mesh
        self.name = name  # the stream's, on the ranks
        self.ranks = ranks  # None for all of the engine's


class Bin(deque[tuple[Destination | None, Command]]):
    """Commands that free something. They may be added from any thread, at any moment."""

    def add(self, destination: Destination | None, command: Command) -> None:
        self.append((destination, command))


NOWHERE = Bin(maxlen=0)


class LiveBin(Bin):
    def __init__(self, flush_soon: Callable[[], None]) -> None:
        # The garbage collector runs at no fixed point, so what it frees must cause no message and
        # wake no stream, or simulations would not repeat. It rides with other work.
        self.collected = Bin()
        self._flush_soon = flush_soon

    def add(self, destination: Destination | None, command: Command) -> None:
        if is_collecting():
            self.collected.append((destination, command))
        else:
            self.append((destination, command))
            self._flush_soon()


# The collector's latest phase comes last. A callback in Python would swallow Ctrl-C.
_phases: dict[str, object] = {"stop": None}
gc.callbacks += [_phases.pop, _phases.__setitem__]


def is_collecting() -> bool:
    return [*_phases][-1] == "start"
