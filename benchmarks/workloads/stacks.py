"""A two-rank job on transformers' Trainer: one run of a search, against one under torchrun."""

import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure

import monarch
from monarch.sim import FaultPlan
from monarch.sim._lines import Lines
from monarch.sim._search.trial import Trials
from monarch.spmd import torchrun

ROOT = Path(__file__).resolve().parents[2]
STACKS = str(ROOT / ".venv-stacks" / "site-packages")
JOB = ROOT / "tests" / "stacks" / "jobs" / "with_transformers.py"


def _simulated() -> None:
    torchrun([JOB, tempfile.mkdtemp(), "cpu", "0"], nproc_per_node=2)


def _real() -> None:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as out:
        subprocess.run([*launcher, *rendezvous, JOB, out, "cpu", "0"], check=True)


@functools.cache
def _seconds() -> tuple[float, float]:
    """Of a search's run, once its template has the libraries, and of a real one."""
    sys.path.append(STACKS)
    os.environ["PYTHONPATH"] += os.pathsep + STACKS
    trials = Trials(_simulated, {"isolation": "process"}, lines=Lines())
    if error := trials.learn(0).error:
        raise error
    times = [time.perf_counter()]
    for seed in range(5):
        if error := trials.run(FaultPlan(seed=seed), studied=True).error:
            raise error
        times.append(time.perf_counter())
    _real()
    real_s = time.perf_counter() - times[-1]
    return statistics.median(b - a for a, b in itertools.pairwise(times)), real_s


def search_run() -> float:
    return _seconds()[0]


def search_run_share() -> float:
    return _seconds()[0] / _seconds()[1]


if __name__ == "__main__":
    measure.main(monarch, [search_run, search_run_share])
