"""What `status()` gives: a snapshot of hosts, procs and actors, and its text."""

import linecache
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from monarch._public import public
from monarch.runtime.messages import INTERNAL
from monarch.runtime.observe import rank_list
from monarch.runtime.util import one_line
from monarch.shape import Point


class RunningCall(NamedTuple):
    """A call that an actor has started and not yet finished.

    Attributes:
        endpoint: The endpoint's name.
        seconds: How long it has been running.
    """

    endpoint: str
    seconds: float


class StackFrame(NamedTuple):
    """One frame of a Python stack.

    Attributes:
        filename: The path of its source file.
        line: The number of the line that is running.
        function: The name of its function.
    """

    filename: str
    line: int
    function: str


class ActorStatus(NamedTuple):
    """A snapshot of one actor, in a `MeshStatus`.

    Attributes:
        name: The name that was given to `spawn`.
        class_name: Its class's module and name.
        rank: Its rank in the mesh that it was spawned in.
        state: "starting", "idle", "running", "stopping", "stopped" or "failed"; or "unknown" if its
            proc did not answer.
        queued: The number of calls that wait to start.
        calls: The calls that are running, oldest first.
        detail: More about the state, such as why it ended. It may be empty.
    """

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
        return one_line(f"actor {self.name}[{self.rank}] ({kind}): {', '.join(facts)}")


class ProcStatus(NamedTuple):
    """A snapshot of one proc, in a `MeshStatus`.

    Attributes:
        name: The name of its proc mesh.
        point: Its place in that mesh.
        state: "starting", "running", "stopping", "stopped" or "dead"; "unresponsive" if it did not
            answer in time; "frozen" under SIGSTOP or a tracer; "unknown" if its host is silent.
        pid: Its process id, if known.
        memory_bytes: Its resident memory, if known. A simulated proc has no figure.
        detail: More about the state, such as why it ended. It may be empty.
        actors: The actors on it.
    """

    name: str
    point: Point
    state: str
    pid: int | None
    memory_bytes: int | None
    detail: str
    actors: tuple[ActorStatus, ...]

    @property
    def rank(self) -> int:
        """The proc's rank in its mesh, which is `point.rank`."""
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
    """A snapshot of one host, in a `MeshStatus`.

    Attributes:
        name: The host's name.
        state: "up", "stopped" or "lost"; or "silent" if it did not answer in time.
        detail: More about the state, such as why it was lost. It may be empty.
        procs: The procs on it.
    """

    name: str
    state: str
    detail: str
    procs: tuple[ProcStatus, ...]

    def __str__(self) -> str:
        head = f"host {self.name}: {self.state}, {self.detail}".removesuffix(", ")
        return _branch(head, self.procs)


class StackGroup(NamedTuple):
    """One Python stack, and the ranks of a mesh that have a thread or task at that same place.

    Attributes:
        kind: "actor" for an actor's thread or task, or "proc" for a proc's other threads.
        name: The name of the actor mesh or proc mesh.
        ranks: The ranks that share this stack.
        thread: Which thread or task it is. It is empty for an actor's own thread.
        waits_for: What it waits for, if Monarch knows. It may be empty.
        frames: The stack, outermost first.
    """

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
            yield one_line(f'File "{filename}", line {line}, in {function}')
            if source := linecache.getline(filename, line).strip():
                yield f"  {one_line(source)}"


@public("monarch.actor")
class MeshStatus(NamedTuple):
    """A snapshot of what a mesh's hosts, procs and actors are doing, from `mesh.status()`. It
    prints as a tree, followed by any stacks.

    Attributes:
        hosts: A record of each host, which holds its procs, which hold their actors.
        stacks: With `status(stacks=True)`, each distinct stack and the ranks that share it. Those
            shared by the smallest part of their mesh come first, as the likeliest cause of a hang.
    """

    hosts: tuple[HostStatus, ...]
    stacks: tuple[StackGroup, ...]  # those that hold the least of their mesh first

    @property
    def procs(self) -> tuple[ProcStatus, ...]:
        """The records of the procs of every host, in one tuple."""
        return tuple(proc for host in self.hosts for proc in host.procs)

    @property
    def actors(self) -> tuple[ActorStatus, ...]:
        """The records of the actors of every proc, in one tuple."""
        return tuple(actor for proc in self.procs for actor in proc.actors)

    def __repr__(self) -> str:
        return "\n\n".join(["\n".join(map(str, self.hosts)), *map(str, self.stacks)])


def _branch(head: str, children: "Iterator[object] | tuple[object, ...]") -> str:
    return "\n".join([one_line(head), *(textwrap.indent(str(child), "  ") for child in children)])
