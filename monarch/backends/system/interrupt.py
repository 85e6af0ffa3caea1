"""Breaks into the script with KeyboardInterrupt, for a failure that nobody handled.

The script often meets the same failure itself, as a SupervisionError. An interrupt that landed
while that error was unwinding or being printed would garble it. So the script first gets a moment,
and if the error ends it, that is the whole report. However it ends, its exit status is 1.
"""

import ctypes
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import Final

from monarch.runtime.errors import SupervisionError

_SPARE_SIGNAL: Final = signal.SIGURG  # ignored by default, and all but unused
_GRACE_S: Final = 0.25
_WHILE_HANDLING_S: Final = 5.0  # for `finally` blocks
_POLL_S: Final = 0.01


def prepare() -> None:
    """A shell starts background jobs with SIGINT ignored, and then another signal must serve."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if on_main_thread and not callable(signal.getsignal(signal.SIGINT)):
        signal.signal(_SPARE_SIGNAL, signal.default_int_handler)


def uncaught_error() -> BaseException | None:
    """The exception that has ended the script, if one has."""
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    # Test runners leave their errors there too, but those never got out of the outermost frame.
    start = error and error.__traceback__
    return error if start and start.tb_frame.f_back is None and _is_script(start) else None


def _is_script(start: TracebackType) -> bool:
    return start.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")


def let_script_meet_failure(is_over: Callable[[], bool]) -> bool:
    """Blocks for that moment. True if the script has ended with a SupervisionError."""
    start_s = time.monotonic()
    while not (is_over() or _script_has_ended()):
        limit_s = _WHILE_HANDLING_S if _is_handling_failure() else _GRACE_S
        if time.monotonic() - start_s > limit_s:
            return False
        time.sleep(_POLL_S)
    return isinstance(uncaught_error(), SupervisionError)


def interrupt_script(is_over: bool) -> None:
    """`is_over` says that its job has been shut down."""
    if _script_has_ended():
        # Too late to raise anything, but it must not pass for a success. This runs last of all.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], 1, None)
    elif not is_over:
        if not isinstance(sys.excepthook, _ExitWithOne):
            sys.excepthook = _ExitWithOne(sys.excepthook)
        number = signal.SIGINT if callable(signal.getsignal(signal.SIGINT)) else _SPARE_SIGNAL
        signal.pthread_kill(threading.main_thread().ident or 0, number)


def _script_has_ended() -> bool:
    return uncaught_error() is not None or not threading.main_thread().is_alive()


def _is_handling_failure() -> bool:
    handled = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
    return isinstance(error, SupervisionError)


class _ExitWithOne:
    """After an uncaught KeyboardInterrupt, Python would otherwise die of SIGINT."""

    def __init__(self, hook: Callable[..., object]) -> None:
        self._hook = hook

    def __call__(self, kind: type, error: BaseException, start: TracebackType | None) -> None:
        self._hook(kind, error, start)
        if kind is KeyboardInterrupt and error is uncaught_error():
            sys.exit(1)
