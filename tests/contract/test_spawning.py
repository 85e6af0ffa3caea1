"""Putting actors on procs, and what a class may look like."""

import asyncio
import functools
import logging
import threading

import pytest
from probes import Log, Probe

from monarch.actor import (
    Actor,
    ActorError,
    ActorMesh,
    Channel,
    EndpointProperty,
    SupervisionError,
    concurrent_endpoint,
    context,
    current_rank,
    endpoint,
)


def test_spawn_returns_a_mesh_that_can_also_be_waited_for(backend):
    logs = backend.proc_mesh(gpus=2).spawn("logs", Log, "a", "b")
    assert isinstance(logs, ActorMesh)
    assert logs.sizes == {"hosts": 1, "gpus": 2}
    assert logs.read.call().get().values() == [["a", "b"]] * 2
    assert logs.initialized.get() is None
    assert logs.get() is logs

    async def as_in_2025():
        procs = await backend.proc_mesh(gpus=1)
        log = await procs.spawn("log", Log, "c")
        return await log.read.call_one()

    assert asyncio.run(as_in_2025()) == ["c"]


def test_spawn_does_not_wait_and_init_precedes_messages(backend):
    class Slow(Actor):
        def __init__(self, arrivals):
            release, released = Channel.open()
            arrivals.send(release)
            self.value = released.recv().get()

        @endpoint
        def read(self):
            return self.value

    arrivals, arrived = Channel.open()
    slow = backend.proc_mesh(gpus=1).spawn("slow", Slow, arrivals)
    early = slow.read.call_one()
    release = arrived.recv().get()
    with pytest.raises(TimeoutError):
        slow.initialized.get(timeout=0.01)
    release.send("built")
    assert early.get() == "built"


def test_immediate_errors(backend):
    class Needy(Actor):
        def __init__(self, size, *, flag=False):
            pass

    procs = backend.proc_mesh(gpus=1)
    for not_an_actor_class in (dict, Probe(), lambda: None):
        with pytest.raises(ValueError, match="Actor"):
            procs.spawn("bad", not_an_actor_class)
    for args, kwargs in [((), {}), ((1, 2), {}), ((1,), {"colour": 1})]:
        with pytest.raises(TypeError, match="Needy"):
            procs.spawn("bad", Needy, *args, **kwargs)
    with pytest.raises(TypeError):
        procs.spawn("bad", Probe, 1)
    with pytest.raises(TypeError, match="pickle"):
        procs.spawn("bad", Needy, threading.Lock())
    assert procs.spawn("good", Needy, 1, flag=True).initialized.get() is None


def test_slices_repeated_names_and_copied_arguments(backend):
    procs = backend.proc_mesh(gpus=3)

    def where():
        return context().actor_instance.proc_id

    everywhere = procs.spawn("probe", Probe).run.call(where).get().values()
    ends = procs.slice(hosts=0, gpus=slice(0, 3, 2)).spawn("probe", Probe)
    assert ends.sizes == {"gpus": 2}
    assert ends.run.call(where).get().values() == everywhere[::2]
    assert ends.slice(gpus=1).run.call_one(where).get() == everywhere[2]

    seed = ["seed"]
    first = procs.spawn("log", Log, seed)
    seed.append("later")
    second = procs.spawn("log", Log)
    second.add.broadcast("second")
    assert first.read.call().get().values() == [[["seed"]]] * 3
    assert second.read.call().get().values() == [["second"]] * 3


def test_a_failed_init_fails_initialized_and_calls_but_not_the_wait(backend):
    class Broken(Probe):
        def __init__(self):
            if current_rank().rank == 1:
                raise KeyError("no such model")

    broken = backend.proc_mesh(gpus=2).spawn("broken", Broken)
    assert broken.get() is broken
    for future in (broken.initialized, broken.rank.call()):
        with pytest.raises(SupervisionError, match="no such model"):
            future.get()
    assert broken.slice(gpus=0).echo.call_one(1).get() == 1


