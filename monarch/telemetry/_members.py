"""What the ledger keeps of the job. Each `row` is in the order of its table's columns."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Final

from monarch.runtime import ids
from monarch.telemetry._records import CREATED, FAILED, PROC_CLASS, STOPPED

_KEPT_OF_RECENT: Final = 0.7  # how much of a moving average each new call leaves


@dataclass(slots=True, eq=False)
class Run:
    id: int
    time_us: int
    seen_us: int
    ended_us: int | None
    job: str
    allocation: str | None
    pid: int
    command: str
    is_simulated: bool
    retention_s: float = 0
    snapshot_interval_s: float = 0
    metrics_url: str | None = None

    def row(self) -> tuple[Any, ...]:
        return dataclasses.astuple(self)


@dataclass(slots=True, eq=False)
class Mesh:
    id: int
    time_us: int
    class_name: str
    name: str
    key: str
    shape_json: str
    parent_id: int | None
    owner_id: int | None
    run_id: int
    owners_proc: str
    ended_us: int | None = None
    ranks: dict[int, "Member"] = field(default_factory=dict)  # the latest of each

    @property
    def kind(self) -> str:
        return "proc" if self.class_name == PROC_CLASS else "actor"

    def row(self) -> tuple[Any, ...]:
        names = (self.class_name, self.name, self.key, self.shape_json)
        links = (self.parent_id, self.owner_id, self.run_id)
        return (self.id, self.time_us, *names, *links, self.ended_us)


@dataclass(slots=True, eq=False)
class Process:
    """A proc as the place where members run and as the owner of meshes."""

    id: int
    name: str
    heard_us: int | None = None
    pid: int | None = None
    memory_bytes: int | None = None
    cpu_s: float | None = None
    ready_us: int | None = None
    members: dict["Member", None] = field(default_factory=dict)  # that have not ended
    owned: dict[Mesh, None] = field(default_factory=dict)

    def row(self) -> tuple[Any, ...]:
        host = ids.host_name(self.name)
        return (self.id, self.heard_us, host, self.pid, self.memory_bytes, self.cpu_s)


@dataclass(slots=True, eq=False)
class Member:
    """An actor or a proc. A replacement is another member."""

    id: int
    time_us: int
    mesh: Mesh
    rank: int
    name: str
    process: Process
    is_replaced: bool = False
    status: str = CREATED
    queued: int = 0
    endpoint: str | None = None
    since_us: int | None = None
    timings: dict[tuple[str, str], "Timing"] = field(default_factory=dict)
    messages: dict[int, int] = field(default_factory=dict)  # the ids of its open ones, by tag

    @property
    def has_ended(self) -> bool:
        return self.status in (STOPPED, FAILED)

    @property
    def seat(self) -> tuple[str, str, int]:
        """What a replacement has in common with it, even in a mesh that was spawned afresh."""
        return self.mesh.kind, self.mesh.name, self.rank

    def row(self) -> tuple[Any, ...]:
        names = (self.name, f"{self.mesh.name}[{self.rank}]", self.process.id, self.is_replaced)
        state = (self.status, self.queued, self.endpoint, self.since_us)
        return (self.id, self.time_us, self.mesh.id, self.rank, *names, *state)


@dataclass(slots=True, eq=False)
class Timing:
    member_id: int
    kind: str
    name: str
    time_us: int = 0
    count: int = 0
    raised: int = 0
    total_ns: int = 0
    recent_ns: float = 0

    def add(self, time_us: int, count: int, raised: int, total_ns: int) -> None:
        if count:
            # A first call is often slow for reasons of its own, so the second replaces it.
            kept = _KEPT_OF_RECENT**count if self.count > 1 else 0
            self.recent_ns = kept * self.recent_ns + (1 - kept) * total_ns / count
        self.time_us = time_us
        self.count += count
        self.raised += raised
        self.total_ns += total_ns

    def row(self) -> tuple[Any, ...]:
        times = (self.total_ns // 1000, round(self.recent_ns / 1000))
        return (self.time_us, self.member_id, self.kind, self.name, self.count, self.raised, *times)


@dataclass(slots=True, eq=False)
class Failure:
    id: int
    time_us: int
    member_id: int
    kind: str
    summary: str
    detail: str
    last_seen_in: str | None
    replaced_us: int | None = None
    recovered_us: int | None = None

    def row(self) -> tuple[Any, ...]:
        return dataclasses.astuple(self)
