"""The ownership tree: who hears of a failure, how often, and what follows."""

import os
import signal
import sys

import pytest

from lifecycle.actors import PATIENCE_S, AsyncSupervisor, Owner, Supervisor, Tidy, Worker, abort
from lifecycle.support import crash, enter, exists, kill, lost, until, values
from monarch.actor import ActorError, Channel, MeshFailure, endpoint, this_host, this_proc

either_supervisor = pytest.mark.parametrize("Class", [Supervisor, AsyncSupervisor])


def supervised(backend, Class, journal, verdict=True, gpus=2):
    """A supervisor, its children, and a receiver of what its `__supervise__` is given."""
    port, heard = Channel.open()
    boss = backend.proc_mesh(gpus=1, escalate=True).spawn("boss", Class, journal, port, verdict)
    procs = backend.proc_mesh(gpus=gpus, escalate=True)
    return boss, boss.adopt.call_one(Worker, procs=procs).get().flatten("gpus"), heard


def test_an_error_that_has_a_caller_is_no_failure(backend, faults):
    actor = backend.proc_mesh(gpus=1, escalate=True).spawn("worker", Worker)
    with pytest.raises(ActorError, match="boom"):
        actor.boom.call_one().get()
    assert values(actor.bump) == [1]
    assert not faults


def test_a_failure_spares_other_ranks_and_siblings(backend):
    procs = backend.proc_mesh(gpus=2)
    workers, siblings = procs.spawn("workers", Worker), procs.spawn("siblings", Worker)
    assert values(siblings.bump) == [1, 1]
    error = crash(workers.slice(gpus=1))
    assert isinstance(error, RuntimeError)
    assert str(error).startswith("Endpoint call workers.pid() failed, The actor <root>.<")
    assert lost(workers.echo.call(0)).rank == 1
    assert values(workers.slice(gpus=0).bump) == [1]
    assert values(siblings.bump) == [2, 2]


def test_pending_calls_fail_with_their_actor(backend):
    actor = backend.proc_mesh(gpus=1).spawn("worker", Worker)
    held, gate = enter(actor.hold)
    actor.boom.broadcast()
    queued = [actor.bump.call_one(), actor.bump.call(), actor.bump.choose(), *actor.bump.stream()]
    gate.send("done")
    assert held.get() == "done"
    for future in queued:
        assert "ValueError: boom" in str(lost(future))


def test_a_broadcast_to_a_failed_rank_raises_after_reaching_the_others(backend):
    workers = backend.proc_mesh(gpus=2).spawn("workers", Worker)
    crash(workers.slice(gpus=0))
    with pytest.raises(RuntimeError, match="boom"):
        workers.bump.broadcast()
    assert values(workers.slice(gpus=1).bump) == [2]


def test_a_broadcast_that_bounces_fails_a_sender_that_is_not_the_owner(backend, faults):
    target = backend.proc_mesh(gpus=1).spawn("target", Worker)
    sender = backend.proc_mesh(gpus=1, escalate=True).spawn("sender", Worker)
    crash(target)
    sender.run.broadcast(lambda: target.bump.broadcast())
    failure = faults.take()
    assert failure.mesh_name.startswith("sender")
    assert "target" in failure.report()


def test_a_proc_refuses_spawns_until_its_failed_mesh_is_stopped(backend):
    procs = backend.proc_mesh(gpus=1)
    failed = procs.spawn("failed", Worker)
    crash(failed)
    refused = procs.spawn("refused", Worker)
    assert "error spawning actor mesh" in str(lost(refused.initialized))
    assert "error spawning actor mesh" in str(lost(refused.bump.call()))
    failed.stop().get()
    assert values(procs.spawn("welcome", Worker).bump) == [1]


def test_the_controllers_proc_never_refuses_spawns(isolated_backend):
    procs = this_proc(escalate=False)
    crash(procs.spawn("failed", Worker))
    assert values(procs.spawn("welcome", Worker).bump) == [1]


def raise_base_exception():
    raise KeyboardInterrupt("from the endpoint")


@pytest.mark.parametrize(
    ("function", "cause"),
    [(abort, "out of patience"), (sys.exit, "SystemExit"), (raise_base_exception, "Interrupt")],
)
def test_what_fails_an_actor_despite_a_caller(backend, faults, function, cause):
    actor = backend.proc_mesh(gpus=1, escalate=True).spawn("worker", Worker)
    assert cause in str(lost(actor.run.call_one(function)))
    assert cause in faults.take().report()


@either_supervisor
def test_the_owner_gets_a_mesh_failure(backend, journal, Class):
    boss, children, heard = supervised(backend, Class, journal)
    crash(children.slice(gpus=1))
    failure = heard.recv().get(PATIENCE_S)
    assert isinstance(failure, MeshFailure)
    assert not isinstance(failure, BaseException)
    assert failure.mesh_name.startswith("child")
    assert failure.crashed_ranks == [1]
    prefix = f"MeshFailure(mesh_name={failure.mesh_name}, crashed_ranks=[1], event="
    assert str(failure).startswith(prefix)
    first_line, cause = failure.report().split("\n", 1)
    assert first_line.startswith(f"The actor <root>.<lifecycle.actors.{Class.__name__} boss")
    assert first_line.endswith("'gpus': 1/2}> and all its descendants have failed:")
    assert 'raise ValueError("boom")' in cause
    assert values(boss.failure_count) == [1]


