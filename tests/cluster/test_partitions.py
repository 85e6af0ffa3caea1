"""Partitions and lost hosts. One body runs on simulated faults, and on nftables."""

import os
import time

import pytest
from lifecycle.support import exists, lost, until
from workers.support import PATIENCE_S, Runner, on_each

import monarch.actor
from monarch import config
from monarch.actor import attach_to_workers
from monarch.sim import HostLoss, Partition

pytestmark = pytest.mark.cluster


class Simulated:
    workers = tuple(f"tcp://node{number}.invalid:22222" for number in range(3))

    def __init__(self, sim):
        self._sim = sim

    def partition(self, host, one_way=False):
        self._sim.inject(Partition({"hosts": host}, one_way=one_way))

    def lose(self, host):
        self._sim.inject(HostLoss({"hosts": host}))

    def heal(self):
        assert self._sim.fired
        self._sim.heal()

    def runs(self, host, pid):
        return exists(pid)


class Real:
    def __init__(self, cluster, start_worker):
        self._cluster = cluster
        started = [start_worker(listen=f"tcp://{h.ip}:22222", machine=h) for h in cluster.hosts]
        self.workers = [worker.address for worker in started]

    def partition(self, host, one_way=False):
        self._cluster.partition(self._cluster.hosts[host], one_way)

    def lose(self, host):
        self.partition(host)  # or its last packets would tell
        self._cluster.hosts[host].close()

    def heal(self):
        assert self._cluster.dropped() > 0
        self._cluster.heal()

    def runs(self, host, pid):
        return pid in self._cluster.hosts[host].pids()


@pytest.fixture
def network(cluster, isolated_backend, start_worker):
    return Simulated(isolated_backend.sim) if isolated_backend.sim else Real(cluster, start_worker)


@pytest.fixture
def failures(monkeypatch):
    heard = []
    monkeypatch.setattr(monarch.actor, "unhandled_fault_hook", heard.append)
    return heard


def start(network, liveness_s):
    hosts = attach_to_workers(workers=network.workers).get(PATIENCE_S)
    config.configure(host_liveness_timeout=liveness_s)
    runners = hosts.slice(hosts=slice(2)).spawn_procs({"gpus": 5}).spawn("runners", Runner)
    pids = runners.run.call(os.getpid).get(PATIENCE_S)
    return hosts, runners, pids.slice(hosts=1).values()


def add_to(peer, entry):
    return peer.add.call_one(entry).get()


def test_a_short_partition_loses_nothing(network, failures):
    _, runners, _ = start(network, liveness_s=6)
    near, far = runners.slice(hosts=0, gpus=0), runners.slice(hosts=1, gpus=0)
    network.partition(1)
    casts = [runners.add.call(number) for number in range(20)]
    first_contact = near.run.call_one(add_to, far, "from a neighbour")
    # Long enough that TCP's own next try comes after the timeout.
    with pytest.raises(TimeoutError):
        casts[0].get(3.8)
    network.heal()
    assert [cast.get(PATIENCE_S).values() for cast in casts] == [[n] * 10 for n in range(20)]
    assert first_contact.get(PATIENCE_S) == "from a neighbour"
    time.sleep(1)
    logs = runners.read.call().get(PATIENCE_S).values()
    logs[5].remove("from a neighbour")
    assert logs == [list(range(20))] * 10
    assert failures == []


@pytest.mark.parametrize("one_way", [False, True])
def test_a_long_partition_fails_the_calls_and_ends_the_procs(one_way, network, failures):
    _, runners, pids = start(network, liveness_s=2)
    assert all(network.runs(1, pid) for pid in pids)
    network.partition(1, one_way)
    error = lost(runners.read.call())
    assert "silent for 2 s (host_liveness_timeout)" in str(error)
    assert error.rank in range(5, 10)
    until(lambda: len(failures) == 5)
    assert sorted(failure.crashed_ranks[0] for failure in failures) == [5, 6, 7, 8, 9]
    until(lambda: not any(network.runs(1, pid) for pid in pids))
    assert runners.slice(hosts=0).add.call(1).get(PATIENCE_S).values() == [1] * 5

    network.heal()
    lost(runners.slice(hosts=1).read.call())
    config.clear_runtime_config()
    assert on_each(attach_to_workers(workers=network.workers[1:2]), int, "4") == [4]


def test_a_lost_hosts_ranks_move_to_a_spare(network, failures):
    hosts, runners, _ = start(network, liveness_s=2)
    runners.add.call("before").get(PATIENCE_S)
    network.lose(1)
    assert "silent for 2 s" in str(lost(runners.read.call()))
    until(lambda: len(failures) == 5)
    runners = runners.replace_failed(spares=hosts).get(PATIENCE_S)
    assert runners.read.call().get(PATIENCE_S).values() == [["before"]] * 5 + [[]] * 5
