"""Stand-ins for the functions through which code sees its clock, its identity and chance.

Each asks which simulated proc is running on this thread, and if none is, calls the original.
"""

import asyncio
import datetime
import functools
import operator
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final

from monarch.sim import _process_state
from monarch.sim._backend import FIRST_PID, SimProc
from monarch.sim._carriers import here
from monarch.sim._scheduler import NS_PER_S

if TYPE_CHECKING:
    from monarch.sim._world import World

EPOCH_NS: Final = 1_767_225_600 * NS_PER_S  # the wall clock starts at 2026-01-01 00:00 UTC

# Test tools time themselves and need true chance; cloudpickle's class ids must be unique.
_SEE_THE_REAL_WORLD: Final = frozenset(
    {
        "_pytest",
        "pytest",
        "pytest_timeout",
        "pluggy",
        "hypothesis",
        "coverage",
        "cloudpickle",
        "rich",
    }
)
_PASS_ON: Final = frozenset({"uuid", "random", "secrets"})  # they draw on their caller's behalf
_HARMLESS_SIGNALS: Final = (signal.SIGCHLD, signal.SIGURG, signal.SIGWINCH)

SHIMS: list[tuple[Any, str, Any, Any]] = []  # module, name, original, stand-in
open_worlds: "list[World]" = []


def _viewer() -> SimProc | None:
    proc = here.proc
    if proc is None:
        return None
    frame: Any = sys._getframe(2)
    while True:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _PASS_ON or (frame := frame.f_back) is None:
            break
    return None if package in _SEE_THE_REAL_WORLD else proc


def _shim(module: Any, name: str, virtual: Callable[..., Any], workers_only: bool = False) -> None:
    original = getattr(module, name)

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        proc = _viewer()
        if proc is None or (workers_only and proc.is_controller):
            return original(*args, **kwargs)
        return virtual(proc, *args, **kwargs)

    SHIMS.append((module, name, original, stand_in))


def _wall_ns(proc: SimProc) -> int:
    return EPOCH_NS + proc.world.scheduler.now_ns


def _sleep(proc: SimProc, seconds: float) -> None:
    if not seconds >= 0:
        raise ValueError("sleep length must be non-negative")
    proc.sleep(max(seconds, 1e-6))  # even sleep(0) lets time pass, or polling would stop it


def _calendar(name: str) -> Callable[..., Any]:
    convert = getattr(time, name)
    return lambda proc, when=None: convert(_wall_ns(proc) / NS_PER_S if when is None else when)


def _halt(proc: SimProc, returncode: int) -> None:
    proc.die(returncode)
    proc.halt_if_dead()


def _set_handler(proc: SimProc, number: int, handler: Any) -> Any:
    previous = proc.signal_handlers.get(number, signal.SIG_DFL)
    proc.signal_handlers[number] = handler
    return previous


def _deliver(proc: SimProc, number: int) -> None:
    handler = proc.signal_handlers.get(number, signal.SIG_DFL)
    if number == signal.SIGSTOP:
        proc.pause()
    elif number == signal.SIGCONT:
        proc.resume()
    elif number != signal.SIGKILL and callable(handler):
        proc.run_signal_handler(lambda: handler(number, None))
    elif number == signal.SIGKILL or not (
        number == 0 or handler == signal.SIG_IGN or number in _HARMLESS_SIGNALS
    ):
        proc.die(-number)
    if here.proc is proc:
        proc.halt_if_dead()


def _shim_kill(name: str) -> None:
    original = getattr(os, name)

    @functools.wraps(original)
    def stand_in(pid: int, number: int, /) -> None:
        sender = here.proc
        if pid == 0 and sender is not None and not sender.is_controller:
            pid = sender.pid
        if abs(pid) < FIRST_PID:
            original(pid, number)
            return
        worlds = [sender.world] if sender is not None else open_worlds
        index = abs(pid) - FIRST_PID
        target = worlds[-1].procs[index] if worlds and index < len(worlds[-1].procs) else None
        if target is None or target.dead:
            raise ProcessLookupError(3, "No such process")
        _deliver(target, operator.index(number))

    SHIMS.append((os, name, original, stand_in))


def _shim_environment_writer(name: str) -> None:
    original = getattr(os, name)

    @functools.wraps(original)
    def stand_in(*args: Any) -> None:
        if not _process_state.has_own_environment():
            original(*args)

    SHIMS.append((os, name, original, stand_in))


_real_now = datetime.datetime.__dict__["now"]
_real_utcnow = datetime.datetime.__dict__["utcnow"]


def _now(cls: Any, tz: datetime.tzinfo | None = None) -> Any:
    proc = _viewer()
    if proc is None:
        return _real_now.__get__(None, cls)(tz)
    return cls.fromtimestamp(_wall_ns(proc) / NS_PER_S, tz)


def _utcnow(cls: Any) -> Any:
    proc = _viewer()
    if proc is None:
        return _real_utcnow.__get__(None, cls)()
    return cls.fromtimestamp(_wall_ns(proc) / NS_PER_S, datetime.UTC).replace(tzinfo=None)


DATETIME_SHIMS: dict[str, tuple[Any, Any]] = {
    "now": (_real_now, classmethod(_now)),
    "utcnow": (_real_utcnow, classmethod(_utcnow)),
}

_real_strftime, _real_localtime = time.strftime, time.localtime

_shim(time, "sleep", _sleep)
_shim(time, "time", lambda proc: proc.read_clock(EPOCH_NS) / NS_PER_S)
_shim(time, "time_ns", lambda proc: proc.read_clock(EPOCH_NS))
for _name in ("monotonic", "perf_counter", "process_time", "thread_time"):
    _shim(time, _name, lambda proc: proc.read_clock() / NS_PER_S)
    _shim(time, f"{_name}_ns", lambda proc: proc.read_clock())
for _name in ("localtime", "gmtime", "ctime"):
    _shim(time, _name, _calendar(_name))
_shim(
    time,
    "strftime",
    lambda proc, form, when=None: _real_strftime(
        form, when or _real_localtime(_wall_ns(proc) / NS_PER_S)
    ),
)
_shim(os, "urandom", lambda proc, size: proc.entropy.randbytes(size))
_shim(sys.modules["random"], "_urandom", lambda proc, size: proc.entropy.randbytes(size))
_shim(socket, "gethostname", lambda proc: proc.host.name)
_shim(os, "getpid", lambda proc: proc.pid, workers_only=True)
_shim(os, "getppid", lambda proc: proc.host.agent.pid, workers_only=True)
_shim(os, "_exit", _halt, workers_only=True)
_shim(os, "abort", lambda proc: _halt(proc, -signal.SIGABRT), workers_only=True)
_shim(signal, "raise_signal", _deliver, workers_only=True)
_shim(signal, "signal", _set_handler, workers_only=True)
for _name in ("kill", "killpg"):
    _shim_kill(_name)
for _name in ("putenv", "unsetenv"):
    _shim_environment_writer(_name)
for _module in (asyncio, asyncio.events):
    _shim(_module, "new_event_loop", lambda proc: proc.new_event_loop())
