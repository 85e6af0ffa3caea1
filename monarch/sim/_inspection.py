"""What logs and status see of a simulated proc: its carriers, and the virtual clock."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING

from monarch.runtime.observe import SharedProcessInspector, stacks
from monarch.runtime.seam import Stack, Vitals
from monarch.sim._scheduler import EPOCH_NS

if TYPE_CHECKING:
    from monarch.sim._backend import SimProc


class SimInspector(SharedProcessInspector):
    must_not_disturb = True

    def __init__(self, node: "SimProc") -> None:
        self._node = node
        self._world = node.world

    def timestamp(self) -> str:
        return f"{self._node.now():.6f}s"

    def epoch_ns(self) -> int:
        return EPOCH_NS + self._world.scheduler.now_ns

    def at_close(self, callback: Callable[[], None]) -> None:
        self._world.on_close.append(callback)

    def threads(self) -> list[tuple[str, FrameType]]:
        # Events run on the controller's thread, on top of the wait that it is in.
        found = [("MainThread", sys._getframe())] if self._node.is_controller else []
        for carrier in self._world.carriers:
            if carrier.proc is self._node and (frame := carrier.frame()):
                found.append((carrier.name, frame))
        return found

    def vitals(self, pid: int) -> Vitals:
        return Vitals(frozen=bool(self._with_pid(pid).freezes))

    def force_stacks(self, pid: int, then: Callable[[list[Stack]], None]) -> None:
        then(self._with_pid(pid).in_its_process(_stacks) or [])

    def _with_pid(self, pid: int) -> "SimProc":
        procs = self._world.procs
        return procs[pid - procs[0].pid]


def _stacks(node: "SimProc") -> list[Stack]:
    return stacks.of_threads(node.runtime, SimInspector(node).threads()) if node.runtime else []
