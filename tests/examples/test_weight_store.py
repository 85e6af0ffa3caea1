"""examples/weight_store.py. tests/cluster runs it on two machines."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from monarch.sim import Simulation
from monarch.spmd import torchrun

pytestmark = pytest.mark.long

EXAMPLE = Path(__file__).parents[2] / "examples/weight_store.py"
LINES = [f"rank {rank} loaded 33280 bytes; its experts multiply by [1.0, 2.0]" for rank in (0, 1)]


def test_under_real_torchrun(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    env = os.environ | {"MONARCH_TOKEN": "a secret", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [*launch, "--local-addr=127.0.0.1", EXAMPLE],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == LINES
    assert "monarch" not in done.stderr.lower()


def test_in_the_simulator(capsys):
    with Simulation():
        assert torchrun([EXAMPLE], nnodes=2) == 0
    assert sorted(capsys.readouterr().out.splitlines()) == LINES
