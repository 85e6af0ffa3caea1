"""The signals by which a scheduler gives notice to every process of a job.

They are meant for the user's handlers. Our own processes stay up through them, so that the job can
still reach its procs and save a checkpoint.
"""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any, Final

NOTICES: Final = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)


@contextlib.contextmanager
def held_for_children() -> Iterator[None]:
    """A process that is started inside begins with them blocked, until it calls `handle`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, NOTICES)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def handle(handler: Any) -> None:
    """One that was ignored, as under `nohup`, stays so."""
    for number in NOTICES:
        if signal.getsignal(number) is not signal.SIG_IGN or number == signal.SIGTERM:
            signal.signal(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, NOTICES)
