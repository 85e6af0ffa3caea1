"""A KubernetesJob whose controller can reach only the API server."""

import ctypes
import os
import signal
import socket
import zlib

import pytest
from jobs.support import python

from kube.cluster import LAPTOP_IP, PATIENCE_S, until
from kube.support import hostnames, take_notice, tenants
from monarch import config
from monarch.actor import Actor, Channel, SupervisionError, endpoint
from monarch.job import JobError

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("kubelet", "outside")]


def test_traffic_outlasts_dropped_forwards_and_the_loss_of_the_gateway(namespace, certificates):
    def connects(address):
        with socket.socket() as sock:
            sock.settimeout(0.3)
            return sock.connect_ex(address) == 0

    class Counter(Actor):
        @endpoint
        def count(self, port, first, last):
            for number in range(first, last):
                port.send(number)

    job = namespace.job(2, out_of_cluster=None, **certificates[0])
    hosts = job.state().hosts
    actors = tenants(hosts)
    names = hostnames(actors)
    assert not connects((namespace.get(f"pods/{names[0]}")["status"]["podIP"], 26600))
    with socket.create_server((LAPTOP_IP, 0)) as ours:
        assert not any(actors.run.call(connects, ours.getsockname()).get().values())

    data = os.urandom(32 << 20)
    echo = actors.slice(hosts=1).run.call_one(bytes, data).get(PATIENCE_S)
    assert zlib.crc32(echo) == zlib.crc32(data)

    counter = hosts.slice(hosts=1).spawn_procs().spawn("counter", Counter)
    port, numbers = Channel.open()
    strikes = [
        lambda: job._contact.tunnel._forwarder.send_signal(signal.SIGKILL),
        lambda: namespace.ask("DELETE", f"pods/{names[0]}"),
    ]
    expected = 0
    for strike in strikes:
        for first in range(expected, expected + 2000, 10):
            counter.count.broadcast(port, first, first + 10)
            if first == expected + 1000:
                strike()
        received = [numbers.recv().get(PATIENCE_S) for _ in range(2000)]
        assert received == list(range(expected, expected + 2000))
        expected += 2000

    with pytest.raises(SupervisionError):
        actors.slice(hosts=0).run.call_one(signal.pause).get(PATIENCE_S)
    assert hostnames(actors.replace_failed().get(PATIENCE_S)) == names
    assert python("-m", "monarch", "exec", "uname", "-n").stdout.split() == names[:1]


def test_when_all_pods_are_given_notice_the_last_can_still_be_reached(namespace):
    hosts = namespace.job(2, out_of_cluster=True).state().hosts
    actors = tenants(hosts, bootstrap=take_notice())
    names = hostnames(actors)
    namespace.ask("DELETE", "statefulsets")
    until(lambda: all(actors.run.call(os.getenv, "NOTICE").get().values()), "the notices")
    with pytest.raises(SupervisionError):
        actors.slice(hosts=0).run.call_one(os._exit, 0).get(PATIENCE_S)
    until(lambda: namespace.names("pods") == names[1:], "the gateway to go")
    assert hostnames(actors.slice(hosts=1)) == names[1:]
    with pytest.raises(JobError, match=r"its StatefulSet .* has been deleted"):
        actors.replace_failed().get(PATIENCE_S)


def test_the_tunnel_does_not_need_the_scripts_gil(namespace):
    with config.configured(host_liveness_timeout="3s"):
        actors = tenants(namespace.job(1, out_of_cluster=True).state().hosts)
        names = hostnames(actors)
        ctypes.PyDLL(None).sleep(5)  # this way, the GIL is kept
        assert hostnames(actors) == names


def test_another_pod_takes_over_from_a_gateway_that_goes_silent(namespace):
    with config.configured(host_liveness_timeout="40s"):
        actors = tenants(namespace.job(2, out_of_cluster=True).state().hosts)
        names = hostnames(actors)
        namespace.cluster.signal_worker(names[0], "STOP")
        try:
            assert hostnames(actors.slice(hosts=1)) == names[1:]
        finally:
            namespace.cluster.signal_worker(names[0], "CONT")
        assert hostnames(actors) == names
