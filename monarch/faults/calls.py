"""The side of injection that runs inside a call: its traps, and the error that it must raise."""

import asyncio
import copy
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from monarch.runtime.proc import context

_OUT_OF_MEMORY = "CUDA out of memory (an injected fault)"


class Traps:
    """Springs faults as the call that set them pauses, and at its end if any are left."""

    def __init__(
        self, traps: list[tuple[int, int]], spring: Callable[[int], None], open: "list[Traps]"
    ) -> None:
        """`open` holds those of the proc's running calls."""
        self.pauses = 0
        self._open = open
        open.append(self)
        self._traps = sorted(traps)
        self._spring = spring
        self._call = context.call_var.get()
        _traps_var.set(self)
        self._finished = False
        if (loop := asyncio.events._get_running_loop()) and (task := asyncio.current_task()):
            loop.call_soon(self._follow, task)

    def _follow(self, task: Any) -> None:
        """Runs just after each step of the call's task, so once for each await."""
        if self._finished or task.done():
            return
        self._pause()
        if task._fut_waiter is None:
            task.get_loop().call_soon(self._follow, task)
        else:
            task._fut_waiter.add_done_callback(lambda _: self._follow(task))

    def _pause(self) -> None:
        self.pauses += 1
        while self._traps and self._traps[0][0] < self.pauses:
            self._spring(self._traps.pop(0)[1])

    def _finish(self) -> None:
        self._finished = True
        self._open.remove(self)
        while self._traps:
            self._spring(self._traps.pop(0)[1])


_traps_var: ContextVar[Traps | None] = ContextVar("monarch_traps", default=None)
os.register_at_fork(after_in_child=lambda: _traps_var.set(None))  # a fork is no part of the call


def pause() -> None:
    """The running code is about to sleep, wait or touch a file."""
    traps = _traps_var.get()
    if traps is not None and traps._call is context.call_var.get():
        traps._pause()


def pause_for_disk(open: list[Traps]) -> None:
    """A write on a thread of the proc's counts as a pause of the latest call that is running."""
    if context.call_var.get() is not None:
        pause()
    elif open:
        open[-1]._pause()


def finish() -> Traps | None:
    traps = _traps_var.get()
    if traps is None or traps._call is not context.call_var.get():
        return None
    _traps_var.set(None)
    traps._finish()
    return traps


def injected_error(error: Exception | None) -> Exception:
    if error is not None:
        fresh = type(error).__new__(type(error), *error.args)  # its `__init__` may take anything
        fresh.args = error.args
        vars(fresh).update(vars(error))
        return copy.copy(error) if isinstance(error, OSError) else fresh
    out_of_memory: type[Exception] = getattr(
        sys.modules.get("torch"), "OutOfMemoryError", RuntimeError
    )
    return out_of_memory(_OUT_OF_MEMORY)
