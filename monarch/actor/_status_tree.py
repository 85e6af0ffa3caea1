"""What `status()` gives: a snapshot of hosts, procs and actors, and its text."""

import linecache
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from monarch.runtime.messages import INTERNAL
from monarch.runtime.observe import rank_list
from monarch.shape import Point


class RunningCall(NamedTuple):
    endpoint: str
    seconds: float


class StackFrame(NamedTuple):
    filename: str
    line: int
    function: str


class ActorStatus(NamedTuple):
    name: str
    class_name: str
    rank: int
    state: str
    queued: int
    calls: tuple[RunningCall, ...]  # the oldest first
    detail: str

    def __str__(self) -> str:
        calls = [f"{c.endpoint.removeprefix(INTERNAL)}() for {c.seconds:.1f} s" for c in self.calls]
        if len(calls) > 3:
            calls[3:] = ["..."]
        facts = [f"{self.state} {', '.join(calls)}".strip()]
        facts += [f"{self.queued} queued"] * bool(self.queued) + [self.detail] * bool(self.detail)
        kind = self.class_name.rpartition(".")[2]
        return f"actor {self.name}[{self.rank}] ({kind}): {', '.join(facts)}"


class ProcStatus(NamedTuple):
    name: str
    point: Point
    state: str
    pid: int | None
    memory_bytes: int | None
    detail: str
    actors: tuple[ActorStatus, ...]

    @property
    def rank(self) -> int:
        return self.point.rank

    def __str__(self) -> str:
        facts = [self.state]
        if self.pid is not None:
            facts.append(f"pid {self.pid}")
        if self.memory_bytes is not None:
            facts.append(f"{self.memory_bytes / 2**20:,.0f} MiB")
        facts += [self.detail] * bool(self.detail)
        place = f"[{self.rank}] {self.point}" if self.point.extent.labels else ""
        return _branch(f"proc {self.name}{place}: {', '.join(facts)}", self.actors)


class HostStatus(NamedTuple):
    name: str
    state: str
    detail: str
    procs: tuple[ProcStatus, ...]

    def __str__(self) -> str:
        head = f"host {self.name}: {self.state}, {self.detail}".removesuffix(", ")
        return _branch(head, self.procs)


class StackGroup(NamedTuple):
    """The ranks of one mesh that have a thread or task in the same place."""

    kind: str  # "actor" or "proc"
    name: str
    ranks: tuple[int, ...]
    thread: str
    waits_for: str
    frames: tuple[StackFrame, ...]  # outermost first

    def __str__(self) -> str:
        facts = [f"{self.kind} {self.name}[{rank_list(self.ranks)}]", self.thread]
        facts.append(self.waits_for and f"waiting for {self.waits_for}")
        return _branch(f"{', '.join(filter(None, facts))}:", self._lines())

    def _lines(self) -> Iterator[str]:
        for filename, line, function in self.frames:
            yield f'File "{filename}", line {line}, in {function}'
            if source := linecache.getline(filename, line).strip():
                yield f"  {source}"


class MeshStatus(NamedTuple):
    """Print it, or look through its `hosts`, `procs`, `actors` and `stacks`."""

    hosts: tuple[HostStatus, ...]
    stacks: tuple[StackGroup, ...]  # those that hold the least of their mesh first

    @property
    def procs(self) -> tuple[ProcStatus, ...]:
        return tuple(proc for host in self.hosts for proc in host.procs)

    @property
    def actors(self) -> tuple[ActorStatus, ...]:
        return tuple(actor for proc in self.procs for actor in proc.actors)

    def __repr__(self) -> str:
        return "\n\n".join(["\n".join(map(str, self.hosts)), *map(str, self.stacks)])


def _branch(head: str, children: "Iterator[object] | tuple[object, ...]") -> str:
    return "\n".join([head, *(textwrap.indent(str(child), "  ") for child in children)])
