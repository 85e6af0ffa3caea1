"""Meshes in messages, actors that spawn actors, and named controllers."""

import asyncio
import os
import pickle

import pytest
from probes import AsyncProbe, Log, Probe

from monarch.actor import (
    Actor,
    ActorError,
    SupervisionError,
    context,
    current_rank,
    endpoint,
    get_or_spawn_controller,
    this_host,
)


def test_actor_meshes_slices_and_endpoints_travel(backend):
    procs = backend.proc_mesh(gpus=2)
    logs, probes = procs.spawn("logs", Log), procs.spawn("probes", Probe)

    def greet_the_other(logs):
        rank = current_rank()["gpus"]
        return logs.slice(gpus=1 - rank).add.call_one(f"from {rank}").get()

    probes.run.call(greet_the_other, logs).get()
    first = probes.slice(gpus=0)
    first.run.call_one(lambda add: add.call_one("by endpoint").get(), logs.slice(gpus=1).add).get()
    returned = first.echo.call_one({"nested": [logs.rename(gpus="g").slice(hosts=0)]}).get()
    assert returned["nested"][0].sizes == {"g": 2}
    for copy in (returned["nested"][0], pickle.loads(pickle.dumps(logs))):
        assert copy.initialized.get() is None
        assert copy.read.call().get().values() == [["from 1"], ["from 0", "by endpoint"]]
        with pytest.raises(NotImplementedError):
            copy.stop().get()


def test_an_actor_can_message_itself(backend):
    actor = backend.proc_mesh(gpus=1).spawn("actor", AsyncProbe)

    async def factorial(n):
        return 1 if n == 0 else n * await actor.run.call_one(factorial, n - 1)

    assert actor.run.call_one(factorial, 5).get() == 120


def test_an_actor_spawns_on_procs_that_it_was_sent(backend):
    class Parent(Actor):
        def __init__(self, procs):
            self.children = procs.spawn("children", Log, "born")
            self.children.add.broadcast("greeted")

        @endpoint
        def share(self):
            self.children.read.call().get()
            return self.children

    procs = backend.proc_mesh(gpus=2)
    children = procs.slice(gpus=0).spawn("parent", Parent, procs).share.call_one().get()
    assert children.read.call().get().values() == [["born", "greeted"]] * 2


def test_an_actor_starts_procs_of_its_own(backend):
    def start(hosts, make):
        meshes = [hosts.spawn_procs({"gpus": 1}), this_host().spawn_procs(), make(gpus=1)]
        return [procs.spawn("child", Probe) for procs in meshes]

    parent = backend.proc_mesh(gpus=1).spawn("parent", Probe)
    children = parent.run.call_one(start, this_host(), backend.proc_mesh).get()
    ids = {
        actor.run.call_one(lambda: context().actor_instance.proc_id).get()
        for actor in (parent, *children)
    }
    assert len(ids) == 4


def test_a_controller_is_one_per_name_and_lives_in_the_client(backend):
    probes = backend.proc_mesh(gpus=2).spawn("probes", Probe)

    def check_in(name):
        log = get_or_spawn_controller(name, Log, f"made by {current_rank().rank}").get()
        log.add.call_one("visit").get()

    probes.run.call(check_in, "raced").get()
    raced = get_or_spawn_controller("raced", Log, "too late").get().read.call_one().get()
    assert raced in ([f"made by {rank}", "visit", "visit"] for rank in range(2))
    other = asyncio.run(get_or_spawn_controller("other", Log, "separate"))
    assert other.read.call_one().get() == ["separate"]

    def home():
        controller = get_or_spawn_controller("probe", Probe).get()
        return controller.run.call_one(
            lambda: (os.getpid(), context().actor_instance.proc_id)
        ).get()

    here = os.getpid(), context().actor_instance.proc_id
    assert probes.run.call(home).get().values() == [here] * 2


def test_a_failed_controller_stays_failed(isolated_backend):
    class Broken(Actor):
        def __init__(self):
            raise KeyError("cannot start")

    for cls in (Broken, Log):
        with pytest.raises(ActorError, match="cannot start"):
            get_or_spawn_controller("broken", cls).get()
    doomed = get_or_spawn_controller("doomed", Probe).get()
    doomed.run.broadcast(lambda: 1 / 0)
    assert isinstance(doomed.rank.call_one().exception(), SupervisionError)
    with pytest.raises(ActorError, match="ZeroDivisionError"):
        get_or_spawn_controller("doomed", Probe).get()
    assert get_or_spawn_controller("sound", Probe).get().echo.call_one(1).get() == 1


def test_a_controller_can_ask_for_another_as_it_starts(isolated_backend):
    class Dependent(Log):
        def __init__(self):
            super().__init__(get_or_spawn_controller("base", Log, 1).get().read.call_one().get())

    assert get_or_spawn_controller("dependent", Dependent).get().read.call_one().get() == [[1]]
