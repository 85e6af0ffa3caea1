"""Runs the chaos phase of `make soak` briefly."""

import os
import re
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
from soak import schedule

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

TESTS = Path(__file__).parent.parent
EVENTS = {
    *("calls", "casts", "one-way messages", "port messages", "large payloads"),
    *("kills", "hosts killed", "hosts given up", "freezes", "forks", "signals"),
    "supervision errors",
}


@pytest.mark.parametrize(
    ("seed", "kills"), [(1, 120), pytest.param(2, 1000, marks=pytest.mark.long)]
)
def test_nothing_hangs_or_is_lost_doubled_orphaned_or_leaked(seed, kills):
    run = subprocess.run(
        [sys.executable, "-m", "soak", "--only-chaos", f"--seed={seed}", f"--kills={kills}"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (TESTS, TESTS.parent)))},
        capture_output=True,
        text=True,
    )
    assert (run.returncode, run.stderr) == (0, ""), run.stdout + run.stderr
    assert run.stdout.startswith(f"seed {seed}\n")
    happened = re.findall(r"\b[1-9]\d* ([a-z -]+)(?:,|$)", run.stdout, re.MULTILINE)
    assert set(happened) >= EVENTS
    assert "forks orphaned" in happened or kills < 1000  # a kill may land before the fork


def test_the_seed_decides_the_schedule():
    first, again, other = (list(islice(schedule.rounds(seed), 100)) for seed in (1, 1, 2))
    assert first == again != other
