"""SlurmJob, on a real Slurm cluster of three nodes."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from cluster import job_support as support
from cluster.job_servers import Slurm, eventually
from cluster.job_support import AWKWARD, has_worker, names, python
from monarch.job import JobError, SlurmJob, exec_command

pytestmark = pytest.mark.cluster


@pytest.fixture
def slurm(cluster, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    servers = Slurm(cluster.head, cluster.hosts, tmp_path)
    monkeypatch.setenv("SLURM_CONF", servers.env["SLURM_CONF"])
    request.getfixturevalue("real_backend")  # only now, or it would take the servers for strays
    return servers


def field(slurm, job_id, format):
    return slurm.run("squeue", "--noheader", "--states=all", f"--jobs={job_id}", f"-o{format}")


def test_a_second_run_reuses_the_allocation(slurm, cluster, tmp_path):
    arguments = {
        "meshes": {"a": 2, "b": 1},
        "python_exe": support.awkward_python(tmp_path),
        "job_name": AWKWARD,
        "log_dir": f"logs {AWKWARD}",
        "slurm_args": ["--comment", AWKWARD],
        "time_limit": "10",
    }
    python("-c", f"from monarch.job import SlurmJob; SlurmJob(**{arguments}).state()")

    job = SlurmJob(**arguments)
    assert (names(job.state().a), names(job.state().b)) == (["node0", "node1"], ["node2"])
    assert slurm.run("squeue", "--noheader", "--states=all", "-o%i") == job.job_id == "1"
    assert field(slurm, 1, "%j|%k|%l") == f"{AWKWARD}|{AWKWARD}|10:00"
    assert "listening" in Path(f"logs {AWKWARD}/slurm-1.out").read_text()
    assert list(tmp_path.rglob("injected")) == []
    support.assert_token_is_hidden(cluster, tmp_path)
    done = python("-m", "monarch", "exec", "--mesh", "b", "echo $SLURMD_NODENAME")
    assert done.stdout == "node2\n"

    assert python("-m", "monarch", "kill").stdout == "killed Slurm job 1\n"
    slurm.wait_until_idle()
    assert not any(map(has_worker, cluster.hosts))


def test_slurms_reasons_are_reported(slurm, capsys):
    """One test, since Slurm looks at time limits only every 30 s, and the rest can fill that."""
    Path("script.py").write_text(
        """
import sys, time
from monarch.job import SlurmJob
SlurmJob({"a": 1}, sys.executable).state().a.spawn_procs().get()
print("running", flush=True)
time.sleep(100)
"""
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    script = subprocess.Popen([sys.executable, "script.py"], **pipes)
    try:
        assert script.stdout.readline() == "running\n"

        with pytest.raises(JobError, match=r"(?s)sbatch failed:.*[Ii]nvalid partition"):
            SlurmJob({"a": 1}, partition="absent").state(None)

        waiting = SlurmJob({"a": 1}, slurm_args=["--hold"], job_start_timeout=0.5)
        with pytest.raises(JobError, match=r"(\d+) was still PENDING \(JobHeldUser\)") as error:
            waiting.state(None)
        assert "is PENDING (JobHeldUser)" in capsys.readouterr().err
        assert field(slurm, str(error.value).split()[2], "%T") == "CANCELLED"

        waiting.apply()
        slurm.run("scancel", waiting.job_id)
        with pytest.raises(JobError, match="ended: CANCELLED"):
            waiting.state()

        with pytest.raises(JobError, match=r"(?s)/no/python.*No such file"):
            SlurmJob({"a": 1}, "/no/python").state(None)

        slurm.run("scontrol", "update", "JobId=1", "EndTime=now+1")
        _, errors = script.communicate(timeout=90)
    finally:
        script.kill()
    assert "monarch: Slurm job 1 ended: TIMEOUT (TimeLimit)" in errors

    assert names(SlurmJob({"a": 1}, sys.executable).state().a) == ["node0"]
    assert "replacing the cached Slurm job 1: it ended: TIMEOUT" in capsys.readouterr().err


def test_a_client_script_runs_inside_the_allocation_and_ends_it(slurm):
    Path("my script.py").write_text(
        """
