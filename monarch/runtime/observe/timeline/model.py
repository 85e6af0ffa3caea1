"""Pairs a trace's events up into what gets drawn: swimlanes, calls, messages and marks.

Any event may lack its partner, because the trace's start was dropped or because a proc died.
"""

import heapq
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Final

from monarch.runtime.observe.event import Event

CONTROLLER: Final = "root"

_LASTING_FAULT: Final = re.compile(r"(Hang|HostLoss|Partition|Slow)\(")
_DURATION: Final = re.compile(r"\bduration=(\d+(?:\.\d+)?(?:e[+-]\d+)?)")
_ROUNDING_NS: Final = 1000
_RANKED: Final = re.compile(r"(.*)\[(\d+)\]", re.DOTALL)


@dataclass(slots=True)
class Life:
    start_ns: int
    proc: str = ""
    end_ns: int | None = None
    ending: str = ""


@dataclass(slots=True, eq=False)
class Swimlane:
    name: str
    lives: list[Life]  # several if a replacement takes over the name
    calls: list["Call"] = field(default_factory=list)
    waits: list["Wait"] = field(default_factory=list)


@dataclass(slots=True)
class Call:
    swimlane: Swimlane
    endpoint: str
    start_ns: int
    end_ns: int
    outcome: str = "unfinished"  # or returned, raised or cut short
    request: "Message | None" = None
    row: int = 0  # calls that overlap get different rows


@dataclass(slots=True)
class Wait:
    """From a send, as its sender sees it, to the reply."""

    swimlane: Swimlane
    what: str
    start_ns: int
    end_ns: int | None = None


@dataclass(slots=True)
class Message:
    what: str
    source: Swimlane
    sent_ns: int
    target: Swimlane
    arrived_ns: int
    call: Call | None = None  # that it started, or that it answers
    is_reply: bool = False


@dataclass(slots=True)
class Hit:
    """A mark, as it applies to one proc."""

    proc: str
    end_ns: int
    swimlanes: list[Swimlane] = field(default_factory=list)


@dataclass(slots=True)
class Mark:
    kind: str  # fault, heal, exit or failure
    time_ns: int
    text: str
    hits: list[Hit] = field(default_factory=list)


@dataclass(slots=True)
class Timeline:
    swimlanes: list[Swimlane]
    messages: list[Message]
    marks: list[Mark]
    start_ns: int
    end_ns: int
    events: int
    dropped: int


def build(events: Iterable[Event], dropped: int) -> Timeline:
    kept = list(events)
    # Spawns may be kept from the part that was dropped, since they tie actors to procs.
    start_ns = next((_ns(e.time) for e in kept if e.kind != "spawn"), 0) if dropped else 0
    builder = _Builder(start_ns, _ns(kept[-1].time) if kept else 0)
    for event in kept:
        builder.add(event)
    swimlanes = builder.finish()
    return Timeline(
        swimlanes, builder.messages, builder.marks, start_ns, builder.end_ns, len(kept), dropped
    )


def _ns(seconds: float) -> int:
    return round(seconds * 1e9)


def _due_ns(fault: Mark) -> int | None:
    duration = _DURATION.search(fault.text)
    return fault.time_ns + _ns(float(duration[1])) if duration else None


