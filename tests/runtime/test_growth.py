"""Four times the work takes about four times the function calls. No clock is involved."""

import asyncio
import cProfile
import time

import pytest
from lifecycle.actors import Worker

from monarch.actor import Channel, proc_mesh, this_host
from monarch.sim import Simulation

# Each of these sets up, and gives the step that is counted.


def stopping_a_proc_of_many_meshes(sim, count):
    procs = this_host().spawn_procs()
    for mesh in [procs.spawn("worker", Worker) for _ in range(count)]:
        mesh.initialized.get()
    return lambda: procs.stop().get()


def stopping_many_proc_meshes(sim, count):
    meshes = [this_host().spawn_procs() for _ in range(count)]
    for workers in [procs.spawn("worker", Worker) for procs in meshes]:
        workers.initialized.get()
    return lambda: [stopping.get() for stopping in [procs.stop() for procs in meshes]]


def failing_a_call_on_each_rank(sim, count):
    procs = proc_mesh(gpus=count)
    workers = procs.spawn("workers", Worker)
    calls = [workers.slice(gpus=rank).run.call_one(time.sleep, 1e5) for rank in range(count)]
    sim.sleep(1)

    def kill():
        sim.kill(procs)
        assert all(call.exception() for call in calls)

    return kill


def waking_the_waiters_of_one_port(sim, count):
    port, receiver = Channel.open()

    async def main():
        waiters = [asyncio.ensure_future(receiver.recv()) for _ in range(count)]
        for number in range(count):
            await asyncio.sleep(0.01)
            port.send(number)
        assert await asyncio.gather(*waiters) == list(range(count))

    return lambda: sim.run(main)


def calls_made(set_up, count):
    with Simulation(carrier="greenlet") as sim:
        step, profile = set_up(sim, count), cProfile.Profile()
        profile.runcall(step)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(
    "set_up",
    [
        stopping_a_proc_of_many_meshes,
        stopping_many_proc_meshes,
        failing_a_call_on_each_rank,
        waking_the_waiters_of_one_port,
    ],
)
def test_it_is_linear(set_up):
    assert calls_made(set_up, 400) < 5 * calls_made(set_up, 100)
