"""`explore` and `check_determinism`, on programs with planted bugs."""

import asyncio
import contextlib
import gc
import itertools
import os
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest
from sim_support import AsyncWorker, Worker, in_actor, values, workers

import monarch.sim
from monarch.actor import Channel, SupervisionError, proc_mesh
from monarch.sim import (
    Counterexample,
    Crash,
    Deadlock,
    FaultPlan,
    Hang,
    InCall,
    Nondeterminism,
    Raise,
    Simulation,
    check_determinism,
    explore,
)


def fragile():
    mesh = proc_mesh(gpus=3).spawn("workers", Worker)
    for _ in range(4):
        values(mesh.bump)


def robust():
    with contextlib.suppress(SupervisionError):
        fragile()


def save(path):
    path.write_text("x" * 10_000)


def torn_checkpoint():
    path = Path(tempfile.gettempdir(), "checkpoint")
    with contextlib.suppress(SupervisionError):
        proc_mesh().spawn("saver", Worker).run.call_one(save, path).get()
    assert not path.exists() or len(path.read_text()) == 10_000, "torn"


def retried_update():
    with contextlib.suppress(SupervisionError):
        counter = proc_mesh().spawn("counter", Worker)
        try:
            count = counter.bump.call_one().get(timeout=5)
        except TimeoutError:
            count = counter.bump.call_one().get()
        assert count == 1, "applied twice"


def found(program, *args, **options):
    with pytest.raises(Counterexample) as caught:
        explore(program, *args, **options)
    return caught.value


def test_a_robust_program_passes_with_a_report():
    report = explore(robust, 30)
    assert report.runs == 30
    assert 0.5 < report.fired_share <= 1
    assert f"{report.fired_share:.0%}" in str(report)


@pytest.mark.parametrize("seed", range(4))
def test_a_find_shrinks_to_one_plain_crash(seed):
    find = found(fragile, seed=seed)
    [fault] = find.plan
    assert (type(fault), fault.on) == (Crash, {"hosts": 0, "gpus": 0})
    assert (find.plan.seed, find.plan.schedule) == (0, ())
    assert isinstance(find.error, SupervisionError)


def test_a_torn_checkpoint_shrinks_to_its_first_write():
    find = found(torn_checkpoint)
    assert find.plan == FaultPlan([Crash({"hosts": 0, "gpus": 0}, InCall("run"))], seed=0)
    assert "torn" in str(find)


def test_a_hang_shrinks_to_the_shortest_that_outlasts_the_timeout():
    [fault] = found(retried_update, kinds=[Hang]).plan
    assert (type(fault), fault.duration) == (Hang, 8)


def test_a_bug_that_needs_two_faults_keeps_both():
    def one_retry():
        with contextlib.suppress(SupervisionError):
            return values(proc_mesh().spawn("workers", Worker).nap, 1)
        values(proc_mesh().spawn("workers", Worker).nap, 1)

    assert [type(fault) for fault in found(one_retry, kinds=[Crash]).plan] == [Crash, Crash]
    assert explore(one_retry, 20, kinds=[Crash], max_faults=1).faults_fired


def test_a_race_is_found_with_no_fault_at_all():
    def race():
        early, late = workers(), workers()
        first = early.nap.call_one(0)
        time.sleep(0.005)
        assert late.nap.call_one(0).get() > first.get()

    plan = found(race, max_faults=0).plan
    assert (plan.faults, len(plan.schedule)) == ((), 1)


def test_the_command_replays_the_failure():
    find = found(torn_checkpoint, call_time=0.5)
    assert find.command in str(find)
    with pytest.raises(AssertionError, match="torn"):
        eval(find.command, {**vars(monarch.sim), "torn_checkpoint": torn_checkpoint})


def test_a_program_that_fails_clean_is_reported_at_once():
    async def broken():
        print("last words")
        await asyncio.sleep(1)
        raise KeyError("oops")

    find = found(broken)
    assert (find.plan.faults, find.report.runs, type(find.error)) == ((), 1, KeyError)
    assert "last words" in str(find)


