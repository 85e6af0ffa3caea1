"""examples/ddp.py ends with the same loss, whatever happens on the way."""

import re
import subprocess
import sys

import ddp
import pytest

from monarch.sim import Counterexample, Crash, FaultPlan, Hang, InCall, Simulation, explore

pytestmark = pytest.mark.long

PLAN = FaultPlan(
    [Hang({"gpus": 0}, InCall("train", 1), duration=0.2), Crash({"gpus": 1}, InCall("train", 2))]
)


def test_it_passes_a_search_under_crashes_and_hangs():
    explore(ddp.main, runs=8, kinds=[Crash, Hang])


def test_the_search_would_notice_a_checkpoint_that_forgets_the_optimizer(monkeypatch):
    monkeypatch.setattr(ddp.torch.optim.SGD, "load_state_dict", lambda self, state: None)
    with pytest.raises(Counterexample, match="one process reaches"):
        explore(ddp.main, runs=15, kinds=[Crash], max_faults=1)


def test_a_long_hang_costs_a_restart_and_not_a_bit_of_the_loss(capsys):
    losses = []
    for faults in [], [Hang({"gpus": 1}, InCall("train", 2, after=1))]:
        with Simulation(faults=faults) as sim:
            losses.append(ddp.train(sim.tmp_path / "checkpoint.pt"))
    assert losses[0] == losses[1]
    assert re.findall(r"from step (\d+)", capsys.readouterr().out) == ["0", "0", "4"]


def test_it_survives_a_plan_on_real_processes(tmp_path):
    PLAN.save(path := tmp_path / "plan.json")
    command = [sys.executable, "-m", "monarch", "run", "--faults", path, ddp.__file__]
    done = subprocess.run(command, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("restarting") == 1
    assert re.search(r"from step [48]\nfinal loss", done.stdout)
