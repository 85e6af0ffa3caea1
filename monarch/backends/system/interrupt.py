"""Raises KeyboardInterrupt in the main thread, even while it sleeps or waits."""

import signal
import threading

_SPARE_SIGNAL = signal.SIGURG  # ignored by default, and all but unused


def prepare() -> None:
    """A shell starts background jobs with SIGINT ignored, and then another signal must serve."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if on_main_thread and not callable(signal.getsignal(signal.SIGINT)):
        signal.signal(_SPARE_SIGNAL, signal.default_int_handler)


def interrupt_main_thread() -> None:
    number = signal.SIGINT if callable(signal.getsignal(signal.SIGINT)) else _SPARE_SIGNAL
    signal.pthread_kill(threading.main_thread().ident or 0, number)
