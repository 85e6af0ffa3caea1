"""Starts a host on this machine, and holds the lifeline whose end ends it."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import msgpack

from monarch.backends.net import addresses
from monarch.backends.system import IoLoop, Timer, close_in_forks, notices
from monarch.backends.trust import Credentials
from monarch.runtime import ids
from monarch.runtime.util import python_command

_END_TIMEOUT_S: Final = 2.0


class Tenancy(NamedTuple):
    """Of a host on a worker: the id that its client chose, and the proc that it ends with."""

    host: str
    owner: str
    settings: dict[str, Any]
    join_key: bytes  # since the worker's token may be in no file
    under_faults: Any = None


class HostProcess:
    def __init__(
        self, io: IoLoop, credentials: Credentials, bind: str, tenancy: Tenancy | None = None
    ) -> None:
        self._io = io
        self._on_ended: list[Callable[[], None]] = []
        # Binding here makes the address usable at once: early callers wait in the backlog.
        listener, address = addresses.bind(bind)
        name = f"{socket.gethostname()}-{secrets.token_hex(2)}"
        self.id = tenancy.host if tenancy else ids.host_id(name, address)
        self._lifeline, theirs = socket.socketpair()
        close_in_forks(self._lifeline)
        with listener, theirs, notices.held_for_children():
            self._lifeline.sendall(
                msgpack.packb(
                    (credentials.started_on(self.id), self.id, bind, listener.fileno(), tenancy)
                )
            )
            self.process = subprocess.Popen(
                python_command(
                    sys.executable, "monarch.backends.programs.host_main", theirs.fileno()
                ),
                pass_fds=(listener.fileno(), theirs.fileno()),
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the controller alone
            )
        io.call_soon(io.loop.add_reader, self._lifeline.fileno(), self._on_exit)

    @property
    def running(self) -> bool:
        return self._lifeline.fileno() >= 0

    def end(self, on_ended: Callable[[], None]) -> None:
        """On the I/O thread."""
        if not self.running:
            on_ended()
            return
        timer = Timer(self._io, _END_TIMEOUT_S, lambda: self._signal(signal.SIGKILL))

        def ended() -> None:
            timer.cancel()
            on_ended()

        self._on_ended.append(ended)
        self._lifeline.shutdown(socket.SHUT_WR)
        self._signal(signal.SIGCONT)

    def give_notice(self, number: int) -> None:
        """Its procs get that signal, unless they just have. After SIGTERM, it ends when they do."""
        with contextlib.suppress(OSError):
            self._lifeline.send(bytes([number]))

    def when_ended(self, callback: Callable[[], None]) -> None:
        if self.running:
            self._on_ended.append(callback)
        else:
            callback()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)  # the agent and the template

    def _on_exit(self) -> None:
        self._io.loop.remove_reader(self._lifeline.fileno())
        self._lifeline.close()
        self.process.wait()
        for on_ended in self._on_ended:
            on_ended()
