"""What is particular to simulated threads: replay, deadlocks, and the real world around them."""

import multiprocessing
import os
import queue
import threading
import time

import pytest
from lifecycle.actors import Worker
from lifecycle.support import running

from monarch.actor import proc_mesh
from monarch.sim import Deadlock, Simulation, _carriers

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def in_an_actor(function, *args):
    return proc_mesh(gpus=1).spawn("worker", Worker).run.call_one(function, *args).get()


def race():
    order = []
    threads = [threading.Timer(3600, order.append, [n]) for n in range(5)]
    for thread in threads:
        thread.start()
        order.append("started")
    for thread in threads:
        thread.join()
    return tuple(order), time.monotonic() // 3600


@pytest.mark.parametrize("carrier", ["thread", "greenlet"])
def test_a_seed_fixes_the_order_of_threads_and_others_vary_it(carrier):
    def run(seed):
        return Simulation(seed, carrier=carrier).run(in_an_actor, race)

    runs = [run(seed) for seed in range(6)]
    assert runs == [run(seed) for seed in range(6)]
    assert len(set(runs)) > 1
    assert {hours for _, hours in runs} == {1}


def test_a_deadlock_names_the_threads_and_their_lines():
    def starve():
        thread = threading.Thread(target=lambda: queue.Queue().get(), name="prefetch")
        thread.start()
        thread.join()

    before = threading.active_count()
    with pytest.raises(Deadlock) as caught:
        Simulation().run(in_an_actor, starve)
    assert "thread 'prefetch' of " in str(caught.value)
    assert "waits for Queue.get(), at " in str(caught.value)
    assert str(caught.value).count(__file__) == 3
    assert threading.active_count() == before


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_threads_error_goes_to_the_hook_and_fails_nothing(monkeypatch):
    def fail_in_thread():
        thread = threading.Thread(target=lambda: 1 / 0)
        thread.start()
        thread.join()
        return "alive"

    errors = []
    monkeypatch.setattr(threading, "excepthook", lambda args: errors.append(args.exc_type))
    assert Simulation().run(in_an_actor, fail_in_thread) == "alive"
    assert errors == [ZeroDivisionError]


def test_the_controller_can_wait_for_a_thread_from_before_the_simulation():
    requests, answers = queue.Queue(), queue.Queue()
    server = threading.Thread(target=lambda: answers.put(time.sleep(requests.get()) or "done"))
    server.start()
    with Simulation() as sim:
        requests.put(0.05)
        assert answers.get(timeout=30) == "done"
        server.join()
        assert sim.now == 0


def test_the_controllers_thread_can_be_joined_after_the_simulation():
    stop, seen = threading.Event(), []
    with Simulation() as sim:
        thread = threading.Thread(target=lambda: seen.append(stop.wait()))
        thread.start()
        sim.sleep(1)
    stop.set()
    thread.join(30)
    assert seen == [True]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(_carriers, "_BLOCKED_S", 0.2)


def test_a_thread_that_blocks_in_real_time_says_so_and_lets_the_rest_go_on(impatient, capfd):
    def read_a_pipe():
        (read, write), lines = os.pipe(), queue.Queue()
        threading.Thread(target=lambda: lines.put(os.read(read, 9)), name="reader").start()
        time.sleep(1)
        os.write(write, b"line")
        line = lines.get()
        os.close(read)
        os.close(write)
        return line

    assert Simulation().run(in_an_actor, read_a_pipe) == b"line"
    said = capfd.readouterr().err
    assert "thread 'reader' of " in said
    assert "is blocked in real time, so it leaves the simulation" in said
    assert "os.read(read, 9)" in said


def test_an_actor_that_blocks_in_real_time_is_named(impatient, capfd):
    Simulation().run(in_an_actor, lambda: os.system("sleep 1.5"))
    said = capfd.readouterr().err
    assert said.count("is blocked in real time, and the whole simulation waits for it") == 1
    assert 'os.system("sleep 1.5")' in said


def test_a_dataloaders_workers_serve_their_rank_and_die_with_it():
    def load():
        import torch

        rank = int(os.environ["LOCAL_RANK"])
        loader = torch.utils.data.DataLoader(
            range(4), 2, num_workers=2, persistent_workers=True, collate_fn=collate
        )
        epochs = [list(loader) for _ in range(2)]
        assert epochs == [[(1, str(rank)), (5, str(rank))]] * 2
        keep(loader)
        return [child.pid for child in multiprocessing.active_children()]

    with Simulation() as sim:
        procs = proc_mesh(gpus=2)
        workers = procs.spawn("workers", Worker)
        first = workers.slice(gpus=0).run.call_one(load).get()
        both = workers.slice(gpus=1).run.call_one(load).get()
        sim.kill(procs.slice(gpus=0))
        sim.sleep(1)
        assert {pid for pid in both if running(pid)} == set(both) - set(first) != set()
    assert not any(map(running, both))
    KEPT.clear()


KEPT = []


def keep(loader):
    KEPT.append(loader)


def collate(items):
    return sum(items), os.environ["LOCAL_RANK"]
