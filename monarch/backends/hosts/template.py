"""The warm template: the parent of a host's procs, which forks, kills and reaps them.

It has one thread, and has imported the runtime but neither torch nor numpy, so a fork is safe
and still heeds variables such as OMP_NUM_THREADS. When the lifeline or the agent goes, it kills
every descendant and exits.
"""

import contextlib
import math
import os
import select
import signal
import socket
import tempfile
import time
from collections.abc import Sequence
from typing import IO, Any, Final, NamedTuple, NoReturn

from monarch.backends.system import notices, processes
from monarch.runtime.errors import clip
from monarch.runtime.seam import LaunchSpec, ProcOptions
from monarch.runtime.util import Payload, new_packer, new_unpacker, open_files

# Its messages are (kind, proc, fields). From the agent: SPAWN with a `ProcRequest`, KILL, and
# NOTICE with a signal's number.
# To the agent: STARTED with the pid, EXITED with an `Exit`, and UNSTARTED with the reason.
SPAWN, KILL, NOTICE, STARTED, EXITED, UNSTARTED = range(6)
_SAME_NOTICE_S: Final = 0.25  # a scheduler signals all of a job's processes within this time
_READ_BYTES: Final = 1 << 16


class ProcRequest(NamedTuple):
    """All that a fork needs to become a proc."""

    credentials: Sequence[Any]  # the fields of `Credentials`
    bind: str
    proc: str
    spec: LaunchSpec
    options: ProcOptions
    bootstrap: Payload


class Exit(NamedTuple):
    pid: int
    returncode: int
    stacks: str


class Template:
    def __init__(self, lifeline: socket.socket, agent: socket.socket) -> None:
        self._lifeline = lifeline
        self._agent = agent
        self._pack = new_packer()
        self._procs: dict[int, tuple[str, IO[bytes]]] = {}  # by pid, with its file for crash stacks
        self._heard_s: dict[int, float] = {}  # when each notice last came
        self._ends_with_procs = False
        self._wakeup, self._wakeup_writer = socket.socketpair()

    def serve(self) -> tuple[ProcRequest, IO[bytes]]:
        """Returns only in a forked proc, with its request and its file for crash stacks."""
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        notices.handle(lambda number, _: self._heard_s.update({number: time.monotonic()}))
        requests = new_unpacker()
        poller = select.poll()
        poller.register(self._lifeline, getattr(select, "POLLRDHUP", 0))  # the agent reads it
        for sock in (self._agent, self._wakeup):
            poller.register(sock, select.POLLIN)
        while True:
            ready = {descriptor for descriptor, _ in poller.poll()}
            if self._lifeline.fileno() in ready:
                self._end_everything()
            if self._wakeup.fileno() in ready:
                self._wakeup.recv(_READ_BYTES)
                self._reap()
            if self._agent.fileno() in ready:
                requests.feed(self._receive())
                for kind, proc, request in requests:
                    if kind == KILL:
                        self._kill(proc)
                    elif kind == NOTICE:
                        self._pass_on(request)
                    elif stacks := self._fork(proc):
                        return ProcRequest(*request), stacks
            if self._ends_with_procs and not self._procs:
                self._end_everything()

    def _receive(self) -> bytes:
        with contextlib.suppress(ConnectionError):
            if data := self._agent.recv(_READ_BYTES):
                return data
        self._end_everything()

    def _tell_agent(self, *event: object) -> None:
        with contextlib.suppress(ConnectionError):
            self._agent.sendall(self._pack(event))

    def _fork(self, proc: str) -> IO[bytes] | None:
        try:
            stacks = unnamed_file()
            pid = os.fork()
        except OSError as error:
            self._tell_agent(UNSTARTED, proc, open_files.shortage(error) or str(error))
            return None
        if pid:
            self._procs[pid] = (proc, stacks)
            self._tell_agent(STARTED, proc, pid)
            return None
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        notices.handle(signal.SIG_DFL)
        os.setpgid(0, 0)
        processes.when_parent_dies(signal.SIGKILL)
        processes.adopt_orphans()  # so that the template meets only those of dead procs
        for inherited in (self._lifeline, self._agent, self._wakeup, self._wakeup_writer):
            inherited.close()
        for _, other in self._procs.values():
            other.close()
        return stacks

    def _pass_on(self, number: int) -> None:
        """Our worker got that signal. If we did too, then so did the procs, and once is enough."""
        asked_s = time.monotonic()
        time.sleep(_SAME_NOTICE_S)
        if self._heard_s.get(number, -math.inf) < asked_s - _SAME_NOTICE_S:
            for pid in self._procs:
                os.kill(pid, number)
        self._ends_with_procs |= number == signal.SIGTERM

    def _kill(self, proc: str) -> None:
        for pid, (name, _) in self._procs.items():
            if name == proc:
                processes.kill_with_group(pid)

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if pid == 0:
                break
            if pid in self._procs:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)
                proc, stacks = self._procs.pop(pid)
                with stacks:
                    stacks.seek(0)
                    text = clip(stacks.read().decode(errors="replace"))
                self._tell_agent(EXITED, proc, Exit(pid, os.waitstatus_to_exitcode(status), text))
        for orphan in set(processes.children()) - self._procs.keys():
            processes.kill_with_group(orphan)

    def _end_everything(self) -> NoReturn:
        for pid in self._procs:
            processes.kill_with_group(pid)
        processes.end_all_descendants()
        os._exit(0)


def unnamed_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("monarch"), "w+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
