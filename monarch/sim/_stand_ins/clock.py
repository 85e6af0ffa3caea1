"""`time`, `datetime` and new event loops."""

import asyncio
import datetime
import time
from collections.abc import Callable
from typing import Any, Final

from monarch.faults import calls
from monarch.sim._backend import SimProc
from monarch.sim._scheduler import EPOCH_NS, NS_PER_S
from monarch.sim._stand_ins.registry import register_methods, viewer, virtualize

_SLEEP_MIN_S: Final = 1e-6  # even sleep(0) lets time pass, or polling would stop it

_real_strftime, _real_localtime = time.strftime, time.localtime
_real_now = datetime.datetime.__dict__["now"]
_real_utcnow = datetime.datetime.__dict__["utcnow"]


def _wall_s(proc: SimProc) -> float:
    return proc.read_clock(EPOCH_NS) / NS_PER_S


def _clock_ns(proc: SimProc, which: int) -> int:
    return proc.read_clock(EPOCH_NS if which == time.CLOCK_REALTIME else 0)


def _sleep(proc: SimProc, seconds: float) -> None:
    if not seconds >= 0:
        raise ValueError("sleep length must be non-negative")
    calls.pause()
    proc.sleep(max(seconds, _SLEEP_MIN_S))


def _calendar(name: str) -> Callable[..., Any]:
    convert = getattr(time, name)
    return lambda proc, when=None: convert(_wall_s(proc) if when is None else when)


def _strftime(proc: SimProc, form: str, when: Any = None) -> str:
    return _real_strftime(form, when or _real_localtime(_wall_s(proc)))


def _now(cls: Any, tz: datetime.tzinfo | None = None) -> Any:
    proc = viewer()
    if proc is None:
        return _real_now.__get__(None, cls)(tz)
    return cls.fromtimestamp(_wall_s(proc), tz)


def _utcnow(cls: Any) -> Any:
    proc = viewer()
    if proc is None:
        return _real_utcnow.__get__(None, cls)()
    return cls.fromtimestamp(_wall_s(proc), datetime.UTC).replace(tzinfo=None)


register_methods(datetime.datetime, {"now": classmethod(_now), "utcnow": classmethod(_utcnow)})
virtualize(time, "sleep", _sleep)
virtualize(time, "time", _wall_s)
virtualize(time, "time_ns", lambda proc: proc.read_clock(EPOCH_NS))
virtualize(time, "clock_gettime", lambda proc, which: _clock_ns(proc, which) / NS_PER_S)
virtualize(time, "clock_gettime_ns", _clock_ns)
virtualize(time, "strftime", _strftime)
for _name in ("monotonic", "perf_counter", "process_time", "thread_time"):
    virtualize(time, _name, lambda proc: proc.read_clock() / NS_PER_S)
    virtualize(time, f"{_name}_ns", lambda proc: proc.read_clock())
for _name in ("localtime", "gmtime", "ctime"):
    virtualize(time, _name, _calendar(_name))
for _module in (asyncio, asyncio.events):
    virtualize(_module, "new_event_loop", lambda proc: proc.new_event_loop())
