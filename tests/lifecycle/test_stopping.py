"""Stopping actors, procs, hosts and the controller: in order, in bounded time, and quietly."""

import asyncio
import os
import signal
import threading
import time

import pytest

from lifecycle.actors import PATIENCE_S, Owner, Tidy, Worker
from lifecycle.support import (
    SHORT_TIMEOUT_S,
    enter,
    exists,
    kill,
    lost,
    signal_host,
    values,
    wait_until_dead,
)
from monarch import config
from monarch.actor import ActorError, local_host_mesh, shutdown_context, this_host

GRACE_S = 1
BOUND_S = GRACE_S + 2 + 2  # the 2 s promised, and 2 s for a loaded machine


def test_a_running_endpoint_finishes_and_queued_calls_fail(backend, journal):
    actor = backend.proc_mesh(gpus=1, escalate=True).spawn("tidy", Tidy, journal)
    held, gate = enter(actor.hold)
    queued = actor.bump.call_one()
    stopping = actor.stop("enough")
    with pytest.raises(TimeoutError):
        stopping.get(0.1)
    assert journal.lines() == []
    gate.send("finished")
    stopping.get(PATIENCE_S)
    assert held.get() == "finished"
    assert "stopped: enough" in str(lost(queued))
    assert "stopped: enough" in str(lost(actor.bump.call()))


@pytest.mark.parametrize("what", ["actors", "procs", "context"])
def test_owned_meshes_stop_before_their_owner(isolated_backend, journal, what):
    procs = this_host().spawn_procs()
    top = procs.spawn("top", Owner, journal, "top")
    middle = top.adopt.call_one(Owner, journal, "middle").get()
    leaves = middle.adopt.call_one(Tidy, journal, "leaf", gpus=2).get()
    pids = values(middle.pid) + values(leaves.pid)
    {"actors": top.stop, "procs": procs.stop, "context": shutdown_context}[what]().get()
    names = ["leaf", "leaf", "middle", "top"]
    assert journal.lines() == [f"{name} cleanup NoneType" for name in names]
    assert not any(map(exists, pids))


def test_stopping_procs_cleans_up_actors_that_others_own(backend, journal):
    procs = backend.proc_mesh(gpus=1, escalate=True)
    owner = backend.proc_mesh(gpus=1, escalate=True).spawn("owner", Owner, journal)
    owner.adopt.call_one(Tidy, journal, "guest", procs=procs).get()
    procs.stop().get()
    assert journal.lines() == ["guest cleanup NoneType"]
    assert values(owner.child_survives, "bump") == [False]


def test_only_the_owner_of_a_whole_mesh_can_stop_it(backend):
    procs = backend.proc_mesh(gpus=2)
    workers = procs.spawn("workers", Worker)
    for mesh, error in ((workers, NotImplementedError), (procs, ValueError)):
        with pytest.raises(error):
            mesh.slice(gpus=0).stop().get()
        with pytest.raises(ActorError) as caught:
            workers.slice(gpus=0).run.call_one(lambda mesh: mesh.stop().get(), mesh).get()
        assert isinstance(caught.value.exception, error)
    assert values(workers.bump) == [1, 1]


def test_async_with_stops_the_procs(backend, journal):
    async def main():
        async with backend.proc_mesh(gpus=1) as procs:
            await procs.spawn("tidy", Tidy, journal)
        return procs

    procs = asyncio.run(main())
    assert journal.lines() == ["tidy cleanup NoneType"]
    for view in (procs, procs.slice(gpus=0)):
        with pytest.raises(RuntimeError, match="`ProcMesh` has already been stopped"):
            view.spawn("late", Worker)


def test_procs_can_be_stopped_while_they_start(backend, capfd):
    config.configure(stop_timeout=10 * PATIENCE_S)  # so a stop that waits it out is seen
    procs = backend.proc_mesh(gpus=2, escalate=True)
    workers = procs.spawn("workers", Worker)
    procs.stop().get(5 if backend.sim else PATIENCE_S)
    assert "stopped" in str(lost(workers.bump.call()))
    assert capfd.readouterr().err == ""


def test_a_requested_stop_is_quiet_after_every_timeout(isolated_backend, capfd):
    timeouts = ["cleanup", "stop", "host_liveness", "message_delivery"]
    config.configure(**{f"{name}_timeout": SHORT_TIMEOUT_S for name in timeouts})
    procs = isolated_backend.proc_mesh(hosts=2, gpus=1, escalate=True)
    workers = procs.spawn("workers", Worker)
    pids = values(workers.pid) + values(workers.host_pid)
    procs.stop().get()
    assert not any(map(exists, pids))
    time.sleep(2.5 * SHORT_TIMEOUT_S)  # the passing of time is what is under test
    procs.stop().get()
    workers.stop().get()
    assert "was stopped" in str(lost(workers.bump.call()))
    assert capfd.readouterr().err == ""


