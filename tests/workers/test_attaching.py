"""Attaching to workers, on both backends, and what becomes of the hosts."""

import ctypes
import os
import signal
import sys
import time

import pytest
from lifecycle.support import SHORT_TIMEOUT_S, descendants, lost, running, until

from monarch import config
from monarch.actor import (
    Future,
    attach_to_workers,
    default_bootstrap_cmd,
    shutdown_context,
    this_host,
)
from monarch.backends.system import processes
from workers.support import PATIENCE_S, Attacher, Runner, ask, on_each


@pytest.fixture
def addresses(isolated_backend, start_worker):
    if isolated_backend.sim:
        return ["tcp://node0.invalid:22222", "tcp://node1.invalid:22222"]
    return [worker.address for worker in [start_worker(), start_worker()]]


def test_a_job_on_attached_hosts(addresses):
    local = this_host().spawn_procs().spawn("local", Runner)
    hosts = attach_to_workers(ca="trust_all_connections", workers=addresses, name="pool")
    runners = hosts.spawn_procs({"gpus": 5}).spawn("runners", Runner)  # enough for a relay
    assert hosts.sizes == {"hosts": 2}
    assert hosts.initialized.get(PATIENCE_S) is True
    assert len(set(runners.run.call(os.getpid).get(PATIENCE_S).values())) == 10
    for peer in (local, runners.slice(hosts=1, gpus=0)):
        assert runners.slice(hosts=0).run.call(ask, peer, 3).get(PATIENCE_S).values() == [3] * 5

    hosts.stop().get(PATIENCE_S)
    assert "stopped" in str(lost(runners.read.call()))
    assert on_each(hosts, int, "5") == [5, 5]

    attacher = this_host().spawn_procs().spawn("attacher", Attacher)
    assert attacher.attach.call_one(addresses[:1]).get(PATIENCE_S) == [7]

    with pytest.raises(RuntimeError, match="it is a slice"):
        hosts.slice(hosts=0).shutdown()
    hosts.shutdown().get(PATIENCE_S)
    with pytest.raises(RuntimeError, match="HostMesh has already been shut down"):
        hosts.spawn_procs()


async def test_addresses_may_come_later(addresses):
    asked = []

    async def address():
        asked.append(True)
        return addresses[1]

    hosts = attach_to_workers(workers=[addresses[0], Future(impl=address)])
    assert (hosts.sizes, asked) == ({"hosts": 2}, [])
    assert await hosts.initialized is True
    async with await hosts:
        runner = hosts.slice(hosts=1).spawn_procs().spawn("runner", Runner)
        assert await runner.add.call_one(1) == 1
    with pytest.raises(RuntimeError, match="already been shut down"):
        hosts.spawn_procs()


def test_a_worker_outlives_its_clients_until_one_shuts_it_down(real_backend, start_worker):
    worker = start_worker()
    runner = attach_to_workers(workers=[worker.address]).spawn_procs().spawn("runner", Runner)
    assert runner.run.call_one(os.getpid).get(PATIENCE_S) in descendants(worker.process.pid)
    shutdown_context().get(PATIENCE_S)
    until(lambda: not descendants(worker.process.pid))

    hosts, other = (attach_to_workers(workers=[worker.address]) for _ in range(2))
    bystander = other.spawn_procs(escalate=False).spawn("bystander", Runner)
    pid = bystander.run.call_one(os.getpid).get(PATIENCE_S)
    hosts.shutdown().get(PATIENCE_S)
    assert not running(pid)
    assert worker.process.wait(PATIENCE_S) == 0
    assert worker.address.removeprefix("tcp://") in lost(bystander.read.call_one()).host
    other.shutdown().get(PATIENCE_S)


def hold_the_gil(seconds):
    return ctypes.PyDLL(None).sleep(seconds)


