"""A script on a machine that the workers cannot dial, and that reaches only their sshd."""

import io
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from debugger.support import Debuggee, parked
from workers.support import PATIENCE_S, Runner, ask

from cluster.job_servers import Slurm, Ssh, eventually
from cluster.job_support import has_worker, names, pull_plug, python
from monarch import config
from monarch.actor import Channel, debug_client, this_host
from monarch.job import JobError, SlurmJob, SSHJob
from monarch.rdma import RDMABuffer
from monarch.sim import Crash, FaultPlan, InCall

pytestmark = pytest.mark.cluster

SLURMCTLD, SLURMD = 6817, 6818


def wall_off(head, reachable):
    new = "tcp flags syn / syn,ack"
    head.run(
        f"""nft 'table inet wall {{
        chain in {{ type filter hook input priority 0
            iifname eth0 {new} tcp dport != {SLURMCTLD} counter drop; }}
        chain out {{ type filter hook output priority 0
            oifname eth0 {new} tcp dport != {{ {", ".join(map(str, reachable))} }} drop; }}
        }}'"""
    )


def nobody_has_dialled(head):
    return "counter packets 0 " in head.run("nft list ruleset")


@pytest.fixture
def ssh(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wall_off(cluster.head, [22, SLURMD])
    return Ssh(cluster.hosts, tmp_path)


def tunnels():
    """The pids of this process's `ssh -L`, each of which a shell has started."""

    def children(pid):
        files = Path(f"/proc/{pid}/task").glob("*/children")
        return [child for file in files for child in file.read_text().split()]

    shells = [p for p in children("self") if "trap" in Path(f"/proc/{p}/cmdline").read_text()]
    return [int(pid) for shell in shells for pid in children(shell)]


def reverse(buffer):
    local = bytearray(buffer.size())
    buffer.read_into(local).get()
    buffer.write_from(local[::-1]).get()


def count_to(port, count):
    for number in range(count):
        port.send(number)
        time.sleep(0.002)


def assert_killed_tunnels_lose_nothing(mesh):
    port, receiver = Channel.open()
    mesh.slice(hosts=1).run.broadcast(count_to, port, 200)
    heard, killed = [], []
    for number in range(200):
        mesh.add.broadcast(number)
        heard.append(receiver.recv().get(PATIENCE_S))
        if number in (20, 120):
            mesh.read.call().get(PATIENCE_S)  # so the last one has been replaced
            killed += tunnels()
            os.kill(killed[-1], signal.SIGKILL)
    assert heard == list(range(200))
    assert mesh.read.call().get(PATIENCE_S).values() == [list(range(200))] * 2
    assert len(set(killed)) == 2


def test_everything_passes_through_an_ssh_tunnel(ssh, cluster, request, monkeypatch, capfd):
    request.getfixturevalue("real_backend")
    monkeypatch.setenv("MONARCH_DEBUG_SERVER_PORT", "0")
    local = this_host().spawn_procs().spawn("local", Runner)
    meshes = {"spares": ["node2"], "a": ["node0", "node1"]}
    job = SSHJob(meshes, ssh_args=[*ssh.args, "-oConnectTimeout=1"], out_of_cluster=True)
    procs = job.state().a.spawn_procs()
    procs.logging_option(stream_to_client=True).get(PATIENCE_S)
    mesh = procs.spawn("runners", Runner)

    assert mesh.run.call(ask, local, 7).get(PATIENCE_S).values() == [7, 7]
    data = os.urandom(3 << 20)
    ours = bytearray(data)
    mesh.slice(hosts=1).run.call_one(reverse, RDMABuffer(ours)).get(PATIENCE_S)
    assert ours == data[::-1]
    assert_killed_tunnels_lose_nothing(mesh)
    assert "idle" in str(mesh.status().get(PATIENCE_S))

    monkeypatch.setattr(sys, "stdin", io.StringIO("cast 1 self.mark = max(1000, 0)\nc\n"))
    result = procs.spawn("debuggee", Debuggee).work.call()
    assert [rank.hostname for rank in parked(2)] == ["node0", "node1"]
    debug_client().enter.call_one().get(PATIENCE_S)
    assert result.get(PATIENCE_S).values() == [100, 1101]

    mesh.run.call(lambda: print("hello from", socket.gethostname())).get(PATIENCE_S)
    procs.stop().get(PATIENCE_S)
    printed = capfd.readouterr().out
    assert "hello from node0" in printed and "hello from node1" in printed

    job.kill()
    assert (tunnels(), any(map(has_worker, cluster.hosts))) == ([], False)
    assert nobody_has_dialled(cluster.head)


def test_the_tunnel_moves_when_its_host_is_lost(ssh, cluster, request):
    request.getfixturevalue("real_backend")
    config.configure(host_liveness_timeout="8s")
    meshes = {"gateway": ["node0"], "a": ["node1"]}
    job = SSHJob(meshes, ssh_args=[*ssh.args, "-oConnectTimeout=1"], out_of_cluster=True)
    runner = job.state().a.spawn_procs().spawn("runner", Runner)
    assert runner.add.call_one(1).get(PATIENCE_S) == 1
    pull_plug(cluster, cluster.hosts[0])
    assert runner.add.call_one(2).get(PATIENCE_S) == 2
    assert runner.read.call_one().get(PATIENCE_S) == [1, 2]
    job.kill()


def test_faults_strike_through_a_tunnel_that_ends_with_the_script(ssh, cluster):
    Path("script.py").write_text(
        f"""
from monarch.actor import Actor, SupervisionError, endpoint
from monarch.job import SSHJob

class Stepper(Actor):
    @endpoint
    def step(self):
        pass

job = SSHJob({{"a": ["node0"]}}, ssh_args={ssh.args}, out_of_cluster=True)
try:
    job.state().a.spawn_procs(escalate=False).spawn("stepper", Stepper).step.call().get()
except SupervisionError as error:
    print(error)
"""
    )
    FaultPlan([Crash({}, InCall("step"))]).save("plan.json")
    assert "SIGKILL" in python("-m", "monarch", "run", "--faults", "plan.json", "script.py").stdout
    eventually(lambda: not cluster.head.run("ss -Htn state established dport 22"), "ssh to end")


def test_a_server_that_forwards_nothing_is_named(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ssh = Ssh(cluster.hosts[:1], tmp_path, "-oAllowTcpForwarding=no")
    job = SSHJob({"a": ["node0"]}, ssh_args=ssh.args, out_of_cluster=True)
    with pytest.raises(JobError, match=r"(?s)tunnel through node0.*administratively prohibited"):
        job.state()
    assert (job.active, tunnels()) == (True, [])


def test_a_shared_login_is_used_when_no_other_is_allowed(ssh, cluster, tmp_path, request):
    args = [*ssh.args, "-oControlPath=master"]
    master = cluster.head.popen(["ssh", *args, "-MN", "node0"], stdin=subprocess.DEVNULL)
    eventually(Path("master").exists, "the shared connection")
    (tmp_path / "user_key").unlink()
    request.getfixturevalue("real_backend")
    job = SSHJob({"a": ["node0"]}, ssh_args=args, out_of_cluster=True)
    assert names(job.state().a) == ["node0"]
    port = job._gateway().rpartition(":")[2]
    job.kill()
    assert (master.poll(), cluster.head.run(f"ss -Hltn sport {port}")) == (None, "")


def test_slurms_nodes_are_reached_through_a_login_node(
    ssh, cluster, tmp_path, request, monkeypatch
):
    slurm = Slurm(cluster.head, cluster.hosts[:2], tmp_path)
    monkeypatch.setenv("SLURM_CONF", slurm.env["SLURM_CONF"])
    request.getfixturevalue("real_backend")
    way_in = {"out_of_cluster": True, "ssh_host": "node2", "ssh_args": ssh.args}
    job = SlurmJob({"a": 2}, sys.executable, **way_in)
    assert_killed_tunnels_lose_nothing(job.state().a.spawn_procs().spawn("runners", Runner))
    assert job.can_run(job)

    # The same allocation serves a script that brings its own tunnel, and one that needs none.
    own = SlurmJob({"a": 2}, sys.executable, attach_to=job._gateway())
    assert names(own.state().a) == ["node0", "node1"]
    cluster.head.run("nft flush chain inet wall out")
    direct = SlurmJob({"a": 2}, sys.executable, out_of_cluster=True)
    assert names(direct.state().a) == ["node0", "node1"]
    assert job.apply_id == own.apply_id == direct.apply_id
    for other in (own, direct):
        other.state()._let_go("the test is over")
    job.kill()
    assert tunnels() == []
    assert nobody_has_dialled(cluster.head)
