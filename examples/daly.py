"""Checks the simulator against a published model of checkpointing.

A job needs 500 h of work. A checkpoint takes 5 min, a restart takes 10 min, and failures come
24 h apart on average. J. T. Daly, "A higher order estimate of the optimum checkpoint interval for
restart dumps" (2006), gives the expected total time for any interval between checkpoints.

`Solver` and `run_job` are ordinary checkpoint-and-restart code, which knows neither the formula nor
the simulator. This script runs them under `RandomFailures` and compares the mean with the formula:

    python examples/daly.py --plot docs/daly.svg
"""

import argparse
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from monarch.actor import Actor, SupervisionError, endpoint, proc_mesh
from monarch.sim import RandomFailures, Simulation

MINUTE_S = 60
HOUR_S = 3600
WORK_S = 500 * HOUR_S
CHECKPOINT_S = 5 * MINUTE_S
RESTART_S = 10 * MINUTE_S
MTBF_S = 24 * HOUR_S
INTERVALS_MIN = (30, 45, 60, 90, 117, 150, 200, 300, 400, 500)
TOLERANCE = 0.02


class Solver(Actor):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.done_s = 0

    @endpoint
    def restore(self) -> int:
        time.sleep(RESTART_S)
        self.done_s = int(self.path.read_text()) if self.path.exists() else 0
        return self.done_s

    @endpoint
    def advance(self, interval_s: int) -> int:
        """Works for one interval, then saves. Returns the seconds of work that are now safe."""
        work_s = min(interval_s, WORK_S - self.done_s)
        time.sleep(work_s)
        self.done_s += work_s
        time.sleep(CHECKPOINT_S)
        partial = self.path.with_suffix(".partial")
        partial.write_text(str(self.done_s))
        partial.replace(self.path)
        return self.done_s


def run_job(interval_s: int) -> float:
    """Returns the seconds from start to finish."""
    started_s = time.monotonic()
    solver = proc_mesh(gpus=1).spawn("solver", Solver, Path(tempfile.mkdtemp()) / "checkpoint")
    done_s, failed = 0, False
    while done_s < WORK_S:
        try:
            if failed:  # inside the `try`, because a restart can fail too
                solver = solver.replace_failed().get()
                done_s, failed = solver.restore.call_one().get(), False
            else:
                done_s = solver.advance.call_one(interval_s).get()
        except SupervisionError:
            failed = True
    return time.monotonic() - started_s


def model_h(interval_min: float) -> float:
    """Daly's expected total time."""
    interval_s = interval_min * MINUTE_S
    each_s = (
        MTBF_S * math.exp(RESTART_S / MTBF_S) * math.expm1((interval_s + CHECKPOINT_S) / MTBF_S)
    )
    return each_s * WORK_S / interval_s / HOUR_S


class Measurement(NamedTuple):
    interval_min: int
    mean_h: float
    standard_error_h: float

    @property
    def deviation(self) -> float:
        return self.mean_h / model_h(self.interval_min) - 1


def measure(interval_min: int, seeds: int) -> Measurement:
    totals_h = []
    # Seeds of its own for each interval, or all the points would share one run of luck.
    for seed in range(interval_min * seeds, (interval_min + 1) * seeds):
        sim = Simulation(seed, faults=[RandomFailures(mtbf=MTBF_S)])
        totals_h.append(sim.run(run_job, interval_min * MINUTE_S) / HOUR_S)
    error_h = statistics.stdev(totals_h) / math.sqrt(seeds)
    return Measurement(interval_min, statistics.fmean(totals_h), error_h)


def plot(measurements: Sequence[Measurement], seeds: int) -> str:
    """An SVG of the formula, a band of the tolerance around it, and the measurements."""

    def x(interval_min: float) -> float:
        return round(70 + 620 * math.log(interval_min / 25) / math.log(560 / 25), 1)

    def y(hours: float) -> float:
        return round(370 - 310 * (hours - 520) / (640 - 520), 1)

    def curve(intervals: Iterable[float], scale: float = 1.0) -> str:
        return " ".join(f"{x(i)},{y(model_h(i) * scale)}" for i in intervals)

    def text(left: float, top: float, words: object, anchor: str = "middle") -> str:
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}">{words}</text>'

    def dot(left: float, top: float) -> str:
        return f'<circle cx="{left}" cy="{top}" r="3.5" fill="#c2410c"/>'

    samples = [27 * (520 / 27) ** (i / 50) for i in range(51)]
    band = f"{curve(samples, 1 + TOLERANCE)} {curve(reversed(samples), 1 - TOLERANCE)}"
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 430" width="720" height="430"'
        ' font-family="sans-serif" font-size="13" fill="#222">',
        "<title>Total time against checkpoint interval: simulated, and by Daly's model</title>",
        '<rect width="720" height="430" fill="white"/>',
        text(380, 30, "500 h of work, 5 min checkpoints, 10 min restarts, 24 h between failures"),
        f'<polygon points="{band}" fill="#dbeafe"/>',
    ]
    for hours in range(520, 641, 20):
        parts.append(f'<path d="M70 {y(hours)}H690" stroke="black" stroke-opacity="0.1"/>')
        parts.append(text(62, y(hours) + 4, hours, "end"))
    parts.append(f'<polyline points="{curve(samples)}" fill="none" stroke="#1d4ed8"/>')
    for interval_min, mean_h, error_h in measurements:
        left, low, high = x(interval_min), y(mean_h - 2 * error_h), y(mean_h + 2 * error_h)
        parts.append(f'<path d="M{left} {low}V{high}" stroke="#c2410c"/>')
        parts += [dot(left, y(mean_h)), text(left, 388, interval_min)]
    parts += [
        text(380, 415, "Work between checkpoints (min, log scale)"),
        f'<g transform="rotate(-90)">{text(-215, 22, "Total time (h)")}</g>',
        '<rect x="190" y="76" width="24" height="14" fill="#dbeafe"/>',
        '<path d="M190 83h24" stroke="#1d4ed8"/>',
        text(222, 88, f"Daly (2006), ± {TOLERANCE:.0%}", "start"),
        dot(202, 101),
        text(222, 106, f"Simulated: mean of {seeds} seeds, ± 2 standard errors", "start"),
        "</svg>\n",
    ]
    return "\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compares simulated run times with Daly's model.")
    parser.add_argument("--seeds", type=int, default=60, help="runs for each interval")
    parser.add_argument("--plot", type=Path, metavar="OUT.svg", help="where to write the plot")
    options = parser.parse_args()
    if options.seeds < 2:
        parser.error("--seeds must be at least 2")
    measurements = []
    print("interval      Daly   simulated  deviation")
    for interval_min in INTERVALS_MIN:
        measurements.append(found := measure(interval_min, options.seeds))
        print(
            f"{interval_min:4} min  {model_h(interval_min):6.1f} h  {found.mean_h:8.1f} h"
            f"  {found.deviation:+9.2%}",
            flush=True,
        )
    if options.plot:
        options.plot.write_text(plot(measurements, options.seeds), encoding="utf-8")
    if any(abs(found.deviation) > TOLERANCE for found in measurements):
        sys.exit(f"a mean is more than {TOLERANCE:.0%} from the model")


if __name__ == "__main__":
    main()