def test_holding_the_gil_at_both_ends_kills_nobody(real_backend, start_worker):
    hosts = attach_to_workers(workers=[start_worker().address]).get(PATIENCE_S)
    config.configure(host_liveness_timeout=SHORT_TIMEOUT_S)
    runner = hosts.spawn_procs(escalate=False).spawn("runner", Runner).get(PATIENCE_S)
    held = runner.run.call_one(hold_the_gil, 2 * SHORT_TIMEOUT_S)
    hold_the_gil(2 * SHORT_TIMEOUT_S)
    assert held.get(PATIENCE_S) == 0
    assert runner.add.call_one(1).get(PATIENCE_S) == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_procs_end_with_their_worker(number, real_backend, start_worker):
    worker = start_worker()
    procs = attach_to_workers(workers=[worker.address]).spawn_procs(escalate=False)
    runner = procs.spawn("runner", Runner)
    runner.read.call_one().get(PATIENCE_S)
    family = descendants(worker.process.pid)
    worker.process.send_signal(number)
    assert worker.process.wait(PATIENCE_S) == (0 if number == signal.SIGTERM else -number)
    until(lambda: not any(map(running, family)))
    cause = "killed by SIGTERM" if number == signal.SIGTERM else "agent has exited"
    assert cause in str(lost(runner.read.call_one()))


def test_procs_start_from_their_own_machines_surroundings(
    real_backend, start_worker, monkeypatch, tmp_path
):
    (tmp_path / "only_there.py").write_text("")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    theirs = {"CUDA_VISIBLE_DEVICES": "3", "PYTHONPATH": str(tmp_path)}
    address = start_worker(env=theirs).address
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OUR_SECRET", "stays here")
    hosts = attach_to_workers(workers=[address, address]).get(PATIENCE_S)
    python = sys.executable
    monkeypatch.setattr(sys, "executable", "/only/on/this/machine/python")

    def look():
        __import__("only_there")
        names = ("CUDA_VISIBLE_DEVICES", "OUR_SECRET", "ASKED_FOR", "OMP_NUM_THREADS")
        return sys.executable, os.getcwd(), *map(os.environ.get, names)

    command = default_bootstrap_cmd().with_env({"ASKED_FOR": "yes"})
    cores = str(processes.cpu_count())
    expected = (python, os.getcwd(), "3", None, "yes", cores)
    assert on_each(hosts, look, bootstrap_command=command) == [expected] * 2


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"workers": []}, ValueError, "workers is empty"),
        ({"workers": "tcp://a:1"}, TypeError, "a list of addresses"),
        ({"workers": [22222]}, TypeError, "not 22222"),
        ({"workers": ["node0:22222"]}, ValueError, "tcp://host:port"),
        ({"workers": ["tcp://a:1"], "ca": "ca.pem"}, ValueError, "also needs private_key"),
        ({"workers": ["tcp://a:1"], "private_key": "key.pem"}, ValueError, "also needs ca"),
        ({"workers": ["tcp://a:1"], "ca": "no.pem", "private_key": "k"}, ValueError, "no.pem"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, error, text, isolated_backend):
    with pytest.raises(error, match=text):
        attach_to_workers(**arguments)


def test_a_worker_passes_a_notice_on_and_waits_for_the_job(real_backend, start_worker):
    def take_notice():
        signal.signal(signal.SIGTERM, lambda *_: os.environ.update(NOTICED="yes"))

    worker = start_worker()
    hosts = attach_to_workers(workers=[worker.address])
    procs = hosts.spawn_procs(bootstrap=take_notice)
    runner = procs.spawn("runner", Runner)
    runner.read.call_one().get(PATIENCE_S)
    worker.process.terminate()
    until(lambda: runner.run.call_one(os.getenv, "NOTICED").get(PATIENCE_S))
    assert worker.process.poll() is None
    procs.stop().get(PATIENCE_S)
    assert worker.process.wait(PATIENCE_S) == 0


def test_a_worker_ends_the_procs_of_a_host_that_was_given_up(real_backend, start_worker):
    config.configure(host_liveness_timeout=SHORT_TIMEOUT_S)
    hosts = attach_to_workers(workers=[start_worker().address])
    runner = hosts.spawn_procs(escalate=False).spawn("runner", Runner)
    pid, template = (runner.run.call_one(it).get(PATIENCE_S) for it in (os.getpid, os.getppid))
    os.killpg(os.getpgid(template), signal.SIGSTOP)  # the agent and the template, but no proc
    lost(runner.run.call_one(time.sleep, 1000))
    until(lambda: not running(pid))
