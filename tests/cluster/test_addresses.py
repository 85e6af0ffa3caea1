"""Who can reach whom, what crosses the wire, and what a failed attach says."""

import contextlib
import os
import socket
import subprocess
import sys
import textwrap

import pytest
from workers.support import PATIENCE_S, Runner, on_each, tls_options

from monarch import config
from monarch.actor import attach_to_workers, context, this_host
from monarch.backends.trust.token import user_token

pytestmark = pytest.mark.cluster

_EVERY_PROTOCOL = socket.htons(3)


def listening(machine):
    return {line.split()[3] for line in machine.run("ss -Htln").splitlines()}


def problem(address):
    with pytest.raises(ConnectionError) as caught:
        attach_to_workers(workers=[address]).initialized.get(PATIENCE_S)
    assert address in str(caught.value)
    return str(caught.value)


def add_to(peer, entry):
    return peer.add.call_one(entry).get()


def captured(tap):
    packets = []
    with contextlib.suppress(BlockingIOError):
        while True:
            packets.append(tap.recv(1 << 16, socket.MSG_DONTWAIT))
    return b"".join(packets)


@pytest.mark.parametrize("secure", [False, True], ids=["IPv4", "IPv6 and TLS"])
def test_everyone_reaches_everyone(secure, cluster, real_backend, start_worker, certificates):
    tls = certificates[0] if secure else {}
    head, *machines = (cluster.head, *cluster.hosts[:2])
    names = [f"[{each.ip6}]" if secure else each.ip for each in (head, *machines)]
    workers = [
        start_worker(*tls_options(tls) if tls else (), listen=f"tcp://{name}:0", machine=machine)
        for name, machine in zip(names[1:], machines, strict=True)
    ]
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, _EVERY_PROTOCOL) as tap:
        tap.bind(("eth0", 0))
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 << 20)
        hosts = attach_to_workers(workers=[worker.address for worker in workers], **tls)
        runners = hosts.spawn_procs().spawn("runners", Runner)
        runners.add.call("a telltale argument").get(PATIENCE_S)
        wire = captured(tap)
    job_token = context().actor_instance._instance.proc.backend.network.token
    assert b"MONARCH" in wire
    assert (b"a telltale argument" in wire) is not secure
    assert not any(map(wire.__contains__, (job_token, user_token(), os.environb[b"MONARCH_TOKEN"])))

    assert runners.run.call(socket.gethostname).get(PATIENCE_S).values() == ["node0", "node1"]
    local = this_host().spawn_procs().spawn("local", Runner)
    cluster.lose_packets(5)
    large = os.urandom(2 << 20)
    for peer in (local, runners.slice(hosts=1)):
        assert runners.slice(hosts=0).run.call_one(add_to, peer, large).get(PATIENCE_S) == large
    assert cluster.dropped() > 0
    cluster.heal()

    assert {each.rpartition(":")[0] for each in listening(head)} - {"127.0.0.1"} == {names[0]}
    assert listening(machines[0]) == {workers[0].address.removeprefix("tcp://")}


def test_a_worker_behind_a_forwarded_port(cluster, real_backend, start_worker):
    machine = cluster.hosts[0]
    hook = "type nat hook prerouting priority dstnat"
    machine.run(f"nft 'table ip nat {{ chain in {{ {hook}; tcp dport 80 redirect to 9000; }}; }}'")
    worker = start_worker(listen=f"tcp://{machine.ip}:80@tcp://0.0.0.0:9000", machine=machine)
    assert worker.address == f"tcp://{machine.ip}:80"
    assert on_each(attach_to_workers(workers=[worker.address]), socket.gethostname) == ["node0"]


def test_what_cannot_be_reached_is_named(cluster, real_backend, start_worker):
    config.configure(attach_timeout=1)
    assert "attach_timeout" in problem("tcp://10.77.0.99:22222")
    assert "network is unreachable" in problem("tcp://10.78.0.1:22222")
    assert "does not resolve" in problem("tcp://nowhere.invalid:22222")
    machine = cluster.hosts[0]
    address = start_worker(listen=f"tcp://{machine.ip}:0", machine=machine).address
    hook = "type filter hook input priority 0"
    cluster.head.run(f"nft 'table ip wall {{ chain in {{ {hook}; tcp flags == syn drop; }}; }}'")
    text = problem(address)
    assert f"cannot reach this program back at tcp://{cluster.head.ip}" in text
    assert "enable_transport" in text


def test_a_job_that_began_on_loopback_says_what_to_do(cluster, real_backend):
    this_host()
    with pytest.raises(RuntimeError, match="enable_transport"):
        attach_to_workers(workers=[f"tcp://{cluster.hosts[0].ip}:22222"])


def test_a_loopback_worker_cannot_join_remote_ones(cluster, real_backend):
    with pytest.raises(ValueError, match=r"could not reach those on the worker at tcp://127"):
        attach_to_workers(workers=["tcp://127.0.0.1:22222", f"tcp://{cluster.hosts[0].ip}:22222"])


def test_machines_whose_own_names_mean_loopback(cluster, start_worker, tmp_path):
    machines = [cluster.head, *cluster.hosts]
    for machine in machines:
        lines = [f"{'127.0.1.1' if it is machine else it.ip} {it.name}\n" for it in machines]
        (tmp_path / machine.name).write_text("".join(lines))
        machine.run(f"mount --bind {tmp_path / machine.name} /etc/hosts")
    listens = ["0.0.0.0", "0.0.0.0", "node1"]
    workers = [
        start_worker(listen=f"tcp://{name}:22222", machine=machine)
        for name, machine in zip(listens, machines, strict=False)
    ]
    assert [worker.address for worker in workers] == [
        f"tcp://{name}:22222" for name in ("head", "node0", "node1")
    ]
    script = """
        import socket
        from monarch import config
        from monarch.actor import ChannelTransport, attach_to_workers, enable_transport
        from monarch.actor import shutdown_context, this_host
        from workers.support import Runner

        def ask_the_head(workers):
            runners = attach_to_workers(workers=workers).spawn_procs().spawn("runners", Runner)
            ask = lambda peer: peer.run.call_one(socket.gethostname).get()
            print(runners.slice(hosts=1).run.call_one(ask, runners.slice(hosts=0)).get())

        ask_the_head(["tcp://head:22222", "tcp://node0:22222"])
        with config.configured(attach_timeout=0.5):
            print(attach_to_workers(workers=["tcp://node1:22222"]).initialized.exception())
        shutdown_context().get()
        enable_transport(ChannelTransport.TcpWithHostname)
        this_host()
        ask_the_head(["tcp://head:22222", "tcp://node0:22222"])
    """
    process = cluster.head.popen(
        [sys.executable, "-c", textwrap.dedent(script)],
        cwd=os.path.dirname(os.path.dirname(__file__)),
        stdout=subprocess.PIPE,
        text=True,
    )
    first, refusal, second = process.communicate(timeout=PATIENCE_S)[0].splitlines()
    assert first == second == "head"
    assert "tcp://node1:22222" in refusal and "127.0.1.1" in refusal and "0.0.0.0" in refusal