class _Builder:
    def __init__(self, start_ns: int, end_ns: int) -> None:
        self.messages: list[Message] = []
        self.marks: list[Mark] = []
        self.end_ns = end_ns
        self._start_ns = self._now_ns = start_ns
        self._swimlanes: dict[str, Swimlane] = {}
        self._lives: defaultdict[str, list[tuple[Swimlane, Life]]] = defaultdict(list)  # by proc
        self._lasting: defaultdict[str, list[tuple[Mark, Hit]]] = defaultdict(list)  # by proc
        self._marks: dict[tuple[str, int, str], Mark] = {}
        # These four go by the events' `call`.
        self._sends: dict[str, Wait] = {}
        self._finished: defaultdict[str, list[Call]] = defaultdict(list)
        self._queued: defaultdict[Swimlane, dict[str, Message]] = defaultdict(dict)
        self._running: defaultdict[Swimlane, dict[str, Call]] = defaultdict(dict)
        self._swimlane(CONTROLLER)

    def add(self, event: Event) -> None:
        self._now_ns = now_ns = max(_ns(event.time), self._start_ns)
        who, what, key = event.who, event.what, event.call
        match event.kind:
            case "spawn":
                self._spawn(who, what)
            case "send":
                swimlane = self._swimlane(who)
                self._sends[key] = wait = Wait(swimlane, what, now_ns)
                swimlane.waits.append(wait)
            case "deliver":
                swimlane = self._swimlane(who)
                if send := self._sends.get(key):
                    message = Message(send.what, send.swimlane, send.start_ns, swimlane, now_ns)
                    self.messages.append(message)
                    self._queued[swimlane][key] = message
            case "call":
                self._start_call(self._swimlane(who), key, what)
            case "return" | "raise":
                outcome = "returned" if event.kind == "return" else "raised"
                self._finish_call(self._swimlane(who), key, what, outcome)
            case "reply":
                self._reply(self._swimlane(who), key, what)
            case "end":
                swimlane = self._swimlane(who)
                self._end(swimlane, swimlane.lives[-1], what)
            case "exit":
                self._exit(who, what)
            case "fault":
                mark, hit = self._mark("fault", who, what)
                if _LASTING_FAULT.match(what):
                    hit.end_ns = min(_due_ns(mark) or self.end_ns, self.end_ns)
                    self._lasting[who].append((mark, hit))
            case "heal":
                self._heal(who)
            case "failure":
                self._mark("failure", who, what)[1].swimlanes.append(self._swimlane(who))

    def finish(self) -> list[Swimlane]:
        # Only now, since a fault can strike a proc before its actors are spawned.
        for mark in self.marks:
            for hit in mark.hits:
                hit.swimlanes = hit.swimlanes or self._swimlanes_of(hit.proc, mark.time_ns)
        meshes: dict[str, list[tuple[int, Swimlane]]] = {}
        for swimlane in self._swimlanes.values():
            _assign_rows(swimlane.calls)
            ranked = _RANKED.fullmatch(swimlane.name)
            mesh, rank = (ranked[1], int(ranked[2])) if ranked else (swimlane.name, 0)
            meshes.setdefault(mesh, []).append((rank, swimlane))
        return [
            swimlane for mesh in meshes.values() for _, swimlane in sorted(mesh, key=lambda r: r[0])
        ]

    def _swimlane(self, name: str) -> Swimlane:
        if name not in self._swimlanes:
            self._swimlanes[name] = Swimlane(name, [Life(self._start_ns)])
        return self._swimlanes[name]

    def _swimlanes_of(self, proc: str, time_ns: int) -> list[Swimlane]:
        lives = self._lives[proc]
        alive = [
            swimlane for swimlane, life in lives if life.end_ns is None or life.end_ns >= time_ns
        ]
        return alive or [swimlane for swimlane, _ in lives] or [self._swimlane(f"proc {proc}")]

    def _spawn(self, actor: str, proc: str) -> None:
        swimlane, life = self._swimlane(actor), Life(self._now_ns, proc)
        if swimlane.lives[-1].proc or swimlane.lives[-1].end_ns is not None:
            self._end(swimlane, swimlane.lives[-1], "replaced")
            swimlane.lives.append(life)
        else:
            swimlane.lives[-1] = life
        self._lives[proc].append((swimlane, life))

    def _start_call(self, swimlane: Swimlane, key: str, endpoint: str) -> None:
        call = Call(swimlane, endpoint, self._now_ns, self.end_ns)
        if request := self._queued[swimlane].pop(key, None):
            call.request, request.call = request, call
        swimlane.calls.append(call)
        self._running[swimlane][key] = call

    def _finish_call(self, swimlane: Swimlane, key: str, endpoint: str, outcome: str) -> None:
        call = self._running[swimlane].pop(key, None)
        if call is None:
            if len(swimlane.lives) > 1 or swimlane.lives[0].end_ns is not None:
                return  # it is unwinding, after it was cut short
            call = Call(swimlane, endpoint, self._start_ns, 0)  # its start was dropped
            swimlane.calls.append(call)
        call.end_ns, call.outcome = self._now_ns, outcome
        self._finished[key].append(call)

    def _reply(self, swimlane: Swimlane, key: str, what: str) -> None:
        if send := self._sends.get(key):
            send.end_ns = self._now_ns
        for call in self._finished.pop(key, ()):
            self.messages.append(
                Message(
                    what, call.swimlane, call.end_ns, swimlane, self._now_ns, call, is_reply=True
                )
            )

    def _end(self, swimlane: Swimlane, life: Life, ending: str) -> None:
        if life.end_ns is not None:
            return
        life.end_ns, life.ending = self._now_ns, ending
        self._queued.pop(swimlane, None)
        for call in self._running.pop(swimlane, {}).values():
            call.end_ns, call.outcome = self._now_ns, "cut short"

    def _exit(self, proc: str, code: str) -> None:
        for swimlane, life in self._lives[proc]:
            self._end(
                swimlane, life, "stopped" if code == "0" else f"its proc exited with code {code}"
            )
        for _, hit in self._lasting[proc]:
            hit.end_ns = min(hit.end_ns, self._now_ns)
        if code != "0":
            self._mark("exit", proc, f"exit code {code}")

    def _heal(self, proc: str) -> None:
        # The event does not say which fault is over: one that is due, or else an open-ended one.
        def distance_ns(lasting: tuple[Mark, Hit]) -> int:
            due_ns = _due_ns(lasting[0])
            return _ROUNDING_NS if due_ns is None else abs(due_ns - self._now_ns)

        faults = self._lasting[proc]
        nearest = min(faults, key=distance_ns, default=None)
        if nearest and distance_ns(nearest) <= _ROUNDING_NS:
            faults.remove(nearest)
            nearest[1].end_ns = min(nearest[1].end_ns, self._now_ns)
        if nearest or self._lives[proc]:
            self._mark("heal", proc, "healed")

    def _mark(self, kind: str, proc: str, text: str) -> tuple[Mark, Hit]:
        """A fault on many procs is many events, but one mark."""
        key = (kind, self._now_ns, text)
        if key not in self._marks:
            self._marks[key] = Mark(kind, self._now_ns, text)
            self.marks.append(self._marks[key])
        hit = Hit(proc, self._now_ns)
        self._marks[key].hits.append(hit)
        return self._marks[key], hit


def _assign_rows(calls: list[Call]) -> None:
    calls.sort(key=lambda call: call.start_ns)
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for call in calls:
        while busy and busy[0][0] <= call.start_ns:
            heapq.heappush(free, heapq.heappop(busy)[1])
        call.row = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (call.end_ns, call.row))
