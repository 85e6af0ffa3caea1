"""What reaches Slurm's commands, and what is made of their answers."""

import os
import re
import socket
import subprocess
from pathlib import Path

import pytest

from jobs.support import AWKWARD, CACHE, TOKEN
from monarch.job import JobError, SlurmJob, job_load, job_loads


@pytest.fixture
def slurm(programs):
    programs.add("sbatch", 'cat > "$0.script"; echo "$MONARCH_TOKEN" > "$0.token"; echo "17;east"')
    programs.add("squeue", "echo 'CLUSTER: east'; echo 'PENDING|100||Priority'")
    programs.add("scancel")
    return programs


def test_strings_arrive_as_they_were_given_and_the_token_only_in_the_environment(slurm, folder):
    name = f"{AWKWARD}\n#SBATCH --nodes=9"
    extra = ["--constraint=a|b", "--comment", AWKWARD, "-p debug"]
    job = SlurmJob({"a": 2, "b": 1}, AWKWARD, extra, job_name=name, log_dir="100%", mem="4G")
    job.apply()

    assert job.job_id == "17"
    assert slurm.argv("sbatch") == [
        *("--parsable", f"--job-name={name}", "--nodes=3", "--ntasks-per-node=1", "--mem=4G"),
        *(f"--output={folder}/100%%/slurm-%j.out", "--no-kill", "--no-requeue", "--exclusive"),
        *("--constraint=a|b", "--comment", AWKWARD, "-p", "debug"),
    ]
    script = slurm.folder / "sbatch.script"
    slurm.add("srun")
    subprocess.run(["sh", script], check=True)
    assert slurm.argv("srun")[slurm.argv("srun").index("--") + 1] == AWKWARD
    assert os.listdir() == ["100%"]
    assert (slurm.folder / "sbatch.token").read_text() == f"{TOKEN}\n"
    assert TOKEN not in script.read_text() + job.dumps().decode()
    job.kill()
    assert slurm.argv("scancel") == ["--clusters=east", "--quiet", "17"]


def test_an_interrupted_wait_keeps_its_place_in_the_queue(slurm, monkeypatch, capsys):
    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("monarch.job._slurm.say", interrupt)
        SlurmJob({"a": 1}).state()
    assert slurm.argv("scancel") is None

    slurm.add("sbatch", "exit 1")
    with pytest.raises(JobError, match=r"17 was still PENDING \(Priority\) after job_start_time"):
        SlurmJob({"a": 1}, job_start_timeout=0.01).state()
    assert capsys.readouterr().err == "monarch: Slurm job 17 is PENDING (Priority)\n"
    assert slurm.argv("scancel")[-1] == "17"
    assert not CACHE.exists()


@pytest.mark.parametrize(
    ("squeue", "complaint"),
    [
        ("echo 'TIMEOUT|100|n1|TimeLimit'", r"ended: TIMEOUT \(TimeLimit\)"),
        ("echo 'PREEMPTED|100|n1|None'", "ended: PREEMPTED"),
        (
            "echo 'error: Invalid job id specified' >&2; exit 1",
            "ended, and Slurm has since forgot.*",
        ),
        ("echo 'RUNNING|999|n1|None'", "ended, and Slurm has since forgot.*"),
    ],
    ids=["timed out", "preempted", "forgotten", "its number is another's"],
)
def test_an_ended_job_is_reported_with_its_log_and_not_cancelled(slurm, squeue, complaint):
    job = SlurmJob({"a": 1})
    job.apply()
    slurm.add("squeue", squeue)
    Path("slurm-17.out").write_text("last words\n")
    with pytest.raises(JobError, match=f"Slurm job 17 {complaint}\n.*17.out ends with:\n  last wo"):
        job.state()
    assert not job.active
    assert slurm.argv("scancel") is None


def test_a_job_is_kept_while_slurm_does_not_answer(slurm):
    job = SlurmJob({"a": 1})
    job.apply()
    job.dump(CACHE)
    slurm.add("squeue", "echo 'Unable to contact slurm controller' >&2; exit 1")
    for attempt in (SlurmJob({"a": 1}).state, SlurmJob({"a": 2}).state, job.kill):
        with pytest.raises(JobError, match="Unable to contact slurm controller"):
            attempt()
    assert job.active
    assert job_load().job_id == "17"


