"""Says who is waiting, on which line, and for what."""

import asyncio
import linecache
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from monarch.runtime.proc import Future
from monarch.runtime.util import author_of, one_line
from monarch.sim._event_loop import SimLoop

if TYPE_CHECKING:
    from monarch.sim._backend import SimProc
    from monarch.sim._world import World

_LINES_MAX = 40
_HOLDUPS_MAX = 4


def users_stack_level() -> int:
    """For a warning by the caller."""
    paths = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return paths.index(path) + 1 if (path := _first_of_users(paths)) else 1


def line_to_warn_at() -> tuple[str, int]:
    frame = sys._getframe(users_stack_level() - 1)
    return frame.f_code.co_filename, frame.f_lineno


def _first_of_users(paths: list[str]) -> str | None:
    """torch's own lines say little about where a program is."""
    users = [path for path in paths if author_of(path).is_program]
    return next((path for path in users if "-packages/torch/" not in path), next(iter(users), None))


def describe(world: "World", controller_reason: object) -> str:
    lines = list(_waits("the controller", sys._getframe(), controller_reason))
    lines += _of_carriers(world.controller)
    holdups = _holdups(world.controller)
    for proc in world.procs:
        if proc.process is not None and not proc.dead:
            lines += proc.in_its_process(_of_carriers) or []
            holdups += proc.in_its_process(_holdups) or []
    lines += [f"{proc.name} is frozen" for proc in world.procs if proc.freezes and not proc.dead]
    if world.fabric.held:
        lines.append("a partition is holding messages")
    if len(lines) > _LINES_MAX:
        lines[_LINES_MAX:] = [f"... and {len(lines) - _LINES_MAX} more"]
    return "\n".join(f"  {one_line(line)}" for line in lines + holdups[:_HOLDUPS_MAX])


def _holdups(proc: "SimProc") -> list[str]:
    """Of all the actors that are in the same real process as `proc`."""
    procs = dict.fromkeys(carrier.proc for carrier in proc.world.carriers)
    return [
        f"in {cell.name}[{cell.point.rank}], {holdup}"
        for it in procs
        if it.runtime and not it.dead
        for cell in it.runtime.cells.running.values()
        if (holdup := cell.executor.holdup())
    ]


def _of_carriers(proc: "SimProc") -> list[str]:
    """All those that are in the same real process as `proc`."""
    return [
        line
        for carrier in proc.world.carriers
        if not carrier.proc.dead and carrier.waiting_for is not None
        for line in _waits(carrier.name, carrier.frame(), carrier.waiting_for)
    ]


def _waits(who: str, frame: FrameType | None, reason: object) -> Iterator[str]:
    if not isinstance(reason, asyncio.AbstractEventLoop):
        frames = []
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
        yield _line(who, reason, frames)
        return
    for task in reason.tasks if isinstance(reason, SimLoop) else asyncio.all_tasks(reason):
        awaited: Any = task.get_coro()
        frames = []
        while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None):
            frames.insert(0, frame)
            awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "gi_yieldfrom", None)
        candidates = (awaited, *(frame.f_locals.get("self") for frame in frames[:1]))
        future = next((c for c in candidates if isinstance(c, Future)), "an asyncio object")
        yield _line(who, future, frames)


def _line(who: str, reason: object, innermost_first: list[FrameType]) -> str:
    text = f"{who} waits for {reason._reason if isinstance(reason, Future) else reason}"
    wanted = _first_of_users([frame.f_code.co_filename for frame in innermost_first])
    for frame in innermost_first:
        path, number = frame.f_code.co_filename, frame.f_lineno
        if path == wanted:
            return f"{text}, at {path}:{number}: {linecache.getline(path, number).strip()}"
    return text
