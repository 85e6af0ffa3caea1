"""Waiting for a moment without sleeping.

A round trip wakes four threads, and waking an idle core costs more than all of the call's own work.
So a thread that is about to sleep first keeps its core awake, and offers it to any other thread.
That is a waste if the wait is long, and harmful if another program takes the core and keeps it.
Each such miss therefore doubles the number of waits that go straight to sleep.
"""

import ctypes
from collections.abc import Callable
from time import monotonic
from typing import Final

SPIN_S: Final = 500e-6
SKIPS_MAX: Final = 256
_FORGIVENESS: Final = 1 - 1 / 64  # for each hit, so that spinning lasts while under 2% miss

# Before Python 3.13, `os.sched_yield` may keep the GIL.
_sched_yield: Final = ctypes.CDLL(None).sched_yield


class Spinner:
    """One for each process. A race on its counts can only make it spin a little more or less."""

    def __init__(
        self, clock: Callable[[], float] = monotonic, give_way: Callable[[], object] = _sched_yield
    ) -> None:
        self._clock = clock
        self.give_way = give_way
        self._skips = 0
        self._penalty = 1.0
        self._in_use = False  # a second thread would only fight the first for the GIL

    def is_due(self) -> bool:
        """Whether this wait is one to spin in."""
        if self._skips > 0:
            self._skips -= 1
            return False
        return not self._in_use

    def hit(self) -> None:
        self._penalty = max(1.0, self._penalty * _FORGIVENESS)

    def missed(self) -> None:
        self._skips = int(self._penalty)
        self._penalty = min(2 * self._penalty, SKIPS_MAX)

    def spin_while(self, is_waiting: Callable[[], bool]) -> None:
        """May return early, or at once."""
        if not (self.is_due() and is_waiting()):
            return
        clock, give_way = self._clock, self.give_way
        end_s = clock() + SPIN_S
        try:
            self._in_use = True
            while True:
                give_way()
                if clock() > end_s:
                    return self.missed()
                if not is_waiting():
                    return self.hit()
        finally:
            self._in_use = False
