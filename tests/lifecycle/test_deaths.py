"""A death is noticed at once and explained, and nothing else is taken for one."""

import ctypes
import os
import resource
import signal
import sys
import time

import pytest

from lifecycle.actors import PATIENCE_S, Worker, wait_at_gate
from lifecycle.support import SHORT_TIMEOUT_S, enter, lost, signal_host, values
from monarch import config
from monarch.actor import ActorError, Channel, SupervisionError, current_rank, this_host

DEATHS = {
    "os._exit": (lambda: os._exit(7), 7, None, "code 7"),
    "os._exit(0)": (lambda: os._exit(0), 0, None, "code 0"),
    "sys.exit": (lambda: sys.exit(0), 0, None, "SystemExit: 0"),
    "SIGKILL": (lambda: os.kill(os.getpid(), signal.SIGKILL), None, signal.SIGKILL, "SIGKILL"),
    "SIGTERM": (lambda: os.kill(os.getpid(), signal.SIGTERM), None, signal.SIGTERM, "SIGTERM"),
}


@pytest.mark.parametrize(("die", "code", "number", "text"), DEATHS.values(), ids=DEATHS)
def test_the_cause_of_death_is_given(isolated_backend, die, code, number, text):
    workers = isolated_backend.proc_mesh(gpus=2).spawn("workers", Worker)
    pid = values(workers.pid)[1]
    error = lost(workers.slice(gpus=1).run.call(die))
    assert error.mesh_name.startswith("workers")
    assert (error.endpoint, error.rank, error.pid) == ("run", 1, pid)
    assert (error.exit_code, error.signal) == (code, number)
    first_lines = "\n".join(str(error).splitlines()[:2])
    for fact in ("workers.run()", "'gpus': 1/2", f"host {error.host}", f"pid {pid}", text):
        assert fact in first_lines


def read_address_zero():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def test_a_segfault_comes_with_a_python_stack(real_backend):
    error = lost(real_backend.proc_mesh(gpus=1).spawn("worker", Worker).run.call(read_address_zero))
    assert error.signal == signal.SIGSEGV
    assert "SIGSEGV" in str(error).splitlines()[1]
    assert "in read_address_zero" in str(error)


@pytest.mark.parametrize("gpus", [3, 10], ids=["direct", "relayed"])
@pytest.mark.parametrize(
    ("fail", "kind"),
    [(lambda: os._exit(3), SupervisionError), (lambda: 1 / 0, ActorError)],
    ids=["exits", "raises"],
)
def test_one_rank_fails_a_call_while_the_others_wait(isolated_backend, gpus, fail, kind):
    port, gates = Channel.open()
    workers = isolated_backend.proc_mesh(gpus=gpus).spawn("workers", Worker)
    call = workers.run.call(
        lambda: fail() if current_rank().rank == 2 else wait_at_gate(port).get()
    )
    with pytest.raises(kind, match=f"'gpus': 2/{gpus}"):
        call.get(PATIENCE_S)
    for _ in range(gpus - 1):
        gates.recv().get(PATIENCE_S).send(None)


def test_a_peer_that_waits_on_a_dying_actor_is_told(isolated_backend):
    workers = isolated_backend.proc_mesh(hosts=2, gpus=1).spawn("workers", Worker)
    victim = workers.slice(hosts=1)
    with pytest.raises(ActorError, match="code 3") as caught:
        values(workers.slice(hosts=0).run, lambda: victim.run.call(lambda: os._exit(3)).get())
    assert caught.value.exception.exit_code == 3


def test_a_death_is_noticed_though_a_forked_child_holds_the_sockets(real_backend):
    def fork_and_die():
        if os.fork() == 0:
            time.sleep(1000)
        os._exit(3)

    actor = real_backend.proc_mesh(gpus=1).spawn("worker", Worker)
    assert lost(actor.run.call(fork_and_die)).exit_code == 3


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "silent"])
def test_a_lost_host_fails_each_of_its_ranks_once(isolated_backend, faults, number):
    config.configure(host_liveness_timeout=SHORT_TIMEOUT_S)
    workers = isolated_backend.proc_mesh(hosts=2, gpus=2, escalate=True).spawn("workers", Worker)
    host_pid = values(workers.host_pid)[2]
    hanging, _ = enter(workers.slice(hosts=1, gpus=0).hang)
    signal_host(isolated_backend, host_pid, number)
    error = lost(hanging)
    assert error.host in str(error)
    assert ("host_liveness_timeout" in str(error)) == (number == signal.SIGSTOP)
    assert sorted(faults.take().crashed_ranks for _ in range(2)) == [[2], [3]]
    assert values(workers.slice(hosts=0).bump) == [1, 1]


def test_losing_the_controllers_own_host_is_an_error_and_no_hang(isolated_backend, faults):
    procs = this_host().spawn_procs()
    actor = procs.spawn("worker", Worker)
    [host_pid] = values(actor.host_pid)
    hanging, _ = enter(actor.hang)
    os.kill(host_pid, signal.SIGKILL)
    assert lost(hanging).host in faults.take().report()
    procs.stop().get(PATIENCE_S)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(2 * SHORT_TIMEOUT_S)


def test_holding_the_gil_is_not_death(real_backend):
    config.configure(host_liveness_timeout=SHORT_TIMEOUT_S)
    workers = real_backend.proc_mesh(hosts=2, gpus=1, escalate=True).spawn("workers", Worker)
    port, started = Channel.open()
    holding = workers.slice(hosts=0).run.call(lambda: (port.send(None), hold_the_gil()))
    started.recv().get(PATIENCE_S)
    hold_the_gil()
    holding.get(PATIENCE_S)
    assert values(workers.bump) == [1, 1]


def test_a_paused_worker_is_not_dead(isolated_backend):
    config.configure(host_liveness_timeout=SHORT_TIMEOUT_S)
    actor = isolated_backend.proc_mesh(gpus=1, escalate=True).spawn("worker", Worker)
    [pid] = values(actor.pid)
    os.kill(pid, signal.SIGSTOP)
    call = actor.bump.call_one()
    with pytest.raises(TimeoutError):
        call.get(2 * SHORT_TIMEOUT_S)
    os.kill(pid, signal.SIGCONT)
    assert call.get(PATIENCE_S) == 1
