"""`mesh.status()`, and the service behind `monarch status`.

What the hosts say is filled out with what the asker knows: a dead or silent proc cannot list its
own actors.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Final

from monarch.actor._status_tree import (
    ActorStatus,
    HostStatus,
    MeshStatus,
    ProcStatus,
    RunningCall,
    StackFrame,
    StackGroup,
)
from monarch.runtime import ids
from monarch.runtime.errors import STOPPED, Cause
from monarch.runtime.observe import (
    STATUS,
    ActorReport,
    ProcQuestions,
    ProcReport,
    Sighting,
    hosts_used_by,
)
from monarch.runtime.proc import Future, Proc, Promise, context
from monarch.runtime.proc.calling import Call
from monarch.runtime.roster import ProcRoster, Roster
from monarch.runtime.seam import Stack, Visit, services
from monarch.runtime.util import one_line
from monarch.shape import Extent, Point

__all__ = ["MeshStatus", "Survey", "inquire"]

TIMEOUT_S: Final = 2.0
HOST_SLACK_S: Final = 3.0  # for an agent to force out stacks, and to be heard

_INQUIRY_RANKS_MAX: Final = 4
_WAIT: Final = "status()"
_CONTROLLER: Final = ("controller", (), ())
_EXPLANATIONS: Final = {
    "frozen": "stopped by a signal or a debugger",
    "unresponsive": "it did not answer: a C call may be holding the GIL",
}


class Survey:
    """Call one of the `of_` methods, once."""

    def __init__(self, home: Proc, stacks: bool, timeout_s: float) -> None:
        if not (isinstance(timeout_s, int | float) and 0 < timeout_s < math.inf):
            raise ValueError(f"timeout must be a number of seconds above 0, not {timeout_s!r}")
        self._proc = proc = context.speaker(home).proc
        self._mailbox = proc.mailbox
        self._options = (bool(stacks), timeout_s)
        self._done: Promise[MeshStatus] = Promise(proc.backend, _WAIT)
        self._all_procs = self._follows_owners = self._all_actors = False
        self._hosts: dict[str, dict[str, ProcRoster]] = {}  # with the procs that should be there
        self._actors: dict[str, dict[str, Roster]] = {}  # that should be there: by proc and key
        self._fates: dict[str | tuple[str, str], Cause] = {}  # by host, proc, or proc and key
        self._answers: dict[str, Any] = {}
        self._stacks: dict[tuple[str, str, Stack], dict[int, None]] = {}

    def of_actors(self, roster: Roster, ranks: Iterable[int]) -> Future[MeshStatus]:
        with self._mailbox.lock:
            for rank in ranks:
                self._expect_actor(roster, rank)
            return self._ask(self._hosts)

    def of_procs(self, roster: ProcRoster, ranks: Iterable[int]) -> Future[MeshStatus]:
        with self._mailbox.lock:
            for rank in ranks:
                self._expect_proc(roster, rank)
            self._expect_own_actors()
            return self._ask(self._hosts)

    def of_hosts(self, hosts: Iterable[str]) -> Future[MeshStatus]:
        self._all_procs = True
        with self._mailbox.lock:
            self._hosts = {host: {} for host in hosts}
            controller = ProcRoster.of_one(self._proc.job, "", self._proc.controller)
            for roster in (
                controller,
                *(owned.roster for owned in self._proc.owned.procs.values()),
            ):
                for rank in roster.shape.ndslice:
                    if ids.host_of(roster.proc(rank)) in self._hosts:
                        self._expect_proc(roster, rank)
            self._expect_own_actors()
            return self._ask(self._hosts)

    def of_job(self) -> Future[MeshStatus]:
        self._follows_owners = True
        with self._mailbox.lock:
            hosts = [self._mailbox.host, *hosts_used_by(self._proc)]
            for owned in self._proc.owned.procs.values():
                hosts += [ids.host_of(owned.roster.proc(rank)) for rank in owned.ended]
            return self.of_hosts(hosts)

    def _expect_proc(self, roster: ProcRoster, rank: int) -> None:
        proc = roster.proc(rank)
        self._hosts.setdefault(ids.host_of(proc), {})[proc] = roster
        self._actors.setdefault(proc, {})
        owned = self._proc.owned.procs.get(roster.launch)
        if owned is not None and rank in owned.ended and owned.roster.proc(rank) == proc:
            self._fates[proc] = owned.ended[rank]

    def _expect_actor(self, roster: Roster, rank: int) -> None:
        proc, key = roster.address(rank)
        if proc not in self._actors:
            self._expect_proc(roster.procs, rank)
        self._actors[proc][key] = roster
        owned = self._proc.owned.actors_of(key)
        if owned is not None and rank in owned.ended and owned.roster.address(rank) == (proc, key):
            self._fates[proc, key] = owned.ended[rank]

    def _expect_own_actors(self) -> None:
        self._all_actors = True
        for owned in self._proc.owned.actors.values():
            for rank in owned.roster.shape.ndslice:
                if owned.roster.procs.proc(rank) in self._actors:
                    self._expect_actor(owned.roster, rank)

    def _ask(self, hosts: Iterable[str]) -> Future[MeshStatus]:
        questions = {}
        for host in hosts:
            procs = [proc for proc in self._hosts[host] if not self._note_fate(proc)]
            keys = list({key: None for proc in procs for key in self._actors[proc]})
            questions[host] = (procs, self._all_procs, keys, *self._options)
        timeout_s = self._options[1] + HOST_SLACK_S
        self._proc.feature(ProcQuestions).ask(STATUS, questions, self._on_answers, timeout_s)
        return self._done

    def _note_fate(self, id: str) -> bool:
        if cause := self._mailbox.fate(id):
            self._fates.setdefault(id, cause)
        return id in self._fates

    def _on_answers(self, answers: dict[str, Any]) -> None:
        self._answers |= answers
        further: dict[str, dict[str, ProcRoster]] = {
            host: {}
            for sightings in (answers.values() if self._follows_owners else ())
            for sighting in sightings
            for host in ProcReport(*Sighting(*sighting).report).hosts
            if host not in self._hosts
        }
        if further:
            self._hosts |= further
            self._ask(further)
            return
        for id in (*self._hosts, *self._actors):
            self._note_fate(id)
        self._done.resolve(self._build)

    # The rest runs on a waiter's thread.

    def _build(self) -> MeshStatus:
        hosts = tuple(map(self._host, self._hosts))
        whole = MeshStatus(hosts, ())
        sizes = Counter(("actor", actor.name) for actor in whole.actors)
        sizes.update(("proc", proc.name) for proc in whole.procs)
        groups = [
            StackGroup(
                kind,
                name,
                tuple(sorted(ranks)),
                stack.thread,
                stack.waits_for,
                tuple(map(StackFrame._make, stack.frames)),
            )
            for (kind, name, stack), ranks in self._stacks.items()
            if stack.waits_for != _WAIT
        ]
        groups.sort(key=lambda group: len(group.ranks) / sizes[group.kind, group.name])
        return MeshStatus(hosts, tuple(groups))

    def _host(self, host: str) -> HostStatus:
        state, detail = "up", ""
        if cause := self._fates.get(host):
            state, detail = "stopped" if cause.kind == STOPPED else "lost", cause.summary
        elif host not in self._answers:
            state, detail = "silent", "its agent did not answer"
        unseen = ProcReport("unknown")
        sightings = {id: Sighting(id, unseen, None, None, None, None) for id in self._hosts[host]}
        sightings |= {it.proc: it for it in map(Sighting._make, self._answers.get(host, ()))}
        procs = tuple(self._proc_status(sighting) for sighting in sightings.values())
        return HostStatus(ids.host_name(host), state, detail, procs)

    def _proc_status(self, sighting: Sighting) -> ProcStatus:
        id, report, pid = sighting.proc, ProcReport(*sighting.report), sighting.pid
        name, point = self._name(sighting)
        state, detail = report.state, _EXPLANATIONS.get(report.state, "")
        fate = self._fates.get(id) or (Cause(*sighting.fate) if sighting.fate else None)
        if fate is not None:
            report = ProcReport("unknown")
            state = "stopped" if fate.kind == STOPPED else "dead"
            pid, detail = pid or fate.pid, fate.summary
        actors = {actor.key: actor for actor in self._actor_reports(id, report, fate)}
        for stack in map(Stack._make, report.stacks):
            anonymous = stack._replace(actor="")
            if actor := actors.get(stack.actor):
                self._stacks.setdefault(("actor", actor.name, anonymous), {})[actor.rank] = None
            elif not stack.actor:
                self._stacks.setdefault(("proc", name, anonymous), {})[point.rank] = None
        statuses = tuple(map(_actor_status, actors.values()))
        return ProcStatus(name, point, state, pid, sighting.memory_bytes, detail, statuses)

    def _name(self, sighting: Sighting) -> tuple[str, Point]:
        id = sighting.proc
        mesh: tuple[str, Sequence[str], Sequence[int]] | None
        mesh = _CONTROLLER if id == self._proc.controller else sighting.mesh
        if mesh is None:
            roster = self._hosts[ids.host_of(id)][id]
            return roster.name, Roster.of_procs(roster).point(ids.rank_of(id))
        return mesh[0], Point(ids.rank_of(id), Extent(mesh[1], mesh[2]))

    def _actor_reports(
        self, proc: str, report: ProcReport, fate: Cause | None
    ) -> Iterator[ActorReport]:
        expected = dict(self._actors.get(proc, {}))
        for actor in map(ActorReport._make, report.actors):
            if expected.pop(actor.key, None) or self._all_actors:
                yield actor
        ended = {key: Cause(*cause) for key, cause in report.ended}
        for key, roster in expected.items():
            is_coming = report.state in ("starting", "running") and not report.has_forgotten
            state, detail = "starting" if is_coming else "unknown", ""
            if cause := ended.get(key) or fate or self._fates.get((proc, key)):
                state = "stopped" if cause.kind == STOPPED else "failed"
                detail = "" if cause is fate else cause.summary
            rank = roster.point(ids.rank_of(proc)).rank
            yield ActorReport(key, roster.name, roster.class_name, rank, state, detail=detail)


def _actor_status(actor: ActorReport) -> ActorStatus:
    calls = tuple(map(RunningCall._make, actor.calls))
    return ActorStatus(
        actor.name, actor.class_name, actor.rank, actor.state, actor.queued, calls, actor.detail
    )


def inquire(call: Call[Any], within_s: float) -> Callable[[], str]:
    """For a call that is about to time out: whether an actor is held up by its own endpoint."""
    target = call.target
    silent = (target.ranks[at] for at in range(target.count) if call.awaits(at))
    ranks = list(itertools.islice(silent, _INQUIRY_RANKS_MAX))
    survey = Survey(call._proc, False, within_s).of_actors(target.roster, ranks)

    def learnt() -> str:
        actors = survey.get().actors if survey._ready() else ()
        held = (actor for actor in actors if actor.state == "running" and actor.detail)
        return next((f"in {it.name}[{it.rank}], {one_line(it.detail)}" for it in held), "")

    return learnt


def _serve(visit: Visit) -> None:
    """The text is made here, where the job's source files and notebook cells are."""
    stacks, timeout_s = visit.receive()
    controller = context.running()
    assert controller is not None
    visit.send(str(Survey(controller.proc, stacks, timeout_s).of_job().get()))


services[STATUS] = _serve
