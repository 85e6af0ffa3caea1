"""The RL example learns, whichever of its workers die, and only ever plays whole weights."""

import asyncio
import dataclasses
import time
from statistics import fmean

import pytest
import rl
import torch

from monarch.actor import Actor, SupervisionError, endpoint, proc_mesh
from monarch.rdma import TensorBuffer
from monarch.sim import Crash, InCall, Simulation, explore

pytestmark = pytest.mark.long


def run_short():
    assert rl.main(["--short"]) == 0


def test_it_learns_on_real_processes_while_generators_are_killed(real_backend, tmp_path, capsys):
    config = rl.Config(updates=30, return_to_reach=120.0)
    procs = rl.start_procs(config)
    pids = real_backend.pids(procs["generator"])
    victims = {5: pids[0], 15: pids[1]}  # both, so that only a replacement can finish the job
    ranks = []

    def on_update(version, rank, _rollout):
        ranks.append(rank)
        if version in victims:
            real_backend.kill(victims[version])

    returns = asyncio.run(rl.train(procs, tmp_path / "checkpoint.pt", config, on_update))

    output = capsys.readouterr().out
    assert "replacing generator 0" in output and "replacing generator 1" in output
    assert ranks[9:12] == [1, 1, 1], "the survivor waited for the replacement"
    assert len(returns) == config.updates
    assert returns[0] < 50 and fmean(returns[-3:]) >= config.return_to_reach


def test_explore_finds_no_crash_that_stops_it_learning(monkeypatch):
    lines = []
    monkeypatch.setattr(rl, "print", lambda line, **_: lines.append(line), raising=False)
    report = explore(run_short, runs=9, kinds=[Crash])
    assert report.faults_fired >= 3
    assert any(line.startswith("replacing generator") for line in lines)


@pytest.mark.parametrize(
    ("role", "method"), [("generator", "play"), ("replay", "add_and_sample"), ("learner", "update")]
)
def test_each_role_is_replaced(role, method, capsys):
    with Simulation(faults=[Crash({"rank": 0}, at=InCall(method, 3), mesh=role)]) as sim:
        run_short()
    assert len(sim.fired) == 1
    assert capsys.readouterr().out.count(f"replacing {role} 0") == 1


def test_a_new_learner_resumes_from_the_checkpoint(monkeypatch):
    versions = []
    monkeypatch.setattr(rl, "show", lambda version, *_: versions.append(version))
    with Simulation(faults=[Crash({"rank": 0}, at=InCall("update", 8), mesh="learner")]):
        run_short()
    assert versions == [*range(1, 8), *range(6, rl.SHORT.updates + 1)]


def test_failures_are_bounded(monkeypatch):
    monkeypatch.setattr(rl, "SHORT", dataclasses.replace(rl.SHORT, failures_max=0))
    crash = Crash({"rank": 0}, at=InCall("play"), mesh="generator")
    with Simulation(faults=[crash]), pytest.raises(ExceptionGroup) as raised:
        run_short()
    assert raised.group_contains(SupervisionError, match="gave up")


def test_the_exit_status_is_1_if_it_did_not_learn(monkeypatch, capsys):
    monkeypatch.setattr(rl, "SHORT", dataclasses.replace(rl.SHORT, updates=3, learning_rate=0.0))
    with Simulation():
        assert rl.main(["--short"]) == 1
    assert "FAILED" in capsys.readouterr().out


class SlowPublisher(Actor):
    """Each tensor holds the version that it belongs to."""

    def __init__(self):
        self.version = torch.tensor(0)
        self.tensors = {"first": torch.tensor(0), "second": torch.tensor(0)}

    @endpoint
    def weights(self):
        return rl.Weights(TensorBuffer(self.version), TensorBuffer(self.tensors))

    @endpoint
    def publish(self, last_version):
        for version in range(1, last_version + 1):
            self.version.fill_(rl.BEING_WRITTEN)
            for tensor in self.tensors.values():
                tensor.fill_(version)
                time.sleep(0.001)
            self.version.fill_(version)
            time.sleep(0.002)


def test_half_published_weights_are_never_read():
    with Simulation():
        publisher = proc_mesh(gpus=1).spawn("publisher", SlowPublisher)
        weights = publisher.weights.call_one().get()
        publisher.publish.broadcast(20)
        version, torn = 0, 0
        while version < 20:
            version, tensors = weights.read()
            assert tensors["first"] == tensors["second"] == version
            time.sleep(version * 0.0001)  # so that reads start at every phase of a publication
            unchecked = weights.tensors.read().get()
            torn += bool(unchecked["first"] != unchecked["second"])
    assert torn, "no read overlapped a publication"
