"""Replacing only what died, and respawning by hand."""

import os
import signal
import time

import pytest

from lifecycle.actors import PATIENCE_S, Healer, Picky, Tidy, Worker
from lifecycle.support import (
    SHORT_TIMEOUT_S,
    crash,
    enter,
    exists,
    kill,
    lost,
    signal_host,
    values,
    wait_until_dead,
)
from monarch import config
from monarch.actor import (
    ActorError,
    Channel,
    SupervisionError,
    endpoint,
    local_host_mesh,
    proc_mesh,
    this_host,
)
from monarch.runtime.errors import LOST, Cause
from monarch.runtime.proc import context
from monarch.sim import Partition, Simulation


def lose_host(actor):
    [host_pid] = values(actor.host_pid)
    hanging, _ = enter(actor.hang)
    os.kill(host_pid, signal.SIGKILL)
    return lost(hanging)


def test_a_failed_actor_restarts_in_place(backend):
    procs = backend.proc_mesh(gpus=2)
    old = procs.spawn("workers", Worker, count=10)
    pids = values(old.pid)
    values(old.bump)
    crash(old.slice(gpus=1))
    new = old.replace_failed().get()
    assert new.sizes == old.sizes
    assert values(new.bump) == [12, 11]
    assert values(new.pid) == pids
    assert "boom" in str(lost(old.slice(gpus=1).bump.call()))
    assert values(old.slice(gpus=0).bump) == [13]
    assert values(procs.spawn("welcome", Worker).bump) == [1, 1]


@pytest.mark.parametrize("gpus", [2, 10], ids=["direct", "relayed"])
def test_a_dead_rank_gets_a_fresh_proc(isolated_backend, gpus):
    procs = isolated_backend.proc_mesh(gpus=gpus, env={"FLAVOUR": "mint"})
    old = procs.spawn("workers", Worker, 10)
    before = values(old.pid)
    values(old.bump)
    kill(old.slice(gpus=0))
    new = old.replace_failed().get()
    after = values(new.pid)
    assert after[0] != before[0]
    assert after[1:] == before[1:]
    assert values(new.bump) == [11] + [12] * (gpus - 1)
    assert values(new.run, os.getenv, "FLAVOUR") == ["mint"] * gpus
    assert lost(old.bump.call()).pid == before[0]
    procs.stop().get()
    assert not any(map(exists, after))


def test_ownership_moves_to_the_new_mesh(backend, journal):
    old = backend.proc_mesh(gpus=2).spawn("tidy", Tidy, journal)
    crash(old.slice(gpus=0))
    new = old.replace_failed().get()
    with pytest.raises(NotImplementedError, match="ownership has moved"):
        old.stop()
    with pytest.raises(ValueError, match="ownership has moved"):
        old.replace_failed()
    new.stop().get()
    assert journal.lines() == ["tidy cleanup ValueError"] + ["tidy cleanup NoneType"] * 2
    with pytest.raises(RuntimeError, match="stopped"):
        new.replace_failed().get()


def test_with_nothing_failed_nothing_changes(backend):
    procs = backend.proc_mesh(gpus=2)
    workers = procs.spawn("workers", Worker)
    values(workers.bump)
    assert procs.replace_failed().get().sizes == procs.sizes
    assert values(workers.replace_failed().get().bump) == [2, 2]


def test_peers_must_be_sent_the_new_mesh(isolated_backend):
    old = isolated_backend.proc_mesh(gpus=2).spawn("workers", Worker)
    peer = isolated_backend.proc_mesh(gpus=1).spawn("peer", Worker)
    assert values(peer.run, lambda: old.bump.call().get().values()) == [[1, 1]]
    kill(old.slice(gpus=1))
    new = old.replace_failed().get()
    assert values(peer.run, lambda: new.bump.call().get().values()) == [[2, 1]]
    with pytest.raises(ActorError, match="SIGKILL"):
        values(peer.run, lambda: old.bump.call().get())