def test_stop_is_bounded_whatever_the_ranks_do(isolated_backend):
    config.configure(stop_timeout=GRACE_S)
    procs = isolated_backend.proc_mesh(gpus=5)
    workers = procs.spawn("workers", Worker)
    pids = values(workers.pid)
    dead, frozen, deaf, threaded, stuck = (workers.slice(gpus=rank) for rank in range(5))
    kill(dead)
    os.kill(pids[1], signal.SIGSTOP)
    values(deaf.run, lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN))
    if not isolated_backend.sim:
        values(
            threaded.run,
            lambda: threading.Thread(target=time.sleep, args=[1000], daemon=False).start(),
        )
    pending = [frozen.bump.call(), enter(deaf.hang)[0], enter(stuck.hang)[0]]
    procs.stop().get(BOUND_S)
    assert not any(map(exists, pids))
    for future in pending:
        assert "stopped" in str(lost(future))


def test_stopping_a_stuck_actor_is_bounded_and_fails_its_calls(isolated_backend):
    config.configure(stop_timeout=GRACE_S)
    actor = isolated_backend.proc_mesh(gpus=1, escalate=True).spawn("stuck", Worker)
    hanging, _ = enter(actor.hang)
    actor.stop().get(BOUND_S)
    assert "stopped" in str(lost(hanging))


def test_calls_to_a_frozen_actor_fail_once_its_stop_has_returned(isolated_backend):
    config.configure(stop_timeout=GRACE_S)
    actor = isolated_backend.proc_mesh(gpus=1, escalate=True).spawn("frozen", Worker)
    os.kill(values(actor.pid)[0], signal.SIGSTOP)
    pending = actor.bump.call()
    actor.stop().get(BOUND_S)
    for future in (pending, actor.bump.call()):
        assert "stopped" in str(future.exception(BOUND_S))


def test_stop_is_bounded_on_a_silent_host(isolated_backend):
    config.configure(stop_timeout=GRACE_S)
    procs = isolated_backend.proc_mesh(gpus=1)
    actor = procs.spawn("worker", Worker)
    pid, host_pid = values(actor.pid) + values(actor.host_pid)
    signal_host(isolated_backend, host_pid, signal.SIGSTOP)
    procs.stop().get(BOUND_S)
    wait_until_dead(isolated_backend, [pid, host_pid])


def test_stopping_hosts_ends_their_procs_and_leaves_them_usable(isolated_backend, journal):
    hosts = local_host_mesh(2)
    actors = hosts.spawn_procs().spawn("tidy", Tidy, journal)
    bystander = this_host().spawn_procs().spawn("bystander", Worker)
    pids, host_pids = values(actors.pid), values(actors.host_pid)
    hosts.stop().get()
    assert journal.lines() == ["tidy cleanup NoneType"] * 2
    assert not any(map(exists, pids))
    assert values(hosts.spawn_procs().spawn("next", Worker).host_pid) == host_pids
    assert values(bystander.bump) == [1]


@pytest.mark.parametrize("how", ["shutdown", "async with"])
def test_shutting_hosts_down_ends_them_too(isolated_backend, journal, how):
    async def leave():
        async with hosts:
            pass

    hosts = local_host_mesh(2)
    actors = hosts.spawn_procs().spawn("tidy", Tidy, journal)
    pids = values(actors.pid) + values(actors.host_pid)
    asyncio.run(hosts.shutdown() if how == "shutdown" else leave())
    assert journal.lines() == ["tidy cleanup NoneType"] * 2
    assert not any(map(exists, pids))
    with pytest.raises(RuntimeError, match="HostMesh has already been shut down"):
        hosts.spawn_procs()


def test_only_the_owner_can_shut_hosts_down(isolated_backend):
    hosts = local_host_mesh(1)
    actor = hosts.spawn_procs().spawn("worker", Worker)
    with pytest.raises(ActorError, match="owner"):
        values(actor.run, lambda: hosts.shutdown().get())
    assert values(actor.bump) == [1]


def test_shutdown_context_is_idempotent_and_old_meshes_say_so(backend, journal, capfd):
    procs = backend.proc_mesh(gpus=1, escalate=True)
    actor = procs.spawn("tidy", Tidy, journal).get()
    for _ in range(2):
        shutdown_context().get(PATIENCE_S)
        assert journal.lines() == ["tidy cleanup NoneType"]
    assert "stopped" in str(lost(actor.bump.call()))
    procs.stop().get(PATIENCE_S)
    assert capfd.readouterr().err == ""


def test_a_new_job_can_follow_shutdown_context(real_backend):
    for _ in range(2):
        actor = this_host().spawn_procs().spawn("worker", Worker)
        pids = values(actor.pid) + values(actor.host_pid)
        shutdown_context().get()
        assert not any(map(exists, pids))