def test_raise_is_tried_only_on_request():
    assert [type(fault) for fault in found(robust, kinds=[Raise]).plan] == [Raise]


def wait_for_a_reply(poll_s):
    port, receiver = Channel.open()
    proc_mesh().spawn("workers", Worker).run.call(lambda port: port.send(time.sleep(1)), port)
    reply = receiver.recv()
    while True:
        with contextlib.suppress(TimeoutError):
            return reply.get(timeout=poll_s)


@pytest.mark.parametrize(
    ("poll_s", "error"), [(None, Deadlock), (60, TimeoutError)], ids=["blocking", "polling"]
)
def test_a_run_that_never_ends_is_a_find(poll_s, error):
    program = partial(wait_for_a_reply, poll_s)
    find = found(program, kinds=[Crash])
    assert type(find.error) is error
    with pytest.raises(error):
        eval(find.command, {**vars(monarch.sim), "program": program})


def test_a_run_that_spins_uses_up_its_events():
    def program():
        try:
            values(proc_mesh().spawn("workers", Worker).bump)
        except SupervisionError:
            in_actor(lambda: [time.sleep(0) for _ in itertools.count()])

    assert "events without an end" in str(found(program, kinds=[Crash], max_faults=1).error)


def test_two_jobs_find_the_same_as_one():
    alone, together = (found(retried_update, jobs=jobs) for jobs in (1, 2))
    assert (together.plan, together.report) == (alone.plan, alone.report)


def test_writing_outside_tmp_path_is_a_warning(tmp_path, recwarn):
    explore(lambda: in_actor(save, Path(tempfile.gettempdir(), "inside")), 2, max_faults=0)
    assert not recwarn
    with pytest.warns(match="wrote to .*outside"):
        explore(lambda: in_actor(save, tmp_path / "outside"), 2, max_faults=0)


def test_removing_an_earlier_simulations_folder_is_not_the_programs_write(recwarn):
    earlier = [Simulation()]
    earlier[0].run(lambda: tempfile.gettempdir())

    def collect_it():
        earlier.clear()
        gc.collect()

    explore(collect_it, 1)
    assert [str(warning.message) for warning in recwarn] == []


def test_a_failure_that_does_not_repeat_is_nondeterminism():
    runs = itertools.count()
    with pytest.raises(Nondeterminism, match="carries over"):
        explore(lambda: 1 / (next(runs) - 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"program": None}, "function"),
        ({"runs": 0}, "runs"),
        ({"jobs": 0}, "jobs"),
        ({"max_faults": -1}, "max_faults"),
        ({"seed": "x"}, "seed"),
        ({"kinds": ["crash"]}, "kinds"),
        ({"faults": []}, "chooses the faults"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        explore(**{"program": robust, **options})


@pytest.mark.parametrize("search", [explore, check_determinism])
def test_a_search_cannot_start_inside_a_simulation(search):
    with Simulation(), pytest.raises(RuntimeError, match="do not nest"):
        search(robust)


def test_check_determinism_passes_a_program_that_uses_virtual_chance():
    async def jittery():
        await asyncio.sleep(random.random())
        return os.urandom(4), time.time()

    assert check_determinism(lambda: values(workers(AsyncWorker, gpus=3).run, jittery), 5) is None


def test_check_determinism_names_the_first_event_that_set_order_changes():
    def by_set_order():
        procs = proc_mesh()
        for name in {f"actor{n}" for n in range(12)}:
            values(procs.spawn(name, Worker).bump)

    with pytest.raises(Nondeterminism, match=r"(?s)differ at event \d+.*here:.*actor.*there:"):
        check_determinism(by_set_order)


def test_check_determinism_compares_results():
    with pytest.raises(Nondeterminism, match="two results"):
        check_determinism(lambda: hash("text"))
