"""What `state()` gives, and the job that is current in a folder."""

import asyncio
import json
import shutil
import sys
import warnings
from pathlib import Path

import pytest
from click.testing import CliRunner

from jobs.support import CACHE, Ledger, Probe, ledger
from monarch.actor import SupervisionError
from monarch.cli import main
from monarch.job import (
    DEFAULT_JOB_PATH,
    JobError,
    ProcessJob,
    job_load,
    load_current_job,
    set_current_job,
)

NAMED = Path(".monarch/current_job.json")
NAMED_V1 = Path(__file__).parents[1] / "fixtures/current_job_v1.json"


def test_each_state_stops_only_its_own_procs_and_async_code_gets_no_warning(
    isolated_backend, monkeypatch
):
    monkeypatch.setattr("monarch.runtime.proc.future._warned_of_blocking", False)
    job = ProcessJob({"a": 1})

    async def main():
        first, second = job.state().a, job.state().a
        assert job.apply_id is not None
        stopped = first.slice(hosts=0).spawn_procs().spawn("probe", Probe)
        kept = second.spawn_procs().spawn("probe", Probe)
        await stopped.initialized
        await first.stop()
        await job.state().a.stop()
        assert await kept.getenv.call_one("LOCAL_RANK") == "0"
        with pytest.raises(SupervisionError):
            await stopped.getenv.call_one("LOCAL_RANK")
        job.kill()

    try:
        with warnings.catch_warnings(action="error"):
            asyncio.run(main())
    finally:
        job.kill()
    assert job.apply_id is None


def test_an_apply_id_lasts_as_long_as_the_allocation():
    job, again = Ledger(1), Ledger(1)
    job.state(DEFAULT_JOB_PATH), again.state()
    first = job.apply_id
    assert first == again.apply_id == job_load().apply_id
    job.kill()
    job.state()
    assert job.apply_id not in (first, None)


def test_a_path_may_be_called_filename():
    Ledger(3).dump(filename="saved")
    assert job_load(filename="saved").size == 3
    for call in (Ledger(3).dump, job_load):
        with pytest.raises(TypeError, match="takes one path"):
            call("a", filename="b")


@pytest.fixture
def module():
    """Each call of it stands for a new run of a script."""
    Path("my_cluster.py").write_text("from jobs.support import Ledger\njob = Ledger(2)")
    yield lambda: sys.modules.pop("my_cluster", None)
    sys.modules.pop("my_cluster", None)


def test_the_current_job_is_the_named_one_or_else_the_cached_one(module):
    with pytest.raises(FileNotFoundError, match="no job in context 'default'"):
        load_current_job()
    Ledger(1).state()
    assert (load_current_job().size, load_current_job().active) == (1, True)

    set_current_job("my_cluster.job")
    assert json.loads(NAMED.read_text()) == json.loads(NAMED_V1.read_text())
    job = load_current_job()
    assert (job.size, job.active, ledger()) == (2, False, ["create 1"])
    job.state()
    module()
    assert load_current_job().apply_id == job.apply_id
    load_current_job().kill()
    assert (CACHE.exists(), ledger()) == (False, ["create 1", "kill 1", "create 2", "kill 2"])

    for words in ("context create other", "context use other"):
        CliRunner().invoke(main, words)
    with pytest.raises(FileNotFoundError, match="no job in context 'other'"):
        load_current_job()


def test_version_1_of_the_name_is_read_and_a_bad_one_is_refused(module):
    NAMED.parent.mkdir()
    shutil.copy(NAMED_V1, NAMED)
    NAMED.chmod(0o600)
    assert load_current_job().size == 2
    for change, complaint in [
        ({"version": 2}, "has version 2"),
        ({"job": 1}, "current_job.json is damaged"),
        ({"job": "my_cluster.absent"}, "is not a job; my_cluster has job"),
    ]:
        NAMED.write_text(json.dumps(json.loads(NAMED_V1.read_text()) | change))
        with pytest.raises(JobError, match=complaint):
            load_current_job()
    NAMED.chmod(0o666)
    with pytest.raises(JobError, match="another user can change it"):
        load_current_job()
    with pytest.raises(JobError, match=r"is not like cluster\.job"):
        set_current_job("my_cluster.py")
