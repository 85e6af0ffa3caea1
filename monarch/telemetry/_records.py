"""What a probe tells the collector. Times are microseconds since the epoch.

A *member* is an actor or a proc, named by its id. Counts are those since the last batch.
"""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from monarch.runtime.errors import Cause

FLUSH: Final = "telemetry flush"  # asks a proc for a batch now

PROC_CLASS: Final = "Proc"
CALL, SPAN = "call", "span"
CREATED, RUNNING, STOPPED, FAILED = "Created", "Running", "Stopped", "Failed"

# A timing is a list: how many took up to each bound and how many longer, then these two.
BOUNDS_S: Final = (
    *(0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25),
    *(1, 2.5, 10, 25, 100, 250, 1000),
)
RAISED: Final = len(BOUNDS_S) + 1
TOTAL_NS: Final = RAISED + 1


def report_delay_s(procs: int) -> float:
    """How long a proc in a mesh of so many may keep news to itself."""
    return max(0.5, procs / 500)


def new_timing() -> list[int]:
    return [0] * (TOTAL_NS + 1)


class Batch(NamedTuple):
    proc: str
    time_us: int
    pid: int
    records: Sequence[tuple[str, Sequence[Any]]]  # each is its class's name and its fields


class Started(NamedTuple):
    """Members have been asked for. Both their owner and their proc may say so."""

    time_us: int
    key: str
    name: str
    class_name: str
    labels: Sequence[str]
    sizes: Sequence[int]
    owner: str
    owners_proc: str
    members: Sequence[tuple[int, str, str]]  # rank, id and proc
    are_replacements: bool


class Ready(NamedTuple):
    time_us: int
    member: str


class Ended(NamedTuple):
    time_us: int
    member: str
    cause: Cause


class MeshStopped(NamedTuple):
    time_us: int
    key: str


class Activity(NamedTuple):
    member: str
    queued: int
    endpoint: str | None  # of its oldest running call
    since_us: int | None
    timings: Sequence[tuple[str, str, Sequence[int]]]  # CALL or SPAN, its name, and a timing


class Sent(NamedTuple):
    time_us: int
    tag: int
    sender: str
    mesh: str
    endpoint: str
    labels: Sequence[str]
    offset: int
    sizes: Sequence[int]
    strides: Sequence[int]


class Queued(NamedTuple):
    time_us: int
    tag: int
    member: str
    sender: str
    endpoint: str


class Progressed(NamedTuple):
    time_us: int
    tag: int
    member: str
    is_complete: bool


class Raised(NamedTuple):
    """Whole in itself, since the start of the call may have been left out."""

    time_us: int
    tag: int
    member: str
    sender: str
    endpoint: str
    started_us: int
    error: str


class SpanEnded(NamedTuple):
    time_us: int
    member: str
    id: str
    parent_id: str | None
    trace_id: str
    name: str
    fields_json: str
    started_us: int
    error: str | None


class Logged(NamedTuple):
    time_us: int
    member: str
    logger: str
    level: str
    fields_json: str
    span: str | None
    file: str
    line: int


class Printed(NamedTuple):
    """A line of a proc's output, which reached the controller by `logging_option`."""

    time_us: int
    mesh: str
    rank: int
    stream: str
    fields_json: str


class Skipped(NamedTuple):
    table: str
    rows: int


class Counted(NamedTuple):
    metric: str
    labels: Sequence[str]
    amount: int


class Measured(NamedTuple):
    """One series of a user's own instrument."""

    kind: str
    name: str
    description: str
    labels: Sequence[tuple[str, str]]
    value: float  # a gauge's latest, or else a sum
    times: int


class Usage(NamedTuple):
    memory_bytes: int | None
    cpu_s: float  # since the proc started
