"""Threads, locks and exits mean the same in a simulated proc as in a real one."""

import atexit
import multiprocessing
import os
import queue
import signal
import subprocess
import threading
import time
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from lifecycle.actors import PATIENCE_S, Journal, Worker
from lifecycle.support import lost, running, until, values

from monarch.actor import this_host

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

NAP_S = 0.02
MADE_AT_IMPORT = {"Lock": threading.Lock(), "RLock": threading.RLock()}


def in_threads(*functions):
    threads = [threading.Thread(target=function) for function in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not any(thread.is_alive() for thread in threads)


def locks_exclude():
    for lock in (
        threading.Lock(),
        threading.RLock(),
        threading.Semaphore(),
        *MADE_AT_IMPORT.values(),
    ):
        steps = []

        def hold(lock=lock, steps=steps):
            with lock:
                steps.append("in")
                time.sleep(NAP_S)
                steps.append("out")

        in_threads(hold, hold, hold)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda _: hold(), range(2)))
        assert steps == ["in", "out"] * 5


def queues_hand_over():
    for items in (queue.Queue(2), queue.SimpleQueue()):
        got = []
        in_threads(
            lambda items=items, got=got: got.extend(items.get() for _ in range(5)),
            lambda items=items: [time.sleep(NAP_S / 5) or items.put(n) for n in range(5)],
        )
        assert got == list(range(5))


def barriers_timers_and_futures_wake():
    barrier, places, future = threading.Barrier(3), [], Future()
    in_threads(*[lambda: places.append(barrier.wait())] * 3)
    assert sorted(places) == [0, 1, 2]
    cancelled = threading.Timer(NAP_S * 1000, future.set_result, ["too late"])
    cancelled.start()
    cancelled.cancel()
    threading.Timer(NAP_S, future.set_result, ["on time"]).start()
    assert future.result() == "on time"


def timeouts_pass_on_the_procs_clock():
    def get(items):
        with pytest.raises(queue.Empty):
            items.get(timeout=NAP_S)

    lock, condition, stop = threading.Lock(), threading.Condition(), threading.Event()
    stuck = threading.Thread(target=stop.wait)
    stuck.start()
    with lock, condition:
        for wait in (
            lambda: lock.acquire(timeout=NAP_S),
            lambda: condition.wait_for(bool, NAP_S),
            lambda: threading.Event().wait(NAP_S),
            lambda: threading.Semaphore(0).acquire(timeout=NAP_S),
            lambda: get(queue.Queue()),
            lambda: get(queue.SimpleQueue()),
            lambda: stuck.join(NAP_S) or not stuck.is_alive(),
        ):
            start_s = time.monotonic()
            assert not wait()
            assert NAP_S * 0.99 <= time.monotonic() - start_s < PATIENCE_S
    stop.set()


def a_thread_is_part_of_its_proc():
    def identity():
        time.sleep(NAP_S)
        return os.getpid(), os.environ.get("LOCAL_RANK"), os.getcwd()

    local, seen = threading.local(), []
    local.owner = "the parent"
    in_threads(lambda: seen.append((identity(), vars(local), threading.current_thread().daemon)))
    assert seen == [(identity(), {}, threading.current_thread().daemon)]


def a_loop_that_spins_lets_the_others_run():
    event, items = threading.Event(), queue.Queue()
    thread = threading.Timer(NAP_S, lambda: event.set() or time.sleep(NAP_S) or items.put(1))
    thread.start()
    for is_waiting in (lambda: not event.is_set(), items.empty, thread.is_alive):
        while is_waiting():
            pass
    assert items.get_nowait() == 1


def real_processes_answer():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert list(pool.map(abs, [-1, -2])) == [1, 2]


CASES = [
    locks_exclude,
    queues_hand_over,
    barriers_timers_and_futures_wake,
    timeouts_pass_on_the_procs_clock,
    a_thread_is_part_of_its_proc,
    a_loop_that_spins_lets_the_others_run,
    real_processes_answer,
]


def test_in_actors(isolated_backend):
    workers = isolated_backend.proc_mesh(gpus=2).spawn("workers", Worker)
    for case in CASES:
        assert values(workers.run, case) == [None, None]


@pytest.mark.parametrize("case", CASES)
def test_in_the_controller(isolated_backend, case):
    assert case() is None


def test_a_thread_can_call_actors(isolated_backend):
    def bump_twice(peer):
        in_threads(*[lambda: peer.bump.call_one().get()] * 2)

    procs = isolated_backend.proc_mesh(gpus=1)
    worker, peer = procs.spawn("worker", Worker), procs.spawn("peer", Worker)
    bump_twice(peer)
    values(worker.run, bump_twice, peer)
    assert values(peer.bump) == [5]


def test_threads_and_subprocesses_die_with_their_proc(isolated_backend, tmp_path):
    journal = Journal(tmp_path / "journal")

    def start():
        threading.Timer(1, journal.note, ["committed"]).start()
        atexit.register(journal.note, "atexit")
        child = subprocess.Popen(["sleep", "1000"])
        journal.note(child.pid)
        os.kill(os.getpid(), signal.SIGKILL)

    procs = isolated_backend.proc_mesh(gpus=1)
    lost(procs.spawn("worker", Worker).run.call_one(start))
    time.sleep(1.5)
    procs.stop().get(PATIENCE_S)
    [pid] = journal.lines()
    until(lambda: not running(int(pid)))


def test_a_proc_that_stops_joins_its_threads_and_then_runs_its_exit_handlers(
    isolated_backend, tmp_path
):
    journal = Journal(tmp_path / "journal")

    def start():
        threading.Timer(0.2, journal.note, ["saved"]).start()
        for name in ("last", "first"):
            atexit.register(journal.note, name)
        atexit.unregister(atexit.register(lambda: journal.note("withdrawn")))

    procs = isolated_backend.proc_mesh(gpus=1)
    values(procs.spawn("worker", Worker).run, start)
    procs.stop().get(PATIENCE_S)
    assert journal.lines() == ["saved", "first", "last"]


def test_each_proc_has_its_own_working_directory(isolated_backend, tmp_path, monkeypatch):
    start, elsewhere = os.getcwd(), str(tmp_path.parent)
    workers = this_host().spawn_procs({"gpus": 2}).spawn("workers", Worker)
    values(workers.slice(gpus=0).run, os.chdir, tmp_path)
    assert os.getcwd() == start
    monkeypatch.chdir(elsewhere)
    assert values(workers.run, os.getcwd) == [str(tmp_path), start]
    assert os.getcwd() == elsewhere
