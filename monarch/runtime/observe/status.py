"""How status is gathered: the asker asks each host's agent, which asks its procs.

For a proc that does not answer, the agent says what can be seen from outside.
"""

import heapq
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final, NamedTuple

from monarch.runtime import ids
from monarch.runtime.errors import Cause
from monarch.runtime.observe import stacks
from monarch.runtime.observe.questions import Answer, Questions
from monarch.runtime.proc import Proc
from monarch.runtime.proc.serving import Cell
from monarch.runtime.seam import LaunchSpec, Stack, Vitals
from monarch.runtime.transport import Mailbox

STATUS: Final = "status"
_CALLS_MAX: Final = 20  # of one actor


class ActorReport(NamedTuple):
    key: str
    name: str
    class_name: str
    rank: int
    state: str
    queued: int = 0
    calls: Sequence[tuple[str, float]] = ()  # endpoint and age, the oldest first
    detail: str = ""


class ProcReport(NamedTuple):
    state: str
    actors: Sequence[ActorReport] = ()
    stacks: Sequence[Stack] = ()
    ended: Sequence[tuple[str, Cause]] = ()  # those of the keys asked about
    hosts: Sequence[str] = ()  # that it started, or has procs on
    has_forgotten: bool = False  # so `ended` may lack some


class Sighting(NamedTuple):
    """What an agent says of one proc."""

    proc: str
    report: ProcReport
    mesh: tuple[str, Sequence[str], Sequence[int]] | None  # name, labels, sizes
    pid: int | None
    memory_bytes: int | None
    fate: Cause | None


def describe_proc(proc: Proc, answer: Answer, keys: Sequence[str], with_stacks: bool) -> None:
    cells, backend = proc.cells, proc.backend
    state = "stopping" if proc.root.ending else "running" if proc.ready else "starting"
    actors = [_describe(cell) for cell in (*cells.running.values(), *cells.failed.values())]
    found = stacks.of_threads(proc, backend.inspector.threads()) if with_stacks else []
    ended = [(key, cause) for key in keys if (cause := cells.fate(key))]
    answer(ProcReport(state, actors, found, ended, hosts_used_by(proc), cells.has_forgotten))


def hosts_used_by(proc: Proc) -> list[str]:
    hosts = list(proc.owned.hosts)
    hosts += [ids.host_of(id) for owned in proc.owned.procs.values() for id in owned.launches]
    return list(dict.fromkeys(hosts))


def _describe(cell: Cell) -> ActorReport:
    now_s = cell.proc.backend.now()
    active = [] if cell.ended else list(cell.active.values())
    oldest = heapq.nsmallest(_CALLS_MAX, active, key=lambda call: call[1])
    calls = [(endpoint, max(0.0, now_s - start_s)) for endpoint, start_s in oldest]
    if cell.ending is not None:
        state = "failed" if cell.ended else "stopping"
    else:
        state = "starting" if not cell.has_started else "running" if calls else "idle"
    queued = cell.queued_calls
    detail = cell.executor.holdup() if cell.ending is None else cell.ending.summary
    return ActorReport(
        cell.key, cell.name, cell.class_name, cell.point.rank, state, queued, calls, detail
    )


class HostSurvey:
    """An agent's part."""

    def __init__(
        self,
        mailbox: Mailbox,
        questions: Questions,
        pids: dict[str, int],
        running: Callable[[], dict[str, LaunchSpec]],
    ) -> None:
        self._mailbox = mailbox
        self._questions = questions
        self._pids = pids
        self._running = running
        questions.topics[STATUS] = self._survey

    def _survey(
        self,
        answer: Answer,
        named: Sequence[str],
        all_procs: bool,
        keys: Sequence[str],
        with_stacks: bool,
        timeout_s: float,
    ) -> None:
        specs = self._running()
        procs = dict.fromkeys([*named, *specs] if all_procs else named)
        sightings: list[Sighting] = []

        def add(proc: str, report: ProcReport) -> None:
            spec, pid = specs.get(proc), self._pids.get(proc)
            mesh = None if spec is None else (spec["name"], spec["labels"], spec["sizes"])
            memory, fate = self._vitals(proc).memory_bytes, self._mailbox.fate(proc)
            sightings.append(Sighting(proc, report, mesh, pid, memory, fate))
            if len(sightings) == len(procs):
                answer(sightings)

        def add_silent(proc: str, found: list[Stack]) -> None:
            with self._mailbox.lock:
                state = "frozen" if self._vitals(proc).frozen else "unresponsive"
                if proc not in self._pids:  # if it is not launched either, it may be long dead
                    state = "starting" if proc in specs else "unknown"
                add(proc, ProcReport(state, stacks=found))

        def add_all(reports: dict[str, Any]) -> None:
            for proc in procs:
                if proc in reports:
                    add(proc, reports[proc])
                elif with_stacks and proc in self._pids:
                    inspector = self._mailbox.backend.inspector
                    inspector.force_stacks(self._pids[proc], partial(add_silent, proc))
                else:
                    add_silent(proc, [])

        if procs:
            questions = dict.fromkeys(procs, (keys, with_stacks))
            self._questions.ask(STATUS, questions, add_all, timeout_s)
        else:
            answer(())

    def _vitals(self, proc: str) -> Vitals:
        pid = self._pids.get(proc)
        return Vitals() if pid is None else self._mailbox.backend.inspector.vitals(pid)
