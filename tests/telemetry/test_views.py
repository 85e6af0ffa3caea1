"""What the dashboard is told of stragglers and failures."""

import pytest

from monarch import telemetry
from monarch.actor import local_host_mesh, proc_mesh
from monarch.sim import HostLoss, Simulation
from monarch.telemetry import _views
from telemetry.support import Trainer


@pytest.fixture
def sim():
    with Simulation() as sim:
        telemetry.start()
        yield sim


def overview():
    job = telemetry.start()
    job.query("SELECT 1")
    with job._reading() as db:
        return _views.overview(db)


def stragglers():
    return [(it["rank"], it["why"], it["name"]) for it in overview()["stragglers"]]


def incidents():
    return [(it["who"], it["state"]) for it in overview()["incidents"]]


def test_a_rank_is_slow_while_it_is_and_not_for_its_first_call(sim):
    trainers = proc_mesh(gpus=4).spawn("trainers", Trainer)
    trainers.step.call(1, 0, 100).get()
    for _ in range(3):
        trainers.step.call(1, 2, 2).get()
    assert stragglers() == [(2, "slow", "step")]
    for _ in range(3):
        trainers.step.call(1).get()
    assert stragglers() == []


def test_the_few_are_named_whether_they_are_stuck_in_a_call_or_missing_from_it(sim):
    trainers = proc_mesh(gpus=4).spawn("trainers", Trainer)
    trainers.step.call(1).get()
    call = trainers.step.call(1, 3, 60)
    sim.sleep(30)
    assert stragglers() == [(3, "stuck", "step")]
    call.get()
    trainers.slice(gpus=slice(1, 4)).step.broadcast(60)
    sim.sleep(30)
    assert stragglers() == [(0, "absent", "step")]


def test_a_lost_host_is_one_incident_from_its_loss_to_its_recovery(sim):
    hosts = local_host_mesh(3)
    procs = hosts.slice(hosts=slice(0, 2)).spawn_procs({"gpus": 2}, escalate=False)
    trainers = procs.spawn("trainers", Trainer, 20)
    trainers.step.call().get()
    sim.inject(HostLoss({"hosts": 1}))
    trainers.step.call().exception()
    assert incidents() == [("trainers[2-3]", "down")]
    assert overview()["meshes"][0]["states"] == "iiff"
    replaced = trainers.replace_failed(hosts.slice(hosts=slice(2, 3)))
    sim.sleep(10)
    assert incidents() == [("trainers[2-3]", "recovering")]
    replaced.get()
    assert incidents() == [("trainers[2-3]", "recovered")]
    assert overview()["recovery_us"] == pytest.approx(20e6, rel=0.01)


def test_a_new_mesh_of_the_same_name_is_a_recovery_too(sim):
    procs = proc_mesh(gpus=1)
    procs.spawn("trainers", Trainer).die.call_one().exception()
    procs.stop().get()
    assert (incidents(), overview()["unresolved"]) == ([("trainers[0]", "not replaced")], 0)
    proc_mesh(gpus=1).spawn("trainers", Trainer).step.call().get()
    assert incidents() == [("trainers[0]", "recovered")]
    assert [mesh["states"] for mesh in overview()["meshes"]] == ["i", "i"]
