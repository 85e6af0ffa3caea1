"""`monarch run --faults` on a job's workers. The outcomes are those of local hosts."""

import json
import os
import textwrap
from pathlib import Path

import pytest
from lifecycle.support import SHORT_TIMEOUT_S
from stepping import STEPS

from jobs.support import TOKEN, python
from monarch.sim import Crash, Disconnect, FaultPlan, Hang, HostLoss, InCall, Partition, Raise

ON_THE_JOB = textwrap.dedent(STEPS).replace(
    "mesh = proc_mesh(hosts=2, gpus=1)",
    "from monarch.job import job_load\nmesh = job_load().state().a.spawn_procs(escalate=False)",
)
assert "job_load" in ON_THE_JOB
WHERE = {"hosts": 1}, InCall("step", 2)


@pytest.fixture(scope="module")
def applied(tmp_path_factory, certificates):
    """The workers start under a plan, which must not outlast that run."""
    folder = tmp_path_factory.mktemp("applied")
    (folder / "steps.py").write_text(ON_THE_JOB)
    (folder / "start.py").write_text(
        f"from monarch.job import ProcessJob\nProcessJob({{'a': 2}}, **{certificates[0]}).state()"
    )
    FaultPlan([Crash(*WHERE)]).save(folder / "plan.json")
    options = {"cwd": folder, "env": os.environ | {"MONARCH_TOKEN": TOKEN}}
    try:
        python("-m", "monarch", "run", "--faults", "plan.json", "start.py", **options)
        yield folder
    finally:
        python("-m", "monarch", "kill", **options)


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "outcomes", "least_s"),
    [
        (Crash(*WHERE), [1, "lost", "lost", 1], 0),
        (HostLoss(*WHERE), [1, "lost", "lost", 1], 0.5),
        (Hang(*WHERE, duration=0.6), [1, 2, 3, 1], 0.5),
        (Partition(*WHERE, duration=0.6), [1, 2, 3, 1], 0.5),
        (Disconnect(*WHERE), [1, 2, 3, 1], 0),
        (Raise(*WHERE, error=KeyError("lost")), [1, "KeyError", 2, 1], 0),
    ],
    ids=["crash", "host-loss", "hang", "partition", "disconnect", "raise"],
)
def test_a_fault_reaches_the_workers(applied, fault, outcomes, least_s):
    FaultPlan([fault]).save("plan.json")
    liveness = f"{SHORT_TIMEOUT_S}s" if isinstance(fault, HostLoss) else "30s"
    arguments = ["run", "--faults", Path("plan.json").absolute(), "steps.py", liveness]
    done = python("-m", "monarch", *arguments, cwd=applied)
    attempts = json.loads(done.stdout)
    assert [outcome for outcome, _ in attempts] == outcomes
    assert attempts[1][1] >= least_s
    assert f" s: {fault}" in done.stderr


@pytest.mark.long
def test_a_later_run_with_no_plan_is_undisturbed(applied):
    attempts = json.loads(python("steps.py", "30s", cwd=applied).stdout)
    assert [outcome for outcome, _ in attempts] == [1, 2, 3, 1]
