"""`sim_proc_mesh()` with no set-up at all."""

import asyncio
import datetime
import os
import random
import threading
import time

import pytest
import uvloop
from sim_support import AsyncWorker, Worker, python, values, write

from monarch.actor import Actor, Channel, endpoint, sim_proc_mesh
from monarch.sim import Deadlock, Simulation, current

DAY_S = 86400
on_each_loop = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


class Latch(Actor):
    def __init__(self):
        self.opened = asyncio.Event()

    @endpoint
    async def wait(self):
        return await self.opened.wait()

    @endpoint
    async def open(self):
        self.opened.set()


def test_waiting_drives_it_from_plain_code():
    mesh = sim_proc_mesh(gpus=8).spawn("workers", Worker)
    assert values(mesh.nap, DAY_S) == pytest.approx([DAY_S] * 8, abs=0.1)
    assert current().now == pytest.approx(DAY_S, abs=0.1)


def test_it_takes_proc_meshs_arguments():
    assert dict(sim_proc_mesh().sizes) == {"hosts": 1, "gpus": 1}
    mesh = sim_proc_mesh(hosts=2, env={"FLAVOUR": "mint"}).spawn("workers", Worker)
    assert values(mesh.run, os.getenv, "FLAVOUR") == ["mint", "mint"]


def test_its_meshes_share_one_world():
    first, second = (sim_proc_mesh().spawn(name, Worker) for name in ("first", "second"))
    assert values(first.run, lambda peer: peer.bump.call_one().get(), second) == [1]


@on_each_loop
def test_awaiting_drives_it_from_a_foreign_loop(run):
    async def main():
        mesh = sim_proc_mesh().spawn("workers", AsyncWorker)
        return await asyncio.gather(mesh.nap.call_one(DAY_S), mesh.nap.call_one(1))

    assert run(main()) == pytest.approx([DAY_S, 1], abs=0.1)


async def test_it_works_under_pytest_asyncio():
    mesh = sim_proc_mesh(gpus=2).spawn("workers", Worker)
    assert [await each for each in mesh.bump.stream()] == [1, 1]


@on_each_loop
def test_a_mesh_outlives_a_loop(run):
    mesh = sim_proc_mesh().spawn("workers", Worker)

    async def bump():
        return await mesh.bump.call_one()

    assert [run(bump()), mesh.bump.call_one().get(), run(bump())] == [1, 2, 3]


@on_each_loop
def test_it_advances_only_when_the_loop_has_nothing_ready(run):
    async def busy():
        for _ in range(50):
            await asyncio.sleep(0)
        return current().now

    async def main():
        mesh = sim_proc_mesh().spawn("workers", Worker)
        return await asyncio.gather(mesh.nap.call_one(DAY_S), busy())

    assert run(main())[1] == 0


@on_each_loop
@pytest.mark.parametrize("waker", ["timer", "thread"])
def test_no_deadlock_while_something_outside_could_wake_it(run, waker):
    async def main():
        mesh, loop = sim_proc_mesh().spawn("latch", Latch), asyncio.get_running_loop()
        if waker == "timer":
            loop.call_later(0.05, mesh.open.broadcast)
        else:
            threading.Timer(0.05, loop.call_soon_threadsafe, [mesh.open.broadcast]).start()
        return await mesh.wait.call_one()

    assert run(main()) is True


def test_a_dead_end_is_a_deadlock():
    mesh = sim_proc_mesh().spawn("workers", Worker)

    def wait_for_ever():
        Channel.open()[1].recv().get()

    with pytest.raises(Deadlock, match="recv"):
        mesh.run.call_one(wait_for_ever).get()


def test_the_callers_clock_and_chance_are_left_alone():
    started, chance, pid = time.time(), random.getstate(), os.getpid()
    mesh = sim_proc_mesh().spawn("workers", Worker)
    values(mesh.nap, DAY_S)
    values(mesh.run, lambda: random.random())
    now = current().now
    time.sleep(0.001)
    assert current().now == now
    assert 0 < time.time() - started < 600
    assert abs(datetime.datetime.now().timestamp() - started) < 600
    assert (random.getstate(), os.getpid()) == (chance, pid)


def test_a_simulation_shadows_the_ambient_one():
    mesh, ambient = sim_proc_mesh().spawn("workers", Worker), current()
    values(mesh.bump)
    with Simulation() as sim:
        values(sim_proc_mesh().spawn("workers", Worker).nap, DAY_S)
        assert current() is sim
    assert current() is ambient
    assert values(mesh.nap, 1) == pytest.approx([1], abs=0.1)
    assert values(mesh.bump) == [2]


def test_a_script_ends_quietly_and_sees_a_deadlock_from_asyncio_run(tmp_path):
    source = """
        import asyncio
        from monarch.actor import Actor, endpoint, sim_proc_mesh
        from monarch.sim import Deadlock

        class Stuck(Actor):
            @endpoint
            async def wait(self):
                await asyncio.Event().wait()

        async def main():
            await sim_proc_mesh().spawn("stuck", Stuck).wait.call_one()

        try:
            asyncio.run(main())
        except Deadlock as error:
            print(error)
    """
    done = python(write(tmp_path / "main.py", source), cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert "await asyncio.Event().wait()" in done.stdout
