"""`exec_command` and `shell`."""

import contextlib
import io
import sys
import time
from pathlib import Path

import pytest

from jobs.support import AWKWARD, python
from monarch.actor import local_host_mesh, this_host
from monarch.job import JobError, exec_command, shell
from monarch.sim import Simulation


def test_a_program_runs_where_it_is_told_and_leaves_no_proc(real_backend, capfd):
    hosts = local_host_mesh(2)
    where = "echo $MONARCH_RANK_hosts/$MONARCH_SIZE_hosts $LOCAL_RANK; exit $MONARCH_RANK_gpus"
    assert exec_command(hosts, ["sh", "-c", where], rank=1, per_host={"gpus": 2}).get() == 1
    lines = sorted(capfd.readouterr().out.splitlines())
    assert lines == ["[hosts=1,gpus=0] 1/2 0", "[hosts=1,gpus=1] 1/2 1"]

    Path("work").mkdir()
    Path("work/a.py").write_text("import os, sys; print(sys.executable, os.environ['A'], end='')")
    with contextlib.redirect_stdout(io.StringIO()) as notebook:
        assert exec_command(hosts, ["a.py"], {"A": AWKWARD}, "work", point={"hosts": 0}).get() == 0
    assert notebook.getvalue() == f"{sys.executable} {AWKWARD}"

    assert exec_command(hosts, ["sh", "-c", "echo o; echo e >&2"], output_dir="out").get() == 0
    written = {str(path): path.read_text() for path in Path("out").glob("*/*")}
    assert written == {
        f"out/hosts={host}/{name}.txt": f"{name[3]}\n"
        for host in (0, 1)
        for name in ("stdout", "stderr")
    }
    assert "exec" not in str(hosts.status().get())


def test_a_program_starts_before_anyone_waits_for_it(real_backend):
    status = exec_command(this_host(), ["touch", "started"])
    while not Path("started").exists():
        time.sleep(0.01)
    assert status.get() == 0


def test_a_shell_leaves_later_input_to_the_script():
    script = """
import os
from monarch.actor import this_host
from monarch.job import shell
keyboard, typing = os.pipe()
os.dup2(keyboard, 0)
os.write(typing, b"echo $A; exit 4\\n")
print(shell(this_host(), env={"A": "inside"}))
os.write(typing, b"after\\n")
print(input())
"""
    assert python("-c", script).stdout == "inside\n4\nafter\n"


def test_mistakes_are_refused_at_once(real_backend):
    hosts = local_host_mesh(2)
    for options, complaint in [
        ({"rank": 2}, "has no host at 2"),
        ({"point": {"gpus": 0}}, "has no host at {'gpus': 0}"),
        ({"rank": 0, "point": {}}, "not both"),
        ({"per_host": {"hosts": 2}}, "repeats"),
        ({"per_host": {"gpus": 0}}, "at least 1"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            exec_command(hosts, ["true"], **options)
    with pytest.raises(TypeError, match="cmd must be a list"):
        exec_command(hosts, "true")
    with pytest.raises(ValueError, match="on one host"):
        shell(hosts)


def test_a_simulated_host_runs_no_program():
    with Simulation():
        with pytest.raises(JobError, match="a simulated host runs no program"):
            exec_command(this_host(), ["touch", "ran"])
        with pytest.raises(JobError, match="a simulated host runs no program"):
            shell(this_host())
