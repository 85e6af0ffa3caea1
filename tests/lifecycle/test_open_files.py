"""Running out of open files is reported as that, wherever it happens."""

import errno
import os
import re
import resource
from unittest.mock import Mock

import pytest
from workers.support import Worker as WorkerProcess

from lifecycle.actors import PATIENCE_S, Worker
from lifecycle.support import lost, printed, until, values
from monarch.actor import attach_to_workers, proc_mesh, this_host
from monarch.backends.net import heartbeat
from monarch.config import configure
from monarch.runtime.util import open_files

LIMIT = resource.RLIMIT_NOFILE
EXPLAINED = r"ran out of open files, at its limit of {}\. Raise the limit .*ulimit -n"


def starve(pid=0, spare=0):
    """Leaves that process so many more descriptors, and returns its new limit."""
    used = {int(name) for name in os.listdir(f"/proc/{pid or 'self'}/fd")}
    if not pid:
        used = {number for number in used if os.path.lexists(f"/proc/self/fd/{number}")}
    limit = sorted(set(range(len(used) + spare + 1)) - used)[spare]
    resource.prlimit(pid, LIMIT, (limit, resource.prlimit(pid, LIMIT)[1]))
    return limit


def assert_explained(error, limit):
    assert re.search(EXPLAINED.format(limit), str(error)), error
    assert "have failed" not in str(error)


def output_of(script, source):
    prelude = "\n        from lifecycle.test_open_files import *"
    status, out, err = script(prelude + source).finish()
    assert status == 0, err
    return out


def test_the_controller_raises_its_own_limit(script):
    assert "True" in output_of(
        script,
        """
        hard = resource.getrlimit(LIMIT)[1]
        resource.setrlimit(LIMIT, (64, hard))
        this_host()
        print(resource.getrlimit(LIMIT) == (hard, hard))
        """,
    )


@pytest.mark.parametrize(
    "action",
    [
        "workers.pid.call_one().get()",
        "proc_mesh(hosts=2, gpus=1)",
        "local_proc_mesh(gpus=1)",
        "attach_to_workers(workers=[f'ipc://{__file__}.sock']).initialized.get()",
    ],
)
def test_in_the_controller(script, action):
    out = output_of(
        script,
        f"""
        os.environ["MONARCH_TOKEN"] = "a secret for this test"
        procs = this_host().spawn_procs(escalate=False)
        boss = procs.spawn("boss", Worker)
        workers = boss.run.call_one(lambda: proc_mesh(gpus=1).spawn("workers", Worker)).get()
        configure(message_delivery_timeout=0.2)
        try:
            print(starve())
            {action}
        except (OSError, SupervisionError) as error:
            print(error)
        """,
    )
    limit, error = out.split("\n", 1)
    assert_explained(error, limit)


def test_in_a_controller_that_is_starting(script):
    out = output_of(
        script,
        """
        import monarch.backends.programs
        limit = starve(spare=1)
        resource.setrlimit(LIMIT, (limit, limit))
        print(limit)
        with pytest.raises(OSError) as caught:
            this_host()
        print(caught.value)
        """,
    )
    limit, error = out.split("\n", 1)
    assert_explained(error, limit)


def test_in_a_proc_that_is_dialled_or_dials(real_backend):
    workers = proc_mesh(gpus=3).spawn("workers", Worker)
    full, caller, callee = (workers.slice(gpus=rank) for rank in range(3))
    values(workers.run, lambda: configure(message_delivery_timeout=0.2))
    limit = starve(full.pid.call_one().get())
    for source, target in ((caller, full), (full, callee)):
        error = source.run.call_one(lambda to=target: str(to.pid.call_one().exception()))
        assert_explained(error.get(PATIENCE_S), limit)


def test_a_shortage_that_passes_in_time_is_only_a_delay(capfd, real_backend):
    workers = proc_mesh(gpus=2).spawn("workers", Worker)
    full, caller = (workers.slice(gpus=rank) for rank in range(2))
    pid = values(workers.pid)[0]
    before = resource.prlimit(pid, LIMIT)
    starve(pid)
    answer = caller.run.call_one(lambda: full.pid.call_one().get())
    until(lambda: "cannot accept a connection" in printed(2))
    resource.prlimit(pid, LIMIT, before)
    assert answer.get(PATIENCE_S) == pid


@pytest.mark.parametrize("process", ["template", "agent"])
def test_in_a_host_that_starts_a_proc(real_backend, process):
    first = this_host().spawn_procs().spawn("first", Worker)
    template = first.run.call_one(os.getppid).get()
    limit = starve(template if process == "template" else os.getpgid(template))
    configure(message_delivery_timeout=0.5)
    assert_explained(lost(this_host().spawn_procs(escalate=False).initialized), limit)


@pytest.mark.parametrize(("why", "is_silent"), [("", True), (open_files.RAN_OUT, False)])
def test_a_heartbeat_that_found_no_descriptor_is_not_silence(monkeypatch, why, is_silent):
    due, verdicts = [], []

    def dial(address, service, line):
        due.append(lambda: line.closed(False, why))
        return Mock()

    monkeypatch.setattr(heartbeat, "Timer", lambda io, delay_s, beat: due.append(beat) or Mock())
    heartbeat.Heartbeat(Mock(closed=False, dial=dial), "", 1, lambda: verdicts.append("silent"))
    for _ in range(10 * heartbeat.BEATS_PER_TIMEOUT):
        if due:
            due.pop(0)()
    assert bool(verdicts) == is_silent


@pytest.mark.parametrize("spare", [0, 1, 2, 4])
def test_in_a_worker(real_backend, monkeypatch, spare):
    monkeypatch.setenv("MONARCH_TOKEN", "a secret for this test")
    worker = WorkerProcess()
    try:
        address = worker.address
        limit = starve(worker.process.pid, spare)
        with pytest.raises(ConnectionError) as caught:
            attach_to_workers(workers=[address]).initialized.get(PATIENCE_S)
        assert_explained(caught.value, limit)
    finally:
        worker.close()


def test_the_limit_of_the_whole_machine_has_another_remedy():
    remedy = r"open files.*whole machine.*fs\.file-max"
    with pytest.raises(OSError, match=remedy) as caught, open_files.explained():
        raise OSError(errno.ENFILE, os.strerror(errno.ENFILE))
    assert caught.value.errno == errno.ENFILE
