import os
from pathlib import Path

import pytest

from monarch.actor import shutdown_context, this_proc
from monarch.backends.control.control_server import ControlError, visit, visit_address
from monarch.backends.control.discovery import RunningJob, running_jobs
from monarch.backends.trust.token import user_token
from monarch.runtime.proc import context
from monarch.runtime.seam.control import services

RECORD = Path(__file__).parents[1] / "fixtures" / "running_job_v1.json"


@pytest.fixture
def job(real_backend, monkeypatch):
    monkeypatch.setitem(services, "twice", lambda visitor: visitor.send(visitor.receive() * 2))
    this_proc()
    (job,) = running_jobs()
    return job


def test_a_visitor_gets_the_whole_answer_and_then_the_end(job):
    entered = visit(job, "twice")
    entered.send("x" * 5_000_000)
    assert entered.receive(60) == "x" * 10_000_000
    with pytest.raises(EOFError):
        entered.receive(60)


def test_a_visitor_is_told_what_went_wrong(job):
    with pytest.raises(ControlError, match="does not offer 'thrice'"):
        visit(job, "thrice").receive(60)
    entered = visit(job, "twice")
    entered.send(None)
    with pytest.raises(ControlError, match="TypeError"):
        entered.receive(60)
    with pytest.raises(ControlError, match="not a job that has your token"):
        visit(job._replace(key="00"), "twice")


def test_an_opened_port_takes_the_users_token_for_one_service(job, monkeypatch):
    monkeypatch.setitem(services, "other", lambda visitor: visitor.send("served"))
    port = context.running().proc.backend.control_server.open_port("twice", "127.0.0.1", 0)
    address = f"tcp://127.0.0.1:{port}"
    assert running_jobs()[0].ports == {"twice": address}
    entered = visit_address(address, "twice", user_token())
    entered.send(21)
    assert entered.receive(60) == 42
    with pytest.raises(ControlError, match="does not offer"):
        visit_address(address, "other", user_token()).receive(60)


def test_a_job_is_listed_privately_and_only_while_it_runs(job, tmp_path):
    (file,) = (tmp_path / "run").iterdir()
    assert job.pid == os.getpid() and job.key not in repr(job)
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    left_behind = file.read_text()
    shutdown_context().get()
    assert not file.exists()
    file.write_text(left_behind)
    assert running_jobs() == [] and not file.exists()
    assert not (tmp_path / "home").exists()


def test_a_folder_that_others_can_write_to_is_not_used(real_backend, tmp_path, capfd):
    (tmp_path / "run").mkdir()
    (tmp_path / "run").chmod(0o777)
    this_proc()
    assert list((tmp_path / "run").iterdir()) == [] and capfd.readouterr() == ("", "")
    with pytest.raises(PermissionError, match="only you can write to"):
        running_jobs()


def test_the_first_version_of_the_record_still_loads():
    job = RunningJob.from_json(RECORD.read_text())
    assert (job.pid, job.ports) == (4321, {"debug": "tcp://127.0.0.1:27000"})
    assert job.to_json() == RECORD.read_text().strip()
    with pytest.raises(ValueError, match="version 1"):
        RunningJob.from_json('{"version": 2}')
