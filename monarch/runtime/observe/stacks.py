"""Where a proc's threads and tasks are, without the frames of our own plumbing."""

import asyncio
import re
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, Final

from monarch.runtime.proc import Future, Proc
from monarch.runtime.proc.serving import Executor, LoopRunner
from monarch.runtime.seam import Frame, Stack
from monarch.runtime.util import MONARCH_FOLDER, PYTHON_FOLDER, Author, author_of

FRAMES_MAX: Final = 40
STACKS_MAX: Final = 200

_COMMAND_LINE: Final = f"{MONARCH_FOLDER}cli/"
_DEBUGGER: Final = f"{MONARCH_FOLDER}debugger/"
_HIDDEN: Final = (_DEBUGGER, f"{PYTHON_FOLDER}asyncio/", f"{PYTHON_FOLDER}selectors.py")
_RANK: Final = re.compile(r"\[\d+\]$")
_RUN_A_LOOP: Final = (
    LoopRunner.run.__code__,
    asyncio.Runner.run.__code__,
    asyncio.BaseEventLoop.run_forever.__code__,
)


def of_threads(proc: Proc, threads: Iterable[tuple[str, FrameType]]) -> list[Stack]:
    """An idle thread has none. A thread that runs an event loop adds one for each task."""
    stacks: dict[Stack, None] = {}
    for name, innermost in threads:
        frames = [frame for frame, _ in traceback.walk_stack(innermost)][::-1]
        executor = _self_of(frames, [Executor._run.__code__])
        if executor is not None and executor._cell.proc is not proc:
            continue  # of another proc in this process
        actor = "" if executor is None else executor._cell.key
        thread = "" if actor else _RANK.sub("", name)  # or no two ranks would be alike
        stacks[_stack(actor, thread, frames)] = None
        if runner := _self_of(frames, _RUN_A_LOOP):
            tasks = asyncio.all_tasks(getattr(runner, "_loop", runner))
            for task in sorted(tasks, key=hash):  # a set's own order would differ on replay
                stacks[_stack(actor, "task", list(_awaiting(task.get_coro())))] = None
    return [stack for stack in stacks if stack.frames][:STACKS_MAX]


def trimmed(frames: Iterable[Frame]) -> tuple[Frame, ...]:
    kept: list[Frame] = []
    for frame in frames:
        path = frame[0]
        if path.startswith(_COMMAND_LINE):
            kept.clear()
        elif path.startswith(_DEBUGGER) and not path.endswith("relay.py"):
            break  # what follows is pdb
        elif (author := author_of(path)) is not Author.PLUMBING and not path.startswith(_HIDDEN):
            only_starts_things = author is Author.PYTHON or path == "<string>"
            if kept or not only_starts_things:
                kept.append(frame)
    return tuple(kept[-FRAMES_MAX:])


def _stack(actor: str, thread: str, frames: list[FrameType]) -> Stack:
    doorbells = [f for f in frames if f.f_code.co_qualname.endswith("Doorbell.wait")]
    reason = _self_of(frames, [Future.__await__.__code__]) or ""
    if doorbells and (reason := doorbells[-1].f_locals.get("reason")) is None:
        frames = []
    if isinstance(reason, Future):
        reason = str(reason._reason)
    places = ((f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in frames)
    return Stack(actor, thread, trimmed(places), reason if isinstance(reason, str) else "")


def _self_of(frames: list[FrameType], methods: Iterable[object]) -> Any:
    """Reading the locals of a user's frame instead would undo what a debugger has assigned."""
    return next((f.f_locals.get("self") for f in frames if f.f_code in methods), None)


def _awaiting(awaited: Any) -> Iterator[FrameType]:
    if getattr(awaited, "cr_running", False):
        return  # it is on its thread's stack
    while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None):
        yield frame
        awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "gi_yieldfrom", None)
