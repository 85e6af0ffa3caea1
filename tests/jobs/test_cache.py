"""What every job does, shown with a user's own kind, and the format that jobs are saved in."""

import json
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jobs.support import CACHE, Ledger, ledger, python
from monarch.job import JobError, LocalJob, ProcessJob, SlurmJob, SSHJob, job_load, job_loads

FIXTURES = json.loads((Path(__file__).parents[1] / "fixtures/jobs_v1.json").read_text())
KEYWORDS = json.loads((Path(__file__).parents[1] / "fixtures/job_keywords_v1.json").read_text())


def test_apply_and_kill_each_happen_once():
    job = Ledger(2)
    job.kill()
    assert not job.active
    job.apply()
    job.apply()
    assert job.active
    assert job.state().hosts == "2 hosts"
    job.kill()
    job.kill()
    assert not job.active
    assert ledger() == ["create 2", "kill 2"]


def test_a_cached_job_is_reused_if_it_fits_and_killed_if_not(capsys):
    Ledger(2).state()
    assert CACHE.stat().st_mode & 0o777 == 0o600
    again = Ledger(2)
    assert again.state().hosts == "2 hosts"
    assert again.active
    assert ledger() == ["create 2"]

    other = Ledger(3)
    other.state()
    assert ledger() == ["create 2", "kill 2", "create 3"]
    assert "replacing the cached Ledger" in capsys.readouterr().err
    again.kill()
    assert job_load().size == 3, "a kill removed another job's cache"
    other.kill()
    assert not CACHE.exists()


def test_the_cache_can_be_moved_or_left_alone():
    Ledger(1).state(cached_path=None)
    assert os.listdir() == ["ledger"]
    job = Ledger(2)
    job.dump("a/b.json")
    job.state("a/b.json")  # what was there had not been applied
    Ledger(2).state(Path("a/b.json"))
    assert ledger() == ["create 1", "create 2"]


def test_scripts_that_start_together_allocate_once():
    together = threading.Barrier(8)

    def run(_):
        together.wait()
        return Ledger(2).state().hosts

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(run, range(8))) == {"2 hosts"}
    assert ledger() == ["create 2"]


def test_a_job_that_cannot_be_saved_still_gives_its_hosts(capsys):
    job = Ledger(1)
    job.lock = threading.Lock()
    assert job.state().hosts == "1 hosts"
    assert "is not saved" in capsys.readouterr().err
    with pytest.raises(JobError, match=r"cannot save a Ledger.*__getstate__"):
        job.dumps()


def test_nothing_is_allocated_if_the_cache_cannot_be_kept():
    Path("file").touch()
    with pytest.raises(JobError, match=r"cannot keep a job in .*cached_path"):
        Ledger(1).state("file/job")
    assert ledger() == []


def test_a_class_from_the_script_itself_is_reused_and_can_be_killed_without_it():
    Path("script.py").write_text(
        """
import dataclasses
from monarch.job import JobState, JobTrait

@dataclasses.dataclass
class Wish:
    size: int

class Mine(JobTrait):
    def __init__(self, wish): self.wish = wish
    def _create(self, client_script): print("create")
    def _state(self): return JobState({})
    def can_run(self, spec): return isinstance(spec, Mine) and spec.wish == self.wish
    def _kill(self): print("kill", self.wish)

Mine(Wish(2)).state()
"""
    )
    assert [python("script.py").stdout for _ in range(2)] == ["create\n", ""]
    os.unlink("script.py")
    assert python("-m", "monarch", "kill").stdout == "kill Wish(size=2)\nkilled Mine\n"


def test_a_subclass_of_one_of_ours_keeps_its_class_and_attributes():
    class Mine(SlurmJob):
        pass

    job = Mine({"gpu": 2}, qos="high")
    job.extra = {1, 2}
    loaded = job_loads(job.dumps())
    assert (type(loaded).__name__, loaded.qos, loaded.extra) == ("Mine", "high", {1, 2})
    assert not loaded.active


@pytest.mark.parametrize(
    ("kind", "Class"),
    [("local", LocalJob), ("process", ProcessJob), ("ssh", SSHJob), ("slurm", SlurmJob)],
)
def test_version_1_is_read_and_written(kind, Class):
    job = job_loads(json.dumps(FIXTURES[kind]))
    assert type(job) is Class
    assert job.active
    assert json.loads(job.dumps()) == FIXTURES[kind]


