"""Measures this checkout beside its peers and prints Markdown tables of medians.

Progress goes to stderr. The exit status is 1 if a contender failed; a missed target is only shown.
"""

import argparse
import os
import platform
import signal
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from contenders import CONTENDERS, InstallError, find_isolation
from tables import OURS, TABLES, Row, Table

ERROR_LINES_MAX = 60
TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass
class Results:
    """One contender's figures for one table."""

    samples: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    failed: set[str] = field(default_factory=set)
    errors: dict[str, list[str]] = field(default_factory=dict)  # Output, to where it was seen.

    def fail(self, workloads: Sequence[str], error: str) -> None:
        self.failed.update(workloads)
        self.errors.setdefault(error, []).extend(workloads)

    def median(self, row: Row) -> float | None:
        if row.workload in self.failed or not self.samples[row.workload]:
            return None
        return statistics.median(self.samples[row.workload])

    def cell(self, row: Row) -> str:
        if (median := self.median(row)) is not None:
            return row.unit.show(median)
        return "**failed**" if row.workload in self.failed else "n/a"


def run_round(
    name: str, script: str, rows: Sequence[Row], isolation: Sequence[str], results: Results
) -> None:
    rows = [row for row in rows if name not in row.without and row.workload not in results.failed]
    # Warm rows share a driver, since starting Ray for each would take most of the run.
    batches = [[row.workload] for row in rows if row.cold]
    batches.append([row.workload for row in rows if not row.cold])
    for pending in batches:
        while pending:
            outcome = CONTENDERS[name].run(script, pending, isolation)
            for workload, value in outcome.values.items():
                results.samples[workload].append(value)
            pending = pending[len(outcome.values) :]
            if outcome.error:
                # Only the workload it died in is lost; the rest get a new driver.
                results.fail([pending.pop(0) if pending else "exit"], outcome.error)


def run_table(table: Table, rounds: int, isolation: Sequence[str]) -> dict[str, Results]:
    results = {name: Results() for name in table.scripts}
    for name, script in table.scripts.items():
        try:
            CONTENDERS[name].install()
        except InstallError as error:
            workloads = [row.workload for row in table.rows if name not in row.without]
            results[name].fail(workloads, str(error))
            continue
        # Fills the page and bytecode caches. Each workload also warms up its own path.
        print(f"{table.title}, warm-up: {name}", file=sys.stderr)
        run_round(name, script, table.rows[:1], isolation, results[name])
        results[name].samples.clear()
    names = list(table.scripts)
    for index in range(rounds):
        # Rotated, so that drift in the machine's speed favours nobody.
        first = index % len(names)
        for name in names[first:] + names[:first]:
            print(f"{table.title}, round {index + 1} of {rounds}: {name}", file=sys.stderr)
            run_round(name, table.scripts[name], table.rows, isolation, results[name])
    return results


def verdict(table: Table, row: Row, results: dict[str, Results]) -> list[str]:
    """The cells for our ratio (if there is a baseline), the target, and whether it is met."""
    ours = results.get(OURS, Results()).median(row)
    met = None
    if table.baseline is None:
        bound = "at least" if row.unit.higher_is_better else "at most"
        cells = ["" if row.target is None else f"{bound} {row.unit.show(row.target)}"]
        if ours is not None and row.target is not None:
            met = ours >= row.target if row.unit.higher_is_better else ours <= row.target
    else:
        theirs = results.get(table.baseline, Results()).median(row)
        cells = ["n/a", "" if row.target is None else f"{row.target:g}{TIMES}"]
        if ours is not None and theirs is not None:
            advantage = row.unit.advantage(ours, theirs)
            cells[0] = f"{advantage:.2f}{TIMES}"
            met = None if row.target is None else advantage >= row.target
    return [*cells, {None: "n/a", True: "yes", False: "**no**"}[met]]


def render(table: Table, results: dict[str, Results]) -> Iterator[str]:
    def line(*cells: str) -> str:
        return f"| {' | '.join(cells)} |"

    yield f"## {table.title}\n"
    against = [f"Ours against {table.baseline}"] if table.baseline else []
    yield line("Workload", *results, *against, "Target", "Met")
    yield "|---|" + "---:|" * (len(results) + len(against) + 1) + "---|"
    for row in table.rows:
        cells = (result.cell(row) for result in results.values())
        yield line(row.label, *cells, *verdict(table, row, results))
    for name, result in results.items():
        for error, workloads in result.errors.items():
            reason, *output = error.rstrip().splitlines()
            if (extra := len(output) - ERROR_LINES_MAX) > 0:
                # The cause tends to be at one end or the other.
                half = ERROR_LINES_MAX // 2
                output[half:-half] = [f"[{extra} lines left out]"]
            yield f"\n**{name} failed** in {', '.join(workloads)}: {reason}\n"
            yield "\n".join(["```text", *output, "```"])


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{next(models, platform.machine())}, {len(os.sched_getaffinity(0))} cores, "
        f"{memory_gib:.0f} GiB, Linux {platform.release()}, Python {platform.python_version()}"
    )


def parse_args() -> argparse.Namespace:
    workloads = [row.workload for table in TABLES for row in table.rows]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=workloads,
        default=workloads,
        metavar="WORKLOAD",
        help="any of: %(choices)s",
    )
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--no-isolation",
        action="store_true",
        help="run on this machine's own network, where the peers can reach outside addresses",
    )
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if sys.platform != "linux":
        parser.error("the benchmarks need Linux")
    return args


def main() -> int:
    args = parse_args()
    # Drivers are in sessions of their own, so only our `finally` clauses can end them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))

    tables = []
    for table in TABLES:
        scripts = {name: file for name, file in table.scripts.items() if name in args.contenders}
        rows = tuple(row for row in table.rows if row.workload in args.only)
        if scripts and rows:
            tables.append(replace(table, scripts=scripts, rows=rows))
    peers = sorted({name for table in tables for name in table.scripts} - {OURS})

    isolation = [] if args.no_isolation else find_isolation()
    if isolation is None and peers:
        sys.exit(
            "Refusing to run the peers, which may try to reach outside addresses: no network "
            "namespace could be made. That takes `unshare`, `ip`, and root or user namespaces. "
            "Pass `--contenders ours`, or `--no-isolation` to let the peers use your network."
        )

    load = os.getloadavg()[0]
    failed = False
    for table in tables:
        results = run_table(table, args.rounds, isolation or [])
        print(*render(table, results), sep="\n", end="\n\n", flush=True)
        failed |= any(result.errors for result in results.values())
    print(f"Medians of {args.rounds} round(s). A ratio above 1 is in our favour.")
    print(f"Hardware: {hardware()}; load average {load:.1f} at the start.")
    print(f"Network: {'loopback only' if isolation else 'not isolated'}.")
    if pins := dict.fromkeys(pin for name in peers for pin in CONTENDERS[name].requirements):
        print(f"Peers: {', '.join(pins)}.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
