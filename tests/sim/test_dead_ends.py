"""Crashes that run no more code, deadlocks, and failures that nobody handles."""

import asyncio
import gc
import re
import time

import pytest
from sim_support import AsyncWorker, Worker, in_actor, values, workers

from monarch.actor import Actor, Channel, SupervisionError, endpoint, proc_mesh, this_host
from monarch.sim import Crash, Deadlock, Simulation, UnhandledFailure, current


class Tidy(Worker):
    @endpoint
    def work(self, witness, path):
        self.witness = witness
        try:
            time.sleep(100)
        finally:
            path.write_text("tidied")
            witness.bump.broadcast()

    def __cleanup__(self, error):
        self.witness.bump.broadcast()


class AsyncTidy(AsyncWorker):
    @endpoint
    async def work(self, witness, path):
        try:
            await asyncio.sleep(100)
        finally:
            path.write_text("tidied")
            witness.bump.broadcast()


@pytest.mark.parametrize("carrier", ["thread", "greenlet"])
@pytest.mark.parametrize("kind", [Tidy, AsyncTidy])
def test_a_crash_is_not_a_cancellation(kind, carrier):
    with Simulation(carrier=carrier) as sim:
        witness, victim = workers(), workers(kind)
        call = victim.work.call(witness, sim.tmp_path / "note")
        sim.sleep(1)
        sim.kill(victim)
        with pytest.raises(SupervisionError):
            call.get()
        sim.sleep(1000)
        assert values(witness.bump) == [1]
    gc.collect()
    assert list(sim.tmp_path.iterdir()) == []


@pytest.mark.parametrize("carrier", ["thread", "greenlet"])
def test_a_dead_proc_that_swallows_everything_does_not_hold_up_the_end(carrier):
    def stubborn(log):
        for _ in range(10):
            try:
                time.sleep(100)
            except BaseException:
                log.write_text("survived")

    with Simulation(carrier=carrier) as sim:
        victim = workers()
        victim.run.call(stubborn, sim.tmp_path / "log")
        sim.sleep(1)
        sim.kill(victim)
    assert list(sim.tmp_path.iterdir()) == []


class Caller(Actor):
    @endpoint
    def ask(self, first, second):
        return first.ask.call_one(second, first).get()


@pytest.mark.parametrize("carrier", ["thread", "greenlet"])
def test_a_call_cycle_lists_each_waiter_with_its_line(carrier):
    with pytest.raises(Deadlock) as caught, Simulation(carrier=carrier):
        ping, pong = (proc_mesh(interleave=False).spawn(name, Caller) for name in ("ping", "pong"))
        workers()
        ping.ask.call_one(pong, ping).get()
    _, controller, first, second = str(caught.value).splitlines()
    assert re.search(r"controller waits for .*ping.*ask.*ping\.ask\.call_one\(pong", controller)
    place = rf".*{re.escape(__file__)}:\d+: return first\.ask"
    assert re.search(r"ping.* waits for .*pong.*ask" + place, first)
    assert re.search(r"pong.* waits for .*ping.*ask" + place, second)


def test_async_waiters_are_listed_too():
    async def listen():
        await Channel.open()[1].recv()

    async def main():
        await proc_mesh(gpus=2).spawn("listeners", AsyncWorker).run.call(listen)

    with pytest.raises(Deadlock) as caught:
        Simulation().run(main)
    assert len(re.findall(r"listeners.* waits for a port.*recv\(\)", str(caught.value))) == 2
    assert re.search(r"controller waits for .*listeners.*await proc_mesh", str(caught.value))


def test_the_list_is_bounded():
    with pytest.raises(Deadlock, match=r"and \d+ more") as caught, Simulation():
        values(workers(gpus=100).run, lambda: Channel.open()[1].recv().get())
    assert len(str(caught.value).splitlines()) < 50


def test_a_wait_with_a_timeout_is_no_deadlock():
    with Simulation() as sim, pytest.raises(TimeoutError):
        Channel.open()[1].recv().get(timeout=500)
    assert sim.now == 500


def test_the_run_can_go_on_after_a_deadlock():
    with Simulation():
        with pytest.raises(Deadlock):
            in_actor(lambda: Channel.open()[1].recv().get())
        assert values(workers().bump) == [1]


def sleep_for_long():
    time.sleep(1000)


async def sleep_for_long_in_a_loop():
    await asyncio.sleep(1000)


@pytest.mark.parametrize("wait", [sleep_for_long, sleep_for_long_in_a_loop])
def test_an_unhandled_failure_interrupts_the_controller(wait):
    sim = Simulation(faults=[Crash({"gpus": 1}, at=5)])
    with pytest.raises(UnhandledFailure, match="SIGKILL") as caught, sim:
        this_host().spawn_procs({"gpus": 2}).spawn("workers", Worker)
        sim.run(wait)
    assert caught.value.failure.crashed_ranks == [1]
    assert sim.now == pytest.approx(5, abs=0.1)


def test_except_exception_does_not_swallow_it_as_it_would_not_a_real_interrupt():
    def program():
        mesh = this_host().spawn_procs().spawn("workers", Worker)
        values(mesh.bump)
        current().kill(mesh)
        try:
            time.sleep(10)
        except Exception:
            pass

    with pytest.raises(UnhandledFailure):
        Simulation().run(program)
