"""A client that the workers cannot dial reaches them through one of them.

The simulator asserts that nothing behind a gateway dials out. tests/cluster has a real firewall.
"""

import contextlib
import os
import socket
import threading
import time

import pytest
from lifecycle.support import running, until

from monarch import config
from monarch.actor import (
    Actor,
    Channel,
    SupervisionError,
    attach,
    attach_to_workers,
    endpoint,
    proc_mesh,
    shutdown_context,
    this_host,
)
from monarch.rdma import RDMABuffer
from monarch.sim import Disconnect
from workers.support import PATIENCE_S, Runner, Tunnel, ask, on_each, tls_options


class Cluster:
    def __init__(self, sim, workers):
        self.sim = sim
        self.workers = workers
        self.addresses = [w.address for w in workers] or ["tcp://node0:1", "tcp://node1:1"]
        self.tunnel = None if sim else Tunnel(self.addresses[0])
        self.gateway = "tcp://127.0.0.1:1" if sim else self.tunnel.address

    def attach(self, **options):
        return attach_to_workers(workers=self.addresses, attach_to=self.gateway, **options)

    def drop(self):
        if self.sim:
            self.sim.inject(Disconnect({}))
        else:
            self.tunnel.drop()


@pytest.fixture
def cluster(isolated_backend, start_worker):
    sim = isolated_backend.sim
    cluster = Cluster(sim, [] if sim else [start_worker(), start_worker()])
    yield cluster
    if not sim:
        shutdown_context().get()
        cluster.tunnel.close()


class Parent(Actor):
    @endpoint
    def ask_from_a_host_of_its_own(self, peer):
        child = proc_mesh(gpus=1, hosts=2).spawn("child", Runner)
        return child.run.call(ask, peer, "grandchild").get().values()


def read(buffer):
    copy = bytearray(buffer.size())
    buffer.read_into(copy).get()
    return bytes(copy)


def test_both_sides_can_start_a_conversation(cluster):
    config.configure(rdma_route="tcp")
    hosts = cluster.attach()
    # Wide enough to be relayed, so that each proc's reply is the first word between it and us.
    procs = hosts.spawn_procs({"gpus": 5})
    inside = procs.spawn("inside", Runner)
    assert inside.add.call(1).get(PATIENCE_S).values() == [1] * 10
    outside = this_host().spawn_procs().spawn("outside", Runner)
    assert inside.run.call(ask, outside, 2).get(PATIENCE_S).values() == [2] * 10
    first, last = inside.slice(hosts=0, gpus=0), inside.slice(hosts=1, gpus=4)
    assert outside.run.call_one(ask, last, 3).get(PATIENCE_S) == 3
    assert first.run.call_one(ask, last, 4).get(PATIENCE_S) == 4

    port, receiver = Channel.open()
    last.run.broadcast(port.send, "by port")
    assert receiver.recv().get(PATIENCE_S) == "by port"
    data = bytearray(os.urandom(3 << 20))
    assert last.run.call_one(read, RDMABuffer(data)).get(PATIENCE_S) == data
    assert str(inside.status().get(PATIENCE_S)).count("idle") > 0

    parent = procs.slice(hosts=1, gpus=0).spawn("parent", Parent)
    answers = parent.ask_from_a_host_of_its_own.call_one(outside).get(PATIENCE_S)
    assert answers == ["grandchild"] * 2


def count_to(port, count):
    for number in range(count):
        port.send(number)
        time.sleep(0.002)


def test_a_dropped_tunnel_loses_and_doubles_nothing(cluster):
    attach(cluster.gateway)
    procs = attach_to_workers(workers=cluster.addresses).spawn_procs()
    mesh = procs.spawn("runner", Runner).get(PATIENCE_S)
    port, receiver = Channel.open()
    mesh.slice(hosts=1).run.broadcast(count_to, port, 200)
    heard = []
    for number in range(200):
        mesh.add.broadcast(number)
        heard.append(receiver.recv().get(PATIENCE_S))
        if number % 40 == 20:
            cluster.drop()
            if cluster.tunnel and number == 100:
                cluster.tunnel.worker = cluster.addresses[1]  # any worker will do
    assert heard == list(range(200))
    assert mesh.read.call().get(PATIENCE_S).values() == [list(range(200))] * 2


