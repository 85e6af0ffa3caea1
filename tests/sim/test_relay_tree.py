"""Casts to meshes wide enough for a tree of relays."""

import time
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monarch.actor import (
    Actor,
    ActorError,
    SupervisionError,
    context,
    current_rank,
    endpoint,
    proc_mesh,
    this_proc,
)
from monarch.runtime.transport.mailbox import Mailbox
from monarch.sim import HostLoss, Simulation

HOSTS = 60  # 20 subtrees of three: hosts 0, 3, 6, ... relay for the two after them


class Log(Actor):
    def __init__(self):
        self.seen = []
        self.rank = current_rank().rank

    @endpoint
    def note(self, value):
        self.seen.append(value)
        return self.rank

    @endpoint
    def read(self):
        return self.seen

    @endpoint
    def wait(self, seconds_by_rank):
        time.sleep(seconds_by_rank.get(self.rank, 0))

    @endpoint
    def behave(self, rank, how):
        if rank == self.rank and how == "raise":
            raise ValueError("on one rank")
        if rank == self.rank and how == "large":
            return bytes(100_000)
        if how == "stop":
            context().actor_instance.stop()
        time.sleep(100 if rank == self.rank or how == "raise" else 0)
        return self.rank


def spawn(hosts=HOSTS, gpus=2):
    procs = proc_mesh(hosts=hosts, gpus=gpus)
    logs = procs.spawn("logs", Log)
    logs.read.call().get()
    return procs, logs


@pytest.fixture
def sim():
    with Simulation(carrier="greenlet", max_time=3600) as sim:
        yield sim


@pytest.mark.parametrize("hosts, gpus", [(10, 8), (700, 1)])
def test_no_process_handles_more_than_64_messages_for_a_call(sim, monkeypatch, hosts, gpus):
    _, logs = spawn(hosts, gpus)
    sim.sleep(1)
    sent, received = Counter(), Counter()
    send = Mailbox.send

    def counting(self, peer, *rest):
        sent[self.id] += 1
        received[peer] += 1
        return send(self, peer, *rest)

    monkeypatch.setattr(Mailbox, "send", counting)
    started = sim.now
    assert logs.note.call(1).get().values() == list(range(hosts * gpus))
    assert sim.now - started < 0.01, "some relay waited for its timer"
    sim.sleep(10)
    assert len(sent) > hosts * gpus
    assert max(*sent.values(), *received.values()) <= 64


@pytest.mark.parametrize("silently", [False, True])
def test_the_death_of_a_relay_strands_no_healthy_host(sim, silently):
    procs, logs = spawn()
    logs.note.broadcast(1)
    logs.note.broadcast(2)
    if silently:
        sim.inject(HostLoss({"hosts": 0}))
    else:
        sim.kill(procs.host_mesh.slice(hosts=0))
    below = logs.slice(hosts=slice(1, 3))
    below.note.broadcast(3)
    assert below.read.call().get(timeout=5).values() == [[1, 2, 3]] * 4
    with pytest.raises(SupervisionError):
        logs.read.call().get()
    assert logs.slice(hosts=slice(1, None)).note.call(4).get().values() == list(range(2, 120))


@pytest.mark.parametrize("when", ["before the cast", "before the replies"])
def test_a_relay_that_loses_only_its_child_is_gone_around(sim, when):
    procs, logs = spawn()
    reply = logs.behave.call(2, "slow")
    if when == "before the replies":
        sim.sleep(1)
    sim.partition(procs.slice(hosts=0), procs.slice(hosts=1))
    assert reply.get().values() == list(range(120))
    assert logs.note.call(1).get().values() == list(range(120))


def test_a_later_call_does_not_make_procs_forget_replies_that_a_relay_lost(sim):
    procs, logs = spawn()
    others = procs.spawn("others", Log)
    others.read.call().get()
    reply = logs.wait.call({4: 1, 5: 1, 2: 5, 3: 5})
    sim.sleep(1.1)  # host 2's replies now lie with host 0
    sim.partition(procs.slice(hosts=2), this_proc())
    sim.kill(procs.host_mesh.slice(hosts=0))
    sim.sleep(0.2)
    others.slice(hosts=slice(1, None)).read.call()
    sim.sleep(0.5)
    sim.heal()
    assert len(reply.get()) == 120


def test_an_error_does_not_wait_for_the_other_ranks(sim):
    _, logs = spawn()
    with pytest.raises(ActorError, match="on one rank"):
        logs.behave.call(3, "raise").get(timeout=0.01)


def test_a_large_reply_holds_up_no_small_one(sim):
    _, logs = spawn()
    values = logs.behave.call(3, "large").get(timeout=0.01).values()
    assert values == [0, 1, 2, bytes(100_000), *range(4, 120)]


def test_a_timeout_names_only_the_rank_that_is_late(sim):
    _, logs = spawn()
    with pytest.raises(TimeoutError, match=r"1 of 120 ranks.*'hosts': 1/60, 'gpus': 1/2"):
        logs.behave.call(3, "slow").get(timeout=5)


def test_an_actor_that_answers_and_then_stops_has_answered(sim):
    _, logs = spawn()
    assert logs.behave.call(None, "stop").get().values() == list(range(120))


hosts = st.integers(0, 5)
sends = st.tuples(
    st.sampled_from(["call", "broadcast"]),
    st.sampled_from([slice(None), slice(1, None), slice(0, 30), slice(2, 9), slice(1, 2)]),
)
troubles = st.tuples(st.sampled_from(["cut", "cut pair", "pause"]), hosts)
waits = st.tuples(st.sampled_from(["sleep", "heal"]), st.sampled_from([1e-4, 3e-4, 2.5]))


@settings(max_examples=15)
@given(st.integers(0, 100), st.lists(st.one_of(sends, sends, troubles, waits), max_size=10))
def test_each_cast_arrives_once_and_in_order(seed, steps):
    with Simulation(seed, carrier="greenlet", max_time=3600) as sim:
        procs, logs = spawn()
        expected, calls = [[] for _ in range(HOSTS)], []
        for number, (step, argument) in enumerate([*steps, ("heal", 0)]):
            if step in ("call", "broadcast"):
                reply = getattr(logs.slice(hosts=argument).note, step)(number)
                calls += [(reply, range(HOSTS)[argument])] * (step == "call")
                for seen in expected[argument]:
                    seen.append(number)
            elif step == "pause":
                sim.pause(procs.host_mesh.slice(hosts=argument))
            elif step.startswith("cut"):
                other = procs.slice(hosts=argument + 1) if step == "cut pair" else None
                sim.partition(procs.slice(hosts=argument), other)
            else:
                sim.sleep(argument)
            if step == "heal":
                sim.heal()
                sim.resume(procs.host_mesh)
        for reply, its_hosts in calls:
            assert reply.get().values() == [2 * host + gpu for host in its_hosts for gpu in (0, 1)]
        assert logs.read.call().get().values() == [seen for seen in expected for _ in (0, 1)]
