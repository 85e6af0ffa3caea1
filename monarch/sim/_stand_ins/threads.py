"""A thread that a simulated proc starts is one of its carriers, and so shares its fate."""

import concurrent.futures
import functools
import math
import queue
import sys
import threading
from typing import Any

from monarch.runtime.errors import ProcHalted
from monarch.runtime.proc import context
from monarch.runtime.util import Author, author_of
from monarch.sim import _outside
from monarch.sim._backend import SimProc
from monarch.sim._carriers import UsersThread, here
from monarch.sim._stand_ins import locks
from monarch.sim._stand_ins.registry import is_importing_library, register

_real_start, _real_join = threading.Thread.start, threading.Thread.join


@functools.wraps(_real_start)
def _start(thread: threading.Thread) -> None:
    proc = here.proc
    if proc is None or thread.ident is not None or proc.world.closed:
        return _real_start(thread)
    starter, _ = _outside.caller_of(sys._getframe())
    if _outside.keeps_to_itself(_outside.module_of(starter)):
        if type(thread).__module__.startswith("concurrent."):
            proc.outside.add(thread)
        return _real_start(thread)
    # A library keeps such a thread for the life of the interpreter, which outlasts the simulation.
    if is_importing_library():
        return _real_start(thread)
    if proc.is_controller and author_of(starter.f_code.co_filename) is not Author.USER:
        proc.outside.add(thread)
        return _real_start(thread)
    return _start_as_carrier(proc, thread)


def _start_as_carrier(proc: SimProc, thread: Any) -> None:
    run = thread.run

    def run_thread() -> None:
        context.instance_var.set(proc.runtime.root if proc.runtime else None)
        try:
            run()
        except ProcHalted:
            raise
        except BaseException:
            thread._invoke_excepthook(thread)
        finally:
            proc.threads.pop(thread, None)
            proc.world.threads.pop(thread, None)
            locks.notify(thread)

    carrier = UsersThread(proc, thread, run_thread)
    proc.threads[thread] = proc.world.threads[thread] = None
    proc.world.add_carrier(carrier)
    if proc.can_wait() and not proc.on_greenlets:
        proc.world.sleep(0, "its thread to start")  # either may go first, as in life


@functools.wraps(_real_join)
def _join(thread: threading.Thread, timeout: float | None = None) -> None:
    threads = {} if here.proc is None else here.proc.world.threads
    if thread not in threads or thread is threading.current_thread():
        return _real_join(thread, timeout)

    def has_ended(limit_s: float) -> bool:
        if limit_s:
            _real_join(thread, None if limit_s == math.inf else limit_s)
        elif thread not in threads:
            _real_join(thread)  # it is in its last few lines, if it has not ended
        return not thread.is_alive()

    locks.wait_for(thread, has_ended, math.inf if timeout is None else max(timeout, 1e-9))
    return None


def _register_poll(owner: type, name: str) -> None:
    """A loop that spins on it would never let the other thread run. So it counts as the clock."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def stand_in(self: object) -> Any:
        if (proc := here.proc) is not None and proc.threads and proc.can_wait():
            proc.read_clock()
        return original(self)

    register(owner, name, original, stand_in)


for _owner, _names in (
    (threading.Thread, ["is_alive"]),
    (threading.Event, ["is_set"]),
    (queue.Queue, ["empty", "full", "qsize", "get_nowait"]),
    (concurrent.futures.Future, ["done"]),
):
    for _name in _names:
        _register_poll(_owner, _name)
register(threading.Thread, "start", _real_start, _start)
register(threading.Thread, "join", _real_join, _join)