def test_a_death_on_either_side_is_reported_to_the_other(cluster, isolated_backend, monkeypatch):
    monkeypatch.setattr("monarch.actor.unhandled_fault_hook", lambda failure: None)
    inside = cluster.attach().spawn_procs().spawn("inside", Runner)
    outside = this_host().spawn_procs().spawn("outside", Runner)
    isolated_backend.kill(outside.run.call_one(os.getpid).get(PATIENCE_S))
    with pytest.raises(Exception, match="SIGKILL"):
        inside.slice(hosts=0).run.call_one(ask, outside, 1).get(PATIENCE_S)
    isolated_backend.kill(inside.slice(hosts=1).run.call_one(os.getpid).get(PATIENCE_S))
    with pytest.raises(SupervisionError, match="SIGKILL"):
        inside.add.call(1).get(PATIENCE_S)


real = pytest.mark.parametrize("isolated_backend", ["real"], indirect=True)


@real
@pytest.mark.long
def test_hosts_outlast_a_quiet_spell_and_end_when_the_tunnel_stays_down(cluster, monkeypatch):
    monkeypatch.setattr("monarch.actor.unhandled_fault_hook", lambda failure: None)
    config.configure(host_liveness_timeout=3.0)
    mesh = cluster.attach().spawn_procs().spawn("runner", Runner)
    pids = mesh.run.call(os.getpid).get(PATIENCE_S).values()
    mesh.run.call(time.sleep, 4.0).get(PATIENCE_S)
    cluster.tunnel.is_down = True
    cluster.tunnel.drop()
    with pytest.raises(SupervisionError, match="silent"):
        mesh.add.call(1).get(PATIENCE_S)
    until(lambda: not any(map(running, pids)))


@real
def test_shutting_down_ends_the_gateway_too(cluster):
    hosts = cluster.attach()
    assert on_each(hosts, int, "7") == [7, 7]
    hosts.shutdown().get(PATIENCE_S)
    assert [worker.process.wait(PATIENCE_S) for worker in cluster.workers] == [0, 0]


def test_tls_runs_from_end_to_end(real_backend, start_worker, certificates):
    worker = start_worker(*tls_options(certificates[0]))
    attach(worker.address, **certificates[0])
    assert on_each(attach_to_workers(workers=[worker.address]), int, "7") == [7]


def test_what_is_wrong_with_a_gateway_is_named(real_backend, start_worker):
    config.configure(attach_timeout=1.0)
    ours, strangers = start_worker(), start_worker(env={"MONARCH_TOKEN": "another"})
    with socket.socket() as unused, socket.create_server(("127.0.0.1", 0)) as other:
        unused.bind(("127.0.0.1", 0))
        nowhere, no_worker = (f"tcp://127.0.0.1:{s.getsockname()[1]}" for s in (unused, other))
        threading.Thread(target=greet_as_ssh, args=[other], daemon=True).start()
        attempts = {
            f"gateway at {strangers.address} has another token": (ours.address, strangers.address),
            f"gateway at {nowhere} cannot be reached": (ours.address, nowhere),
            "nothing listens there": (nowhere, ours.address),
            "finds no Monarch worker there": (no_worker, ours.address),
        }
        meshes = {
            text: attach_to_workers(workers=[worker], attach_to=gateway)
            for text, (worker, gateway) in attempts.items()
        }
        for text, hosts in meshes.items():
            with pytest.raises(ConnectionError, match=text):
                hosts.initialized.get(PATIENCE_S)
        other.shutdown(socket.SHUT_RDWR)


def greet_as_ssh(listener):
    with contextlib.suppress(OSError):
        while True:
            with listener.accept()[0] as caller:
                caller.sendall(b"SSH-2.0-OpenSSH_9.2\r\n")
