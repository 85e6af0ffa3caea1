"""`__cleanup__`, and the other finalizers that a stop must run."""

import os

import pytest

from lifecycle.actors import (
    PATIENCE_S,
    AsyncTidy,
    Clumsy,
    Owner,
    Reporter,
    Slow,
    Tidy,
    Unborn,
    Worker,
    Writer,
    abort,
)
from lifecycle.support import crash, enter, kill, lost, values, wait_for_output
from monarch import config
from monarch.actor import context, shutdown_context, this_host

either_tidy = pytest.mark.parametrize("Class", [Tidy, AsyncTidy])


@either_tidy
def test_a_stop_cleans_up_once(backend, journal, Class):
    procs = backend.proc_mesh(gpus=2)
    actors = procs.spawn("tidy", Class, journal)
    actors.stop().get()
    assert journal.lines() == ["tidy cleanup NoneType"] * 2
    actors.stop().get()
    procs.stop().get()
    assert len(journal.lines()) == 2


@either_tidy
def test_a_failure_passes_its_exception(backend, journal, Class):
    crash(backend.proc_mesh(gpus=1).spawn("tidy", Class, journal))
    assert journal.lines() == ["tidy cleanup ValueError"]


def test_an_abort_passes_an_exception_too(backend, journal):
    lost(backend.proc_mesh(gpus=1).spawn("tidy", Tidy, journal).run.call(abort))
    assert journal.lines() == ["tidy cleanup SupervisionError"]


def test_an_actor_that_stops_itself_replies_and_is_no_fault(backend, journal):
    actor = backend.proc_mesh(gpus=1, escalate=True).spawn("tidy", Tidy, journal)
    assert values(actor.run, lambda: context().actor_instance.stop("finished")) == [None]
    assert "stopped: finished" in str(lost(actor.bump.call()))
    assert journal.lines() == ["tidy cleanup NoneType"]


def test_no_cleanup_after_a_failed_init_or_a_death(isolated_backend, journal):
    procs = isolated_backend.proc_mesh(gpus=2)
    lost(procs.slice(gpus=0).spawn("unborn", Unborn, journal).bump.call())
    kill(procs.slice(gpus=1).spawn("tidy", Tidy, journal))
    procs.stop().get()
    assert journal.lines() == []


def test_endpoints_are_cancelled_before_cleanup_and_other_tasks_after(backend, journal):
    actor = backend.proc_mesh(gpus=1).spawn("tidy", AsyncTidy, journal)
    lingering, _ = enter(actor.linger)
    actor.stop().get()
    expected = ["endpoint cancelled", "tidy cleanup NoneType", "background cancelled"]
    assert journal.lines() == expected
    assert "stopped" in str(lost(lingering))


def test_an_error_in_cleanup_is_shown_and_the_stop_succeeds(backend, capfd):
    backend.proc_mesh(gpus=1, escalate=True).spawn("clumsy", Clumsy).stop().get()
    wait_for_output(backend, lambda _, err: "OSError: disk full" in err)
    assert 'raise OSError("disk full")' in capfd.readouterr().err


def test_cleanup_is_limited_by_its_setting(isolated_backend, capfd):
    config.configure(cleanup_timeout="200ms", stop_timeout="60s")
    procs = isolated_backend.proc_mesh(gpus=1)
    procs.spawn("slow", Slow).get().stop().get(PATIENCE_S)
    wait_for_output(isolated_backend, lambda _, err: "cleanup_timeout" in err)
    assert "cleanup_timeout" in capfd.readouterr().err
    procs.stop().get(PATIENCE_S)


def test_cleanup_can_call_other_actors(backend):
    peer = backend.proc_mesh(gpus=1).spawn("peer", Worker).get()  # cleanup has only seconds
    procs = backend.proc_mesh(gpus=1)
    procs.spawn("reporter", Reporter, peer)
    procs.stop().get()
    assert values(peer.bump) == [2]


@pytest.mark.parametrize("first_on_its_proc", [True, False])
@pytest.mark.parametrize("by", ["procs", "context", "owner"])
def test_stop_runs_every_finalizer(real_backend, journal, tmp_path, by, first_on_its_proc):
    owner = this_host().spawn_procs().spawn("owner", Worker)

    def start():
        procs = this_host().spawn_procs()
        if not first_on_its_proc:
            procs.spawn("first", Worker)
        procs.spawn("writer", Writer, journal, tmp_path / "data").get()
        return procs

    if by == "owner":
        values(owner.run, start)
        owner.stop().get()
    else:
        procs = start()
        (procs.stop() if by == "procs" else shutdown_context()).get()
    assert journal.lines() == ["tidy cleanup NoneType", "atexit"]
    assert (tmp_path / "data").read_text() == "unflushed"


def test_a_stuck_child_leaves_its_owner_time_to_clean_up(isolated_backend, journal):
    config.configure(stop_timeout="2s" if isolated_backend.sim else "10s")  # a share is the owner's
    procs = this_host().spawn_procs()
    owner = procs.spawn("owner", Owner, journal, "owner")
    _, pid = enter(owner.adopt.call_one(Worker).get().hang)
    procs.stop().get(PATIENCE_S)
    assert journal.lines() == ["owner cleanup NoneType"]
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
