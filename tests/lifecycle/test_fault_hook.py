"""Failures that reach the controller: the hook, and what `escalate=False` does instead."""

import threading
import time

import pytest

import monarch.actor
from lifecycle.actors import BadInit, Owner, Worker
from lifecycle.support import crash, lost, printed, until, values
from monarch.actor import this_host, unhandled_fault_hook
from monarch.sim import Simulation, UnhandledFailure

FAILED = "and all its descendants have failed:"


def test_a_hook_that_returns_drops_the_fault(backend, faults, capfd):
    workers = backend.proc_mesh(gpus=2, escalate=True).spawn("workers", Worker)
    crash(workers.slice(gpus=1))
    assert faults.take().crashed_ranks == [1]
    lost(workers.bump.call())
    workers.stop().get()
    assert not faults
    assert capfd.readouterr().err == ""


def test_the_hook_is_looked_up_afresh_and_may_call_actors(backend, faults):
    workers = backend.proc_mesh(gpus=3, escalate=True).spawn("workers", Worker)
    crash(workers.slice(gpus=0))
    faults.take()
    monarch.actor.unhandled_fault_hook = lambda failure: faults.append(
        (failure.crashed_ranks, values(workers.slice(gpus=2).bump), threading.current_thread())
    )
    crash(workers.slice(gpus=1))
    ranks, counts, thread = faults.take()
    assert (ranks, counts) == ([1], [1])
    assert backend.sim or thread is not threading.main_thread()


def test_the_default_hook_raises_in_a_simulated_controller(capfd):
    monarch.actor.unhandled_fault_hook = unhandled_fault_hook
    with pytest.raises(UnhandledFailure, match="ValueError: boom") as caught, Simulation():
        this_host().spawn_procs().spawn("worker", Worker).boom.broadcast()
        time.sleep(60)
    assert caught.value.failure.mesh_name.startswith("worker")
    assert FAILED in capfd.readouterr().err


def test_the_default_hook_raises_again_when_a_replacement_fails():
    monarch.actor.unhandled_fault_hook = unhandled_fault_hook
    with Simulation():
        actor = this_host().spawn_procs().spawn("worker", Worker)
        for _ in range(2):
            actor.boom.broadcast()
            with pytest.raises(UnhandledFailure):
                time.sleep(60)
            actor = actor.replace_failed().get()


@pytest.mark.parametrize("wait", ["time.sleep(60)", "asyncio.run(asyncio.sleep(60))"])
def test_the_default_hook_interrupts_a_real_controller(script, wait):
    code, out, err = script(f"""
        atexit.register(print, "atexit ran")
        this_host().spawn_procs({{"gpus": 2}}).spawn("workers", Worker).boom.broadcast()
        {wait}
    """).finish()
    assert code != 0
    assert out == "atexit ran\n"
    assert FAILED in err
    assert "ValueError: boom" in err
    assert err.splitlines().count("KeyboardInterrupt") == 1


def test_a_hook_that_raises_interrupts_and_both_errors_are_shown(script):
    code, out, err = script("""
        monarch.actor.unhandled_fault_hook = lambda failure: 1 / 0
        workers = this_host().spawn_procs({"gpus": 2}).spawn("workers", Worker)
        try:
            workers.slice(gpus=0).boom.broadcast()
            time.sleep(60)
        except KeyboardInterrupt:
            print(workers.slice(gpus=1).bump.call_one().get())
    """).finish()
    assert (code, out) == (0, "1\n")
    assert "ValueError: boom" in err
    assert "ZeroDivisionError" in err


def test_without_escalation_a_failure_that_nobody_saw_is_printed_once(backend, capfd):
    procs = backend.proc_mesh(gpus=1)
    procs.spawn("worker", Worker).boom.broadcast()
    until(lambda: printed(2))
    procs.stop().get()
    err = capfd.readouterr().err
    assert err.count(FAILED) == 1
    assert 'raise ValueError("boom")' in err


def test_without_escalation_a_failure_that_a_caller_saw_is_not_printed(backend, capfd):
    procs = backend.proc_mesh(gpus=1)
    crash(procs.spawn("worker", Worker))
    procs.stop().get()
    assert capfd.readouterr().err == ""


def test_without_escalation_an_owner_outlives_its_child(backend, journal):
    owner = backend.proc_mesh(gpus=1, escalate=True).spawn("owner", Owner, journal)
    crash(owner.adopt.call_one(Worker, procs=backend.proc_mesh(gpus=1)).get())
    assert values(owner.child_survives, "bump") == [False]
    assert values(owner.bump) == [1]


def test_a_failed_init_reaches_the_owner_though_nobody_calls(backend, faults):
    backend.proc_mesh(gpus=2, escalate=True).spawn("loaders", BadInit, 1)
    failure = faults.take()
    assert failure.crashed_ranks == [1]
    assert 'raise ValueError("no such checkpoint")' in failure.report()


def test_a_failed_init_fails_initialized_and_calls_but_not_get(backend):
    loaders = backend.proc_mesh(gpus=2).spawn("loaders", BadInit, 1)
    assert loaders.get() is loaders
    assert "no such checkpoint" in str(lost(loaders.initialized))
    assert "no such checkpoint" in str(lost(loaders.pid.call()))
    assert values(loaders.slice(gpus=0).bump) == [1]


@pytest.mark.parametrize("procs", ["proc_mesh(gpus=2)", "this_host().spawn_procs({'gpus': 2})"])
@pytest.mark.parametrize("wait", ["", ".get()"], ids=["at once", "once ready"])
def test_a_failed_init_is_shown_by_a_script_that_then_ends(script, procs, wait):
    _, _, err = script(f"{procs}.spawn('loaders', BadInit, 1){wait}").finish()
    assert err.count('raise ValueError("no such checkpoint")') == 1