@either_supervisor
def test_each_failed_rank_is_supervised_once_even_if_a_caller_caught_it(backend, journal, Class):
    boss, _, heard = supervised(backend, Class, journal, gpus=3)
    assert values(boss.child_survives, "run", sys.exit) == [False]
    ranks = [heard.recv().get(PATIENCE_S).crashed_ranks for _ in range(3)]
    assert sorted(ranks) == [[0], [1], [2]]
    assert values(boss.child_survives, "bump") == [False]
    values(boss.stop_child)
    assert values(boss.failure_count) == [3]
    if Class is AsyncSupervisor:
        assert journal.lines() == ["enter", "leave"] * 3


@either_supervisor
@pytest.mark.parametrize("verdict", [None, KeyError("bad supervisor")], ids=["falsy", "raises"])
def test_an_unhandled_failure_fails_the_owner(backend, journal, faults, Class, verdict):
    boss, children, _ = supervised(backend, Class, journal, verdict)
    children.slice(gpus=0).boom.broadcast()
    failure = faults.take()
    assert failure.mesh_name.startswith("boss")
    assert "ValueError: boom" in failure.report()
    assert ("bad supervisor" in failure.report()) == (verdict is not None)
    lost(boss.bump.call())
    lost(children.slice(gpus=1).bump.call())


def test_a_failure_climbs_the_tree_and_children_clean_up_first(isolated_backend, journal, faults):
    top = this_host().spawn_procs().spawn("top", Owner, journal, "top")
    middle = top.adopt.call_one(Owner, journal, "middle").get()
    leaf = middle.adopt.call_one(Tidy, journal, "leaf").get()
    pids = values(middle.pid) + values(leaf.pid)
    leaf.boom.broadcast()
    failure = faults.take()
    assert failure.mesh_name.startswith("top")
    assert 'raise ValueError("boom")' in failure.report()
    assert [line.split()[0] for line in journal.lines()] == ["leaf", "middle", "top"]
    assert not any(map(exists, pids))


def test_a_handled_failure_climbs_no_further(isolated_backend, journal):
    port, heard = Channel.open()
    top = this_host().spawn_procs().spawn("top", Supervisor, journal, port)
    middle = top.adopt.call_one(Owner, journal, "middle").get()
    kill(middle.adopt.call_one(Worker).get())
    report = heard.recv().get(PATIENCE_S).report()
    assert "Owner child" in report.splitlines()[0]
    assert "SIGKILL" in report
    assert values(top.failure_count) == [1]


def test_a_holder_of_a_reference_is_not_told(backend, journal, faults):
    port, _ = Channel.open()
    holder = backend.proc_mesh(gpus=1).spawn("holder", Supervisor, journal, port)
    worker = backend.proc_mesh(gpus=1, escalate=True).spawn("worker", Worker)
    assert values(holder.run, lambda: worker.bump.call_one().get()) == [1]
    crash(worker)
    with pytest.raises(ActorError, match="boom"):
        values(holder.run, lambda: worker.bump.call_one().get())
    assert faults.take().mesh_name.startswith("worker")
    assert values(holder.failure_count) == [0]


class Busy(Supervisor):
    @endpoint
    def break_child_later(self, arrived):
        gate, opened = Channel.open()
        arrived.send(gate)
        opened.recv().get()
        crash(self.child)


def test_a_sync_owner_supervises_ahead_of_queued_messages(backend, journal):
    boss, _, _ = supervised(backend, Busy, journal, gpus=1)
    _, gate = enter(boss.break_child_later)
    queued = boss.failure_count.call_one()
    gate.send(None)
    assert queued.get(PATIENCE_S) == 1


def test_an_async_owner_supervises_while_an_endpoint_awaits(isolated_backend, journal):
    port, heard = Channel.open()
    boss = this_host().spawn_procs().spawn("boss", AsyncSupervisor, journal, port)
    child = boss.adopt.call_one(Worker).get()
    held, gate = enter(boss.hold)
    child.boom.broadcast()
    assert heard.recv().get(PATIENCE_S).crashed_ranks == [0]
    gate.send("done")
    assert held.get() == "done"


def test_the_death_of_a_proc_is_one_failure(isolated_backend, journal):
    port, heard = Channel.open()
    boss = this_host().spawn_procs().spawn("boss", Supervisor, journal, port)
    kill(boss.adopt.call_one(Worker, gpus=2).get().slice(gpus=1))
    assert heard.recv().get(PATIENCE_S).crashed_ranks == [1]
    values(boss.stop_child)
    assert values(boss.failure_count) == [1]


def test_the_death_of_a_proc_without_actors_reaches_its_owner(isolated_backend, faults):
    pids = isolated_backend.pids(this_host().spawn_procs({"gpus": 2}, name="idle"))
    os.kill(pids[1], signal.SIGKILL)
    failure = faults.take()
    assert (failure.mesh_name[:4], failure.crashed_ranks) == ("idle", [1])


def test_a_killed_owner_takes_its_actors_off_borrowed_procs(isolated_backend, journal):
    borrowed = isolated_backend.proc_mesh(gpus=1)
    owner = isolated_backend.proc_mesh(gpus=1).spawn("owner", Owner, journal)
    child = owner.adopt.call_one(Tidy, journal, "child", procs=borrowed).get()
    kill(owner)
    assert until(journal.lines)[0].startswith("child cleanup")
    lost(child.bump.call())
    assert values(borrowed.spawn("next", Worker).bump) == [1]
