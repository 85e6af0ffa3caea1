"""`to_thread` and thread pools run under the scheduler."""

import asyncio
import os
import time
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import pytest
from sim_support import AsyncWorker, in_actor, values, workers

from monarch.actor import ActorError, current_rank
from monarch.sim import Simulation


@pytest.fixture(params=["thread", "greenlet"])
def simulation(request):
    with Simulation(carrier=request.param) as sim:
        yield sim


def nap(seconds):
    time.sleep(seconds)
    return seconds


async def naps_in_threads():
    in_executor = asyncio.get_running_loop().run_in_executor(None, nap, 30)
    return await asyncio.gather(asyncio.to_thread(nap, 100), in_executor, asyncio.sleep(50, 50))


def test_threads_overlap_on_the_virtual_clock(simulation):
    assert in_actor(naps_in_threads) == simulation.run(naps_in_threads) == [100, 30, 50]
    assert simulation.now == pytest.approx(200, abs=0.1)


def test_a_thread_belongs_to_its_proc(simulation):
    async def identities():
        return os.getpid(), await asyncio.to_thread(lambda: (os.getpid(), current_rank().rank))

    for rank, (pid, seen) in enumerate(values(workers(AsyncWorker, gpus=2).run, identities)):
        assert seen == (pid, rank)


def test_a_thread_can_call_actors_and_raise(simulation):
    async def through_a_thread(peer):
        return await asyncio.to_thread(lambda: 1 / (2 - peer.bump.call_one().get()))

    peer = workers()
    assert in_actor(through_a_thread, peer) == 1
    with pytest.raises(ActorError, match="ZeroDivisionError"):
        in_actor(through_a_thread, peer)


@pytest.mark.parametrize(("size", "seconds"), [(1, 60), (2, 40), (3, 30)])
def test_a_pool_keeps_to_its_size(simulation, size, seconds):
    def use_pool():
        with ThreadPoolExecutor(size) as pool:
            return list(pool.map(nap, [10, 20, 30]))

    assert in_actor(use_pool) == [10, 20, 30]
    assert simulation.now == pytest.approx(seconds, abs=0.1)


def test_waits_on_a_pool_are_virtual(simulation):
    def use_pool():
        with ThreadPoolExecutor(3) as pool:
            naps = [pool.submit(nap, seconds) for seconds in (300, 100, 200)]
            with pytest.raises(TimeoutError):
                naps[0].result(timeout=50)
            done, _ = futures.wait(naps, timeout=100)
            return [f.result() for f in done], [f.result() for f in futures.as_completed(naps)]

    assert in_actor(use_pool) == ([100], [100, 200, 300])


def test_a_failing_initializer_breaks_the_pool_and_not_the_run(simulation):
    def use_pool():
        return ThreadPoolExecutor(1, initializer=lambda: 1 / 0).submit(int).result()

    with pytest.raises(ActorError, match="BrokenThreadPool"):
        in_actor(use_pool)


def test_sets_of_tasks_are_in_one_order_in_every_run():
    async def finishing_order():
        tasks = [asyncio.create_task(asyncio.to_thread(int, n)) for n in range(20)]
        done, _ = await asyncio.wait(tasks)
        return [task.result() for task in done]

    assert len({tuple(Simulation().run(in_actor, finishing_order)) for _ in range(4)}) == 1
