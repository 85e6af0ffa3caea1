"""Every claim of examples/gallery/README.md."""

import contextlib
import importlib
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from monarch.sim import Counterexample, Crash, FaultPlan, Partition, Simulation, explore

pytestmark = pytest.mark.long

GALLERY = Path(__file__).parents[2] / "examples" / "gallery"
# The kind of fault that each needs, and what its error then says.
BUGS = {
    "torn_checkpoint": (Crash, "JSONDecodeError"),
    "double_update": (Crash, "5 steps made 6 updates"),
    "lost_job": (Crash, "the queue is empty, but only jobs"),
    "two_leaders": (Partition, "two leaders at once"),
    "call_cycle": (Crash, "waits for coordinator.vocabulary()"),
    "stale_weights": (Crash, "used weights of versions"),
    "missing_stream_wait": (Crash, "a read races with another stream's write"),
}
each_bug = pytest.mark.parametrize("name", BUGS)


def program(name, fixed):
    return partial(importlib.import_module(f"gallery.{name}").main, fixed)


def plan_path(name):
    return GALLERY / "plans" / f"{name}.json"


@contextlib.contextmanager
def real_run(name, folder, *arguments):
    command = ["monarch", "run", "--faults", plan_path(name), GALLERY / f"{name}.py", *arguments]
    with subprocess.Popen(
        [sys.executable, "-m", *command],
        env={**os.environ, "TMPDIR": str(folder), "PYTHONFAULTHANDLER": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_the_readme_shows_every_script_with_its_plan():
    assert {path.stem for path in GALLERY.glob("*.py")} == set(BUGS)
    rows = (GALLERY / "README.md").read_text().splitlines()
    for name in BUGS:
        (fault,) = FaultPlan.load(plan_path(name))
        assert any(f"[{name}.py]" in row and f"`{fault}`" in row for row in rows), name


@each_bug
def test_the_bug_hides_without_faults(name):
    for seed in range(5):
        Simulation(seed).run(program(name, fixed=False))


@each_bug
@pytest.mark.parametrize("seed", range(3))
def test_explore_finds_the_bug_and_shrinks_it_to_one_fault(name, seed):
    kind, symptom = BUGS[name]
    with pytest.raises(Counterexample) as found:
        explore(program(name, fixed=False), runs=200, seed=seed)
    assert [type(fault) for fault in found.value.plan] == [kind]
    assert symptom in str(found.value.error)


@each_bug
def test_explore_passes_the_twin(name):
    report = explore(program(name, fixed=True), runs=200)
    assert report.runs == 200
    assert report.fired_share > 0.5


@each_bug
def test_the_saved_plan_breaks_only_the_bug_in_simulation(name):
    plan = FaultPlan.load(plan_path(name))
    with pytest.raises(Exception) as raised:
        Simulation(faults=plan).run(program(name, fixed=False))
    assert BUGS[name][1] in str(raised.value)
    with Simulation(faults=plan) as sim:
        program(name, fixed=True)()
    assert len(sim.fired) == 1


# On real processes a missing wait needs a GPU, and even there it gives no error.
@pytest.mark.parametrize("name", [name for name in BUGS if name != "missing_stream_wait"])
def test_the_saved_plan_breaks_only_the_bug_on_real_processes(name, tmp_path):
    with real_run(name, tmp_path) as buggy, real_run(name, tmp_path, "--fixed") as twin:
        output, errors = twin.communicate(timeout=60)
        assert (twin.returncode, output.splitlines()[-1:]) == (0, ["ok"]), errors
        assert f" s: {BUGS[name][0].__name__}(" in errors, "the fault never struck"
        if name == "call_cycle":  # only the simulator can tell a deadlock from a long wait
            assert buggy.stdout.readline() == "no vocabulary; asking the coordinator\n"
            with pytest.raises(subprocess.TimeoutExpired):
                buggy.wait(timeout=2)
        else:
            _, errors = buggy.communicate(timeout=60)
            assert buggy.returncode == 1, errors
            assert BUGS[name][1] in errors
