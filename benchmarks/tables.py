"""What is measured, and the targets.

To add a row, write a function of that name in each of its table's workload files and list it here.
To add a table, append it to `TABLES`; a new peer also needs an entry in `contenders.py`.
"""

from dataclasses import dataclass

OURS = "ours"
GROWTH_MAX = 1.25  # 1 is linear; the rest is room for noise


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
RATIO = Unit("\N{MULTIPLICATION SIGN}", 1, 2)
SHARE = Unit("\N{MULTIPLICATION SIGN}", 1, 2, higher_is_better=True)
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
            Row("round_trip_p99", "Its 99th percentile", MICROSECONDS, None),
            Row("in_flight", "1,000 calls in flight", PER_SECOND, 8),
            Row("one_way", "One-way messages", PER_SECOND, 5, without=("ray",)),
            Row("call_8", "`call` on 8 procs", MILLISECONDS, 6),
            Row("call_8_p99", "Its 99th percentile", MILLISECONDS, None),
            Row("start_8", "Start 8 procs, to the first reply", SECONDS, 3, cold=True),
            Row("idle_memory", "Resident memory of an idle proc", MEGABYTES, 3),
            # Last, so that the rows above run in a driver that has not loaded numpy or torch.
            Row("big_bytes", "64 MB argument, bytes", GB_PER_SECOND, 3),
            Row("big_array", "64 MB argument, numpy array", GB_PER_SECOND, 3),
            Row("big_tensor", "64 MB argument, torch tensor", GB_PER_SECOND, 3),
        ),
    ),
    Table(
        "Telemetry",
        baseline=None,
        scripts={OURS: "telemetry_cost.py"},
        rows=(
            Row(
                "telemetry_in_flight",
                "Telemetry on, against off, for calls in flight",
                SHARE,
                0.8,
                cold=True,
            ),
        ),
    ),
    Table(
        "Arrays, against Ray",
        baseline="ray",
        scripts={OURS: "actors.py", "ray": "actors_ray.py"},
        rows=(Row("big_array", "64 MB argument, numpy array", GB_PER_SECOND, 1),),
    ),
    Table(
        "What jobs do",
        baseline="torchmonarch",
        scripts={OURS: "jobs.py", "torchmonarch": "jobs.py", "ray": "jobs_ray.py"},
        rows=(
            Row("async_await", "One async actor awaits another", MICROSECONDS, 7),
            Row("dataclass_trip", "A round trip with a dataclass of the script", MICROSECONDS, 7),
            Row("state_dict_8", "`call` on 8 with 256 tensors, 64 MB in all", MILLISECONDS, 8),
            Row("busy_round_trip", "Mean round trip, every core busy in torch", MICROSECONDS, 1),
            Row("busy_work_kept", "That work's pace beside 200 calls a second", PERCENT, 1),
            Row("torch_memory_8", "Proportional memory of 8 procs with torch", MEGABYTES, None),
            Row("torch_start_8", "Start 8 procs that use torch", SECONDS, 4, cold=True),
            Row("torch_start_8_again", "A second such mesh", SECONDS, 20, cold=True),
        ),
    ),
    Table(
        "Recovery",
        baseline=None,
        scripts={OURS: "jobs.py"},
        rows=(
            Row(
                "recovery_share",
                "Kill to the replacement's first reply, over one import of torch",
                RATIO,
                0.1,
            ),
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
        "Tensors",
        baseline="torchmonarch",
        scripts={OURS: "tensors.py", "torchmonarch": "tensors.py"},
        rows=(
            Row(
                "tensor_op", "`x + 1` on 16\N{MULTIPLICATION SIGN}16, end to end", MICROSECONDS, 25
            ),
            Row("sgd_step", "SGD step, four layers of 256, batch 64", MILLISECONDS, 20),
        ),
    ),
    Table(
        "Tensors against plain torch",
        baseline=None,
        scripts={OURS: "tensors.py"},
        rows=(
            Row("sgd_against_eager", "That step's time over eager's", RATIO, None),
            Row("replay_against_eager", "The same, replayed by `compile`", RATIO, 1.3),
        ),
    ),
    Table(
        "Calls on many procs",
        baseline=None,
        scripts={OURS: "scale.py"},
        rows=(
            Row("call_4", "`call` on 4 real procs", MILLISECONDS, None),
            Row("call_16", "On 16", MILLISECONDS, None),
            Row("call_64", "On 64", MILLISECONDS, None),
            Row("call_2048_hosts", "On 2,048 simulated hosts, in virtual time", MILLISECONDS, None),
            Row("busiest_of_2048", "Most messages to or from one process in that", COUNT, 64),
        ),
    ),
    Table(
        "Cost of each unit of work at ten times the size, over that at the usual size",
        baseline=None,
        scripts={OURS: "growth.py"},
        rows=tuple(
            Row(f"{workload}_{what}", f"{label}: {what}", RATIO, GROWTH_MAX, cold=True)
            for workload, label in (
                ("calls", "10,000 calls in flight"),
                ("actors", "500 actors on a proc"),
                ("payload", "A 640 MB argument"),
                ("ops", "100,000 tensor ops queued"),
                ("virtual", "Ten virtual hours of a call a second"),
                ("meshes", "1,000 simulated proc meshes, started and stopped"),
                ("failures", "2,000 simulated ranks die, each with a call pending"),
                ("waiters", "5,000 waiters on one port"),
                ("duration", "A duration of 100,000 parts"),
            )
            for what in ("time", "memory")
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
        "Whole simulated runs",
        baseline=None,
        scripts={OURS: "simulator.py"},
        rows=(
            Row("sim_whole_run", "8 procs, 20 calls on all, one crash", MILLISECONDS, None),
            Row("sim_idle_day", "Events in a day in which nothing happens", COUNT, 0),
            Row("sim_16384", "16,384 procs: spawn and one `call`", SECONDS, None),
            Row("sim_16384_growth", "That time over the time at 1,024 procs", TIMES, 18),
            Row("sim_16384_memory", "Peak memory at 16,384 procs", MEGABYTES, 2e9),
        ),
    ),
    Table(
        "Searching a two-rank transformers job, with a process for each proc",
        baseline=None,
        scripts={OURS: "stacks.py"},
        rows=(
            Row("search_run", "One run", SECONDS, None),
            Row("search_run_share", "That time over one run's under torchrun", RATIO, 1 / 3),
        ),
    ),
)
