"""A proc mesh as its owner keeps it: launching, replacement and stopping.

The mesh is one launch on each of its hosts, and each replacement adds more. Stopping has two steps
that share one budget: the actor meshes that this proc owns there are stopped, and then each agent
stops its launch and kills what is left.
"""

import dataclasses
from collections.abc import Iterable, Sequence

from monarch.runtime import ids
from monarch.runtime.errors import BOOTSTRAP, STOPPED, Cause
from monarch.runtime.messages import Kill, Launch, StopLaunch
from monarch.runtime.proc.calling import Queue
from monarch.runtime.proc.future import all_done, on_done
from monarch.runtime.proc.instance import Instance
from monarch.runtime.proc.owning import remote_launch
from monarch.runtime.proc.owning.ownership import ACTORS_SHARE, Owned
from monarch.runtime.roster import ProcRoster, Roster
from monarch.runtime.seam import Cancellable, LaunchSpec, ProcOptions
from monarch.runtime.util import Payload

# After the agents' own deadline: time to kill, reap and report.
_AWAIT_ACTORS_S = 0.02
_KILL_SLACK_S = 1.0


class OwnedProcs(Owned):
    def __init__(
        self,
        owner: Instance,
        roster: ProcRoster,
        spec: LaunchSpec,
        options: Sequence[ProcOptions],
        bootstrap: Payload,
        escalate: bool,
        awaits_actors: bool = False,
    ) -> None:
        """With `awaits_actors` they are launched a moment later, or else at `will_import`."""
        super().__init__(owner)
        self.roster = roster
        self.launches: dict[str, None] = {}  # those that still run
        self._safe_at_s: dict[int, float] = {}  # by rank: when its old proc is sure to have ended
        self._held_back: dict[str, Cancellable] = {}  # launches that wait for that
        self._spec = spec
        self._options = options
        self._bootstrap = bootstrap
        self._escalate = escalate
        self._events: Queue | None = None
        self._crashes: dict[int, dict[Cause, str]] = {}  # reasons, by rank
        self._timer: Cancellable | None = None
        self.proc.owned.procs[roster.launch] = self
        self._tell_observer(roster.shape.ndslice)
        self._has_had_actors = False
        self._first_launch: Cancellable | None = None
        if awaits_actors:
            for host in roster.hosts:
                self.proc.owned.place(self, ids.launch_id(host, roster.launch))
            self._first_launch = self.mailbox.call_later(_AWAIT_ACTORS_S, self._stop_awaiting)
        else:
            self._launch_all()

    def will_import(self, *modules: str) -> None:
        """An actor needs those. Only the first's count: it may set variables that others' read."""
        if not self._has_had_actors:
            self._has_had_actors = True
            preload = dict.fromkeys((*modules, *self._spec["preload"]))
            self._spec = {**self._spec, "preload": list(preload)}
        self._stop_awaiting()

    def _stop_awaiting(self) -> None:
        if self._first_launch is not None:
            self._first_launch.cancel()
            self._first_launch = None
            self._launch_all()

    def _launch_all(self) -> None:
        roster = self.roster
        for index, host in enumerate(roster.hosts):
            first = index * roster.per_host
            self._launch(host, roster.launch, list(range(first, first + roster.per_host)))

    def __str__(self) -> str:
        return f"proc mesh {self.roster.name}"

    def rank_ended(self, rank: int, cause: Cause, owner_knows: bool) -> None:
        if rank in self.ended:
            return
        self.ended[rank] = cause
        if observer := self.proc.backend.observer:
            observer.rank_ended(Roster.of_procs(self.roster), rank, cause)
        if cause.presumed:  # in the lane of our launches, so that it comes before any replacement
            proc = self.roster.proc(rank)
            if not self.mailbox.send(ids.host_of(proc), Kill(proc), self.roster.launch):
                # Its host is cut off. That ends its procs when it misses us, which may be later.
                backend, timeout_s = self.proc.backend, self.proc.settings.host_liveness_timeout
                self._safe_at_s[rank] = backend.now() + backend.silence_lag_s(timeout_s)
        if self.stopping is not None or cause.kind == STOPPED:
            if self._events is not None:
                self._events.put((False, rank, cause.summary))
            return
        failure = Roster.of_procs(self.roster).failure(rank, cause)
        monitored = self.announce_crash(rank, cause, failure.report())
        if not owner_knows:
            # A failed bootstrap is for `initialized` to raise.
            escalate = self._escalate and cause.kind != BOOTSTRAP
            self._tell_owner(rank, failure, escalate, monitored)

    def gone(self, id: str) -> None:
        if ids.is_host(id):
            self.launches = {launch: None for launch in self.launches if ids.host_of(launch) != id}
        self.launches.pop(id, None)
        if self._timer is not None and not self.launches:
            self._finish()

    def announce_crash(self, rank: int, cause: Cause, reason: str) -> bool:
        """True if a monitor hears of it. A death is one event, however many actors it takes."""
        reasons = self._crashes.setdefault(rank, {})
        if cause not in reasons:
            reasons[cause] = reason
            if self._events is not None:
                self._events.put((True, rank, reason))
        return self._events is not None

    def forget_crashes(self, rank: int) -> None:
        self._crashes.pop(rank, None)

    def monitor(self) -> Queue:
        """A queue of (crashed, rank, reason), then None once the mesh has stopped."""
        if self._events is not None:
            raise RuntimeError("user already registered a monitor for this proc mesh")
        self.require_running()
        self._events = Queue(self.proc)
        for rank, reasons in self._crashes.items():
            for reason in reasons.values():
                self._events.put((True, rank, reason))
            for mesh in (self, *self.proc.owned.actors_on(self)):
                mesh.seen(rank)
        return self._events

    def require_running(self) -> None:
        if self.stopping is not None:
            raise RuntimeError(f"`ProcMesh` has already been stopped: {self.roster.name}")

    def hosts_to_find(self, spares: Sequence[str], ranks: Sequence[int] | None = None) -> list[str]:
        """Those whose workers should be looked for before `replace_failed` is called.

        One that is not known to be lost is among them, since it may be on its way out.
        """
        owned = self.proc.owned
        hosts = self._homes(self._dead(ranks))
        moves, unmoved = self._moves(hosts, spares)
        if self.stopping is not None or not all(map(owned.can_come_back, unmoved)):
            return []
        if len(moves) < len(self._free(spares)):
            return []  # a spare is better than a wait
        return [
            h for h in dict.fromkeys(hosts.values()) if h not in moves and owned.can_come_back(h)
        ]

    def replace_failed(
        self, spares: Sequence[str], ranks: Sequence[int] | None = None
    ) -> list[int]:
        """Launches fresh procs for the dead among `ranks`, and returns those."""
        self.require_running()
        dead = self._dead(ranks)
        hosts = self._hosts_for(dead, spares)
        launch, now_s = self.proc.backend.unique_name(), self.proc.backend.now()
        fresh = {rank: ids.proc_id(hosts[rank], launch, rank) for rank in dead}
        self.roster = dataclasses.replace(self.roster, replaced=self.roster.replaced | fresh)
        self._tell_observer(dead)
        for rank in dead:
            self.seen(rank)
            del self.ended[rank]
            self.forget_crashes(rank)
        for host in dict.fromkeys(hosts.values()):
            ranks_there = [rank for rank in dead if hosts[rank] == host]
            wait_s = max(self._safe_at_s.pop(rank, 0) for rank in ranks_there) - now_s
            if wait_s > 0:
                self._launch_later(wait_s, host, launch, ranks_there)
            else:
                self._launch(host, launch, ranks_there)
        self.proc.owned.leave_past_launches(self, self.roster)
        return dead

    def _tell_observer(self, started: Iterable[int] | None = None) -> None:
        if observer := self.proc.backend.observer:
            observer.procs_changed(self.roster, self.stopping is None)
            if started is not None:
                observer.ranks_started(self.owner.id, Roster.of_procs(self.roster), started)

    def _dead(self, ranks: Sequence[int] | None) -> list[int]:
        return sorted(self.ended if ranks is None else self.ended.keys() & set(ranks))

    def _homes(self, ranks: list[int]) -> dict[int, str]:
        return {rank: self.proc.owned.latest(ids.host_of(self.roster.proc(rank))) for rank in ranks}

    def _free(self, spares: Sequence[str]) -> list[str]:
        owned = self.proc.owned
        used = (*self.roster.hosts, *map(ids.host_of, self.roster.replaced.values()))
        in_use = set(map(owned.latest, used))
        return [host for host in spares if host not in in_use and not owned.is_lost(host)]

    def _moves(
        self, hosts: dict[int, str], spares: Sequence[str]
    ) -> tuple[dict[str, str], list[str]]:
        """A spare for each lost host, and the lost hosts that are left without one."""
        owned = self.proc.owned
        lost = sorted(filter(owned.is_lost, dict.fromkeys(hosts.values())), key=owned.can_come_back)
        moves = dict(zip(lost, self._free(spares), strict=False))
        return moves, lost[len(moves) :]

    def _hosts_for(self, dead: list[int], spares: Sequence[str]) -> dict[int, str]:
        hosts = self._homes(dead)
        moves, unmoved = self._moves(hosts, spares)
        if unmoved:
            lost = [*moves, *unmoved]
            raise RuntimeError(
                f"{self} lost host {', '.join(map(ids.host_name, lost))}, whose ranks need"
                f" {len(lost)} spare host(s); spares= has {len(moves)} free"
            )
        return {rank: moves.get(host, host) for rank, host in hosts.items()}

    def _launch_later(self, wait_s: float, host: str, name: str, ranks: list[int]) -> None:
        id = ids.launch_id(host, name)

        def launch() -> None:
            del self._held_back[id]
            if not any(rank in self.ended for rank in ranks):  # else the new host was lost too
                self._launch(host, name, ranks)

        self.proc.owned.place(self, id)
        self._held_back[id] = self.mailbox.call_later(wait_s, launch)

    def _launch(self, host: str, name: str, ranks: list[int]) -> None:
        assert all(self.roster.proc(rank) == ids.proc_id(host, name, rank) for rank in ranks)
        launch = ids.launch_id(host, name)
        self.proc.owned.place(self, launch)
        options = [self._options[rank] for rank in ranks]
        spec = self._spec
        if ids.worker_of(host) != ids.worker_of(self.proc.id):
            spec = remote_launch.spec_for(
                spec, self.proc.feature(remote_launch.Workspaces).on(host)
            )
            options = remote_launch.options_for(options)
        request = Launch(name, ranks, spec, options, self._bootstrap)
        if self.mailbox.send(host, request, self.roster.launch):
            self.launches[launch] = None
            self.mailbox.watch(launch)
        elif cause := self.mailbox.fate(host):
            self.lost_hosts.add(host)
            for rank in ranks:
                self.rank_ended(rank, cause, owner_knows=False)

    def _stop(self, reason: str, budget_s: float) -> None:
        backend = self.proc.backend
        deadline_s = backend.now() + budget_s
        self._stop_awaiting()
        while self._held_back:
            launch, timer = self._held_back.popitem()
            timer.cancel()
            self.mailbox.mark_gone(launch, Cause(STOPPED, reason))
        self._tell_observer()

        def stop_procs() -> None:
            left_s = max(0.0, deadline_s - backend.now())
            self._timer = self.mailbox.call_later(left_s + _KILL_SLACK_S, self._finish)
            for launch in self.launches:
                request = StopLaunch(launch, reason, left_s)
                self.mailbox.send(ids.host_of(launch), request, self.roster.launch)
            if not self.launches:
                self._finish()

        meshes = self.proc.owned.actors_on(self)
        stops = [mesh.stop(reason, budget_s * ACTORS_SHARE) for mesh in meshes]
        on_done(all_done(backend, self, stops), stop_procs)

    def _finish(self) -> None:
        assert self._timer is not None
        self._timer.cancel()
        self._timer = None
        del self.proc.owned.procs[self.roster.launch]
        self.proc.owned.remove(self)
        if self._events is not None:
            self._events.put(None)
        unused = self.proc.owned.unused_hosts_of(self)
        stops = [hosts.stop("its procs were stopped", 0.0) for hosts in unused]
        on_done(all_done(self.proc.backend, self, stops), self._stopped)
