"""SSHJob, through OpenSSH's own client and server."""

from pathlib import Path

import pytest

from cluster import job_support as support
from cluster.job_servers import Ssh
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
