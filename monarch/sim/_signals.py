"""A simulated proc's signals, whose handlers interrupt its main thread as real ones do.

The main carrier is woken from its wait, runs the handlers, and then waits for whatever time is
left. A collective waits in C++, where no handler can run.
"""

import signal
import sys
from collections import deque
from typing import TYPE_CHECKING, Any, Final

from monarch.sim._carriers import Carrier, here

if TYPE_CHECKING:
    from monarch.sim._backend import SimProc

_HARMLESS: Final = (0, signal.SIGCHLD, signal.SIGURG, signal.SIGWINCH)


class Signals:
    def __init__(self, proc: "SimProc") -> None:
        self.handlers: dict[int, Any] = {}
        self._pending: deque[tuple[int, Any]] = deque()
        self._proc = proc

    def deliver(self, number: int) -> None:
        proc, handler = self._proc, self.handlers.get(number, signal.SIG_DFL)
        if number == signal.SIGSTOP:
            proc.pause()
        elif number == signal.SIGCONT:
            proc.resume()
        elif callable(handler):
            self._pending.append((number, handler))
            self._interrupt()
        elif handler != signal.SIG_IGN and number not in _HARMLESS:
            proc.die(-number)

    def heed(self) -> None:
        """Runs the handlers that are due, if it is the main thread that asks."""
        while self._pending and self._is_on_main():
            number, handler = self._pending.popleft()
            handler(number, sys._getframe(1))

    def _main(self) -> Carrier | None:
        main = self._proc.main_carrier
        return None if main is None or main.finished else main

    def _is_on_main(self) -> bool:
        carrier = here.carrier
        is_ours = carrier is not None and carrier.proc is self._proc
        return is_ours and self._main() in (None, carrier)

    def _interrupt(self) -> None:
        if self._is_on_main():  # which is about to `heed`
            return
        if (main := self._main()) is None:
            self._proc.start_thread("signal handler", self._heed_with_no_actor)
        elif not main.is_in_cpp:
            main.is_interrupted = True
            self._proc.world.wake(main)

    def _heed_with_no_actor(self) -> None:
        try:
            self.heed()
        except SystemExit as exit:
            self._proc.die(exit.code if isinstance(exit.code, int) else int(exit.code is not None))


def deliver(proc: "SimProc", number: int) -> None:
    proc.signals.deliver(number)
