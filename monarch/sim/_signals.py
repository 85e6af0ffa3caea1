"""A simulated proc's signals, whose handlers interrupt its main thread as real ones do.

A handler gets a carrier of its own, and the main thread's is held until it ends. What the handler
raises is then raised in the main thread. A collective waits in C++, where no handler can run.
"""

import signal
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Final

from monarch.runtime.errors import ProcHalted
from monarch.sim._carriers import Carrier, here

if TYPE_CHECKING:
    from monarch.sim._backend import SimProc

_HARMLESS: Final = (0, signal.SIGCHLD, signal.SIGURG, signal.SIGWINCH)


class Signals:
    def __init__(self, proc: "SimProc") -> None:
        self.handlers: dict[int, Any] = {}
        self.pending: deque[Callable[[], object]] = deque()
        self._proc = proc
        self._is_handling = False

    def deliver(self, number: int) -> None:
        proc, handler = self._proc, self.handlers.get(number, signal.SIG_DFL)
        if number == signal.SIGSTOP:
            proc.pause()
        elif number == signal.SIGCONT:
            proc.resume()
        elif callable(handler):
            self.pending.append(partial(handler, number, None))
            self._interrupt()
        elif handler != signal.SIG_IGN and number not in _HARMLESS:
            proc.die(-number)

    def heed(self) -> None:
        """Runs the handlers that are due, if it is the main thread that asks."""
        if self._is_on_main() and not self._is_handling:
            self._run_pending()

    def _run_pending(self) -> None:
        while self.pending:
            self.pending.popleft()()

    def _main(self) -> Carrier | None:
        main = self._proc.main_carrier
        return None if main is None or main.finished else main

    def _is_on_main(self) -> bool:
        carrier = here.carrier
        return (
            carrier is not None and carrier.proc is self._proc and self._main() in (None, carrier)
        )

    def _interrupt(self) -> None:
        main = self._main()
        if not (self._is_on_main() or self._is_handling or (main and main.is_in_cpp)):
            self._is_handling = True
            if main is not None:
                main.is_held = True
            self._proc.start_thread("signal handler", partial(self._handle, main))

    def _handle(self, main: Carrier | None) -> None:
        raised = None
        try:
            self._run_pending()
        except ProcHalted:
            raise
        except BaseException as error:
            raised = error
        self._is_handling = False
        if main is not None:
            self._proc.world.release(main, raised)
        elif isinstance(raised, SystemExit):
            code = raised.code
            self._proc.die(code if isinstance(code, int) else int(code is not None))
        elif raised is not None:
            raise raised


def deliver(proc: "SimProc", number: int) -> None:
    proc.signals.deliver(number)
