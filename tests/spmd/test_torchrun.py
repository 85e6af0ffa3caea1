"""Scripts that know nothing of Monarch: `torchrun`, and the commands' options for them."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from monarch.sim import (
    AtCollective,
    AtStep,
    AtWrite,
    Crash,
    Deadlock,
    FaultPlan,
    Hang,
    HostLoss,
    Simulation,
)
from monarch.spmd import torchrun

ROOT = Path(__file__).parents[2]
PREAMBLE = """
import atexit, json, os, signal, sys, time
from pathlib import Path
out, rank = Path(sys.argv[1]), int(os.environ["RANK"])
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
"""
ENVIRONMENT = "(out / str(rank)).write_text(json.dumps(dict(os.environ)))"
# It counts a step again if it crashes between its two writes.
COUNTER = """
    def read(name):
        return int((out / name).read_text()) if (out / name).exists() else 0

    def save(name, value):
        (out / "partial").write_text(str(value))
        (out / "partial").replace(out / name)

    for step in range(read("step"), 2):
        save("total", read("total") + 1)
        save("step", step + 1)
    (out / "old" / "file").unlink(missing_ok=True)
"""


@pytest.fixture
def write(tmp_path):
    def write(body):
        (tmp_path / "job.py").write_text(PREAMBLE + textwrap.dedent(body))
        return tmp_path / "job.py"

    return write


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out" / "old").mkdir(parents=True)
    (tmp_path / "out" / "old" / "file").write_text("kept")
    (tmp_path / "out" / "total").write_text("10")
    return tmp_path / "out"


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {it: (it.read_bytes(), it.stat().st_ino, it.stat().st_mtime_ns) for it in files}


def start(folder, line):
    return subprocess.Popen(
        [sys.executable, "-m", "monarch", *shlex.split(line)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def monarch(folder, line):
    with start(folder, line) as process:
        try:
            output, _ = process.communicate(timeout=400)
        finally:
            process.kill()
    return process.returncode, output


def replay_command(output):
    return re.search(r"Replay it with:\n  monarch (.*)", output)[1]


def test_ranks_get_the_environment(isolated_backend, write, tmp_path):
    assert torchrun([write(ENVIRONMENT), tmp_path], nproc_per_node=2, nnodes=2, max_restarts=5) == 0
    seen = json.loads((tmp_path / "2").read_text())
    expected = {
        "RANK": "2",
        "LOCAL_RANK": "0",
        "GROUP_RANK": "1",
        "WORLD_SIZE": "4",
        "ROLE_NAME": "default",
        "TORCHELASTIC_MAX_RESTARTS": "5",
    }
    assert {name: seen[name] for name in expected} == expected


def test_a_rank_that_ends_long_before_the_others_is_no_failure(write, tmp_path, capfd):
    with Simulation():
        assert torchrun([write("time.sleep(100 * rank)"), tmp_path], nproc_per_node=2) == 0
    assert capfd.readouterr().err == ""


@pytest.mark.long
def test_the_environment_is_that_of_torchs_own_command(real_backend, write, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command += [*options, write(ENVIRONMENT), tmp_path]
    subprocess.run(command, env=dict(os.environ), check=True, timeout=100)
    theirs = json.loads((tmp_path / "1").read_text())
    torchrun([write(ENVIRONMENT), tmp_path], nproc_per_node=2)
    ours = json.loads((tmp_path / "1").read_text())
    added = theirs.keys() - os.environ.keys()
    assert added <= ours.keys()
    assert {name for name in added if ours[name] != theirs[name]} <= {
        "MASTER_ADDR",
        "MASTER_PORT",
        "TORCHELASTIC_ERROR_FILE",
        "TORCHELASTIC_RUN_ID",
        "TORCHELASTIC_USE_AGENT_STORE",
    }


@pytest.mark.parametrize("failure", ["sys.exit(3)", "1 / 0", "os.kill(os.getpid(), 9)"])
def test_one_failure_ends_every_rank_and_all_start_again(
    isolated_backend, write, tmp_path, failure
):
    job = write(f"""
        atexit.register((out / f"exited-{{attempt}}-{{rank}}").touch)
        if attempt == 0 and rank == 0:
            signal.signal(signal.SIGTERM, lambda *_: ((out / "term").touch(), os._exit(1)))
            (out / "ready").touch()
            time.sleep(600)
        elif attempt == 0:
            while not (out / "ready").exists():
                time.sleep(0.01)
            {failure}
    """)
    assert torchrun([job, tmp_path], nproc_per_node=2, max_restarts=3) == 1
    expected = {"exited-1-0", "exited-1-1"} | (set() if "kill" in failure else {"exited-0-1"})
    assert {path.name for path in tmp_path.glob("exited-*")} == expected
    assert (tmp_path / "term").exists()


def test_a_rank_may_end_long_before_another_fails(isolated_backend, write, tmp_path):
    job = write("""
        left_open = open(out / str(rank), "w")
        left_open.write("done")
        while rank == 1 and not ((out / "0").exists() and (out / "0").read_text()):
            time.sleep(0.01)
        time.sleep(0.2 * rank)
        assert rank == 0, "too late"
    """)
    with pytest.raises(RuntimeError, match=r"(?s)rank 1 raised AssertionError: too late.*job\.py"):
        torchrun([job, tmp_path], nproc_per_node=2)


@pytest.mark.parametrize(
    "faults",
    [
        [HostLoss({"hosts": 1}, at=1)],
        [Hang({"hosts": 0}, at=1), Crash({"hosts": 1}, at=2)],
        [Crash({"hosts": 0}, at=0.001)],
    ],
)
def test_a_job_outlives(faults, write, tmp_path):
    with Simulation(faults=faults, max_time=600):
        assert torchrun([write("time.sleep(5)"), tmp_path], nnodes=2, max_restarts=1) == 1


def test_ranks_that_wait_for_ever_are_a_deadlock(write, tmp_path):
    job = write("import threading; threading.Event().wait()")
    with pytest.raises(Deadlock, match=r"job\.py"), Simulation():
        torchrun([job, tmp_path], nproc_per_node=2, max_restarts=1)


def test_a_fork_of_a_rank_has_its_own_exit_status(isolated_backend, write, tmp_path):
    job = write("""
        if (child := os.fork()) == 0:
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    """)
    assert torchrun([job, tmp_path]) == 0


def test_bad_arguments_start_nothing(write):
    with pytest.raises(ValueError, match="takes a list"):
        torchrun("train.py")
    with pytest.raises(ValueError, match="max_restarts must be"):
        torchrun([write("")], max_restarts=-1)
    with pytest.raises(FileNotFoundError, match="no script"):
        torchrun(["absent.py"])


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("sim --nnodes 2 absent.py", "does not exist"),
        ("sim -m out/job.py", "a module's name"),
        ("sim --same out/total job.py", "needs --scratch"),
        ("sim --scratch out --same total job.py", "must be inside"),
        ("run --scratch . job.py", "holds the working directory"),
        ("sim --step-time soon job.py", "not a time"),
        ("explore --nnodes 2 job.py", "without --max-restarts"),
    ],
)
def test_bad_options_are_explained(line, complaint, write, tmp_path):
    write("")
    status, output = monarch(tmp_path, line)
    assert status == 2 and complaint in output


def test_simulated_ranks_have_their_own_modules(write, tmp_path):
    (tmp_path / "state.py").write_text("ranks = []")
    write("import state; state.ranks.append(rank); time.sleep(1); assert state.ranks == [rank]")
    assert monarch(tmp_path, "sim --nproc-per-node 2 job.py .") == (0, "")


@pytest.mark.long
def test_a_wrong_result_is_found_and_replays_on_both_backends(write, out, tmp_path):
    write(COUNTER)
    before = contents(out)
    flags = "--max-restarts 1 --scratch out --same out/total"
    status, output = monarch(tmp_path, f"explore --jobs 2 {flags} -m job out")
    assert status == 1 and "b'13', not b'12'" in output
    assert isinstance(FaultPlan.load(tmp_path / "job.plan.json")[0].at, AtWrite)
    assert replay_command(output) == f"sim --faults job.plan.json {flags} -m job out"
    for number, command in enumerate(["sim", "run"], 1):
        status, replayed = monarch(tmp_path, replay_command(output).replace("sim", command, 1))
        assert status == 1 and "b'13', not b'12'" in replayed
        assert (tmp_path / f"out.run-{number}" / "total").read_text() == "13"
    assert contents(out) == before
    assert not (tmp_path / "out.monarch-aside").exists()


@pytest.mark.parametrize("command", ["run", "explore"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_users_files_outlive_the_command(command, number, write, out, tmp_path):
    write("""
        (out / "total").write_text("spoiled")
        os.write(1, b"spoiled\\n")
        while True:
            time.sleep(0.01)
    """)
    before, line = contents(out), f"{command} --max-restarts 1 --scratch out job.py out"
    with start(tmp_path, line) as process:
        try:
            assert process.stdout.readline() == "spoiled\n"
            process.send_signal(number)
            process.wait(60)
        finally:
            process.kill()
    if number == signal.SIGKILL:
        status, output = monarch(tmp_path, line)
        assert status == 1 and "out.monarch-aside/original" in output
        shutil.rmtree(out)
        (tmp_path / "out.monarch-aside" / "original").rename(out)
    assert contents(out) == before


@pytest.mark.long
@pytest.mark.parametrize("command", ["sim", "run"])
def test_triggers_strike_at_the_same_moments_on_both_backends(command, write, out, tmp_path):
    write("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        for step in range(9):
            print(f"<{attempt} {step} step>", flush=True)
            optimizer.step()
            print(f"<{attempt} {step} gather>", flush=True)
            dist.all_gather_object([None], step)
            print(f"<{attempt} {step} save>", flush=True)
            torch.save(torch.zeros(4096), out / f"{step}.pt")
    """)
    triggers = [AtStep(2), AtCollective(4), AtWrite("*.pt", 10)]
    FaultPlan([Crash({}, at=at) for at in triggers]).save(tmp_path / "plan.json")
    line = f"{command} --faults plan.json --max-restarts 3 --scratch out job.py out"
    status, output = monarch(tmp_path, line)
    last = dict(re.findall(r"<(\d) (.*)>", output))
    assert (status, last) == (0, {"0": "1 step", "1": "2 gather", "2": "1 save", "3": "8 save"})


@pytest.mark.long
def test_the_readmes_command_finds_the_bug_and_its_plan_replays(tmp_path):
    (tmp_path / "examples").mkdir()
    shutil.copy(ROOT / "examples" / "torchrun_train.py", tmp_path / "examples")
    readme = (ROOT / "README.md").read_text()
    line, *shown = re.search(r"(?s)\$ monarch (explore .*?)\n```", readme)[1].splitlines()
    status, output = monarch(tmp_path, line)
    assert status == 1 and [it for it in shown if it not in output.splitlines()] == []
    for command in ("sim", "run"):
        replay = replay_command(output).replace("sim", command, 1)
        status, replayed = monarch(tmp_path, replay)
        assert status == 1 and "torch.load(checkpoint)" in replayed
    fixed = line.replace("explore", "explore --runs 6 --same out/result.txt --step-time 1s")
    status, output = monarch(tmp_path, f"{fixed} --atomic")
    assert status == 0, output
