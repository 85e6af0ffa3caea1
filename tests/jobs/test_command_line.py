"""`monarch apply`, `exec`, `shell`, `kill` and `context`."""

import os
import select
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from click.testing import CliRunner

from jobs.support import AWKWARD, CACHE, TOKEN, Ledger, ledger, python
from monarch.cli import main
from monarch.job import LocalJob, ProcessJob


def monarch(*arguments, status=0):
    """In this process, which saves starting a Python and a controller for each."""
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture(scope="module")
def applied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("applied")
    (folder / "cluster.py").write_text(
        "from monarch.job import ProcessJob\njob = ProcessJob({'a': 2, 'b': 1})"
    )
    options = {"cwd": folder, "env": os.environ | {"MONARCH_TOKEN": TOKEN}}
    try:
        output = python("-m", "monarch", "apply", "cluster.job", **options).stdout
        assert output == "a: 2 hosts\nb: 1 host\n"
        assert '"cluster.job"' in (folder / ".monarch/current_job.json").read_text()
        yield folder
    finally:
        assert python("-m", "monarch", "kill", **options).stdout == "killed ProcessJob\n"
    assert not (folder / CACHE).exists()


@pytest.fixture
def in_applied(applied, folder, monkeypatch, real_backend):
    monkeypatch.chdir(applied)


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        (["--mesh", "a"], ["[a/0] x", "[a/0] y", "[a/1] x", "[a/1] y"]),
        (["--all"], ["[a/0] x", "[a/0] y", "[a/1] x", "[a/1] y", "[b/0] x", "[b/0] y"]),
    ],
)
def test_exec_labels_the_lines_of_several_hosts(in_applied, options, lines):
    assert sorted(monarch("exec", *options, "printf", "x\\ny").splitlines()) == lines


def test_exec_passes_words_environment_folder_and_status(in_applied, folder):
    assert monarch("exec", "printf", "%s", AWKWARD) == AWKWARD
    options = ["--point", "hosts=1", "-e", "A=b=c", "--workdir", str(folder)]
    assert monarch("exec", *options, 'echo "$A" "$PWD"; exit 3', status=3) == f"b=c {folder}\n"
    assert "No such file" in monarch("exec", "/no/program", "x", status=127)


def test_exec_runs_a_script_or_a_module_several_times_on_a_host(in_applied, folder):
    (folder / "run.sh").write_text(f'cat\necho "$MONARCH_RANK_gpus $1"\n#{"x" * 200_000}')
    options = ["--point", "hosts=1", "--per-host", "gpus=2", "--script", str(folder / "run.sh")]
    lines = monarch("exec", *options, "--", "-x").splitlines()
    assert sorted(lines) == ["[a/1,gpus=0] 0 -x", "[a/1,gpus=1] 1 -x"]
    (folder / "words.py").write_text("import sys; print(*sys.argv[1:], __name__)")
    assert monarch("exec", "--workdir", str(folder), "-m", "words", "a") == "a __main__\n"
    assert monarch("exec", "--workdir", str(folder), "words.py") == "__main__\n"


def test_exec_kills_the_job_afterwards_whatever_the_status():
    job = ProcessJob({"a": 1})
    job.apply()
    try:
        job.dump(CACHE)
        monarch("exec", "--kill", "--mesh", "absent", "true", status=2)
        assert job.can_run(job)
        done = python("-m", "monarch", "exec", "--kill", "--script", "-", input="exit 3", status=3)
        assert done.stderr == "monarch: killed ProcessJob\n"
        assert (CACHE.exists(), job.can_run(job)) == (False, False)
    finally:
        job.kill()


def test_exec_refuses_hosts_that_the_job_lacks(in_applied):
    assert "no mesh 'c'; it has: a, b" in monarch("exec", "--mesh", "c", "true", status=2)
    assert "does not fit mesh a" in monarch("exec", "--point", "hosts=2", "true", status=2)


def test_a_shell_reads_a_pipe(in_applied):
    done = python(
        "-m", "monarch", "shell", "-e", "A=1", input="echo $A; echo e >&2; false", status=1
    )
    assert (done.stdout, done.stderr) == ("1\n", "e\n")


def test_a_shell_on_a_terminal_has_its_size_and_takes_ctrl_c(in_applied):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(ours, (33, 77))
    before = termios.tcgetattr(ours)

    def read_until(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 1000)

    command = [sys.executable, "-m", "monarch", "shell", "-e", f"HOME={os.getcwd()}"]
    shell = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
    try:
        os.write(ours, b"sh -c 'stty size; exec sleep 100'\n")
        read_until(b"33 77")
        os.write(ours, b"\x03")
        read_until(b"^C")
        os.write(ours, b"sleep 100 & exit 5\n")
        assert shell.wait(60) == 5
        assert termios.tcgetattr(ours) == before
    finally:
        shell.kill()
        shell.wait()
        os.close(ours)
        os.close(theirs)


def test_exec_works_on_a_job_that_has_no_workers(real_backend):
    LocalJob(["a", "b"]).state()
    assert sorted(monarch("exec", "--all", "echo", "x").splitlines()) == ["[a/0] x", "[b/0] x"]


def test_each_context_has_its_own_job():
    Ledger(1).state()
    monarch("context", "create", "big")
    monarch("context", "use", "big")
    assert "no job in context 'big'" in monarch("kill", status=1)
    Ledger(8).state()
    assert monarch("context", "ls") == "  default  Ledger\n* big      Ledger\n"
    monarch("context", "rm", "big")
    assert monarch("context", "ls") == "* default  Ledger\n"
    Ledger(1).state()
    assert ledger() == ["create 1", "create 8", "kill 8"]


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        ("exec true", 1, "`monarch apply` starts one"),
        ("exec --all --one true", 2, "--all goes with none of"),
        ("exec --point hosts=x true", 2, "is not like hosts=1"),
        ("exec", 2, "give a COMMAND, --script or -m"),
        ("exec -m a --script no_jobs_here.py", 2, "not both"),
        ("exec --per-host gpus=0 true", 2, "is not like gpus=4"),
        ("exec --per-host hosts=2 true", 2, "already a dimension 'hosts'"),
        ("exec -e A true", 2, "is not like NAME=VALUE"),
        ("apply no_jobs_here.py", 2, "is not like cluster.job"),
        ("apply absent.job", 2, "there is no module 'absent'"),
        ("apply no_jobs_here.job", 2, "has no JobTrait instance"),
        ("context create ../x", 1, "cannot name a context"),
        ("context create default", 1, "already exists"),
        ("context use x", 1, "there is no context 'x'; there are: default"),
        ("context rm ..", 1, "there is no context '..'"),
        ("context rm default", 2, "the default context stays"),
    ],
)
def test_a_mistake_gets_a_message(arguments, status, complaint):
    Path("no_jobs_here.py").write_text("job = 1")
    assert complaint in monarch(*arguments.split(), status=status)