def test_without_slurm_the_error_says_so(monkeypatch, folder):
    monkeypatch.setenv("PATH", str(folder))
    with pytest.raises(JobError, match=r"cannot run sbatch.*on PATH"):
        SlurmJob({"a": 1}).state()
    assert not CACHE.exists()


def test_a_job_from_inside_an_allocation_takes_nothing_of_that_one(slurm, monkeypatch):
    slurm.add("sbatch", "env > seen; echo 17")
    for name in ("SLURM_MEM_PER_CPU", "SLURM_CONF", "SBATCH_ACCOUNT"):
        monkeypatch.setenv(name, "1")
    SlurmJob({"a": 1}).apply()
    assert "SLURM_MEM_PER_CPU=1" in Path("seen").read_text()  # the user's own choice
    monkeypatch.setenv("SLURM_JOB_ID", "5")
    SlurmJob({"a": 1}).apply()
    seen = re.findall(r"^S(?:LURM|BATCH)_\w+", Path("seen").read_text(), re.MULTILINE)
    assert sorted(seen) == ["SBATCH_ACCOUNT", "SLURM_CONF"]


def test_a_worker_gets_the_whole_node_and_not_one_tasks_part(slurm):
    SlurmJob({"a": 1}).apply()
    slurm.add("srun", "env | grep ^SLURM_ | sort")
    given = {"CPUS_PER_TASK": "12", "TRES_PER_TASK": "cpu=12", "GPUS_PER_TASK": "h100:2"}
    env = {f"SLURM_{name}": value for name, value in (given | {"NTASKS_PER_NODE": "4"}).items()}
    script = ["sh", slurm.folder / "sbatch.script"]
    seen = subprocess.check_output(script, env=env | {"PATH": os.environ["PATH"]}, text=True)
    assert seen.split() == ["SLURM_GPUS_PER_NODE=8", "SLURM_NTASKS_PER_NODE=4"]


def test_meshes_are_added_and_a_share_of_a_node_is_worked_out(slurm):
    job = SlurmJob({})
    with pytest.raises(ValueError, match="at least one mesh"):
        job.state()
    job.add_mesh("a", 2)
    job.share_node(tasks_per_node=2, gpus_per_task=1, partition="gpu")
    slurm.add("sinfo", "echo 'gpu|64|500000|(null)'")
    with pytest.raises(JobError, match="no node with GPUs in partition 'gpu'"):
        job.apply()

    slurm.add("sinfo", "echo 'gpu|96|800000|gpu:h100:8(S:0-1)'; echo 'gpu|64|900000|gpu:4,nic:1'")
    job.apply()
    asked = {"--nodes=2", "--ntasks-per-node=2", "--partition=gpu", "--gpus-per-task=1"}
    assert asked | {"--cpus-per-task=12", "--mem=200000M"} <= set(slurm.argv("sbatch"))
    assert "--exclusive" not in slurm.argv("sbatch")
    assert job_loads(job.dumps()).can_run(job)
    with pytest.raises(JobError, match=r"call add_mesh\(\) before"):
        job.add_mesh("b", 1)


def test_a_tunnel_of_the_users_own_that_is_down_does_not_cost_the_job(slurm, monkeypatch):
    monkeypatch.setattr("monarch.job._slurm.START_TIMEOUT_S", -1)
    slurm.add("squeue", "echo 'RUNNING|100|n1|None'")
    slurm.add("scontrol", "echo n1")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(JobError, match=f"no worker of Slurm job 17 answers at {address}"):
            SlurmJob({"a": 1}, attach_to=address).state()
    assert (job_load().attach_to, slurm.argv("scancel")) == (address, None)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"attach_to": "4000"}, "is not an address"),
        ({"out_of_cluster": "yes"}, "True or False"),
        ({"ssh_host": "login"}, "needs out_of_cluster=True"),
        ({"out_of_cluster": True, "ssh_host": "-oProxyCommand=x"}, "is not a host for ssh"),
    ],
)
def test_a_bad_way_in_is_refused(options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        SlurmJob({"a": 1}, **options)
