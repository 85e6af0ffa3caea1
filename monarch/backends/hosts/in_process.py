"""A host whose agent and procs are all threads of the calling process."""

import secrets
from abc import abstractmethod
from collections.abc import Callable
from typing import Final

from monarch.backends.system import IoLoop
from monarch.runtime import ids
from monarch.runtime.errors import STOPPED, Cause, exit_cause
from monarch.runtime.nodes import HostAgent, launched
from monarch.runtime.proc.pickling import share_main_between_procs
from monarch.runtime.seam import Backend, Launcher, LaunchSpec, ProcOptions
from monarch.runtime.transport import Mailbox
from monarch.runtime.util import Payload

IN_PROCESS_PREFIX: Final = "in-process-"
_BESIDE: Final = " beside "


def heard_at(host: str) -> str:
    """The address whose heartbeat stands for that host's, if any does.

    An in-process host's answers would need a user's GIL. One in a fork that has joined the job
    names the agent of its machine, so that it is at least lost with that.
    """
    if not host.startswith(IN_PROCESS_PREFIX):
        return ids.host_address(host)
    return ids.host_name(host).partition(_BESIDE)[2]


OnExit = Callable[[int], None]  # takes the exit code


class InProcessBackend(Backend):
    """The backend of a node that can end while its process lives on."""

    address: str

    @abstractmethod
    def close(self) -> None: ...


def _close(backend: InProcessBackend, mailbox: Mailbox) -> None:
    backend.close()
    with mailbox.lock:
        mailbox.close(Cause(STOPPED, "this proc has ended"))


class InProcessHost(Launcher):
    def __init__(
        self, io: IoLoop, new_backend: Callable[[OnExit], InProcessBackend], machine: str = ""
    ) -> None:
        """`new_backend` is given the function that ends the new node. `heard_at` has the rest."""
        self._io = io
        self._new_backend = new_backend
        self._backend = new_backend(lambda _: io.call_soon(self.end, lambda: None))
        self._exits: dict[str, OnExit] = {}
        name = IN_PROCESS_PREFIX + secrets.token_hex(2) + (machine and _BESIDE + machine)
        self.id = ids.host_id(name, self._backend.address)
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

        backend = self._new_backend(lambda code: self._exit_soon(proc, code))
        backend.shares_process = True
        self._exits[proc] = exited
        share_main_between_procs()
        runtime = launched.boot(backend, proc, spec)
        backend.start_thread("bootstrap", lambda: launched.run_bootstrap(runtime, bootstrap))

    def kill(self, proc: str) -> None:
        self._exit_soon(proc, -9)  # a stuck thread runs on, but can no longer reach anyone

    def end(self, on_ended: Callable[[], None]) -> None:
        _close(self._backend, self._agent.mailbox)
        for proc in list(self._exits):
            self._exit(proc, -9)
        self._io.call_soon(on_ended)

    def _exit_soon(self, proc: str, code: int) -> None:
        self._io.call_soon(self._exit, proc, code)

    def _exit(self, proc: str, code: int) -> None:
        if exited := self._exits.pop(proc, None):
            exited(code)
