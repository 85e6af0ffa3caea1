"""What is built on actors, across machines that share no memory and no process ids."""

import importlib
import io
import os
import socket
import sys
from pathlib import Path

import pytest
from debugger.support import Debuggee, parked
from workers.support import PATIENCE_S, Runner, on_each

import monarch
from monarch.actor import Actor, ActorError, attach_to_workers, debug_client, endpoint
from monarch.rdma import RDMABuffer

pytestmark = pytest.mark.cluster


@pytest.fixture
def hosts(cluster, real_backend, start_worker):
    workers = [start_worker(listen=f"tcp://{h.ip}:0", machine=h) for h in cluster.hosts[:2]]
    return attach_to_workers(workers=[worker.address for worker in workers])


class Holder(Actor):
    @endpoint
    def share(self, data):
        self.memory = bytearray(data)
        return RDMABuffer(memoryview(self.memory))

    @endpoint
    def reverse(self, buffer):
        local = bytearray(buffer.size())
        buffer.read_into(memoryview(local)).get()
        buffer.write_from(memoryview(local[::-1])).get()

    @endpoint
    def read(self):
        return self.memory


def test_rdma(hosts):
    holders, data = hosts.spawn_procs().spawn("holders", Holder), os.urandom(3 << 20)
    theirs = holders.slice(hosts=0).share.call_one(data).get(PATIENCE_S)
    ours = bytearray(data)
    for buffer in (theirs, RDMABuffer(memoryview(ours))):
        holders.slice(hosts=1).reverse.call_one(buffer).get(PATIENCE_S)
    assert holders.slice(hosts=0).read.call_one().get(PATIENCE_S) == ours == data[::-1]


def test_a_workspace_reaches_hosts_that_lack_it(cluster, hosts, tmp_path, monkeypatch):
    project = tmp_path / "project"
    (project / "src").mkdir(parents=True)
    (project / "src/far_model.py").write_text("def setting(): return open('setting.txt').read()")
    (project / "setting.txt").write_text("deep")
    for machine in cluster.hosts:
        machine.run(f"mount -t tmpfs none {tmp_path}")
    monkeypatch.syspath_prepend(project / "src")
    monkeypatch.chdir(project)
    setting = importlib.import_module("far_model").setting
    try:
        with pytest.raises(ActorError, match="far_model"):
            on_each(hosts, setting)
        assert hosts.sync_workspace(".").get(PATIENCE_S) == 2
        assert on_each(hosts, setting) == ["deep", "deep"]
    finally:
        del sys.modules["far_model"]
    assert on_each(hosts, Path.exists, project) == [False, False]


def test_logs(hosts, capfd):
    procs = hosts.spawn_procs()
    procs.logging_option(stream_to_client=True).get(PATIENCE_S)
    runners = procs.spawn("runners", Runner)
    runners.run.call(lambda: print("hello from", socket.gethostname())).get(PATIENCE_S)
    procs.stop().get(PATIENCE_S)
    printed = capfd.readouterr().out
    assert "hello from node0" in printed and "hello from node1" in printed


def test_the_debugger(hosts, monkeypatch):
    monkeypatch.setenv("MONARCH_DEBUG_SERVER_PORT", "0")
    monkeypatch.setattr(sys, "stdin", io.StringIO("cast 1 self.mark = max(1000, 0)\nc\n"))
    result = hosts.spawn_procs().spawn("debuggee", Debuggee).work.call()
    assert [rank.hostname for rank in parked(2)] == ["node0", "node1"]
    debug_client().enter.call_one().get(PATIENCE_S)
    assert result.get(PATIENCE_S).values() == [100, 1101]


def test_collectives(hosts):
    import torch

    procs = hosts.spawn_procs()
    with procs.activate():
        total = (torch.ones(3) + procs.rank_tensor("hosts")).reduce("hosts", "sum")
        assert monarch.fetch_shard(total, hosts=1).result(PATIENCE_S).tolist() == [3, 3, 3]
