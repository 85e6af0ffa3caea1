"""`monarch sim`, `monarch explore` and `monarch run`."""

import json
import shlex
from functools import partial

import pytest
from click.testing import CliRunner
from lifecycle.support import SHORT_TIMEOUT_S
from sim_support import python, write
from stepping import STEPS

from monarch.cli import main
from monarch.sim import (
    AtMessage,
    Crash,
    Disconnect,
    FaultPlan,
    Hang,
    HostLoss,
    InCall,
    Partition,
    Raise,
    RandomFailures,
    Slow,
)

CHECKPOINT = """
    import pathlib, tempfile
    from monarch.actor import Actor, SupervisionError, endpoint, proc_mesh

    class Saver(Actor):
        @endpoint
        def save(self, path):
            path.write_text("x" * 10_000)

    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "checkpoint")
        try:
            proc_mesh(gpus=1).spawn("saver", Saver).save.call_one(path).get()
        except SupervisionError:
            assert not path.exists() or len(path.read_text()) == 10_000, "torn checkpoint"
"""

TARGET, SECOND_STEP = {"hosts": 1}, InCall("step", 2)
on_both = pytest.mark.parametrize("command", ["sim", "run"])


@pytest.fixture
def monarch(tmp_path):
    return partial(python, "-m", "monarch", cwd=tmp_path)


@on_both
@pytest.mark.parametrize(
    ("fault", "outcomes", "least_s"),
    [
        (Crash(TARGET, SECOND_STEP), [1, "lost", "lost", 1], 0),
        (Crash(TARGET, AtMessage(2)), [1, "lost", "lost", 1], 0),
        (HostLoss(TARGET, SECOND_STEP), [1, "lost", "lost", 1], 0.5),
        (Hang(TARGET, SECOND_STEP, duration=0.6), [1, 2, 3, 1], 0.5),
        (Partition(TARGET, SECOND_STEP, duration=0.6), [1, 2, 3, 1], 0.5),
        (Partition(TARGET, SECOND_STEP, duration=0.6, one_way=True), [1, 2, 3, 1], 0.5),
        (Disconnect(TARGET, SECOND_STEP), [1, 2, 3, 1], 0),
        (Slow(TARGET, SECOND_STEP, factor=100, duration=0.6), [1, 2, 3, 1], 0.5),
        (Raise(TARGET, SECOND_STEP, error=KeyError("lost")), [1, "KeyError", 2, 1], 0),
    ],
    ids=[
        "crash",
        "at-message",
        "host-loss",
        "hang",
        "partition",
        "one-way",
        "disconnect",
        "slow",
        "raise",
    ],
)
def test_a_fault_has_the_same_effect(monarch, tmp_path, command, fault, outcomes, least_s):
    write(tmp_path / "steps.py", STEPS)
    FaultPlan([fault]).save(tmp_path / "plan.json")
    liveness = f"{SHORT_TIMEOUT_S}s" if isinstance(fault, HostLoss) else "30s"
    done = monarch(command, "--faults", "plan.json", "steps.py", liveness)
    assert done.returncode == 0, done.stderr
    attempts = json.loads(done.stdout)
    assert [outcome for outcome, _ in attempts] == outcomes
    assert attempts[1][1] >= least_s
    assert f" s: {fault}" in done.stderr
    assert "never fired" not in done.stderr


@on_both
def test_timed_and_random_faults_strike_and_misses_are_reported(monarch, tmp_path, command):
    source = """
        import time
        from monarch.actor import Actor, SupervisionError, endpoint, proc_mesh

        class Sleeper(Actor):
            @endpoint
            def sleep(self):
                time.sleep(40)

        mesh = proc_mesh(gpus=2).spawn("sleepers", Sleeper)
        for call in [mesh.slice(gpus=gpu).sleep.call_one() for gpu in range(2)]:
            try:
                call.get()
            except SupervisionError:
                print("lost")
    """
    write(tmp_path / "main.py", source)
    plan = FaultPlan([Crash({"gpus": 0}, 0.001), RandomFailures(0.1), Hang({}, InCall("typo"))])
    plan.save(tmp_path / "plan.json")
    done = monarch(command, "--faults", "plan.json", "main.py")
    assert (done.returncode, done.stdout) == (0, "lost\nlost\n"), done.stderr
    assert f"monarch: warning: {plan[2]} never fired" in done.stderr


