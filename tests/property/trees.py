"""Random ownership trees under calls, kills and stops, checked against a shared ledger."""

import os
import time
from collections import Counter
from unittest import mock

from hypothesis import strategies as st
from traffic import KINDS

from monarch.actor import (
    Actor,
    ActorError,
    Point,
    SupervisionError,
    context,
    current_actor_name,
    endpoint,
    proc_mesh,
    this_host,
    this_proc,
)
from monarch.sim import Simulation
from monarch.sim.strategies import fault_plans

OWNERS = {}  # by actor id
CLEANUPS = []  # ("begin" or "end", actor id)
SUPERVISED = []  # (owner, failed actor)
DOOMED = set()  # actors that were ever asked to stop
RETIRED = set()  # those that stopped themselves, so that losing their host is no failure of theirs

index = st.integers(0, 30)
grow = st.tuples(
    st.just("grow"),
    index,
    st.sampled_from(["own hosts", "this host", "this proc"]),
    st.integers(1, 2),
    st.booleans(),
    st.booleans(),
)
acts = st.sampled_from(["ping", "exit", "abort", "throw", "quit", "stop_actors", "stop_procs"])
steps = st.one_of(
    grow,
    st.tuples(acts, index),
    st.tuples(st.just("sleep"), st.sampled_from([1e-4, 0.01, 1.0])),
)
scenarios = st.tuples(
    st.tuples(st.lists(grow, min_size=1, max_size=4), st.lists(steps, max_size=8)).map(
        lambda parts: parts[0] + parts[1]
    ),
    fault_plans(gpus=2, within=2.0, kinds=KINDS, max_faults=2, endpoints=["grow", "act"]),
)


class Node(Actor):
    has_quit = False

    def __init__(self, forgiving):
        self.forgiving = forgiving
        self.children = []
        self.id = current_actor_name()
        OWNERS[self.id] = context().actor_instance.creator.actor_id

    @endpoint
    def grow(self, where, count, forgiving, asynchronous):
        if where == "this proc":
            procs = this_proc()
        elif where == "this host":
            procs = this_host().spawn_procs({"gpus": count})
        else:
            procs = proc_mesh(gpus=count, escalate=True)
        actors = procs.spawn("node", AsyncNode if asynchronous else Node, forgiving)
        self.children.append((None if where == "this proc" else procs, actors))
        return [actors.slice(**point) for point in points(actors)]

    @endpoint
    def act(self, verb):
        if verb == "exit":
            os._exit(1)
        elif verb == "abort":
            context().actor_instance.abort()
        elif verb == "quit":
            context().actor_instance.stop()
            self.has_quit = True
        elif verb == "throw":
            raise ValueError("thrown")
        elif verb.startswith("stop") and self.children:
            procs, actors = self.children.pop()
            DOOMED.add(actors._target.roster.key)
            (procs if procs and verb == "stop_procs" else actors).stop().get()

    def __supervise__(self, failure):
        SUPERVISED.append((self.id, f"{failure.mesh_name}[{failure.crashed_ranks[0]}]"))
        return self.forgiving

    def __cleanup__(self, error):
        CLEANUPS.append(("begin", self.id))
        time.sleep(0.01)
        CLEANUPS.append(("end", self.id))
        if self.has_quit and error is None:
            RETIRED.add(self.id)


class AsyncNode(Node):
    @endpoint
    async def makes_it_async(self):
        pass


def points(mesh):
    return [Point(rank, mesh.extent) for rank in range(len(mesh))]


def drive(sim, steps):
    nodes = [proc_mesh(gpus=1).spawn("top", Node, True).slice(hosts=0, gpus=0)]
    futures = []
    for verb, *arguments in steps:
        try:
            if verb == "sleep":
                sim.sleep(arguments[0])
                continue
            node = nodes[-1 - arguments[0] % len(nodes)]
            if verb == "grow":
                nodes += node.grow.call_one(*arguments[1:]).get()
            elif verb == "throw":
                node.act.broadcast(verb)
            else:
                futures.append(node.act.call_one(verb))
        except (SupervisionError, ActorError):
            pass
    for future in futures:
        assert isinstance(future.exception(), SupervisionError | ActorError | None)
    sim.sleep(1000)
    return {
        f"{node._target.roster.key}[{node._target.roster.point(node._target.ranks[0]).rank}]": node
        for node in nodes
    }


def only_bounces(failure):
    assert "undeliverable" in failure.report()


def check(scenario):
    steps, plan = scenario
    for ledger in (OWNERS, CLEANUPS, SUPERVISED, DOOMED, RETIRED):
        ledger.clear()
    with (
        mock.patch("monarch.actor.unhandled_fault_hook", only_bounces),
        Simulation(faults=plan, max_time=5000) as sim,
    ):
        sim._world.events_max = 200_000
        nodes = drive(sim, steps)
        procs = [proc for proc in sim._world.procs if proc.runtime and not proc.dead]
        alive = {cell.id for proc in procs for cell in proc.runtime.cells.running.values()}
        launchers = {
            launch: owned.owner.id
            for proc in procs
            for owned in proc.runtime.owned.procs.values()
            for launch in owned.launches
        }
        errors = {id: node._ask_if_ready().exception() for id, node in nodes.items()}
        cleanups, supervised = list(CLEANUPS), Counter(SUPERVISED)
        calm = not any(hasattr(fault, "duration") for _, fault in sim.fired)

        for id in alive:
            assert OWNERS[id] in alive | {"root"}, f"{id} outlives its owner"
        for proc in procs:
            launcher = launchers.get(proc.id.rpartition("|")[0])
            assert proc.is_controller or launcher in alive | {"root"}, f"{proc.name} is an orphan"

    assert all(count == 1 for count in supervised.values()), "a failure was told twice"
    assert all(OWNERS.get(child, owner) == owner for owner, child in supervised)
    assert len(set(cleanups)) == len(cleanups), "a cleanup ran twice"
    for id, error in errors.items():
        assert (error is None) == (id in alive), f"{id}: callers and its proc disagree"
        failed = error is not None and "have failed" in str(error) and id not in RETIRED
        if failed and OWNERS.get(id) in alive and id.partition("[")[0] not in DOOMED:
            assert (OWNERS[id], id) in supervised, f"the owner of {id} was never told"
    if calm:  # a stop waits only so long for a child that is frozen or cut off
        for child, owner in OWNERS.items():
            if ("end", child) in cleanups and ("begin", owner) in cleanups:
                assert cleanups.index(("end", child)) < cleanups.index(("begin", owner))
    return sim
