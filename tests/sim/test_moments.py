"""`AtStep`, `AtCollective`, `AtWrite` and `step_time`."""

import tempfile
from pathlib import Path

import pytest
import torch

from monarch.actor import Actor, ActorError, endpoint, proc_mesh
from monarch.sim import AtCollective, AtStep, AtWrite, Crash, FaultPlan, Hang, Raise, Simulation

# Users have stored files like this one. Never edit it: a new version gets a new fixture.
VERSION_2 = Path(__file__).parents[1] / "fixtures" / "fault_plan_v2.json"
PLAN = FaultPlan(
    [
        Crash({"gpus": 1}, at=AtStep(3)),
        Hang({}, at=AtCollective(2), duration=5),
        Crash({"gpus": 0}, at=AtWrite("*.pt")),
        Raise({"gpus": 0}, at=AtWrite("step-*/a", 2)),
    ]
)


def test_version_2_opens_and_is_what_save_writes(tmp_path):
    assert FaultPlan.load(VERSION_2) == PLAN
    PLAN.save(tmp_path / "plan.json")
    assert (tmp_path / "plan.json").read_text() == VERSION_2.read_text()


def test_version_1_has_no_such_trigger(tmp_path):
    path = tmp_path / "plan.json"
    path.write_text(VERSION_2.read_text().replace('"version": 2', '"version": 1'))
    with pytest.raises(ValueError, match=r'faults\[0\]: AtStep needs "version": 2'):
        FaultPlan.load(path)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [(AtStep, [0]), (AtCollective, [1.0]), (AtWrite, [""]), (AtWrite, [3]), (AtWrite, ["a", 0])],
)
def test_a_bad_trigger_is_refused(kind, arguments):
    with pytest.raises(ValueError, match="must be"):
        kind(*arguments)


class Trainer(Actor):
    @endpoint
    def train(self, steps):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        for _ in range(steps):
            optimizer.step()

    @endpoint
    def save(self, name):
        Path(tempfile.gettempdir(), name).write_text("x")


def test_steps_take_step_time_and_a_miss_is_explained():
    simulation = Simulation(step_time=10, faults=[Crash({}, at=AtStep(4))])
    with pytest.warns(UserWarning, match="count reached only 3"), simulation as sim:
        proc_mesh(gpus=2).spawn("trainers", Trainer).train.call(3).get()
    assert sim.now == pytest.approx(30, abs=0.1)


def test_raise_strikes_the_matching_write_and_no_other():
    with Simulation(faults=[Raise({}, at=AtWrite("*.pt", 2), error=OSError(28, "full"))]):
        save = proc_mesh(gpus=1).spawn("trainer", Trainer).save
        for name in ("a.pt", "b.txt"):
            save.call_one(name).get()
        with pytest.raises(ActorError, match="full"):
            save.call_one("c.pt").get()
        save.call_one("d.pt").get()
