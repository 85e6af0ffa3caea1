"""What a search says that it tested, and how it is steered."""

import contextlib
import ctypes
import os
import pickle
import tempfile
from pathlib import Path

import hypothesis
import pytest
from hypothesis import Phase, find, given
from sim_support import Worker, in_actor, python, values, workers, write

from monarch.actor import Actor, SupervisionError, endpoint, proc_mesh, this_host
from monarch.sim import (
    BadGradient,
    Counterexample,
    Crash,
    DiskError,
    HostLoss,
    InCall,
    Inconclusive,
    Simulation,
    explore,
    settings,
    sometimes,
)
from monarch.sim.strategies import fault_plans
from monarch.spmd import setup_torch_elastic_env


class Trainer(Actor):
    @endpoint
    def step(self):
        try:
            return 1
        except MemoryError:
            return "out of memory"

    @endpoint
    def restore(self):
        sometimes("restored")

    def __supervise__(self, failure):
        return "supervised"


def train(on_lost_in_recovery=lambda: None):
    is_resuming = False
    while True:
        procs = proc_mesh(gpus=2, escalate=False)
        try:
            trainers = procs.spawn("trainers", Trainer)
            if is_resuming and trainers.restore.call().exception():
                on_lost_in_recovery()
            return [values(trainers.step) for _ in range(3)]
        except SupervisionError:
            is_resuming = True
        except TimeoutError:
            raise RuntimeError("too slow") from None
        finally:
            procs.stop().get()


def another_program():
    try:
        sometimes("elsewhere")
    except KeyError:
        return "not part of train"


@pytest.mark.parametrize(
    "options",
    [{}, {"jobs": 2}, pytest.param({"isolation": "process"}, marks=pytest.mark.long)],
    ids=str,
)
def test_a_pass_says_what_it_covered(options):
    report = explore(train, 12, kinds=[Crash], max_faults=1, **options)
    runs, _, fired = report
    assert (runs, report.faults_by_kind) == (12, {"Crash": fired})
    assert report.faults_by_place["in step()"] > 0
    assert sum(report.faults_by_place.values()) == fired
    assert [(it.path, it.block, it.text) for it in report.unrun] == [
        (__file__, "except", 'return "out of memory"'),
        (__file__, "__supervise__", 'return "supervised"'),
        (__file__, "except", 'raise RuntimeError("too slow") from None'),
    ]
    assert list(report.sometimes) == ["restored"] and report.sometimes["restored"] > 0
    assert f"test_report.py:{report.unrun[0].line}, in except" in str(report)
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


def test_unwinding_a_dead_proc_runs_none_of_its_recovery_code():
    def doomed():
        try:
            os._exit(1)
        finally:
            print("cleaning up")

    def program():
        workers(escalate=False).run.call(doomed).exception()

    assert [it.text for it in explore(program, 1).unrun] == ['print("cleaning up")']


def test_a_state_that_no_run_reaches_is_an_error():
    with pytest.raises(Inconclusive, match=r"no run reached sometimes\('restored'\)") as raised:
        explore(train, 3, max_faults=0)
    assert raised.value.report.runs == 3
    with pytest.raises(Inconclusive, match="'shard 1'"):
        explore(lambda: [sometimes(f"shard {n}", n == 0) for n in range(2)], 1)


SCRIPT = """
    import recovery
    from recovery import Base, resume as go_on
    from monarch.actor import endpoint, proc_mesh
    from monarch.sim import Inconclusive, explore

    class Trainer(Base):
        @endpoint
        def step(self):
            pass

    def program():
        try:
            proc_mesh(escalate=False).spawn("trainer", Trainer).step.call().get()
        except KeyError:
            go_on(), recovery.reshard()
        except RuntimeError:
            pass

    for jobs in (1, 2):
        try:
            explore(program, 12, jobs=jobs)
        except Inconclusive as error:
            print(list(error.report.sometimes), [it.text for it in error.report.unrun])
"""
RECOVERY = """
    from monarch.actor import Actor
    from monarch.sim import sometimes

    class Base(Actor):
        def __supervise__(self, failure):
            return True

    def resume():
        sometimes(name="resumed")

    def reshard():
        sometimes("resharded")

    def unused():
        sometimes("unused")
"""


