"""Jobs on accelerate, transformers and Lightning, which know nothing of Monarch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from monarch.sim import AtStep, AtWrite, Crash, Simulation
from monarch.spmd import torchrun

pytestmark = pytest.mark.long

JOBS = Path(__file__).parent / "jobs"
STACKS = ["accelerate", "transformers", "lightning"]


def simulate(stack, device, dropout=0.0, faults=()):
    with Simulation(isolation="process", faults=faults) as sim:
        out = sim.tmp_path / "out"
        out.mkdir()
        job = [JOBS / f"with_{stack}.py", out, device, str(dropout)]
        assert torchrun(job, nproc_per_node=2, max_restarts=len(faults)) == len(faults)
        return json.loads((out / "result.json").read_text())


def under_torchs_own_torchrun(stack, out):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = [JOBS / f"with_{stack}.py", out, "cpu", "0"]
    with subprocess.Popen([*launcher, *rendezvous, *job]) as process:
        try:
            assert process.wait(300) == 0
        finally:
            process.terminate()  # it then ends its ranks
    return json.loads((out / "result.json").read_text())


@pytest.mark.parametrize("stack", STACKS)
def test_the_numbers_are_those_of_real_processes_over_gloo(stack, tmp_path):
    real = under_torchs_own_torchrun(stack, tmp_path)
    assert (real["ranks"], real["device"]) == (2, "cpu")
    assert simulate(stack, "cpu") == real
    # With no dropout, since a GPU has a generator of its own.
    assert simulate(stack, "cuda") == real | {"device": "cuda"}


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("stack", STACKS)
def test_a_crash_and_a_restart_change_nothing(stack, rank):
    undisturbed = simulate(stack, "cuda", dropout=0.1)
    crashed = simulate(stack, "cuda", dropout=0.1, faults=[Crash({"gpus": rank}, at=AtStep(4))])
    assert crashed == undisturbed | {"resumed_from": 2}


def test_transformers_resumes_from_a_half_written_checkpoint():
    """A bug of the stack's: `get_last_checkpoint` goes by the folder's name alone."""
    crash = Crash({"gpus": 0}, at=AtWrite("checkpoint-4/optimizer.pt"))
    with pytest.raises(RuntimeError, match=r"(?s)after 1 restart.*checkpoint-4/trainer_state.json"):
        simulate("transformers", "cuda", faults=[crash])
