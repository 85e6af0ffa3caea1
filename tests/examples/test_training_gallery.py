"""Every claim of examples/gallery/training/README.md."""

import importlib
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from monarch.sim import BadGradient, Counterexample, DiskError, FaultPlan, Simulation, explore

pytestmark = pytest.mark.long

GALLERY = Path(__file__).parents[2] / "examples" / "gallery" / "training"
SYMPTOMS = {
    "survivors_disagree": "the ranks resume from different steps",
    "missing_barrier": "the checkpoint lacks a shard",
    "lone_sigterm": "instead",
    "full_disk": "torch.load",
    "lone_nan": "the shards have had",
    "early_pointer": "the latest checkpoint is unfinished",
    "no_fsync": "JSONDecodeError",
}
KINDS = {"full_disk": [DiskError], "lone_nan": [BadGradient]}
each_bug = pytest.mark.parametrize("name", SYMPTOMS)


def program(name, fixed):
    return partial(importlib.import_module(f"gallery.training.{name}").main, fixed)


def options(name):
    return {"durability": "fsync"} if name == "no_fsync" else {}


def plan_path(name):
    return GALLERY / "plans" / f"{name}.json"


def test_the_readme_shows_every_script_with_its_plan():
    assert {path.stem for path in GALLERY.glob("*.py")} == set(SYMPTOMS)
    rows = (GALLERY / "README.md").read_text().splitlines()
    for name in SYMPTOMS:
        (fault,) = FaultPlan.load(plan_path(name))
        assert any(f"[{name}.py]" in row and f"`{fault}`" in row for row in rows), name


@each_bug
def test_explore_finds_the_bug_and_shrinks_it_to_one_fault(name):
    with pytest.raises(Counterexample) as found:
        explore(program(name, fixed=False), kinds=KINDS.get(name), **options(name))
    assert len(found.value.plan) == 1
    assert SYMPTOMS[name] in str(found.value.error)


@each_bug
def test_explore_passes_the_twin(name):
    report = explore(program(name, fixed=True), 80, kinds=KINDS.get(name), **options(name))
    assert report.runs == 80 and report.fired_share > 0.5


@each_bug
def test_the_saved_plan_breaks_only_the_bug(name):
    plan = FaultPlan.load(plan_path(name))
    with pytest.raises(Exception, match=SYMPTOMS[name]):
        Simulation(faults=plan, **options(name)).run(program(name, fixed=False))
    (sim := Simulation(faults=plan, **options(name))).run(program(name, fixed=True))
    assert len(sim.fired) == 1


def test_a_nan_breaks_only_the_bug_on_real_processes():
    command = [sys.executable, "-m", "monarch", "run", "--faults", plan_path("lone_nan")]
    run = partial(subprocess.run, capture_output=True, text=True, timeout=300)
    bug, twin = (run([*command, GALLERY / "lone_nan.py", *flag]) for flag in ([], ["--fixed"]))
    assert bug.returncode == 1 and SYMPTOMS["lone_nan"] in bug.stderr
    assert (twin.returncode, twin.stdout) == (0, "ok\n") and "BadGradient(" in twin.stderr
