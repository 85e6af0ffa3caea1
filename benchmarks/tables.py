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
TIMES = Unit("\N{MULTIPLICATION SIGN}", 1, 1)
PERCENT = Unit("%", 0.01, 0, higher_is_better=True)
COUNT = Unit("", 1, 0)
PER_SECOND = Unit("/s", 1, 0, higher_is_better=True)
GB_PER_SECOND = Unit(" GB/s", 1e9, 2, higher_is_better=True)


@dataclass(frozen=True)
class Row:
    workload: str
    label: str
    unit: Unit
    # The least advantage over the table's baseline; with no baseline, the worst figure allowed.
    target: float | None
    without: tuple[str, ...] = ()  # Contenders that have no such operation.
    cold: bool = False  # Gets a driver of its own, in which nothing has started yet.


@dataclass(frozen=True)
class Table:
    title: str
    baseline: str | None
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
    Table(
        "RDMA",
        baseline="torchmonarch",
        scripts={OURS: "rdma.py", "torchmonarch": "rdma.py"},
        rows=(
            Row("rdma_large", "Read of 256 MB, same machine", GB_PER_SECOND, 12),
            Row("rdma_small", "Read of 4 KB, same machine", MICROSECONDS, 10),
        ),
    ),
    Table(
        "RDMA against its limits",
        baseline=None,
        scripts={OURS: "rdma.py"},
        rows=(
            Row(
                "rdma_against_copy", "256 MB by shared memory, as a share of `copy_`", PERCENT, 0.8
            ),
            Row(
                "rdma_against_socket",
                "256 MB by TCP, as a share of a `recv_into` loop",
                PERCENT,
                0.8,
            ),
        ),
    ),
    Table(
        "Simulated round trips",
        baseline="simpy",
        scripts={OURS: "simulator.py", "simpy": "simulator_simpy.py"},
        rows=(
            Row("sim_greenlets", "On greenlets, tracing on", PER_SECOND, 0.2),
            Row("sim_threads", "On threads, tracing on", PER_SECOND, None),
        ),
    ),
    Table(
        "A simulated run beside a real one",
        baseline="torchmonarch",
        scripts={OURS: "simulator.py", "torchmonarch": "whole_run.py"},
        rows=(Row("sim_whole_run", "8 procs, 20 calls on all, one crash", MILLISECONDS, 100),),
    ),
    Table(
        "The simulator at scale",
        baseline=None,
        scripts={OURS: "simulator.py"},
        rows=(
            Row("sim_idle_day", "Events in a day in which nothing happens", COUNT, 0),
            Row("sim_16384", "16,384 procs: spawn and one `call`", SECONDS, None),
            Row("sim_16384_growth", "That time over the time at 1,024 procs", TIMES, 20),
            Row("sim_16384_memory", "Peak memory at 16,384 procs", MEGABYTES, 2e9),
        ),
    ),
)
