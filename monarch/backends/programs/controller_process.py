"""Makes this process the controller of a real job, or a client of one that is running."""

import atexit
import contextlib
import os
import sys
from typing import Final

from monarch.backends.control import RealControlServer
from monarch.backends.net import addresses
from monarch.backends.node import RealBackend
from monarch.backends.programs.under_faults import submit_to_faults
from monarch.backends.system import IoLoop, interrupt, processes, signal_handlers
from monarch.backends.trust import Credentials
from monarch.runtime import ids
from monarch.runtime.nodes import Controller, start_controller
from monarch.runtime.proc import Future, Mapped
from monarch.runtime.proc.pickling import Scripts
from monarch.runtime.settings import settings

# After Ctrl-C or an uncaught error the user wants the prompt back, not a patient stop.
_STOP_BUDGET_AFTER_ERROR_S: Final = 1.5
_KILLING_S: Final = 10.0


class ControllerProcess:
    def __init__(
        self,
        bind: str,
        credentials: Credentials,
        inherited: Scripts | None = None,
        machine: str = "",
    ) -> None:
        """If the credentials name a controller, this process joins its job as a client.

        A fork gives the host that its parent is on, as `machine`.
        """
        interrupt.prepare()
        signal_handlers.defer_in_critical_sections()
        processes.allow_many_descriptors()  # it holds one for each proc that it calls
        self._bind = bind
        self._io = IoLoop()
        backend = self._backend = RealBackend(self._io, credentials, bind)
        self._io.start_thread()
        host = backend.settle_beside(machine) if machine else backend.start_host(False)
        self.controller: Controller = start_controller(
            backend, host, credentials.controller, inherited
        )
        self._control_server: RealControlServer | None = None
        if not self.controller.has_joined:
            submit_to_faults(backend, self.controller.proc.id)
            local = addresses.fresh_ipc() if bind.startswith("ipc://") else addresses.LOOPBACK
            backend.control_server = self._control_server = RealControlServer(
                self._io, self.controller, local, backend.admit
            )
        atexit.register(self._at_exit)
        if (util := sys.modules.get("multiprocessing.util")) and self.controller.has_joined:
            util.Finalize(None, self._at_exit, exitpriority=0)  # its forks skip `atexit`

    def shut_down(self, budget_s: float) -> Future[None]:
        return Mapped(self.controller.shut_down(budget_s), lambda _: self._release())

    def _release(self) -> None:
        atexit.unregister(self._at_exit)
        if self._control_server is not None:
            self._control_server.close()
        self._io.call_soon(self._backend.close)
        self._io.stop_thread()
        _, location = addresses.parse(addresses.split(self._bind)[1])
        if isinstance(location, str) and not ids.split_extension(self._bind)[1]:
            with contextlib.suppress(OSError, ValueError):
                os.unlink(location)

    def _at_exit(self) -> None:
        if os.getpid() != self._backend.pid or self._io.loop.is_closed():
            return  # a forked copy, or it has been shut down
        budget_s = settings.stop_timeout
        if interrupt.uncaught_error() is not None:
            budget_s = min(budget_s, _STOP_BUDGET_AFTER_ERROR_S)
        with contextlib.suppress(
            KeyboardInterrupt, TimeoutError
        ):  # the lifelines will end what is left
            self.shut_down(budget_s).get(2 * budget_s + _KILLING_S)