def test_replacing_procs_bootstraps_the_new_ones_only(isolated_backend, journal):
    old = this_host().spawn_procs({"gpus": 2}, lambda: journal.note("boot"), escalate=False)
    workers = old.spawn("workers", Worker)
    before = values(workers.pid)
    kill(workers.slice(gpus=1))
    new = old.replace_failed().get()
    assert journal.lines() == ["boot"] * 3
    after = isolated_backend.pids(new)
    assert (after[0] == before[0], after[1] == before[1]) == (True, False)
    assert values(workers.replace_failed().get().pid) == after
    with pytest.raises(ValueError, match="ownership has moved"):
        old.stop()
    new.stop().get()
    assert not any(map(exists, after))


def test_two_meshes_on_a_dead_proc_share_its_replacement(isolated_backend):
    procs = isolated_backend.proc_mesh(gpus=2)
    first, second = procs.spawn("first", Worker), procs.spawn("second", Worker).get()
    kill(first.slice(gpus=1))
    assert values(first.replace_failed().get().pid) == values(second.replace_failed().get().pid)


def test_a_mesh_on_a_slice_is_replaced(isolated_backend):
    workers = isolated_backend.proc_mesh(gpus=3).slice(gpus=slice(1, 3)).spawn("workers", Worker)
    values(workers.bump)
    assert kill(workers.slice(gpus=1)).rank == 1
    assert values(workers.replace_failed().get().bump) == [2, 1]


@pytest.mark.parametrize("what", ["actors", "procs"])
def test_the_ranks_of_a_lost_host_move_to_a_spare(isolated_backend, what):
    procs = isolated_backend.proc_mesh(hosts=2, gpus=2)
    workers = procs.spawn("workers", Worker)
    values(workers.bump)
    error = lose_host(workers.slice(hosts=1, gpus=0))
    mesh = workers if what == "actors" else procs
    with pytest.raises(RuntimeError, match=error.host):
        mesh.replace_failed().get()
    spares = local_host_mesh(1)
    mesh = mesh.replace_failed(spares=spares).get()
    workers = mesh if what == "actors" else workers.replace_failed().get()
    assert values(workers.bump) == [2, 2, 1, 1]
    spare_pid = values(spares.spawn_procs().spawn("probe", Worker).host_pid)
    assert values(workers.slice(hosts=1).host_pid) == spare_pid * 2


def test_a_spare_can_be_lost_in_its_turn(isolated_backend):
    spares = local_host_mesh(2)
    actor = isolated_backend.proc_mesh(gpus=1).spawn("worker", Worker)
    for _ in range(2):
        lose_host(actor)
        actor = actor.replace_failed(spares=spares).get()
    error = lose_host(actor)
    with pytest.raises(RuntimeError, match=error.host):
        actor.replace_failed(spares=spares).get()


def test_a_silent_host_is_replaced_and_does_not_come_back(isolated_backend):
    config.configure(host_liveness_timeout=SHORT_TIMEOUT_S)
    workers = isolated_backend.proc_mesh(hosts=2, gpus=1).spawn("workers", Worker)
    host_pid = values(workers.host_pid)[1]
    hanging, pid = enter(workers.slice(hosts=1).hang)
    signal_host(isolated_backend, host_pid, signal.SIGSTOP)
    assert "host_liveness_timeout" in str(lost(hanging))
    workers = workers.replace_failed(spares=local_host_mesh(1)).get()
    if exists(host_pid):
        signal_host(isolated_backend, host_pid, signal.SIGCONT)
    assert values(workers.bump) == [1, 1]
    wait_until_dead(isolated_backend, [pid])


def test_a_frozen_hosts_procs_end_before_they_are_replaced(isolated_backend):
    config.configure(host_liveness_timeout=SHORT_TIMEOUT_S)
    worker = isolated_backend.proc_mesh(gpus=1).spawn("worker", Worker)
    [host_pid] = values(worker.host_pid)
    hanging, pid = enter(worker.hang)
    signal_host(isolated_backend, host_pid, signal.SIGSTOP)
    lost(hanging)
    worker.replace_failed(spares=local_host_mesh(1)).get()
    wait_until_dead(isolated_backend, [pid])


