"""`monarch doctor`, on this machine and on simulated GPUs."""

import os
import re
import resource

import pytest
from click.testing import CliRunner

from monarch import cli
from monarch.actor import this_host
from monarch.cli import _checks
from monarch.sim import Simulation
from monarch.sim._torch.groups import SimGroup


def doctor(*options):
    """Its exit status, each check's verdict, and its text on one line."""
    done = CliRunner().invoke(cli.main, ["doctor", *options], catch_exceptions=False)
    rows = re.findall(r"^(\S.{16})(ok|warn|FAIL|skip) ", done.output, re.MULTILINE)
    verdicts = {name.strip(): verdict for name, verdict in rows}
    return done.exit_code, verdicts, " ".join(done.output.split())


@pytest.fixture
def simulation():
    with Simulation(max_time=3600) as simulation:
        yield simulation


@pytest.mark.long
def test_this_machine_passes(real_backend, capfd):
    status, verdicts, text = doctor()
    assert (status, capfd.readouterr().err) == (0, ""), text
    assert {verdicts[name] for name in ("calls", "RDMA by tcp", "all-reduce", "recovery")} == {"ok"}


def test_simulated_gpus_pass_and_a_slower_route_is_only_a_warning(simulation):
    status, verdicts, text = doctor()
    assert status == 0, text
    assert list(verdicts.items())[-5:] == [
        (name, "ok")
        for name in ("GPUs", "each rank's GPU", "CUDA messages", "all-reduce", "recovery")
    ]
    assert "ok cuda:0, cuda:1" in text and "over NCCL" in text
    assert "RDMA by shm warn it took the tcp route instead Remedy:" in text


def test_a_wrong_sum_fails_with_a_remedy_and_skips_what_needs_it(simulation, monkeypatch):
    monkeypatch.setattr(SimGroup, "allreduce", lambda group, *_: group.barrier())
    status, verdicts, text = doctor()
    assert (status, verdicts["all-reduce"], verdicts["recovery"]) == (1, "FAIL", "skip")
    assert re.search(r"wrong elements in the sum, and found \d+ Remedy: .* NCCL_DEBUG", text)


def test_a_collective_that_hangs_fails_after_the_timeout(simulation, monkeypatch):
    def hang(group, tensors, _):
        return group.recv(tensors, 1 - group.rank())

    monkeypatch.setattr(SimGroup, "allreduce", hang)
    status, _, text = doctor("--timeout", "5")
    assert status == 1 and "all-reduce FAIL TimeoutError" in text


def test_a_gpu_that_torch_cannot_use_fails_and_the_cpu_is_still_checked(simulation, monkeypatch):
    monkeypatch.setattr(_checks, "_gpus_seen", lambda: (0, ""))
    monkeypatch.setattr(type(simulation._controller.proc.backend), "gpu_count", lambda _: 8)
    status, verdicts, text = doctor()
    assert (status, verdicts["GPUs"], verdicts["recovery"]) == (1, "FAIL", "ok")
    assert "8 should be visible, and torch can use none" in text and "over gloo" in text


@pytest.mark.parametrize(("limit", "verdict"), [(256, "FAIL"), (4096, "warn"), (65536, "ok")])
def test_the_limit_of_open_files_and_a_machine_that_cannot_spawn(monkeypatch, limit, verdict):
    def refuse():
        raise BlockingIOError("no more processes")

    monkeypatch.setattr(resource, "getrlimit", lambda _: (64, limit))
    monkeypatch.setattr(_checks, "this_host", refuse)
    status, verdicts, text = doctor()
    assert (status, verdicts["open files"], verdicts["recovery"]) == (1, verdict, "skip")
    assert "spawning FAIL BlockingIOError: no more processes Remedy:" in text


def test_ranks_that_share_one_gpu_tell_nccl_that_they_are_on_different_hosts(simulation):
    def look():
        names = ("CUDA_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME", "NCCL_HOSTID")
        return [os.environ[name] for name in names]

    probes = _checks.procs_on_gpus(this_host(), 1, 2).spawn("probes", _checks._Probe)
    first, second = probes.run.call(look).get().values()
    assert first[:2] == second[:2] and first[1] == "lo" and first[2] != second[2]
