"""ProcessJob and SSHJob, with real workers on loopback."""

import contextlib
import json
import os
import select
import signal
import sys
from pathlib import Path

import pytest

from jobs.support import AWKWARD, CACHE, SSH, TOKEN, Probe, is_running, python
from monarch.actor import SupervisionError, shutdown_context
from monarch.job import JobError, ProcessJob, SSHJob, job_load, job_loads
from monarch.runtime.util import linux


def pids(job):
    return [w["pid"] for its in json.loads(job.dumps())["allocation"].values() for w in its]


def kill_and_wait(pid):
    with open(linux.pidfd_open(pid)) as process:
        os.kill(pid, signal.SIGKILL)
        assert select.select([process], [], [], 60)[0]


def assert_the_one_worker_has_ended():
    [log] = Path("logs").iterdir()
    assert "listening" in log.read_text()
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            assert os.readlink(f"/proc/{pid}/fd/1") != str(log.resolve())


@pytest.fixture(autouse=True)
def _kill_what_is_left(folder, real_backend):
    yield
    if CACHE.exists():
        job_load().kill()


def test_workers_outlive_a_script_and_serve_the_next_run():
    make = "ProcessJob({'a': 1, 'b': 1}, env={'COLOUR': 'red'})"
    python("-c", f"from monarch.job import ProcessJob; {make}.state()")
    workers = pids(job_load())
    assert len(workers) == 2
    assert all(map(is_running, workers))

    job = ProcessJob({"a": 1, "b": 1}, env={"COLOUR": "red"})
    job.state()
    shutdown_context().get()
    state = job.state()
    assert pids(job) == workers
    assert job.state().a._hosts == state.a._hosts  # not attached again
    assert (state.a.sizes, state.b.sizes) == ({"hosts": 1}, {"hosts": 1})
    probes = state.a.spawn_procs().spawn("probes", Probe)
    assert probes.getenv.call("COLOUR").get().values() == ["red"]

    job.kill()  # and that is no unhandled failure
    assert not any(map(is_running, workers))
    assert (CACHE.exists(), os.listdir()) == (False, [".monarch"])
    with pytest.raises(SupervisionError):
        probes.getenv.call("COLOUR").get()


def test_a_job_that_has_lost_a_worker_is_replaced(capsys):
    old = ProcessJob({"a": 2})
    old.apply()
    old.dump(CACHE)
    assert not old.can_run(ProcessJob({"a": 2}, env={"A": "b"}))
    kill_and_wait(pids(old)[1])
    new = ProcessJob({"a": 2})
    new.state()
    assert "replacing the cached ProcessJob: the worker at tcp://" in capsys.readouterr().err
    assert not any(map(is_running, pids(old)))
    assert all(map(is_running, pids(new)))


def test_a_process_that_has_inherited_a_workers_pid_is_left_alone():
    job = ProcessJob({"a": 1})
    job.apply()
    try:
        record = json.loads(job.dumps())
        record["allocation"]["localhost"][0]["started"] = "1"
        job_loads(json.dumps(record)).kill()
        assert is_running(*pids(job))
    finally:
        job.kill()


def test_strings_cross_ssh_unchanged_and_the_token_stays_out_of_sight(programs, folder):
    programs.add("ssh", SSH)
    awkward_python = folder / AWKWARD
    awkward_python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    awkward_python.chmod(0o755)
    options = {"env": {"A": AWKWARD}, "log_dir": f"logs {AWKWARD}", "ssh_args": ["-i", AWKWARD]}
    job = SSHJob({"a": ["me@gpu1"]}, python_exe=awkward_python, **options)
    probe = job.state().a.spawn_procs().spawn("probe", Probe)

    assert probe.getenv.call_one("A").get() == AWKWARD
    assert not Path("injected").exists()
    argv = programs.argv("ssh")
    assert (argv[:2], argv[-3:-1]) == (["-i", AWKWARD], ["--", "me@gpu1"])
    [log], [pid] = Path(f"logs {AWKWARD}").iterdir(), pids(job)
    seen = [log, CACHE, Path(f"/proc/{pid}/cmdline"), Path(f"/proc/{pid}/environ")]
    assert TOKEN not in "".join([*argv, *(path.read_text() for path in seen)])
    job.kill()
    assert log.exists()


def test_if_one_host_fails_the_others_workers_are_stopped(programs):
    programs.add("ssh", SSH)
    job = SSHJob({"a": ["up", "down"]}, log_dir="logs")
    with pytest.raises(JobError, match=r"workers on down: exit status 255\n.*No route to host"):
        job.state()
    assert (job.active, CACHE.exists()) == (False, False)
    assert_the_one_worker_has_ended()


def test_workers_are_stopped_if_ssh_ends_before_it_hears_of_them(programs):
    programs.add("ssh", SSH.rstrip() + " | true")
    with pytest.raises(JobError, match="cannot start the workers on gpu1"):
        SSHJob({"a": ["gpu1"]}, log_dir="logs").apply()
    assert_the_one_worker_has_ended()


def test_a_host_that_cannot_be_asked_is_not_taken_for_dead(programs, capsys):
    programs.add("ssh", SSH)
    job = SSHJob({"a": ["gpu1"]})
    job.apply()
    job.dump(CACHE)
    programs.add("ssh", "exit 255")
    try:
        with pytest.raises(JobError, match=r"(?s)cannot check the workers on gpu1.*left as it is"):
            SSHJob({"a": ["gpu1"]}).state()
        job_load().kill()
        assert f"end its worker by hand: pid {pids(job)[0]}" in capsys.readouterr().err
        assert not CACHE.exists()
    finally:
        programs.add("ssh", SSH)
        job.kill()


def test_a_missing_python_names_the_argument_to_change(programs):
    programs.add("ssh", SSH)
    with pytest.raises(JobError, match=r"(?s)exit status 127.*python_exe, now '/no/python'"):
        SSHJob({"a": ["gpu1"]}, python_exe="/no/python").apply()


def test_a_login_that_a_busy_server_drops_is_tried_again(programs):
    busy = "echo 'kex_exchange_identification: Connection closed by remote host' >&2; exit 255"
    programs.add("ssh", f"[ -e tried ] || {{ touch tried; {busy}; }}; {SSH}")
    job = SSHJob({"a": ["gpu1"]})
    job.apply()
    job.kill()

    no_route = "echo 'channel 0: open failed: connect failed: No route to host' >&2"
    programs.add("ssh", f"echo >> tries; {no_route}; {busy}")
    with pytest.raises(JobError, match="No route to host"):
        job.apply()
    assert Path("tries").read_text() == "\n"
