"""Each sender's messages arrive in order, and when endpoints may overlap."""

import pytest
from probes import Inbox, Log, Probe, Stepper, mixed_traffic

from monarch import configured
from monarch.actor import (
    ActorError,
    Channel,
    current_rank,
    endpoint,
    this_host,
    this_proc,
)


@pytest.mark.parametrize(("hosts", "gpus"), [(1, 2), (2, 5)], ids=["direct", "relayed"])
def test_order_holds_across_adverbs_slices_and_senders(backend, hosts, gpus):
    procs = backend.proc_mesh(hosts=hosts, gpus=gpus)
    inboxes = procs.spawn("inboxes", Inbox)
    others = procs.slice(hosts=0, gpus=slice(0, 2)).spawn("senders", Probe)
    theirs = others.run.call(lambda: mixed_traffic(inboxes, current_rank().rank, 60))
    assert mixed_traffic(inboxes, 2, 120) >= 120
    assert min(theirs.get().values()) >= 60


def test_a_relayed_cast_gives_each_actor_its_place(backend):
    probes = backend.proc_mesh(gpus=11).spawn("probes", Probe)
    probes.on_self.broadcast(lambda self: setattr(self, "home", current_rank().rank))
    tail = probes.slice(hosts=0, gpus=slice(2, None))
    places = tail.on_self.call(lambda self: (self.home, dict(current_rank()))).get()
    assert places.values() == [(n + 2, {"gpus": n}) for n in range(9)]
    assert sorted(future.get() for future in tail.rank.stream()) == list(range(9))
    with pytest.raises(ActorError, match="ZeroDivisionError"):
        probes.run.call(lambda: 1 / (current_rank().rank - 10)).get()


def assert_interleaves(procs):
    stepper = procs.spawn("stepper", Stepper)
    waits = [stepper.wait.call_one(n) for n in range(20)]
    assert stepper.release.call_one().get(timeout=30) == list(range(20))
    assert [wait.get() for wait in waits] == [None] * 20


def assert_runs_to_completion(procs):
    stepper = procs.spawn("stepper", Stepper)
    stepper.step.broadcast("a")
    stepper.step.broadcast("b")
    assert stepper.release.call_one().get() == ["a<", "a>", "b<", "b>"]


def test_proc_mesh_interleaves_unless_told_not_to(backend):
    assert_interleaves(backend.proc_mesh(gpus=1))
    assert_runs_to_completion(backend.proc_mesh(gpus=1, interleave=False))


def test_spawn_procs_and_this_proc_interleave_only_when_told_to(isolated_backend):
    for make in (this_host().spawn_procs, this_proc):
        assert_runs_to_completion(make())
        assert_interleaves(make(interleave=True))
        with configured(actor_queue_dispatch=False):
            assert_interleaves(make())


def test_concurrent_endpoints_start_in_order_and_let_messages_pass(backend):
    stepper = backend.proc_mesh(gpus=1, interleave=False).spawn("stepper", Stepper)
    parked = [stepper.park.call_one(n) for n in range(20)]
    by_port = stepper.park_with_port.call_one()
    with pytest.raises(ActorError, match="in a task"):
        stepper.fail.call_one().get()
    assert stepper.release.call_one().get() == list(range(20))
    assert [future.get() for future in parked] == list(range(20))
    assert by_port.get() == "by port"


def test_a_blocked_sync_endpoint_holds_its_actor_but_not_a_sibling(backend):
    class Blocker(Log):
        @endpoint
        def block(self, arrivals):
            release, released = Channel.open()
            arrivals.send(release)
            self.entries.append(released.recv().get())

    procs = backend.proc_mesh(gpus=1)
    blocker, sibling = procs.spawn("blocker", Blocker), procs.spawn("sibling", Probe)
    arrivals, arrived = Channel.open()
    blocker.block.broadcast(arrivals)
    blocker.add.broadcast("second")
    release = arrived.recv().get()
    sibling.run.call_one(lambda: release.send("first")).get()
    assert blocker.read.call_one().get() == ["first", "second"]
