"""What is measured, and the targets.

To add a row, write a function of that name in each of its table's workload files and list it here.
To add a table, append it to `TABLES`; a new peer also needs an entry in `contenders.py`.
"""

from dataclasses import dataclass

OURS = "ours"


@dataclass(frozen=True)
class Unit:
    """How to show a figure. Workloads report seconds, bytes, or either count per second."""

    suffix: str
    scale: float
    decimals: int
    higher_is_better: bool = False

    def show(self, value: float) -> str:
        return f"{value / self.scale:,.{self.decimals}f}{self.suffix}"

    def advantage(self, ours: float, theirs: float) -> float:
        """Above 1 when ours is better, whichever way the unit points."""
        return ours / theirs if self.higher_is_better else theirs / ours


MICROSECONDS = Unit(" \N{MICRO SIGN}s", 1e-6, 0)
MILLISECONDS = Unit(" ms", 1e-3, 2)
SECONDS = Unit(" s", 1, 2)
MEGABYTES = Unit(" MB", 1e6, 0)
PER_SECOND = Unit("/s", 1, 0, higher_is_better=True)
GB_PER_SECOND = Unit(" GB/s", 1e9, 2, higher_is_better=True)


@dataclass(frozen=True)
class Row:
    workload: str
    label: str
    unit: Unit
    target: float  # The least advantage over the table's baseline.
    without: tuple[str, ...] = ()  # Contenders that have no such operation.
    cold: bool = False  # Gets a driver of its own, in which nothing has started yet.


@dataclass(frozen=True)
class Table:
    title: str
    baseline: str
    scripts: dict[str, str]  # Each contender's file in workloads/, in column order.
    rows: tuple[Row, ...]


TABLES = (
    Table(
        "Actors",
        baseline="torchmonarch",
        scripts={OURS: "actors.py", "torchmonarch": "actors.py", "ray": "actors_ray.py"},
        rows=(
            Row("round_trip", "`call_one(1).get()` round trip", MICROSECONDS, 4),
            Row("in_flight", "1,000 calls in flight", PER_SECOND, 8),
            Row("one_way", "One-way messages", PER_SECOND, 5, without=("ray",)),
            Row("call_8", "`call` on 8 procs", MILLISECONDS, 4),
            Row("start_8", "Start 8 procs, to the first reply", SECONDS, 3, cold=True),
            Row("idle_memory", "Resident memory of an idle proc", MEGABYTES, 3),
            # Last, so that the rows above run in a driver that has not loaded numpy or torch.
            Row("big_bytes", "64 MB argument, bytes", GB_PER_SECOND, 3),
            Row("big_array", "64 MB argument, numpy array", GB_PER_SECOND, 3),
            Row("big_tensor", "64 MB argument, torch tensor", GB_PER_SECOND, 3),
        ),
    ),
)
