"""The real processes that a simulated proc starts, which die with it."""

import contextlib
import multiprocessing.process
import os
import signal
import subprocess
import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from monarch.sim._backend import SimProc
from monarch.sim._carriers import here
from monarch.sim._stand_ins.registry import is_importing_library, register, virtualize

_real_fork, _real_kill, _real_getpid = os.fork, os.kill, os.getpid


def _adopt(proc: SimProc, end: Callable[[], None]) -> None:
    parent = _real_getpid()

    def end_once() -> None:
        # A fork inherits this list, and must leave its siblings alone.
        if proc.on_death.pop(end_once, False) is None and _real_getpid() == parent:
            with contextlib.suppress(ChildProcessError, ValueError):  # it was reaped, or closed
                end()

    proc.on_death[end_once] = None
    proc.world.on_close.append(end_once)


def _end_fork(pid: int) -> None:
    if os.waitpid(pid, os.WNOHANG) == (0, 0):  # so the number is still its own
        _real_kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _fork(proc: SimProc) -> int:
    if pid := _real_fork():
        _adopt(proc, partial(_end_fork, pid))
    return pid


def _follow(owner: Any, name: str, wait: str) -> None:
    """After that method, the object has a running process."""
    original = getattr(owner, name)

    def end(held: Callable[[], Any]) -> None:
        if (child := held()) is not None:
            child.kill()
            getattr(child, wait)()

    @wraps(original)
    def stand_in(child: Any, *args: Any, **kwargs: Any) -> None:
        original(child, *args, **kwargs)
        if (proc := here.proc) is not None and not (proc.is_controller or is_importing_library()):
            held = weakref.ref(child)  # to keep it would keep its pipes open
            _adopt(proc, partial(end, held))

    register(owner, name, original, stand_in)


virtualize(os, "fork", _fork, workers_only=True)
_follow(subprocess.Popen, "_execute_child", "wait")
_follow(multiprocessing.process.BaseProcess, "start", "join")
