"""SSHJob, through OpenSSH's own client and server."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cluster import job_support as support
from cluster.job_servers import Ssh, logged
from cluster.job_support import AWKWARD, has_worker, names, python
from monarch.job import JobError, SSHJob, job_load

pytestmark = pytest.mark.cluster


@pytest.fixture
def ssh(cluster, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    servers = Ssh(cluster.hosts, tmp_path)
    request.getfixturevalue("real_backend")  # only now, or it would take the servers for strays
    return servers


def test_workers_outlive_ssh_and_the_script_until_they_are_killed(ssh, cluster, tmp_path):
    arguments = {
        "meshes": {"a": ["node1", "root@node0"], "b": ["node2"]},
        "ssh_args": ssh.args,
        "python_exe": support.awkward_python(tmp_path),
        "addresses": {"node2": cluster.hosts[2].ip},
        "env": {"A": AWKWARD},
    }
    python("-c", f"from monarch.job import SSHJob; SSHJob(**{arguments}).state()")
    first = job_load().dumps()

    job = SSHJob(**arguments)
    assert (names(job.state().a), names(job.state().b)) == (["node1", "node0"], ["node2"])
    assert job.dumps() == first
    done = python("-m", "monarch", "exec", "--point", "hosts=1", 'hostname; echo "$A"')
    assert done.stdout == f"node0\n{AWKWARD}\n"
    support.assert_token_is_hidden(cluster, tmp_path)
    assert list(tmp_path.rglob("injected")) == []
    assert all(map(has_worker, cluster.hosts))

    job.kill()
    assert not any(map(has_worker, cluster.hosts))
    assert list(ssh.home.glob("*.log")) == []


def test_a_refused_login_names_the_host_and_leaves_no_worker(ssh, cluster):
    job = SSHJob({"a": ["node0", "no-such-user@node1"]}, ssh_args=ssh.args)
    with pytest.raises(JobError, match=r"(?s)on no-such-user@node1: .*Permission denied"):
        job.state()
    assert not has_worker(cluster.hosts[0])
    assert not Path(".monarch/job_state.pkl").exists()


def test_the_demo_trains_and_survives_the_loss_of_a_host(ssh, cluster, tmp_path, capsys):
    meshes = {"trainers": ["node0", "node1"], "spares": ["node2"]}
    job = SSHJob(meshes, ssh_args=[*ssh.args, "-oConnectTimeout=3"])

    def lose_host():
        support.pull_plug(cluster, cluster.hosts[1])

    support.assert_training_survives(job, lose_host, tmp_path)

    assert python("-m", "monarch", "exec", "hostname").stdout == "node0\n"
    job.kill()
    assert "cannot stop the workers on node1" in capsys.readouterr().err
    assert not any(map(has_worker, cluster.hosts))


def test_a_busy_jump_host_a_remote_command_and_an_outside_address(
    cluster, tmp_path, monkeypatch, request
):
    monkeypatch.chdir(tmp_path)
    jump, cloud, _ = cluster.hosts
    ssh = Ssh([jump, cloud], tmp_path, "-oMaxStartups=2")
    with open("ssh_config", "a") as config:
        config.write(f"Host vm*\nHostName {cloud.ip}\nProxyJump node0\nRemoteCommand tmux\n")
    outside = "10.88.0.1"  # it is no interface's, and leads there only by address translation
    cluster.head.run(f"ip route add {outside} via {cloud.ip}")
    chain = f"type nat hook prerouting priority -100; ip daddr {outside} dnat to {cloud.ip};"
    cloud.run(f"nft 'table ip outside {{ chain in {{ {chain} }}; }}'")
    request.getfixturevalue("real_backend")

    with pytest.raises(JobError, match=r"as OUTSIDE@0\.0\.0\.0"):
        SSHJob({"a": ["vm0"]}, ssh_args=ssh.args, addresses={"vm0": outside}).apply()
    addresses = {"vm0": f"{outside}@0.0.0.0"}
    job = SSHJob({"a": ["vm0"], "b": ["vm1"]}, ssh_args=ssh.args, addresses=addresses)
    with ThreadPoolExecutor() as pool:
        with socket.create_connection((jump.ip, 22)), socket.create_connection((jump.ip, 22)):
            applied = pool.submit(job.apply)
            logged(tmp_path, "sshd-node0", "MaxStartups")
        applied.result()
    assert names(job.state().a) == ["node1"]
    assert f"tcp://{outside}:" in job.dumps().decode()
    job.kill()
    assert not has_worker(cloud)
