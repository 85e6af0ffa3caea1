"""A child that user code forks is no part of the job, until it uses a handle and so joins."""

import multiprocessing
import os
import signal
import sys
import time

import pytest

from lifecycle.actors import PATIENCE_S, Worker
from lifecycle.support import lost, running, until
from monarch.actor import Channel

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def in_fork(function, *args):
    """What it returns or raises there, as text."""
    read, write = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            signal.alarm(PATIENCE_S)
            try:
                outcome = function(*args)
            except Exception as error:
                outcome = error
            os.write(write, repr(outcome).encode())
        finally:
            os._exit(0)
    os.close(write)
    os.waitpid(pid, 0)
    with open(read) as pipe:
        return pipe.read()


def use_in_fork(procs, peer, use):
    port, receiver = Channel.open()
    uses = {
        "call": lambda: peer.bump.call_one().get(),
        "broadcast": lambda: peer.bump.broadcast(),
        "wait": lambda: pending.get(),
        "send": lambda: port.send(1),
        "spawn": lambda: procs.spawn("more", Worker),
    }
    pending = receiver.recv()
    outcome = in_fork(uses[use])
    port.send("the parent's")
    return outcome, pending.get(PATIENCE_S), peer.bump.call_one().get(PATIENCE_S)


@pytest.mark.parametrize("parent", ["controller", "actor"])
def test_what_a_fork_cannot_use_names_it_and_the_parent_is_undisturbed(backend, parent):
    procs = backend.proc_mesh(gpus=2)
    workers = procs.spawn("workers", Worker)
    first, peer = workers.slice(gpus=0), workers.slice(gpus=1)
    uses = ["call", "broadcast", "wait", "send", "spawn"] if backend.sim else ["wait"]
    for count, use in enumerate(uses, start=1):
        if parent == "actor":
            outcome, *rest = first.run.call_one(use_in_fork, procs, peer, use).get(PATIENCE_S)
        else:
            outcome, *rest = use_in_fork(procs, peer, use)
        assert outcome.startswith("RuntimeError") and "fork" in outcome, use
        assert rest == ["the parent's", count]


def fork_and_end(ending):
    if (pid := os.fork()) == 0:
        return ending()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def test_a_child_that_leaves_the_endpoint_ends_and_answers_nothing(backend):
    worker = backend.proc_mesh(gpus=1).spawn("worker", Worker)
    endings = [lambda: "the child's answer", lambda: sys.exit(7), lambda: 1 / 0]
    codes = [worker.run.call_one(fork_and_end, it).get(PATIENCE_S) for it in endings]
    assert codes == [0, 7, 1]
    assert worker.bump.call_one().get(PATIENCE_S) == 1


def map_in_pool():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map(abs, range(-3, 0))


def test_a_pool_works_in_an_actor(real_backend):
    worker = real_backend.proc_mesh(gpus=1).spawn("worker", Worker)
    assert worker.run.call_one(map_in_pool).get(PATIENCE_S) == [3, 2, 1]


def leave_a_child(journal):
    if os.fork() == 0:
        os.setsid()
        journal.note(os.getpid())
        time.sleep(1000)
    while not journal.lines():
        time.sleep(0.01)


def test_a_child_does_not_hide_its_parents_death(real_backend, journal):
    procs = real_backend.proc_mesh(gpus=1)
    worker = procs.spawn("worker", Worker)
    worker.run.call_one(leave_a_child, journal).get(PATIENCE_S)
    assert lost(worker.run.call_one(lambda: os._exit(3))).exit_code == 3
    procs.stop().get(PATIENCE_S)
    until(lambda: not running(int(journal.lines()[0])))


def test_a_child_of_the_script_exits_without_ending_the_job(script):
    run = script("""
        worker = proc_mesh(gpus=1).spawn("worker", Worker)
        worker.bump.call_one().get()
        if (pid := os.fork()) == 0:
            sys.exit(5)  # which runs the exit handlers
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), worker.bump.call_one().get())
    """)
    assert run.finish()[:2] == (0, "5 2\n")