def test_the_report_follows_a_script_into_its_other_files_with_any_number_of_jobs(tmp_path):
    write(tmp_path / "recovery.py", RECOVERY)
    done = python(write(tmp_path / "train.py", SCRIPT), cwd=tmp_path)
    expected = "['resumed', 'resharded'] ['return True', 'go_on(), recovery.reshard()']"
    assert done.stdout.splitlines() == [expected] * 2, done.stderr


def test_sometimes_does_nothing_outside_a_simulation():
    class Costly:
        def __bool__(self):
            raise AssertionError

    assert sometimes("anything", Costly()) is None


def on_this_host():
    values(this_host().spawn_procs({"gpus": 1}).spawn("workers", Worker).bump)


@pytest.mark.parametrize(
    ("program", "kind", "why"),
    [
        (lambda: None, Crash, "made no proc mesh"),
        (on_this_host, HostLoss, "share the controller's host"),
        (on_this_host, DiskError, "no proc made a write"),
        (on_this_host, BadGradient, "no proc made a backward pass"),
    ],
)
def test_a_search_that_can_place_no_fault_says_why(program, kind, why):
    with pytest.raises(
        Inconclusive, match=f"no fault could be placed:\n  {kind.__name__}: .*{why}"
    ):
        explore(program, 5, kinds=[kind])
    assert explore(program, 5, max_faults=0).runs == 5
    with pytest.raises(ValueError, match=why):
        fault_plans(program, kinds=[kind]).validate()


def test_plans_name_none_of_our_endpoints():
    def program():
        with contextlib.suppress(SupervisionError):
            setup_torch_elastic_env(procs := proc_mesh(gpus=2, escalate=False))
            values(procs.spawn("workers", Worker).bump)

    places = explore(program, 30, kinds=[Crash]).faults_by_place
    assert [place for place in places if place.startswith("in ")] == ["in bump()"]


def test_a_file_that_no_fault_can_tear_is_named():
    def save():
        Path(tempfile.gettempdir(), "seen").write_text("x")
        libc = ctypes.CDLL(None)
        libc.close(libc.creat(os.fsencode(Path(tempfile.gettempdir(), "data.h5")), 0o600))

    assert explore(lambda: in_actor(save), 1).untorn == ["data.h5"]


def test_guidance_aims_a_second_fault_at_the_recovery():
    with pytest.raises(Counterexample) as found:
        explore(lambda: train(lambda: 1 / 0), 40, kinds=[Crash])
    assert found.value.plan[-1].at == InCall("restore")


def test_fault_plans_learns_a_program():
    def program():
        proc_mesh(gpus=1, escalate=False).spawn("idle", Worker)
        with contextlib.suppress(SupervisionError):
            procs = this_host().spawn_procs({"replicas": 3}, name="pool", escalate=False)
            values(procs.spawn("workers", Worker).nap, 500)

    plans = fault_plans(program, kinds=[Crash], max_faults=1)
    plainest = hypothesis.settings(phases=[Phase.generate, Phase.shrink])
    [in_call] = find(
        plans, lambda plan: any(type(it.at) is InCall for it in plan), settings=plainest
    )
    assert in_call == Crash({"replicas": 0}, InCall("nap"), mesh="pool")
    fired = []

    @settings(max_examples=30)
    @given(plans.filter(len))
    def run(plan):
        (sim := Simulation(faults=plan)).run(program)
        fired.append(bool(sim.fired))

    run()
    assert sum(fired) > len(fired) / 2


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [([train], {"gpus": 2}, "not both"), ([3], {}, "function"), ([], {"gpu": 2}, "gpu only")],
)
def test_fault_plans_refuses_a_mix_of_its_forms(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fault_plans(*arguments, **options)
