"""The host agent: it starts, stops and reports on one host's procs, and relays casts to them.

It runs no user code and unpickles nothing.
"""

from dataclasses import dataclass, field
from functools import partial

from monarch.runtime import ids, messages
from monarch.runtime.errors import DIED, STOPPED, Cause
from monarch.runtime.messages import LINK_QUEUE, RELAY_QUEUE, Envelope
from monarch.runtime.nodes.directory import Directory
from monarch.runtime.observe import HostSurvey, LogForwarder, Questions
from monarch.runtime.routing.tree import TreeRelay
from monarch.runtime.seam import Backend, Cancellable, Launcher, LaunchSpec
from monarch.runtime.settings import Settings
from monarch.runtime.transport import Mailbox
from monarch.shape import NDSlice

_NO_SUCH_PROC = Cause(DIED, "its process has exited")


@dataclass
class _Launch:
    id: str
    owner: str
    spec: LaunchSpec
    procs: dict[int, str]
    running: dict[str, Cause | None] = field(default_factory=dict)  # with the end foretold, if any
    kill_timer: Cancellable | None = None


class HostAgent:
    def __init__(self, backend: Backend, host: str, launcher: Launcher) -> None:
        backend.settings = Settings()  # those of its latest launch, once there is one
        self.mailbox = Mailbox(backend, host)
        self._launcher = launcher
        self._directory = Directory(self.mailbox)
        self._launches: dict[str, _Launch] = {}
        self._early: dict[str, list[Envelope]] = {}  # casts that arrived before their launch
        self._paused: dict[tuple[str, str], None] = {}
        self._pids: dict[str, int] = {}  # of the procs that have started and not yet exited
        questions = Questions(self.mailbox)
        self._logs = LogForwarder(self.mailbox, questions, self._pids)
        HostSurvey(self.mailbox, questions, self._pids, self._running)
        TreeRelay(self.mailbox, partial(self._on_relay, host), self._procs_of)
        self.mailbox.handlers |= {
            messages.LAUNCH: self._on_launch,
            messages.STOP_LAUNCH: self._on_stop,
            messages.RELAY: self._on_relay,
            messages.LISTENING: self._on_listening,
            messages.DYING: self._on_dying,
        }
        self.mailbox.on_gone.append(self._on_gone)
        self.mailbox.open()

    def _running(self) -> dict[str, LaunchSpec]:
        return {proc: launch.spec for launch in self._launches.values() for proc in launch.running}

    def _procs_of(self, launch: str) -> list[str]:
        return list(self._launches[launch].running) if launch in self._launches else []

    def _on_launch(self, owner: str, message: Envelope) -> None:
        _, name, ranks, spec, options, bootstrap = message
        host = self.mailbox.id
        id = ids.launch_id(host, name)
        if self.mailbox.fate(id):
            return  # its watchers have given up on it
        self.mailbox.settings.reset(spec["settings"])
        self._directory.use_liveness_timeout(self.mailbox.settings.host_liveness_timeout)
        launch = _Launch(id, owner, spec, {rank: ids.proc_id(host, name, rank) for rank in ranks})
        self._launches[id] = launch
        self._directory.expect(id)
        for proc, its_options in zip(launch.procs.values(), options, strict=True):
            self._directory.expect(proc)
            launch.running[proc] = None
            on_exit = partial(self._on_exit, launch, proc)
            self._launcher.launch(proc, spec, its_options, bootstrap, on_exit)
        self.mailbox.watch(owner)
        for early in self._early.pop(id, ()):
            self._on_relay(owner, early)

    def _on_listening(self, proc: str, message: Envelope) -> None:
        self._directory.expect(proc)  # the controller is the one proc that we did not launch
        self._directory.found(proc, message[1])
        self._pids[proc] = message[2]

    def _on_dying(self, proc: str, message: Envelope) -> None:
        launch = self._launches.get(ids.launch_of(proc))
        if launch is not None and proc in launch.running:
            launch.running[proc] = launch.running[proc] or Cause(*message[1])
            self.mailbox.call_later(message[2], partial(self._launcher.kill, proc))

    def _on_stop(self, owner: str, message: Envelope) -> None:
        _, id, reason, budget_s = message
        launch = self._launches.get(id)
        if launch is None or launch.kill_timer is not None:
            return
        self._foretell(launch, Cause(STOPPED, reason))
        launch.kill_timer = self.mailbox.call_later(budget_s, partial(self._kill, launch))
        header = (messages.STOP, messages.PROC_KEY, 0, messages.ONLY_ROUTE, owner, owner)
        for proc in launch.running:
            self.mailbox.send(proc, (*header, messages.NO_REPLY, (reason, budget_s), b""))

    def _on_exit(self, launch: _Launch, proc: str, cause: Cause) -> None:
        self._pids.pop(proc, None)
        self._logs.close(proc, partial(self._report_exit, launch, proc, cause))

    def _report_exit(self, launch: _Launch, proc: str, cause: Cause) -> None:
        with self.mailbox.lock:
            cause = launch.running.pop(proc) or cause
            self.mailbox.mark_gone(proc, cause)
            if not launch.running:
                del self._launches[launch.id]
                if launch.kill_timer is not None:
                    launch.kill_timer.cancel()
                self.mailbox.mark_gone(launch.id, cause if cause.kind == STOPPED else _NO_SUCH_PROC)

    def _on_gone(self, id: str, cause: Cause) -> None:
        for launch in list(self._launches.values()):
            if ids.contains(id, launch.owner):
                self._foretell(launch, Cause(DIED, f"its owner is gone: {cause.summary}"))
                self._kill(launch)
            elif id in launch.running:
                self._launcher.kill(id)  # given up as unreachable, so it must not run on
        for early in self._early.pop(id, ()):
            self._bounce_launch(early, cause)

    def _foretell(self, launch: _Launch, cause: Cause) -> None:
        for proc, foretold in launch.running.items():
            launch.running[proc] = foretold or cause

    def _kill(self, launch: _Launch) -> None:
        for proc in launch.running:
            self._launcher.kill(proc)

    def _on_relay(self, _: str, message: Envelope) -> None:
        _, id, (offset, sizes, strides), skipped, kind, key, _, route, origin, *rest = message
        launch = self._launches.get(id)
        if launch is None:
            if cause := self.mailbox.fate(id):
                self._bounce_launch(message, cause)
            else:
                self._early.setdefault(id, []).append(message)
                self.mailbox.watch(id)
            return
        targets = NDSlice(offset=offset, sizes=sizes, strides=strides)
        lane = None if kind == messages.STOP else (rest[0], key)
        for rank in targets if len(targets) < len(launch.procs) else launch.procs:
            if rank not in launch.procs or rank not in targets or rank in skipped:
                continue
            proc = launch.procs[rank]
            envelope = (kind, key, targets.index(rank), route, origin, *rest)
            if proc not in launch.running or not self.mailbox.send(proc, envelope, lane):
                cause = self.mailbox.fate(proc) or _NO_SUCH_PROC
                self.mailbox.send(origin, messages.bounce(envelope, proc, cause))
            elif (proc, LINK_QUEUE) in self.mailbox.full:
                self._pause(origin, proc)

    def _bounce_launch(self, relay: Envelope, cause: Cause) -> None:
        origin = relay[messages.RELAY_ENVELOPE + messages.ORIGIN]
        self.mailbox.send(origin, (messages.GONE, relay[1], cause))

    def _pause(self, origin: str, proc: str) -> None:
        def resume() -> bool:
            if (proc, LINK_QUEUE) in self.mailbox.full:
                return False
            del self._paused[origin, proc]
            self.mailbox.send(origin, (messages.RESUME, proc, RELAY_QUEUE))
            return True

        if (origin, proc) not in self._paused:
            self._paused[origin, proc] = None
            self.mailbox.send(origin, (messages.PAUSE, proc, RELAY_QUEUE))
            self.mailbox.when(resume)