@on_both
def test_coordinates_outside_the_mesh_are_an_error(monarch, tmp_path, command):
    write(tmp_path / "main.py", CHECKPOINT)
    FaultPlan([Crash({"gpus": 5}, InCall("save"))]).save(tmp_path / "plan.json")
    done = monarch(command, "--faults", "plan.json", "main.py")
    assert "has the coordinates {'gpus': 5}" in done.stderr
    assert done.returncode != 0


@on_both
def test_a_script_runs_as_under_python(monarch, tmp_path, command):
    (tmp_path / "src").mkdir()
    write(tmp_path / "src/sibling.py", "STATUS = 7")
    source = "import sys, sibling; print(__name__, *sys.argv); sys.exit(sibling.STATUS)"
    write(tmp_path / "src/main.py", source)
    done = monarch(command, "src/main.py", "--faults", "x", "--help")
    assert (done.returncode, done.stderr) == (7, "")
    assert done.stdout == "__main__ src/main.py --faults x --help\n"


def test_sim_follows_its_seed(monarch, tmp_path):
    write(tmp_path / "main.py", "import random, time; time.sleep(1e6); print(random.random())")
    first, again, other = (monarch("sim", "--seed", n, "main.py").stdout for n in (1, 1, 2))
    assert float(first) == float(again) != float(other)


def test_a_find_is_saved_and_replays_simulated_and_for_real(monarch, tmp_path):
    write(tmp_path / "my job.py", CHECKPOINT)
    search = monarch("explore", "--jobs", "2", "my job.py")
    assert search.returncode == 1, search.stderr
    [fault] = FaultPlan.load(tmp_path / "my job.plan.json")
    assert fault == Crash({"hosts": 0, "gpus": 0}, InCall("save"))

    [line] = [line for line in search.stdout.splitlines() if "monarch sim" in line]
    _, _, *arguments = shlex.split(line)
    for command in (["sim", "--trace", "out.html"], ["run"]):
        replay = monarch(*command, *arguments)
        assert replay.returncode == 1, replay.stderr
        assert "AssertionError: torn checkpoint" in replay.stderr
        assert "runpy" not in replay.stderr
    assert "torn checkpoint" in (tmp_path / "out.html").read_text()


def test_a_search_that_finds_nothing_says_how_much_fired(monarch, tmp_path):
    write(tmp_path / "main.py", CHECKPOINT)
    done = monarch("explore", "--runs", "10", "--kinds", "Slow, disconnect", "main.py")
    assert (done.returncode, done.stderr) == (0, "")
    assert "no failure in 10 runs" in done.stdout and "faults fired" in done.stdout
    assert not list(tmp_path.glob("*.json"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sim missing.py", "missing.py"),
        ("run .", "directory"),
        ("explore", "SCRIPT"),
        ("sim --seed x main.py", "--seed"),
        ("sim --max-time -1 main.py", "--max-time"),
        ("sim --max-time inf main.py", "--max-time"),
        ("sim --faults missing.json main.py", "missing.json"),
        ("run --faults main.py main.py", "main.py: line 1"),
        ("sim --trace out.txt main.py", ".html"),
        ("sim --trace nowhere/out.html main.py", "nowhere"),
        ("explore --runs 0 main.py", "--runs"),
        ("explore --kinds crash,flood main.py", "flood"),
        ("explore --output . main.py", "--output"),
    ],
)
def test_bad_input_is_a_usage_error_before_the_script_runs(tmp_path, monkeypatch, line, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.syspath_prepend(tmp_path)
    write(tmp_path / "main.py", "raise SystemExit('the script ran')")
    result = CliRunner().invoke(main, line.split())
    assert result.exit_code == 2, result.exception
    assert message in result.output
