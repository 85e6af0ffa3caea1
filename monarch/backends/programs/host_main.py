"""The start of a host's processes: the agent, which first forks the template.

Both adopt orphans, so whichever outlives the other ends all that is left.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import msgpack

from monarch.backends.hosts import ProcRequest, Tenancy, template
from monarch.backends.net import SocketConnection, addresses
from monarch.backends.node import RealBackend
from monarch.backends.programs import proc_main
from monarch.backends.programs.under_faults import submit_to_faults, take_clients_faults
from monarch.backends.system import IoLoop, notices, processes
from monarch.backends.trust import Credentials, join_key
from monarch.runtime import ids
from monarch.runtime.errors import DIED, Cause, exit_cause
from monarch.runtime.nodes import HostAgent
from monarch.runtime.seam import Launcher, LaunchSpec, ProcOptions
from monarch.runtime.transport import Mailbox
from monarch.runtime.util import Buffer, Payload, new_packer, new_unpacker, standard_streams

_WARM_MODULES = ("monarch.actor", "multiprocessing.reduction")  # every proc will want these


class TemplateLauncher(Launcher):
    """The agent's end of its socket to the template."""

    def __init__(
        self, io: IoLoop, sock: socket.socket, credentials: Credentials, bind: str
    ) -> None:
        self._credentials = credentials
        self._bind = bind
        self._pack = new_packer()
        self._events = new_unpacker()
        self._on_exit: dict[str, Callable[[Cause], None]] = {}
        self._pids: dict[str, int] = {}
        self._connection = SocketConnection(
            io, sock, None, lambda _: self, lambda *_: self.closed()
        )
        io.call_soon(self._connection.start)

    def launch(
        self,
        proc: str,
        spec: LaunchSpec,
        options: ProcOptions,
        bootstrap: Payload,
        on_exit: Callable[[Cause], None],
    ) -> None:
        self._on_exit[proc] = on_exit
        bind = addresses.beside(self._bind)
        request = ProcRequest(self._credentials, bind, proc, spec, options, bootstrap)
        self._connection.write(self._pack((template.SPAWN, proc, request)))

    def kill(self, proc: str) -> None:
        self._connection.write(self._pack((template.KILL, proc, None)))

    def watch_lifeline(self, lifeline: socket.socket) -> None:
        """The template watches it too, so the host ends even if one of the two is frozen."""
        numbers = b""
        with contextlib.suppress(ConnectionError):
            numbers = lifeline.recv(64)
        if not numbers:
            self.closed()
        for number in numbers:
            self._connection.write(self._pack((template.NOTICE, "", number)))

    def received(self, data: Buffer) -> None:
        self._events.feed(data)
        for kind, proc, fact in self._events:
            host = ids.host_name(proc)
            if kind == template.STARTED:
                self._pids[proc] = fact
            elif kind == template.EXITED:
                pid, returncode, stacks = template.Exit(*fact)
                del self._pids[proc]
                self._on_exit.pop(proc)(exit_cause(returncode, host, pid, stacks))
            else:
                summary = f"its process could not be started: {fact}"
                self._on_exit.pop(proc)(Cause(DIED, summary, host=host))

    def closed(self, refused: bool = False, why: str = "") -> NoReturn:
        for pid in self._pids.values():
            processes.kill_with_group(pid)
        processes.end_all_descendants()
        os._exit(0)


def _run_agent(
    credentials: Credentials,
    host: str,
    bind: str,
    listener: socket.socket,
    sock: socket.socket,
    lifeline: socket.socket,
    tenancy: Tenancy | None,
) -> None:
    io = IoLoop()
    backend = RealBackend(io, credentials, bind, listener=(listener, ids.host_address(host)))
    backend.network.join_key = partial(_join_key, credentials.name, tenancy)
    submit_to_faults(backend, host)
    launcher = TemplateLauncher(io, sock, credentials, bind)
    mailbox = HostAgent(backend, host, launcher).mailbox
    if tenancy is not None:
        _end_with_owner(mailbox, tenancy, launcher)
    io.loop.add_reader(lifeline.fileno(), launcher.watch_lifeline, lifeline)
    io.loop.run_forever()


def _join_key(job: str, tenancy: Tenancy | None) -> bytes:
    try:
        return tenancy.join_key if tenancy else join_key(job)
    except (OSError, ValueError):
        return os.urandom(32)  # this user has no token, so nobody can prove it


def _end_with_owner(mailbox: Mailbox, tenancy: Tenancy, launcher: TemplateLauncher) -> None:
    """The lifeline is the worker's, so the client's end is learned as any other's is."""

    def on_gone(id: str, cause: Cause) -> None:
        if ids.contains(id, tenancy.owner):
            launcher.closed()

    with mailbox.lock:
        mailbox.settings.reset(tenancy.settings)
        mailbox.on_gone.append(on_gone)
        mailbox.watch(tenancy.owner)


def main(lifeline_descriptor: int) -> None:
    lifeline = socket.socket(fileno=lifeline_descriptor)
    credentials, host, bind, listener_descriptor, tenancy = msgpack.unpackb(lifeline.recv(1 << 16))
    listener = socket.socket(fileno=listener_descriptor)
    del sys.argv[1:]
    if tenancy:
        take_clients_faults(Tenancy(*tenancy))
    standard_streams.replace_missing()
    processes.allow_many_descriptors()  # a host holds a few for each proc
    ours, agents = socket.socketpair()
    is_agent = os.fork() != 0
    processes.adopt_orphans()
    processes.when_parent_dies(signal.SIGCONT)  # a frozen process could not clean up
    if is_agent:
        notices.handle(lambda *_: None)
        ours.close()
        _run_agent(
            Credentials(*credentials),
            host,
            bind,
            listener,
            agents,
            lifeline,
            tenancy and Tenancy(*tenancy),
        )
        return
    listener.close()
    agents.close()
    for module in _WARM_MODULES:
        importlib.import_module(module)
    gc.freeze()  # or each proc's collector would copy the pages that they all share
    proc_main.start(*template.Template(lifeline, ours).serve())