def test_an_actor_keeps_one_thread_and_sync_bodies_see_no_loop(backend):
    def place():
        return threading.get_ident(), asyncio._get_running_loop()

    class Mixed(Actor):
        def __init__(self):
            self.thread, self.loop = place()

        @endpoint
        async def in_async(self):
            return self.loop is not None and place() == (self.thread, self.loop)

        @endpoint
        def in_sync(self, peer):
            return place() == (self.thread, None), peer.echo.call_one("blocked").get()

        @endpoint
        def own_loop(self):
            return asyncio.run(asyncio.sleep(0, "nested"))

    procs = backend.proc_mesh(gpus=1)
    probe, mixed = procs.spawn("probe", Probe), procs.spawn("mixed", Mixed)
    assert mixed.in_sync.call_one(probe).get() == (True, "blocked")
    assert mixed.own_loop.call_one().get() == "nested"
    assert mixed.in_async.call_one().get() is True
    assert probe.run.call_one(lambda: place()[1]).get() is None


def test_inheritance_options_decorators_and_logger(backend):
    def doubled(method):
        @functools.wraps(method)
        def wrapper(*args):
            return 2 * method(*args)

        return wrapper

    class Child(Probe):
        @endpoint(propagate=None, explicit_response_port=False, instrument=False)
        def rank(self):
            return "overridden"

        @endpoint
        @doubled
        def twice(self, value):
            return value

        @endpoint
        def swap_logger(self):
            was_logger = isinstance(self.logger, logging.Logger)
            self.logger = logging.getLogger("mine")
            return was_logger, self.logger.name

    assert isinstance(Child.rank, EndpointProperty)
    child = backend.proc_mesh(gpus=1).spawn("child", Child)
    assert child.echo.call_one(1).get() == 1
    assert child.rank.call_one().get() == "overridden"
    assert child.twice.call_one(4).get() == 8
    assert child.swap_logger.call_one().get() == (True, "mine")
    with pytest.raises(ActorError) as caught:
        child.on_self.call_one(lambda self: self.rank()).get()
    assert isinstance(caught.value.exception, TypeError)


def test_concurrent_endpoint_refusals():
    async def method(self):
        pass

    with pytest.raises(ValueError, match="can only wrap async endpoints"):
        concurrent_endpoint(lambda self: None)
    with pytest.raises(ValueError, match="does not wrap @endpoint"):
        concurrent_endpoint(endpoint(method))


def test_endpoints_named_like_mesh_methods(backend):
    class Store(Actor):
        @endpoint
        def get(self, key):
            return f"value of {key}"

        @endpoint
        def size(self):
            return 99

        @endpoint
        def slice(self):
            return "a slice"

        @endpoint
        def stop(self):
            return "still here"

    store = backend.proc_mesh(gpus=2).spawn("store", Store)
    assert store.get() is store
    assert (store.size(), store.size("hosts"), len(store)) == (2, 1, 2)
    assert store.size.call().get().values() == [99, 99]
    one = store.slice(gpus=1)
    assert one.get.call_one("k").get() == "value of k"
    assert one.slice.call_one().get() == "a slice"
    assert one.stop.call_one().get() == "still here"
    store.stop().get()
    with pytest.raises(SupervisionError):
        store.stop.call().get()


@pytest.mark.parametrize("name", ["sizes", "extent", "initialized"])
@pytest.mark.parametrize("backend", ["sim", "in-process"], indirect=True)
def test_endpoints_named_like_mesh_properties(backend, name):
    cls = type("Named", (Actor,), {name: endpoint(lambda self: "mine")})
    named = backend.proc_mesh(gpus=2).spawn("named", cls).get()
    assert getattr(named, name).call().get().values() == ["mine"] * 2
    assert getattr(named.slice(gpus=1), name).call_one().get() == "mine"
