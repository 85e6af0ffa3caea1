"""Files that an earlier release wrote, which name Monarch's classes by their private modules."""

import json
from pathlib import Path

import pytest

from monarch.job import job_load, job_loads
from monarch.sim import FaultPlan
from release import stored

FIXTURES = Path(__file__).parents[1] / "fixtures"
PLAN = FIXTURES / "fault_plan_errors_e0ab8b4.json"
JOB = FIXTURES / "custom_job_e0ab8b4.json"


def test_a_plan_that_raises_our_own_exceptions_opens_whole():
    plan = FaultPlan.load(PLAN)
    assert plan == stored.plan()
    assert [(type(it.error), it.error.args) for it in plan] == [
        (type(error), error.args) for error in stored.errors()
    ]


def test_that_plan_can_be_saved_again(tmp_path):
    FaultPlan.load(PLAN).save(tmp_path / "plan.json")
    assert FaultPlan.load(tmp_path / "plan.json") == stored.plan()


def check_whole(job):
    assert type(job) is stored.KeepsakeJob
    assert (job.active, job.allocation, job.meshes) == (True, "granted", {"trainers": 2})
    assert job.keepsakes == stored.keepsakes()
    # An Extent equals a dict, and a ProcEvent equals a tuple.
    assert list(map(type, job.keepsakes.values())) == list(map(type, stored.keepsakes().values()))


def test_a_custom_job_opens_whole_and_can_be_killed():
    job = job_load(JOB)
    check_whole(job)
    job.kill()
    assert (job.active, job.allocation) == (False, None)


@pytest.mark.parametrize("index", [0, 1], ids=["pickle", "cloudpickle"])
def test_each_of_its_pickles_opens_alone(index):
    """Loading falls back from one to the next, which would hide a broken one."""
    fields = json.loads(JOB.read_text())
    check_whole(job_loads(json.dumps(fields | {"pickles": [fields["pickles"][index]]})))
