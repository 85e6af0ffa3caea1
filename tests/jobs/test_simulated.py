"""Inside a Simulation a job gives simulated hosts, and leaves programs and the cache alone."""

import os
import subprocess

import pytest

from jobs.support import CACHE, Ledger, Probe, ledger
from monarch.actor import SupervisionError
from monarch.job import JobError, LocalJob, ProcessJob, SlurmJob, SSHJob, job_load
from monarch.sim import Simulation

SIZES = {"trainers": 3, "spares": 1}


def users_job():
    job = Ledger(4)
    job.meshes = SIZES
    return job


@pytest.mark.parametrize(
    "make",
    [
        lambda: ProcessJob(SIZES),
        lambda: SlurmJob(SIZES, log_dir="logs"),
        lambda: SSHJob({"trainers": ["a", "b", "c"], "spares": ["d"]}),
        users_job,
    ],
    ids=["process", "slurm", "ssh", "user's"],
)
def test_a_job_gives_simulated_hosts(make, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    job = make()
    for _ in range(2):  # as a search runs one script many times
        with Simulation():
            assert not job.active
            state = job.state()
            assert job.active
            assert job.state().trainers._hosts == state.trainers._hosts
            assert (state.trainers.sizes, state.spares.sizes) == ({"hosts": 3}, {"hosts": 1})
            probes = state.trainers.spawn_procs({"gpus": 2}).spawn("probes", Probe)
            assert probes.getenv.call("LOCAL_RANK").get().values() == ["0", "1"] * 3
            job.kill()
            assert not job.active
            with pytest.raises(SupervisionError):
                probes.getenv.call("HOME").get()
            job.state()
        assert not job.active
    assert os.listdir() == []


def test_a_real_job_is_out_of_a_simulations_reach():
    real = users_job()
    real.state()
    saved = CACHE.read_bytes()
    with Simulation():
        for job in (real, job_load(), LocalJob()):
            job.kill()
            job.state()
            job.kill()
    assert real.active
    assert (CACHE.read_bytes(), ledger()) == (saved, ["create 4"])


def test_a_users_job_of_unknown_size_says_what_it_lacks():
    with Simulation(), pytest.raises(JobError, match="needs an attribute `meshes`"):
        Ledger(1).state()
    assert ledger() == []


def test_each_name_of_a_local_job_is_this_host(isolated_backend):
    job = LocalJob(["trainers", "evaluators"])
    state = job.state()
    assert state.trainers.sizes == state.evaluators.sizes == {}
    probe = state.evaluators.spawn_procs().spawn("probe", Probe)
    job.kill()
    assert probe.getenv.call_one("LOCAL_RANK").get() == "0"
