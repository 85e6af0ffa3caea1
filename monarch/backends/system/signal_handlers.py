"""Holds a user's signal handler back until the main thread has left our critical sections.

So a handler may send and wait for replies, as any other code may. Each handler is installed inside
a `_Deferring`, which `signal.getsignal` hides again. If its signal lands in a critical section, it
is held back, and runs as the send ends. For any other section, a private signal keeps asking the
main thread until it is out. Sending the same signal again would not do, since asyncio hears of each
through a pipe and would run its callback twice.

Python's own handler for Ctrl-C is left alone, so that it can break into anything in a controller.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from types import FrameType
from typing import Any, Final

from monarch.runtime.util import held_back, run_held_back

Handler = Callable[[int, FrameType | None], object]

_RETRY_SIGNAL: Final = getattr(signal, "SIGRTMIN", 0) + 12  # nothing common uses it
_RETRY_S: Final = 0.001
_install, _installed = _signal.signal, _signal.getsignal

_left_alone: list[object] = [signal.default_int_handler]
_retries: list[SimpleQueue[None]] = []  # one, once its thread runs


class _Deferring:
    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        held_back.append(functools.partial(self.handler, number))
        _try_to_run(number, frame)


def _try_to_run(_: int, frame: FrameType | None) -> None:
    try:
        run_held_back(frame)
    finally:
        if held_back:
            _retry_soon()


def _retry_soon() -> None:
    if not _retries:
        _install(_RETRY_SIGNAL, _try_to_run)
        _retries.append(SimpleQueue())
        # Not through `threading`, whose own locks the main thread may be holding.
        _thread.start_new_thread(_keep_asking, (_retries[0], threading.get_ident()))
    _retries[0].put(None)


def _keep_asking(retries: SimpleQueue[None], main_thread: int) -> None:
    while True:
        retries.get()
        time.sleep(_RETRY_S)
        if held_back and retries.empty():
            signal.pthread_kill(main_thread, _RETRY_SIGNAL)


def _wrapped(handler: Any) -> Any:
    is_users = callable(handler) and handler not in _left_alone
    return _Deferring(handler) if is_users else handler


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Deferring) else handler


@functools.cache
def defer_in_critical_sections() -> None:
    """Covers handlers that are set from now on and, on the main thread, those already set."""
    # Beneath `signal.signal`, so that it also holds for `from signal import signal`.
    _signal.signal = lambda number, handler: _unwrapped(_install(number, _wrapped(handler)))
    _signal.getsignal = lambda number: _unwrapped(_installed(number))
    os.register_at_fork(after_in_child=_retries.clear)
    with contextlib.suppress(ValueError):  # this is not the main thread
        for number in signal.valid_signals():
            if (handler := _wrapped(_installed(number))) is not _installed(number):
                _install(number, handler)


def defer_ctrl_c() -> None:
    """For a proc, whose main thread may be reading messages, none of which must be cut short."""
    _left_alone.clear()
    signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))
