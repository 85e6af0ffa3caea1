"""The template: the parent of a host's procs, which forks, kills and reaps them.

It has one thread, and has imported the runtime but neither torch nor numpy, so a fork is safe
and still heeds variables such as OMP_NUM_THREADS. Procs that will need those are forked by a warm
template, or by this one after all if that fails. When the lifeline or the agent goes, it kills
every descendant and exits.
"""

import contextlib
import math
import os
import select
import signal
import socket
import time
from collections import deque
from typing import IO, Final, NamedTuple, NoReturn

from monarch.backends.hosts import warm_template
from monarch.backends.hosts.requests import ProcRequest, unnamed_file
from monarch.backends.hosts.warm_template import Order, Recipe, WarmTemplate
from monarch.backends.system import notices, processes
from monarch.runtime.errors import clip
from monarch.runtime.util import new_packer, new_unpacker, open_files

# Its messages are (kind, proc, fields). From the agent: SPAWN with a `ProcRequest`, KILL, and
# NOTICE with a signal's number.
# To the agent: STARTED with the pid, EXITED with an `Exit`, and UNSTARTED with the reason.
SPAWN, KILL, NOTICE, STARTED, EXITED, UNSTARTED = range(6)
_SAME_NOTICE_S: Final = 0.25  # a scheduler signals all of a job's processes within this time
_READ_BYTES: Final = 1 << 16
_WARM_MAX: Final = 3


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
        self._poller = select.poll()
        self._cold: deque[Order] = deque()
        self._warm: dict[Recipe, WarmTemplate] = {}
        self._unusable: deque[Recipe] = deque(maxlen=_WARM_MAX)
        self._doomed: set[str] = set()  # killed before they were forked
        self._wakeup, self._wakeup_writer = socket.socketpair()

    def serve(self) -> tuple[ProcRequest, IO[bytes], bool]:
        """Returns only in a proc: its request, its file for crash stacks, and if it is warm."""
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        notices.handle(lambda number, _: self._heard_s.update({number: time.monotonic()}))
        requests = new_unpacker()
        self._poller.register(self._lifeline, getattr(select, "POLLRDHUP", 0))  # the agent reads it
        for sock in (self._agent, self._wakeup):
            self._poller.register(sock, select.POLLIN)
        while True:
            ready = {descriptor for descriptor, _ in self._poller.poll()}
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
                    elif order := self._take_order(ProcRequest(*request)):
                        return *order, True
            self._tend_warm_templates()
            while self._cold:
                if self._fork(order := self._cold.popleft()):
                    return *order, False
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

    def _take_order(self, request: ProcRequest) -> Order | None:
        """Gives one only in a proc that a new warm template has forked."""
        try:
            order = (request, unnamed_file())
        except OSError as error:
            self._unstarted(request, error)
            return None
        recipe = Recipe.of(request)
        if recipe and recipe not in (*self._warm, *self._unusable) and self._make_room():
            with contextlib.suppress(OSError):
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                if (pid := os.fork()) == 0:
                    for inherited in (ours, order[1]):
                        inherited.close()
                    self._let_go()
                    processes.when_parent_dies(signal.SIGKILL)
                    return warm_template.serve(recipe, theirs, _become_proc)
                theirs.close()
                self._poller.register(ours, select.POLLIN)
                self._warm[recipe] = WarmTemplate(pid, ours)
        if recipe in self._warm:
            self._warm[recipe] = self._warm.pop(recipe)  # the last is the most recently used
            self._warm[recipe].waiting.append(order)
        else:
            self._cold.append(order)
        return None

    def _make_room(self) -> bool:
        idle = [recipe for recipe, it in self._warm.items() if not (it.waiting or it.batch)]
        if len(self._warm) == _WARM_MAX and idle:
            self._drop(idle[0])
        return len(self._warm) < _WARM_MAX

    def _tend_warm_templates(self) -> None:
        for recipe, warm in list(self._warm.items()):
            try:
                for order, pid in warm.take_started():
                    self._started(order, pid)
                warm.send_batch()
            except (EOFError, OSError):
                if not warm.is_ready:
                    self._unusable.append(recipe)
                self._drop(recipe)

    def _drop(self, recipe: Recipe) -> None:
        warm = self._warm.pop(recipe)
        self._poller.unregister(warm.sock)
        warm.sock.close()  # which ends it
        self._cold += warm.batch + warm.waiting

    def _fork(self, order: Order) -> bool:
        """True in the new proc."""
        try:
            pid = os.fork()
        except OSError as error:
            order[1].close()
            self._unstarted(order[0], error)
            return False
        if pid:
            self._started(order, pid)
            return False
        self._let_go()
        _become_proc()
        return True

    def _started(self, order: Order, pid: int) -> None:
        request, stacks = order
        self._procs[pid] = (request.proc, stacks)
        self._tell_agent(STARTED, request.proc, pid)
        if request.proc in self._doomed:
            self._doomed.remove(request.proc)
            processes.kill_with_group(pid)

    def _unstarted(self, request: ProcRequest, error: OSError) -> None:
        self._tell_agent(UNSTARTED, request.proc, open_files.shortage(error) or str(error))

    def _unforked(self) -> list[Order]:
        return [*self._cold, *(it for w in self._warm.values() for it in w.batch + w.waiting)]

    def _let_go(self) -> None:
        """In a fork, of all that is the template's."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for sock in (self._lifeline, self._agent, self._wakeup, self._wakeup_writer):
            sock.close()
        for warm in self._warm.values():
            warm.sock.close()
        for _, stacks in (*self._procs.values(), *self._unforked()):
            stacks.close()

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
        if any(request.proc == proc for request, _ in self._unforked()):
            self._doomed.add(proc)
        for warm in self._warm.values():  # its import may never end
            self._cold += [order for order in warm.waiting if order[0].proc == proc]
            warm.waiting = [order for order in warm.waiting if order[0].proc != proc]

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if pid == 0:
                break
            self._tend_warm_templates()  # it may be a proc of which we have yet to hear
            if pid in self._procs:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)
                proc, stacks = self._procs.pop(pid)
                with stacks:
                    stacks.seek(0)
                    text = clip(stacks.read().decode(errors="replace"))
                self._tell_agent(EXITED, proc, Exit(pid, os.waitstatus_to_exitcode(status), text))
        children = set(processes.children())
        self._tend_warm_templates()
        for orphan in children - self._procs.keys() - {it.pid for it in self._warm.values()}:
            processes.kill_with_group(orphan)

    def _end_everything(self) -> NoReturn:
        for pid in self._procs:
            processes.kill_with_group(pid)
        processes.end_all_descendants()
        os._exit(0)


def _become_proc() -> None:
    notices.handle(signal.SIG_DFL)
    os.setpgid(0, 0)
    processes.when_parent_dies(signal.SIGKILL)
    processes.adopt_orphans()  # so that the template meets only those of dead procs
