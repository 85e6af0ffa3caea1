"""Makes this process the controller of a real job."""

import atexit
import contextlib
import os
import sys
from typing import Final

from monarch.backends import addresses, interrupt
from monarch.backends.door import ControllerDoor
from monarch.backends.io_loop import IoLoop
from monarch.backends.real import Job, RealBackend
from monarch.runtime.client import Client, start_client
from monarch.runtime.future import Future, Mapped
from monarch.runtime.settings import settings

# After Ctrl-C or an uncaught error the user wants the prompt back, not a patient stop.
_STOP_BUDGET_AFTER_ERROR_S: Final = 1.5
_KILLING_S: Final = 10.0


class Controller:
    def __init__(self, bind: str, tls: tuple[str, str] | None = None) -> None:
        interrupt.prepare()
        self._bind = bind
        self._io = IoLoop()
        self._backend = RealBackend(self._io, Job.new(tls), bind)
        self._io.start_thread()
        self.client: Client = start_client(self._backend, self._backend.start_host(False))
        self._backend.submit_to_faults(self.client.proc.id)
        local = addresses.fresh_ipc() if bind.startswith("ipc://") else addresses.LOOPBACK
        self._backend.door = self._door = ControllerDoor(self._io, self.client, local)
        atexit.register(self._at_exit)

    def shut_down(self, budget_s: float) -> Future[None]:
        return Mapped(self.client.shut_down(budget_s), lambda _: self._release())

    def _release(self) -> None:
        atexit.unregister(self._at_exit)
        self._door.close()
        self._io.call_soon(self._backend.close)
        self._io.stop_thread()
        _, location = addresses.parse(addresses.split(self._bind)[1])
        if isinstance(location, str):
            with contextlib.suppress(OSError, ValueError):
                os.unlink(location)

    def _at_exit(self) -> None:
        if os.getpid() != self._backend.pid:
            return  # a forked copy
        budget_s = settings.stop_timeout
        if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
            budget_s = min(budget_s, _STOP_BUDGET_AFTER_ERROR_S)
        with contextlib.suppress(
            KeyboardInterrupt, TimeoutError
        ):  # the lifelines will end what is left
            self.shut_down(budget_s).get(2 * budget_s + _KILLING_S)
