"""The host agent: it starts, stops and reports on one host's procs, and relays casts to them.

The agent runs no user code and unpickles nothing, so it answers however busy or broken its procs
are. That is why every verdict on a proc comes from here. It keeps each *launch*, the procs of one
request, until the last has exited. If the reason for an exit is known beforehand, such as a stop or
the owner's death, that reason is *foretold*, and is reported in place of the exit status.
"""

from dataclasses import dataclass, field
from functools import partial

from monarch.runtime import ids
from monarch.runtime.errors import DIED, LOST, STOPPED, Cause
from monarch.runtime.messages import (
    LINK_QUEUE,
    NO_REPLY,
    ONLY_ROUTE,
    PROC_KEY,
    RELAY_QUEUE,
    STOP,
    Addressed,
    CallBack,
    Dying,
    Gone,
    Kill,
    Launch,
    Listening,
    Pause,
    Relay,
    Resume,
    StopDetail,
    StopLaunch,
    bounce,
)
from monarch.runtime.nodes.directory import Directory
from monarch.runtime.observe import HostSurvey, LogForwarder, Questions
from monarch.runtime.routing.tree import TreeRelay
from monarch.runtime.seam import Backend, Cancellable, Launcher, LaunchSpec
from monarch.runtime.settings import Settings
from monarch.runtime.transport import LAST_WORDS_S, Mailbox
from monarch.shape import NDSlice

_NO_SUCH_PROC = Cause(DIED, "its process has exited")


