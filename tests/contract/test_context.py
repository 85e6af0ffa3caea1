"""What running code can learn about itself."""

import asyncio
import os

from monarch.actor_mesh import MonarchContext
from probes import AsyncProbe, Probe

from monarch.actor import (
    Actor,
    Context,
    Point,
    context,
    current_actor_name,
    current_rank,
    current_size,
    endpoint,
    this_host,
    this_proc,
)


def test_on_the_controller(isolated_backend):
    assert isinstance(context(), Context)
    assert isinstance(current_rank(), Point)
    assert (dict(current_rank()), current_size(), dict(context().message_rank)) == ({}, {}, {})
    assert str(context().actor_instance) == "<root>"


def test_rank_follows_the_addressed_slice(backend):
    class Placed(Probe):
        def __init__(self):
            self.born = dict(current_rank()), current_size()

    def place():
        assert context().message_rank == current_rank() == MonarchContext.get().point
        return dict(current_rank()), current_size(), context().actor_instance.rank.rank

    actors = backend.proc_mesh(gpus=3).slice(hosts=0, gpus=slice(1, 3)).spawn("placed", Placed)
    last = actors.slice(gpus=1)
    assert last.on_self.call_one(lambda self: self.born).get() == ({"gpus": 1}, {"gpus": 2})
    assert actors.run.call(place).get().get(1) == ({"gpus": 1}, {"gpus": 2}, 1)
    assert actors.rename(gpus="tp").run.call(place).get().get(1) == ({"tp": 1}, {"tp": 2}, 1)
    assert actors.slice(gpus=slice(1, 2)).run.call_one(place).get() == ({"gpus": 0}, {"gpus": 1}, 1)
    assert last.run.call_one(place).get() == ({}, {}, 1)
    for _ in range(10):
        point, size, rank = actors.run.choose(place).get()
        assert (point, size) == ({"gpus": rank}, {"gpus": 2})


def test_each_task_keeps_the_rank_of_its_own_message(backend):
    class Overlapping(Actor):
        def __init__(self):
            self.both = asyncio.Barrier(2)

        @endpoint
        async def meet(self):
            async def in_a_task():
                return current_size()

            await self.both.wait()
            sizes = await asyncio.gather(in_a_task(), asyncio.to_thread(current_size))
            return [current_size(), *sizes]

    actor = backend.proc_mesh(gpus=1).spawn("overlapping", Overlapping)
    first, second = actor.flatten("a").meet.call_one(), actor.flatten("b").meet.call_one()
    assert (first.get(), second.get()) == ([{"a": 1}] * 3, [{"b": 1}] * 3)


def test_names_and_ids(backend):
    def identity():
        me, old = context().actor_instance, MonarchContext.get()
        assert (old.proc_id, old.mailbox.actor_id) == (me.proc_id, me.actor_id)
        assert me.name == "worker" and me.class_name.endswith("Probe")
        return current_actor_name(), me.actor_id, me.proc_id

    procs = backend.proc_mesh(gpus=2)
    twins = [procs.spawn("worker", Probe).run.call(identity) for _ in range(2)]
    names, actor_ids, proc_ids = zip(
        *twins[0].get().values(), *twins[1].get().values(), strict=True
    )
    assert all("worker" in name for name in names)
    assert (len(set(names)), len(set(actor_ids)), len(set(proc_ids))) == (4, 4, 2)


def test_the_creator_chain_and_an_actors_own_procs(backend):
    async def family():
        me = context().actor_instance
        assert (me.proc.sizes, this_proc().sizes, this_host().sizes) == ({}, {}, {})
        assert me.proc_mesh.sizes == {"gpus": 2}
        for procs in (me.proc, this_proc(), me.proc_mesh.slice(**me.rank)):
            child = procs.spawn("child", Probe).run.call_one
            assert await child(lambda: context().actor_instance.proc_id) == me.proc_id
        assert await child(lambda: os.getpid()) == os.getpid()
        assert await child(lambda: context().actor_instance.creator.actor_id) == me.actor_id
        return str(me), await child(lambda: str(context().actor_instance))

    parents = backend.proc_mesh(gpus=2).slice(hosts=0).spawn("parent", AsyncProbe)
    parent, child = parents.slice(gpus=1).run.call_one(family).get()
    assert parent == "<root>.<probes.AsyncProbe parent{'gpus': 1/2}>"
    assert child.startswith(f"{parent}.<probes.Probe child")
