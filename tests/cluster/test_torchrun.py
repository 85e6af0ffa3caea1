"""examples/weight_store.py, under real torchrun on two machines."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cluster

EXAMPLE = Path(__file__).parents[2] / "examples/weight_store.py"


def test_a_rank_on_another_machine_joins_and_loads_the_weights(cluster):
    machines, launchers = cluster.hosts[:2], []
    for rank, machine in enumerate(machines):
        options = ["--nnodes=2", f"--node-rank={rank}", f"--master-addr={machines[0].ip}"]
        launchers.append(
            machine.popen(
                [sys.executable, "-m", "torch.distributed.run", *options, EXAMPLE],
                env=os.environ | {"GLOO_SOCKET_IFNAME": "eth0"},
                stdout=subprocess.PIPE,
                text=True,
            )
        )
    for rank, launcher in enumerate(launchers):
        output, _ = launcher.communicate(timeout=180)
        assert output == f"rank {rank} loaded 33280 bytes; its experts multiply by [1.0, 2.0]\n"
        assert launcher.returncode == 0