@dataclass
class _RunningLaunch:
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
        self._launches: dict[str, _RunningLaunch] = {}
        self._by_owner: dict[str, dict[str, _RunningLaunch]] = {}
        self._early: dict[str, list[Relay]] = {}  # casts that arrived before their launch
        self._paused: dict[tuple[str, str], None] = {}
        self._pids: dict[str, int] = {}  # of the procs that have started and not yet exited
        questions = Questions(self.mailbox)
        self._logs = LogForwarder(self.mailbox, questions, self._pids)
        HostSurvey(self.mailbox, questions, self._pids, self._running)
        TreeRelay(self.mailbox, self._relay, self._procs_of)
        self.mailbox.on(Launch, self._on_launch)
        self.mailbox.on(StopLaunch, self._on_stop)
        self.mailbox.on(Kill, lambda _, kill: launcher.kill(kill.proc))
        self.mailbox.on(Relay, lambda _, relay: self._relay(relay))
        self.mailbox.on(Listening, self._on_listening)
        self.mailbox.on(Dying, self._on_dying)
        self.mailbox.on(CallBack, lambda _, request: self._ask_for_call(request))
        self.mailbox.ask_for_call = self._ask_for_call
        self.mailbox.on_gone.append(self._on_gone)
        self.mailbox.on_broken = self._on_broken
        self.mailbox.open()

    def _running(self) -> dict[str, LaunchSpec]:
        return {proc: launch.spec for launch in self._launches.values() for proc in launch.running}

    def _procs_of(self, launch: str) -> list[str]:
        return list(self._launches[launch].running) if launch in self._launches else []

    def _on_launch(self, owner: str, request: Launch) -> None:
        name, ranks, spec, options, bootstrap = request
        host = self.mailbox.id
        id = ids.launch_id(host, name)
        if self.mailbox.fate(id):
            return  # its watchers have given up on it
        assert id not in self._launches, "a launch arrived twice"
        self.mailbox.settings.reset(spec["settings"])
        self._directory.use_liveness_timeout(self.mailbox.settings.host_liveness_timeout)
        launch = _RunningLaunch(
            id, owner, spec, {rank: ids.proc_id(host, name, rank) for rank in ranks}
        )
        self._launches[id] = self._by_owner.setdefault(owner, {})[id] = launch
        self._directory.expect(id)
        for proc, its_options in zip(launch.procs.values(), options, strict=True):
            self._directory.expect(proc)
            launch.running[proc] = None
            on_exit = partial(self._on_exit, launch, proc)
            self._launcher.launch(proc, spec, its_options, bootstrap, on_exit)
        self.mailbox.watch(owner)
        for early in self._early.pop(id, ()):
            self._relay(early)

    def _on_listening(self, proc: str, listening: Listening) -> None:
        self._directory.expect(proc)  # the controller is the one proc that we did not launch
        self._directory.found(proc, listening.address)
        self._pids[proc] = listening.pid

    def _on_dying(self, proc: str, dying: Dying) -> None:
        launch = self._launches.get(ids.launch_of(proc))
        if launch is not None and proc in launch.running:
            launch.running[proc] = launch.running[proc] or dying.cause
            self.mailbox.call_later(dying.budget_s, partial(self._launcher.kill, proc))

    def _ask_for_call(self, request: CallBack) -> None:
        """Takes the request one step nearer to the outsider.

        From behind a gateway, the way out is by the owner of our oldest launch. That proc is
        outside, and its agent has dialled us, or else it runs in a launch that is older still.
        """
        us, host = self.mailbox.id, ids.host_of(request.outsider)
        if request.outsider == us:
            self.mailbox.call_back(request.insider)
        elif host == us:
            self.mailbox.send(request.outsider, request)
        elif ids.can_dial(us, host):
            self.mailbox.send(host, request)
        else:
            owners = (ids.host_of(launch.owner) for launch in self._launches.values())
            self.mailbox.send(next((it for it in owners if it != us), host), request)

    def _on_stop(self, owner: str, request: StopLaunch) -> None:
        id, reason, budget_s = request
        launch = self._launches.get(id)
        if launch is None or launch.kill_timer is not None:
            return
        self._foretell(launch, Cause(STOPPED, reason))
        launch.kill_timer = self.mailbox.call_later(budget_s, partial(self._kill, launch))
        detail = StopDetail(reason, budget_s)
        stop = Addressed(STOP, PROC_KEY, 0, ONLY_ROUTE, owner, owner, NO_REPLY, detail, b"")
        for proc in launch.running:
            self.mailbox.send(proc, stop)

    def _on_exit(self, launch: _RunningLaunch, proc: str, cause: Cause) -> None:
        self._pids.pop(proc, None)
        self._logs.close(proc, partial(self._report_exit, launch, proc, cause))

    def _report_exit(self, launch: _RunningLaunch, proc: str, cause: Cause) -> None:
        with self.mailbox.lock:
            cause = launch.running.pop(proc) or cause
            self.mailbox.mark_gone(proc, cause)
            if not launch.running:
                del self._launches[launch.id], self._by_owner[launch.owner][launch.id]
                if not self._by_owner[launch.owner]:
                    del self._by_owner[launch.owner]
                if launch.kill_timer is not None:
                    launch.kill_timer.cancel()
                self.mailbox.mark_gone(launch.id, cause if cause.kind == STOPPED else _NO_SUCH_PROC)

    def _on_gone(self, id: str, cause: Cause) -> None:
        for owner in (
            [id] if ids.is_proc(id) else [o for o in self._by_owner if ids.contains(id, o)]
        ):
            for orphan in list(self._by_owner.get(owner, {}).values()):
                self._foretell(orphan, Cause(DIED, f"its owner is gone: {cause.summary}"))
                self._kill(orphan)
        if (launch := self._launches.get(ids.launch_of(id))) and id in launch.running:
            self._launcher.kill(id)  # given up as unreachable, so it must not run on
        for early in self._early.pop(id, ()):
            self._bounce_launch(id, early, cause)

    def _on_broken(self, cause: Cause) -> None:
        for launch in self._launches.values():
            self.mailbox.send(launch.owner, Gone(self.mailbox.id, cause._replace(kind=LOST)))
        self.mailbox.call_later(LAST_WORDS_S, lambda: self.mailbox.backend.exit(1))

    def _foretell(self, launch: _RunningLaunch, cause: Cause) -> None:
        for proc, foretold in launch.running.items():
            launch.running[proc] = foretold or cause

    def _kill(self, launch: _RunningLaunch) -> None:
        for proc in launch.running:
            self._launcher.kill(proc)

    def _relay(self, relay: Relay) -> None:
        id = ids.launch_id(self.mailbox.id, relay.launch_name)
        launch = self._launches.get(id)
        if launch is None:
            if cause := self.mailbox.fate(id):
                self._bounce_launch(id, relay, cause)
            else:
                self._early.setdefault(id, []).append(relay)
                self.mailbox.watch(id)
            return
        offset, sizes, strides, skipped = relay.audience
        targets = NDSlice(offset=offset, sizes=sizes, strides=strides)
        message = relay.message
        kind, key, _, *rest = message
        lane, origin = message.lane, message.origin
        for rank in targets if len(targets) < len(launch.procs) else launch.procs:
            if rank not in launch.procs or rank not in targets or rank in skipped:
                continue
            proc = launch.procs[rank]
            placed = (kind, key, targets.index(rank), *rest)
            if proc not in launch.running or not self.mailbox.send(proc, placed, lane):
                cause = self.mailbox.fate(proc) or _NO_SUCH_PROC
                self.mailbox.send(origin, bounce(message, proc, cause))
            elif (proc, LINK_QUEUE) in self.mailbox.full:
                self._pause(origin, proc)

    def _bounce_launch(self, id: str, relay: Relay, cause: Cause) -> None:
        self.mailbox.send(relay.message.origin, Gone(id, cause))

    def _pause(self, origin: str, proc: str) -> None:
        def resume() -> bool:
            if (proc, LINK_QUEUE) in self.mailbox.full:
                return False
            del self._paused[origin, proc]
            self.mailbox.send(origin, Resume(proc, RELAY_QUEUE))
            return True

        if (origin, proc) not in self._paused:
            self._paused[origin, proc] = None
            self.mailbox.send(origin, Pause(proc, RELAY_QUEUE))
            self.mailbox.when(resume)
