"""A process works as well without its standard streams, and no socket takes their place."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from workers.support import on_each

from lifecycle.actors import PATIENCE_S
from lifecycle.support import until
from monarch.actor import attach_to_workers

ALL = "<&- >&- 2>&-"
TESTS = Path(__file__).parents[1]
JOB = """
import os, stat, sys
from lifecycle.actors import Worker
from monarch.actor import proc_mesh, this_host

def write():
    for descriptor in (0, 1, 2):
        assert not stat.S_ISSOCK(os.fstat(descriptor).st_mode)
    for descriptor in (1, 2):
        os.write(descriptor, b"as a C library would\\n")

def work():
    workers = proc_mesh(gpus=1).spawn("workers", Worker)
    workers.run.call(write).get()
    workers.run.call(lambda: sys.stdout.write("hello") + sys.stderr.write("hello")).get()
    write()
    return workers
"""


def start(redirection, *arguments):
    return subprocess.Popen(
        ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (TESTS, TESTS.parent)))},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def succeed(process):
    try:
        _, err = process.communicate(timeout=PATIENCE_S)
    finally:
        process.kill()
    assert process.returncode == 0 and "Traceback" not in err, err


@pytest.mark.parametrize("redirection", ["<&-", ">&-", "2>&-", ALL])
def test_a_script_that_starts_without_them(redirection):
    succeed(start(redirection, "-c", f"{JOB}\nwork()"))


@pytest.mark.parametrize(
    "closing",
    [
        "sys.stdout.close(); sys.stderr.close()",
        "sys.stdout = sys.stderr = None",
        "os.closerange(0, 3)",
    ],
)
def test_a_script_and_a_proc_that_close_them_later(closing):
    steps = f"""
        procs = this_host().spawn_procs({{"gpus": 2}}, escalate=False)
        procs.logging_option(stream_to_client=True).get()
        first, second = (procs.spawn("workers", Worker).slice(gpus=rank) for rank in (0, 1))
        {closing}
        first.run.call_one(print, "forwarded").get()
        second.run.call_one(exec, "import os, sys; {closing}").get()
        second.run.call_one(lambda: proc_mesh(gpus=1).initialized.get()).get()
        second.boom.broadcast()  # which is reported on stderr
        work()
    """
    succeed(start("", "-c", JOB + textwrap.dedent(steps)))


def test_a_proc_of_such_a_script_can_still_forward_its_output():
    steps = """
        import io
        sys.stdout = io.StringIO()
        procs = proc_mesh(gpus=1)
        procs.logging_option(stream_to_client=True).get()
        procs.spawn("workers", Worker).run.call(print, "hello").get()
        procs.stop().get()
        until(lambda: sys.stdout.getvalue().endswith("] hello\\n"))
    """
    succeed(start(ALL, "-c", f"from lifecycle.support import until{JOB}{textwrap.dedent(steps)}"))


@pytest.mark.parametrize("command", ["sim", "run", "explore --runs 3 --jobs 2 --max-faults 0"])
def test_the_command(command, tmp_path):
    (tmp_path / "job.py").write_text(
        f"{JOB}\nproc_mesh(gpus=1).spawn('workers', Worker).run.call(print).get()\n"
        "sys.stdout.close(); sys.stderr.close()"
    )
    trace = [] if "explore" in command else ["--trace", tmp_path / "trace.json"]
    succeed(start(ALL, "-m", "monarch", *command.split(), *trace, tmp_path / "job.py"))


@pytest.mark.parametrize(
    "arguments",
    [
        ["-m", "monarch", "worker", "--listen"],
        ["-c", "import sys, monarch.actor as a; a.run_worker_loop_forever(address=sys.argv[1])"],
    ],
    ids=["command", "function"],
)
def test_a_worker(real_backend, arguments, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MONARCH_TOKEN", "a secret for this test")
    path = tmp_path_factory.mktemp("ipc") / "s"
    with start(ALL, *arguments, f"ipc://{path}") as worker:
        try:
            until(path.exists)
            assert {os.readlink(f"/proc/{worker.pid}/fd/{n}") for n in range(3)} == {os.devnull}
            hosts = attach_to_workers(workers=[f"ipc://{path}"])
            assert on_each(hosts, lambda: sys.stdout.write("hello")) == [5]
            hosts.shutdown().get(PATIENCE_S)
            succeed(worker)
        finally:
            worker.kill()