class Heir(Worker):
    def __init__(self, journal):
        self.living_forebears = [pid for pid in journal.lines() if exists(int(pid))]
        journal.note(os.getpid())

    @endpoint
    def rivals(self):
        return self.living_forebears


@pytest.mark.parametrize("one_way", [False, True])
@pytest.mark.parametrize("cut_at_s", [10.0, 10.7, 13.1])
def test_a_rank_that_was_cut_off_never_runs_beside_its_replacement(journal, cut_at_s, one_way):
    cut = Partition({"hosts": 0}, mesh=0, at=cut_at_s, one_way=one_way)
    with Simulation(faults=[cut]):
        heir = proc_mesh(gpus=1).spawn("heir", Heir, journal)
        spare = local_host_mesh(1)
        lost_call = heir.run.call_one(time.sleep, 1000)
        assert isinstance(lost_call.exception(), SupervisionError)
        assert heir.replace_failed(spares=spare).get().rivals.call_one().get() == []
        assert len(journal.lines()) == 2


def test_a_rank_that_could_not_be_reached_is_ended(isolated_backend):
    """Its host is well, and so would have left it running."""
    worker = isolated_backend.proc_mesh(gpus=1).spawn("worker", Worker)
    [pid], [proc] = values(worker.pid), values(worker.run, lambda: context.running().proc.id)
    mailbox = context.running().proc.mailbox
    with mailbox.lock:
        mailbox.mark_gone(proc, Cause(LOST, "it could not be reached", presumed=True))
    wait_until_dead(isolated_backend, [pid])


def test_the_owner_keeps_nothing_for_each_past_replacement():
    with Simulation():
        workers = proc_mesh(gpus=2).spawn("v1.workers", Worker)
        owned, sizes = context.running().proc.owned, []
        for _ in range(20):
            kill(workers.slice(gpus=1))
            workers = workers.replace_failed().get()
            meshes = [*owned.actors.values(), *owned.procs.values()]
            sizes.append((len(meshes), len(owned._at), sum(len(it.places) for it in meshes)))
        assert sizes[-1] == sizes[2]
        assert values(workers.bump) == [1, 1]


def test_a_replacement_that_fails_to_start_can_be_tried_again(backend, tmp_path):
    veto = tmp_path / "veto"
    actor = backend.proc_mesh(gpus=1).spawn("picky", Picky, veto)
    crash(actor)
    veto.touch()
    assert "not now" in str(lost(actor.replace_failed()))
    veto.unlink()
    assert values(actor.replace_failed().get().bump) == [1]


def test_a_supervisor_replaces_ranks_again_and_again(isolated_backend, journal):
    port, heard = Channel.open()
    healer = this_host().spawn_procs().spawn("healer", Healer, journal, port)
    children = healer.adopt.call_one(Worker, gpus=2).get()
    for fail in (kill, crash, kill):
        values(children.bump)
        fail(children.slice(gpus=1))
        assert heard.recv().get(PATIENCE_S).crashed_ranks == [1]
        children = healer.children.call_one().get()
    assert values(children.bump) == [4, 1]
    assert values(healer.failure_count) == [3]


def test_respawning_procs_under_one_name(isolated_backend, faults):
    dead = []
    for _ in range(10):
        actor = this_host().spawn_procs(name="procs").spawn("worker", Worker)
        late = [old.bump.call() for old in dead]
        assert values(actor.bump) == [1]
        assert all(lost(future).signal == signal.SIGKILL for future in late)
        kill(actor)
        faults.take()
        dead.append(actor)


def test_respawning_an_actor_under_one_name_on_one_proc(backend, faults):
    procs = backend.proc_mesh(gpus=1, escalate=True)
    dead = []
    for _ in range(10):
        actor = procs.spawn("worker", Worker)
        late = [old.bump.call() for old in dead]
        assert values(actor.bump) == [1]
        assert all("boom" in str(lost(future)) for future in late)
        crash(actor)
        faults.take()
        actor.stop().get()
        dead.append(actor)
