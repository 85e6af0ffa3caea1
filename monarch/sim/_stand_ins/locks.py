"""`Lock`, `RLock` and `SimpleQueue`, which wait in virtual time.

The rest of `threading` and `queue` is built on these, and follows. The classes are changed in
place, so that this also holds for a lock that was made before the simulation. Each stays a real
lock, which threads outside the simulation can share. Only an attempt that fails becomes a wait.
"""

import _thread
import math
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Final

from monarch.sim._backend import SimDoorbell, SimProc
from monarch.sim._carriers import here
from monarch.sim._outside import simulated_wait
from monarch.sim._stand_ins.registry import register, register_methods

_WAIT_MIN_S: Final = 1e-6  # what rounding leaves of a timeout must still let time pass
_Lock: Final[Any] = _thread.LockType
_RLock: Final[Any] = _thread.RLock
_real_get, _real_put = queue.SimpleQueue.get, queue.SimpleQueue.put
_real_restore, _real_monotonic = _RLock._acquire_restore, time.monotonic

_waiters: dict[int, dict[SimDoorbell, SimProc]] = {}  # by the id() of what they wait for


def wait_for(thing: object, attempt: Callable[[float], bool], timeout_s: float) -> bool:
    """`attempt` takes how long it may block in real time. `notify(thing)` has it tried again."""
    wait = simulated_wait(sys._getframe(1))
    if wait is None:
        return attempt(timeout_s)
    proc, reason = wait
    bell, end_s = proc.doorbell(), proc.now() + timeout_s
    _waiters.setdefault(id(thing), {})[bell] = proc
    proc.outside.waits += 1
    try:
        while not attempt(0):
            left_s = max(end_s - proc.now(), 0)
            if here.proc is not proc:  # the simulation has set this thread free
                return attempt(left_s)
            is_rung = bell.wait(None if left_s == math.inf else max(left_s, _WAIT_MIN_S), reason)
            if not is_rung and here.proc is proc:
                return attempt(0)
        return True
    finally:
        proc.outside.waits -= 1
        waiters = _waiters.get(id(thing), {})
        waiters.pop(bell, None)
        if not waiters:
            _waiters.pop(id(thing), None)


def notify(thing: object) -> None:
    for bell, proc in list(_waiters.get(id(thing), {}).items()):
        if here.proc is not None and here.proc.world is proc.world:
            bell.ring()
        else:  # it may not touch the scheduler, since it does not hold the baton
            proc.world.rung_from_outside.append(bell)


def _notifying(original: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: object, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if id(self) in _waiters:
            notify(self)
        return result

    return method


def _lock_methods(cls: Any) -> dict[str, Any]:
    original = cls.acquire

    def acquire(self: object, blocking: bool = True, timeout: float = -1) -> bool:
        if here.proc is None or not (blocking and (timeout > 0 or timeout == -1)):
            return original(self, blocking, timeout)  # type: ignore[no-any-return]
        return original(self, False) or wait_for(
            self,
            lambda limit_s: original(self, True, -1 if limit_s == math.inf else limit_s),
            math.inf if timeout == -1 else timeout,
        )

    releases = {name: _notifying(getattr(cls, name)) for name in ("release", "__exit__")}
    return {"acquire": acquire, "__enter__": acquire, **releases}


def _restore(self: Any, state: object) -> None:
    """How a `Condition` takes its RLock back."""
    if here.proc is not None:
        self.acquire()
        self.release()
    _real_restore(self, state)


def _get(self: "queue.SimpleQueue[Any]", block: bool = True, timeout: float | None = None) -> Any:
    if here.proc is None or not block or not self.empty() or (timeout is not None and timeout <= 0):
        return _real_get(self, block, timeout)
    taken = []

    def take(limit_s: float) -> bool:
        try:
            taken.append(_real_get(self, limit_s > 0, None if limit_s == math.inf else limit_s))
        except queue.Empty:
            return False
        return True

    if not wait_for(self, take, math.inf if timeout is None else timeout):
        raise queue.Empty
    return taken[0]


def _monotonic() -> float:
    """The clock by which `wait_for`, `Semaphore` and `Queue` count down their timeouts."""
    wait = simulated_wait(sys._getframe(1))
    return _real_monotonic() if wait is None else wait[0].now()


register_methods(_Lock, _lock_methods(_Lock))
register_methods(
    _RLock,
    _lock_methods(_RLock)
    | {"_release_save": _notifying(_RLock._release_save), "_acquire_restore": _restore},
)
register_methods(
    queue.SimpleQueue,
    {
        "get": _get,
        "put": _notifying(_real_put),
        "put_nowait": _notifying(queue.SimpleQueue.put_nowait),
    },
)
for _module, _name in ((threading, "_time"), (queue, "time")):
    register(_module, _name, object(), _monotonic)
