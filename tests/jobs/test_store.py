"""StoreJob, with this process in the place of each rank. tests/examples uses real torchrun."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from lifecycle.support import children, until
from monarch._src.spmd.host_mesh import host_mesh_from_store

from jobs.support import CACHE, Ledger, Probe, ledger
from monarch.job import JobError
from monarch.job.spmd import StoreJob
from monarch.sim import Simulation


class Store(dict):
    set = dict.__setitem__
    delete_key = dict.__delitem__

    def get(self, key):
        if key not in self:
            raise RuntimeError("wait timeout")
        return self[key]


def as_rank(rank, store, *, local_rank=0, ranks_here=1, ranks=2, **options):
    """Each rank has a process of its own in life, and so its own count of calls."""
    place = {"local_rank": local_rank, "world_size": ranks, "local_world_size": ranks_here}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("monarch.job._store._fresh_prefix", lambda name: name)
        return StoreJob.from_store(store, rank=rank, **place | {"transport": "tcp"} | options)


def is_worker(pid):
    """Or has just ended, and is not yet reaped."""
    with contextlib.suppress(OSError):
        command = Path(f"/proc/{pid}/cmdline").read_text()
        return not command or "_store_worker" in command
    return False


def listens(address):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", int(address.rpartition(":")[2]))) == 0


def test_machines_with_different_numbers_of_ranks(isolated_backend, monkeypatch):
    store, before = Store(), set(children(os.getpid()))
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    assert as_rank(2, store, ranks=3) is None
    assert as_rank(1, store, ranks=3, local_rank=1, ranks_here=2) is None
    job = as_rank(0, store, ranks=3, ranks_here=2)
    try:
        hosts = job.state().monarch_worker
        assert (hosts.sizes, store, CACHE.exists()) == ({"hosts": 2}, {}, False)
        probes = hosts.spawn_procs().spawn("probes", Probe)
        assert probes.getenv.call("LOCAL_RANK").get().values() == ["0", "0"]
        if not isolated_backend.sim:
            assert probes.getenv.call("TORCHELASTIC_USE_AGENT_STORE").get().values() == [None] * 2
    finally:
        job.kill()
    with pytest.raises(JobError, match="has been killed"):
        job.state()
    until(lambda: not any(map(is_worker, set(children(os.getpid())) - before)))


def test_a_worker_ends_with_its_rank_and_the_cache_is_left_alone():
    Ledger(1).state()
    script = """
import os, signal
from monarch.job.spmd import StoreJob
place = {"rank": 0, "local_rank": 0, "world_size": 1, "local_world_size": 1}
job = StoreJob.from_store(None, transport="tcp", **place)
job.state(".monarch/job_state.pkl")
print(job.worker_addrs[0], flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as rank:
        address = rank.stdout.readline().strip()
        assert listens(address)
        rank.kill()
    until(lambda: not listens(address))
    assert ledger() == ["create 1"]


def test_the_environment_gives_the_place(sim, monkeypatch):
    with pytest.raises(ValueError, match="RANK is not set to a number: use torchrun"):
        host_mesh_from_store(Store())
    for name, value in {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    assert host_mesh_from_store(Store(), name="a").sizes == {"hosts": 1}
    assert host_mesh_from_store(Store(), rank=1, local_rank=1) is None


def test_mistakes_are_named(sim):
    for options, complaint in [
        ({"transport": "ipc"}, 'several machines, so pass transport="tcp"'),
        ({"transport": "metatls"}, 'must be "tcp" or "ipc"'),
        ({"local_rank": 1}, "no rank of a torchrun job has rank=0, local_rank=1"),
        ({"ranks_here": 3}, "no rank of a torchrun job has"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            as_rank(0, Store(), **options)
    with pytest.raises(JobError, match="rank 1 has announced no worker"):
        as_rank(0, Store())


def test_a_worker_that_cannot_start_is_reported_to_rank_0():
    store = Store()
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(JobError, match="in use"):
        as_rank(1, store, monarch_port=taken.getsockname()[1])
    with Simulation(), pytest.raises(JobError, match=r"rank 1: cannot start a worker.*in use"):
        as_rank(0, store)