@pytest.mark.parametrize("kind", KEYWORDS)
def test_the_keywords_that_version_1_gained_are_read_and_written(kind):
    fields = FIXTURES[kind] | {"spec": FIXTURES[kind]["spec"] | KEYWORDS[kind]}
    job = job_loads(json.dumps(fields))
    assert {name: getattr(job, name) for name in KEYWORDS[kind]} == KEYWORDS[kind]
    assert json.loads(job.dumps()) == fields


def test_version_1_of_a_users_job_is_read():
    job = job_loads(json.dumps(FIXTURES["custom"]))
    assert (type(job), job.active, job.state().hosts) == (Ledger, True, "2 hosts")


def changed(kind, /, **changes):
    return json.dumps(FIXTURES[kind] | changes).encode()


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b'{"format": "monarch-job", "vers', "not valid JSON"),
        (b"[]", "is not a job"),
        (pickle.dumps({}), "is a pickle"),
        (changed("slurm", version=2), "has version 2, and this Monarch reads 1"),
        (changed("slurm", kind="pbs"), "'pbs' is not a kind of job"),
        (changed("slurm", spec={"meshes": {"a": 0}}), "size of mesh 'a' must be at least 1"),
        (changed("slurm", allocation={"job": "--user=me"}), "not the number of a Slurm job"),
        (changed("slurm", allocation={"job": "1"}), "lacks 'cluster'"),
        (changed("slurm", allocation=None), "has no allocation"),
        (changed("ssh", allocation={}), "workers do not match its meshes"),
        (changed("custom", pickles=["AAAA"]), "holds a jobs.support.Ledger, which cannot be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_cache_that_cannot_be_read_is_named_and_kept(data, complaint):
    CACHE.parent.mkdir()
    CACHE.touch(mode=0o600)
    CACHE.write_bytes(data)
    with pytest.raises(JobError, match=f"{CACHE}.*{complaint}.*delete the file"):
        Ledger(1).state()
    assert (CACHE.read_bytes(), ledger()) == (data, [])


def test_a_cache_that_others_can_change_is_not_loaded():
    Ledger(1).state()
    CACHE.chmod(0o666)
    with pytest.raises(JobError, match="another user can change it"):
        Ledger(1).state()


def test_a_missing_mesh_lists_those_there_are():
    with pytest.raises(AttributeError, match="'gpus' is not a mesh of this job; it has: hosts"):
        _ = Ledger(1).state(None).gpus


@pytest.mark.parametrize("method", ["enable_telemetry", "enable_admin"])
def test_an_unknown_option_of_telemetry_only_warns(method):
    job = Ledger(1)
    with pytest.warns(UserWarning, match="ignoring port"):
        assert getattr(job, method)(port=1) is job


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: LocalJob("hosts"), "must be a list of strings"),
        (lambda: ProcessJob({}), "at least one mesh"),
        (lambda: ProcessJob(2), "maps names to numbers"),
        (lambda: ProcessJob({"_hosts": 1}), "cannot name a mesh"),
        (lambda: ProcessJob({"a": "2"}), "must be a whole number"),
        (lambda: ProcessJob({"a": 1}, env={"A": 1}), "cannot be an environment variable"),
        (lambda: ProcessJob({"a": 1}, env={"MONARCH_TOKEN": "x"}), "saved with the job"),
        (lambda: SSHJob({"a": "gpu1"}), "must be a list of strings"),
        (lambda: SSHJob({"a": []}), "has no hosts"),
        (lambda: SSHJob({"a": ["-v"]}), "is not a host for ssh"),
        (lambda: SSHJob({"a": ["gpu1 gpu2"]}), "is not a host for ssh"),
        (lambda: SSHJob({"a": ["gpu1"]}, addresses={"gpu2": "10.0.0.2"}), "is in no mesh"),
        (lambda: SlurmJob({"a": 1}, slurm_args="--time=5"), "must be a list of strings"),
        (lambda: SlurmJob({"a": 1}, slurm_args=["--time=5", "x.sh"]), "is not an option"),
        (lambda: SlurmJob({"a": 1}, monarch_port=70000), "at most 65535"),
        (lambda: SlurmJob({"a": 1}, job_start_timeout="5m"), "seconds above zero"),
        (lambda: SlurmJob({"a": 1}, partition=["a"]), "--partition must be a string"),
    ],
)
def test_bad_arguments_are_refused_at_once(make, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        make()
