"""A host whose agent and procs are all threads of the calling process."""

import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from monarch.runtime import ids, worker
from monarch.runtime.agent import HostAgent
from monarch.runtime.backend import Launcher, LaunchSpec, Payload, ProcOptions
from monarch.runtime.errors import STOPPED, Cause, exit_cause
from monarch.runtime.mailbox import Mailbox

if TYPE_CHECKING:
    from monarch.backends.real import RealBackend

IN_PROCESS_PREFIX: Final = "in-process-"


def _close(backend: "RealBackend", mailbox: Mailbox) -> None:
    backend.close()
    with mailbox.lock:
        mailbox.close(Cause(STOPPED, "this proc has ended"))


class InProcessHost(Launcher):
    def __init__(self, parent: "RealBackend") -> None:
        self._backend = parent.sibling()
        self._exits: dict[str, Callable[[int], None]] = {}
        self.id = ids.host_id(IN_PROCESS_PREFIX + secrets.token_hex(2), self._backend.address)
        self._agent = HostAgent(self._backend, self.id, self)

    def launch(
        self,
        proc: str,
        spec: LaunchSpec,
        options: ProcOptions,
        bootstrap: Payload,
        on_exit: Callable[[Cause], None],
    ) -> None:
        def exited(code: int) -> None:
            _close(backend, runtime.mailbox)
            on_exit(exit_cause(code, ids.host_name(proc), backend.pid))

        backend = self._backend.sibling(lambda code: self._exit_soon(proc, code))
        self._exits[proc] = exited
        runtime = worker.boot(backend, proc, spec)
        backend.start_thread("bootstrap", lambda: worker.run_bootstrap(runtime, bootstrap))

    def kill(self, proc: str) -> None:
        self._exit_soon(proc, -9)  # a stuck thread runs on, but can no longer reach anyone

    def end(self, on_ended: Callable[[], None]) -> None:
        _close(self._backend, self._agent.mailbox)
        for proc in list(self._exits):
            self._exit(proc, -9)
        self._backend.io.call_soon(on_ended)

    def _exit_soon(self, proc: str, code: int) -> None:
        self._backend.io.call_soon(self._exit, proc, code)

    def _exit(self, proc: str, code: int) -> None:
        if exited := self._exits.pop(proc, None):
            exited(code)