import socket
from monarch.actor import Actor, endpoint
from monarch.job import SlurmJob

class Where(Actor):
    @endpoint
    def name(self):
        return socket.gethostname()

where = SlurmJob({"a": 2}).state().a.spawn_procs().spawn("where", Where)
print(socket.gethostname(), "reached", where.name.call().get().values())
"""
    )
    job = SlurmJob({"a": 2}, sys.executable)
    job.apply("my script.py")
    eventually(lambda: field(slurm, job.job_id, "%T") in ("COMPLETED", "FAILED"), "its end")
    assert "node0 reached ['node0', 'node1']" in Path("slurm-1.out").read_text()
    assert field(slurm, job.job_id, "%T") == "COMPLETED"


def test_the_demo_trains_and_survives_the_loss_of_a_node(slurm, cluster, tmp_path):
    job = SlurmJob({"trainers": 2, "spares": 1}, sys.executable)

    def lose_host():
        support.pull_plug(cluster, cluster.hosts[1])
        # As Slurm does itself, after SlurmdTimeout.
        slurm.run("scontrol", "update", "NodeName=node1", "State=DOWN", "Reason=unplugged")

    support.assert_training_survives(job, lose_host, tmp_path)

    assert field(slurm, job.job_id, "%T %N") == "RUNNING node[0,2]"
    assert not job.can_run(job)
    job.kill()
    eventually(lambda: not any(map(has_worker, cluster.hosts)), "the workers to end")


@pytest.fixture
def slurm_with_gpus(cluster, tmp_path, monkeypatch, request):
    """One node, whose four GPUs are files, and whose prolog lasts until `healthy` exists."""
    monkeypatch.chdir(tmp_path)
    for number in range(4):
        os.mknod(f"gpu{number}", stat.S_IFCHR | 0o600, os.stat(os.devnull).st_rdev)
    Path("gres.conf").write_text(f"Name=gpu File={tmp_path}/gpu[0-3]\n")
    Path("prolog").write_text(
        f"#!/bin/sh\nuntil [ -e {tmp_path}/healthy ]; do /bin/sleep 0.1; done"
    )
    Path("prolog").chmod(0o755)
    settings = f"""SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU_Memory
        GresTypes=gpu
        Prolog={tmp_path}/prolog
        PrologFlags=Alloc"""
    servers = Slurm(cluster.head, cluster.hosts[:1], tmp_path, "CPUs=8 Gres=gpu:4", settings)
    monkeypatch.setenv("SLURM_CONF", servers.env["SLURM_CONF"])
    request.getfixturevalue("real_backend")
    return servers


def test_part_of_a_node_from_inside_an_allocation_and_after_a_prolog(
    slurm_with_gpus, monkeypatch, capfd
):
    for name, value in {"JOB_ID": "99", "MEM_PER_CPU": "1", "MEM_PER_GPU": "1"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    said = []

    def pass_the_health_check(text):
        said.append(text)
        if "Prolog" in text:
            monkeypatch.setattr("monarch.job._slurm.START_TIMEOUT_S", 120)
            Path("healthy").touch()

    monkeypatch.setattr("monarch.job._slurm.say", pass_the_health_check)
    monkeypatch.setattr("monarch.job._slurm.START_TIMEOUT_S", -1)
    job = SlurmJob({}, sys.executable)
    job.add_mesh("a", 1)
    job.share_node(tasks_per_node=2, gpus_per_task=1, partition="main")
    hosts = job.state().a

    assert said[-1] == "Slurm job 1 is RUNNING (Prolog)"
    assert field(slurm_with_gpus, 1, "%C %m") == "4 50M"
    exec_command(hosts, ["printenv", "SLURM_CPUS_ON_NODE", "CUDA_VISIBLE_DEVICES"]).get()
    assert capfd.readouterr().out.split() == ["4", "0,1"]
    job.kill()
