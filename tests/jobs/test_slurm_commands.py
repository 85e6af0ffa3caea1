"""What reaches Slurm's commands, and what is made of their answers."""

import os
import subprocess
from pathlib import Path

import pytest

from jobs.support import AWKWARD, CACHE, TOKEN
from monarch.job import JobError, SlurmJob, job_load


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
