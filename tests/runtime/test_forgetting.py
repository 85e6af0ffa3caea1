"""Forgetting what has ended may make the runtime slower, and never wrong.

Nodes here remember two ends, so a few more are enough to push out the one that matters.
"""

import sys

import pytest

from monarch.actor import (
    Actor,
    SupervisionError,
    endpoint,
    local_host_mesh,
    proc_mesh,
)
from monarch.rdma import RDMABuffer
from monarch.runtime import ids
from monarch.runtime.proc import context
from monarch.runtime.proc.serving.gates import Gates, gate_id
from monarch.runtime.util import recent


def remember_two(*_):
    recent.ENTRIES_MAX = 2


class Worker(Actor):
    @endpoint
    def ping(self):
        return 1

    @endpoint
    def quit(self):
        sys.exit(1)

    @endpoint
    def run(self, function):
        return function()


@pytest.fixture(autouse=True)
def _short_memory(monkeypatch):
    monkeypatch.setattr(recent, "ENTRIES_MAX", 2)


def end_some_actors(procs):
    for _ in range(4):
        procs.spawn("filler", Worker).get().stop().get()


def end_some_procs(hosts=None):
    procs = hosts.spawn_procs({"gpus": 4}) if hosts else proc_mesh(gpus=4)
    procs.get().stop().get()


def test_more_dead_ranks_than_are_remembered_are_replaced(isolated_backend):
    procs = proc_mesh(gpus=4)
    pids = isolated_backend.pids(procs)
    workers = procs.spawn("workers", Worker).get()
    for gpu, pid in enumerate(pids):
        isolated_backend.kill(pid)
        assert workers.slice(gpus=gpu).ping.call_one().exception()
    assert workers.replace_failed().get().ping.call().get().values() == [1] * 4


def test_an_actor_that_failed_before_its_proc_died_gets_a_fresh_proc(sim):
    procs = proc_mesh(gpus=1)
    workers = procs.spawn("workers", Worker)
    assert workers.quit.call_one().exception()
    sim.kill(procs)
    end_some_procs()
    assert workers.replace_failed().get().ping.call_one().get() == 1


def test_a_proc_accepts_spawns_again_after_many_refusals(isolated_backend):
    procs = proc_mesh(gpus=1, setup=remember_two)
    bad = procs.spawn("bad", Worker)
    assert bad.quit.call_one().exception()
    for _ in range(4):
        assert procs.spawn("retry", Worker).ping.call_one().exception()
    assert "SystemExit" in str(bad.ping.call_one().exception())
    bad.stop().get()
    assert procs.spawn("fresh", Worker).ping.call_one().get() == 1


def test_stopping_actors_that_ended_long_ago_takes_no_time(sim, capsys):
    procs = proc_mesh(gpus=1)
    bad = procs.spawn("bad", Worker)
    assert bad.quit.call_one().exception()
    refused = [procs.spawn("retry", Worker) for _ in range(4)]
    assert all(mesh.ping.call_one().exception() for mesh in refused)
    start_s = sim.now
    refused[0].stop().get()
    assert sim.now - start_s < 1 and "stop_timeout" not in capsys.readouterr().err


def test_hosts_that_exited_long_ago_are_neither_kept_nor_chosen_as_spares(sim):
    spares = local_host_mesh(2)
    procs = proc_mesh(gpus=1).get()
    on_spare = spares.slice(hosts=0).spawn_procs(escalate=False).get()
    for mesh in (procs, on_spare):
        sim._world.hosts[ids.host_name(mesh._node_ids()[0])].die()
    sim.sleep(5)
    end_some_procs()
    assert procs.replace_failed(spares).get().host_mesh._hosts == spares._hosts[1:]


def test_a_host_that_was_given_up_stays_shut_out_when_it_returns(sim):
    workers = proc_mesh(gpus=1).spawn("workers", Worker).get()
    sim.partition(workers)
    assert "silent" in str(workers.ping.call_one().exception())
    end_some_procs()
    sim.heal()
    start_s = sim.now
    assert "silent" in str(workers.ping.call_one().exception())
    assert sim.now == start_s


def test_a_buffer_whose_owner_ended_long_ago_does_not_read_as_dropped(sim):
    procs = proc_mesh(gpus=1)
    owner, other = procs.spawn("owner", Worker), procs.spawn("other", Worker)
    buffer = owner.run.call_one(lambda: RDMABuffer(bytearray(8))).get()
    owner.stop().get()
    for _ in range(4):
        other.run.call_one(lambda: RDMABuffer(bytearray(8)).drop().get()).get()
    with pytest.raises(SupervisionError, match="its owner has ended"):
        buffer.read_into(bytearray(8)).get()


def test_a_gate_does_not_wait_for_ever_for_an_actor_that_ended_long_ago(sim):
    procs = proc_mesh(gpus=1)
    ended, living = procs.spawn("ended", Worker), procs.spawn("living", Worker)
    gone, here = (mesh._target.roster.key for mesh in (ended, living))
    ended.stop().get()
    end_some_actors(procs)

    def meet_at_gates():
        gates = context.running().proc.feature(Gates)
        gates.gate(gate_id(gone, 1), here).opened.get()
        return str(gates.open(gate_id(here, 2), gone, print, False, print).get().error)

    assert "no such actor" in living.run.call_one(meet_at_gates).get()


def test_status_never_calls_what_ended_long_ago_starting(sim):
    hosts = local_host_mesh(1)
    procs = hosts.spawn_procs(escalate=False)
    stopped = procs.spawn("stopped", Worker).get()
    stopped.stop().get()
    end_some_actors(procs)
    assert [actor.state for actor in stopped.status().get().actors] == ["unknown"]

    procs.stop().get()
    end_some_procs(hosts)
    assert [proc.state for proc in procs.status().get().procs] == ["unknown"]
