"""`fault_plans`, `SimulationMachine` and `settings`."""

import asyncio
import contextlib
import threading
import time

import hypothesis
import pytest
from hypothesis import Phase, find, given
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule, run_state_machine_as_test
from sim_support import Worker, values, workers

from monarch.actor import SupervisionError, local_host_mesh, proc_mesh
from monarch.sim import (
    AtMessage,
    Crash,
    FaultPlan,
    Hang,
    InCall,
    Partition,
    Raise,
    Simulation,
    SimulationMachine,
    settings,
)
from monarch.sim.strategies import fault_plans

QUICK = settings(max_examples=30, database=None, phases=[Phase.generate, Phase.shrink])


@settings
@given(fault_plans(hosts=2, gpus=3, within=10.0, max_faults=2))
def test_plans_keep_within_their_bounds(plan):
    assert len(plan) <= 2
    for fault in plan:
        assert fault.on["hosts"] < 2 and fault.on.get("gpus", 0) < 3
        assert isinstance(fault.at, AtMessage) or 0 <= fault.at <= 10
        assert not isinstance(fault, Hang | Partition) or fault.duration is not None
        assert not isinstance(fault, Raise)


@QUICK
@given(fault_plans(kinds=[Raise, Hang]))
def test_plans_keep_to_their_kinds(plan):
    assert {type(fault) for fault in plan} <= {Raise, Hang}


def fails(plan):
    with Simulation(faults=plan):
        try:
            values(proc_mesh(hosts=2, gpus=2).spawn("workers", Worker).nap, 30)
        except SupervisionError:
            return True
    return False


def test_a_failing_plan_shrinks_to_one_plain_crash():
    smallest = find(fault_plans(hosts=2, gpus=2), fails, settings=QUICK)
    assert smallest == FaultPlan([Crash({"hosts": 0, "gpus": 0}, AtMessage(1))], seed=0)


def older_mesh_fails(plan, sizes):
    with Simulation(faults=plan):
        hosts = local_host_mesh(1)
        servers = hosts.spawn_procs(sizes, name="servers", escalate=False).spawn("servers", Worker)
        hosts.spawn_procs(sizes, escalate=False).get()
        return servers.nap.call(30).exception() is not None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mesh", [0, "servers"])
def test_plans_reach_each_mesh_that_they_are_told_of(mesh):
    sizes = {"replicas": 2}
    plans = fault_plans(meshes={1: sizes, mesh: sizes}, kinds=[Crash], endpoints=["nap"])
    [fault] = find(plans, lambda plan: older_mesh_fails(plan, sizes), settings=QUICK)
    assert (fault.mesh, fault.on) == (mesh, {"replicas": 0})


@pytest.mark.parametrize(
    ("sizes", "why"),
    [({"replicas": 2}, r"no proc mesh has the dimensions \['gpus'\]"), ({"gpus": 2}, "in mesh 0")],
)
def test_plans_that_are_blind_to_the_program_warn(sizes, why):
    plan = find(fault_plans(kinds=[Crash], endpoints=["nap"]), len, settings=QUICK)
    with pytest.warns(UserWarning, match=f"{why}.*0: servers.*meshes="):
        assert not older_mesh_fails(plan, sizes)


def test_a_fault_that_missed_an_older_mesh_says_so():
    with pytest.warns(UserWarning, match="never fired: 'nap' was called only in mesh 0.*mesh="):
        assert not older_mesh_fails([Crash({"gpus": 0}, InCall("nap"))], {"gpus": 2})


@pytest.mark.parametrize(
    "options",
    [
        *({"hosts": 0}, {"gpus": "2"}, {"within": 0}, {"max_faults": -1}, {"kinds": []}),
        *({"meshes": bad} for bad in ({}, ["a"], {"a": 2}, {"a": {"gpus": 0}}, {-1: {"gpus": 1}})),
        {"meshes": {0: {"gpus": 2}}, "gpus": 2},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        fault_plans(**options)


def test_settings_removes_the_deadline_and_keeps_the_rest():
    hypothesis.settings.register_profile("hasty", deadline=1, max_examples=7)
    before = hypothesis.settings._current_profile  # older versions have no public way to ask
    hypothesis.settings.load_profile("hasty")
    try:
        assert (settings().deadline, settings().max_examples) == (None, 7)
        assert settings(max_examples=3).max_examples == 3
    finally:
        hypothesis.settings.load_profile(before)


def test_hypothesis_sees_the_real_clock_inside_a_simulation():
    drawn = set()

    @hypothesis.settings(deadline=60_000, max_examples=10)
    @given(st.integers())
    def sleep_for_a_day(number):
        drawn.add(number)
        time.sleep(86400)

    Simulation().run(sleep_for_a_day)
    assert len(drawn) == 10


class Counting(SimulationMachine):
    fault_kinds = ()

    @initialize()
    async def start(self):
        assert self.sim.now == 0
        self.counter, self.count = proc_mesh().spawn("counter", Worker), 0

    @rule(seconds=st.integers(0, 86400))
    async def bump(self, seconds):
        await asyncio.sleep(seconds)
        self.count += 1
        assert await self.counter.bump.call_one() == self.count


def run_machine(machine):
    run_state_machine_as_test(machine, settings=settings(parent=QUICK, stateful_step_count=8))


def test_async_rules_and_invariants_run_on_the_virtual_clock():
    seen = []

    class Watched(Counting):
        @invariant()
        async def look(self):
            seen.append((self.count, asyncio.get_running_loop().time() - self.sim.now))

    run_machine(Watched)
    assert max(count for count, _ in seen) > 1
    assert {skew for _, skew in seen} == {0}


def test_a_task_that_a_rule_starts_lives_on_between_rules():
    class Background(Counting):
        @initialize()
        async def start_task(self):
            self.task = asyncio.create_task(asyncio.Event().wait())

        @invariant()
        def still_running(self):
            assert not self.task.cancelled()

    run_machine(Background)


def test_the_machines_own_faults_find_a_bug_and_show_the_step():
    class Fragile(Counting):
        fault_kinds = (Crash,)

    threads, sleep = set(threading.enumerate()), time.sleep
    with pytest.raises(SupervisionError) as caught:
        run_machine(Fragile)
    assert "\n".join(caught.value.__notes__).count("state.sim.inject(Crash(") == 1
    assert (set(threading.enumerate()) - threads, time.sleep) == (set(), sleep)


def test_a_tolerant_machine_passes_under_every_default_kind():
    fired = []

    class Tolerant(SimulationMachine):
        max_faults = 2

        def __init__(self):
            super().__init__()
            self.mesh = workers(hosts=2)

        @rule()
        def bump(self):
            with contextlib.suppress(SupervisionError):
                values(self.mesh.bump)

        def teardown(self):
            fired.append(len(self.sim.fired))
            super().teardown()

    run_machine(Tolerant)
    assert max(fired) == 2


def test_a_machine_that_cannot_be_made_leaves_its_simulation():
    class Broken(Counting):
        def __init__(self):
            super().__init__()
            raise KeyError("oops")

    with pytest.raises(KeyError):
        run_machine(Broken)
    assert Simulation().run(lambda: time.monotonic()) == 0
