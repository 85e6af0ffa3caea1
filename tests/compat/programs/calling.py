"""Meshes, adverbs, ports and context."""

import asyncio
import operator

from cases import case, main, outcome

from monarch import NDSlice, Shape
from monarch.actor import (
    Accumulator,
    Actor,
    ActorError,
    Channel,
    ValueMesh,
    as_endpoint,
    concurrent_endpoint,
    context,
    current_rank,
    current_size,
    endpoint,
    get_or_spawn_controller,
    send,
    this_host,
    this_proc,
)


class Counter(Actor):
    def __init__(self, start=0):
        self.count, self.seen = start, []

    @endpoint
    def add(self, amount):
        self.count += amount
        return self.count

    @endpoint
    def note(self, item):
        self.seen.append(item)
        return self.seen

    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint(explicit_response_port=True)
    def on_port(self, port, value):
        port.send(value)

    def plain(self):
        return "plain"


class Gate(Actor):
    def __init__(self):
        self.opened = asyncio.Event()

    @endpoint
    async def wait(self):
        try:
            return await asyncio.wait_for(self.opened.wait(), 0.5)
        except TimeoutError:
            return "open() stayed queued"

    @concurrent_endpoint
    async def wait_aside(self):
        return await self.opened.wait()

    @endpoint
    async def open(self):
        self.opened.set()


procs = this_host().spawn_procs({"dp": 2, "tp": 2})
one = procs.slice(dp=0, tp=0)
counters = procs.spawn("counters", Counter, 10)
first = counters.slice(dp=0, tp=0)


@case
def adverbs():
    counters.slice(dp=1).add.broadcast(5)
    return [
        list(counters.add.call(1).get().values()),
        first.add.call_one(0).get(),
        counters.add.choose(0).get() in (11, 16),
        sorted(future.get() for future in counters.add.stream(0)),
        Accumulator(counters.add, 0, operator.add).accumulate(0).get(),
        as_endpoint(first.plain).call_one().get(),
        first.on_port.call_one("by port").get(),
    ]


@case
async def awaiting():
    return await asyncio.gather(first.add.call_one(0), first.run.call_one(abs, -3))


@case
def order_across_slices():
    for item in range(20):
        (counters if item % 2 else first).note.broadcast(item)
    return first.note.call_one("end").get()


@case
def reshaping():
    return [
        procs.flatten("all").split(all=("a", "b"), b=4).sizes,
        procs.rename(dp="x").slice(tp=slice(1, 2)).sizes,
        [procs.size(), procs.size("dp"), len(procs), str(procs.extent)],
        outcome(procs.slice, nonesuch=0),
        outcome(procs.slice, dp=2),
        outcome(procs.slice(tp=0).flatten, "all"),
    ]


@case
def rank_in_a_slice():
    def where():
        return dict(current_rank()), current_size(), context().actor_instance.rank.rank

    return list(counters.slice(dp=1).run.call(where).get().values())


@case
def value_meshes():
    values = counters.run.call(lambda: current_rank().rank).get()
    shape = Shape(["a"], NDSlice.new_row_major([2]))
    return [
        [values.item(dp=1, tp=0), values.get(rank=3), list(values.slice(tp=1).values())],
        [(str(point), value) for point, value in values],
        list(ValueMesh.from_indexed(shape, [(1, "b"), (0, "a")]).values()),
        outcome(ValueMesh.from_indexed, shape, [(0, "a")]),
        outcome(values.item, dp=0),
    ]


@case
def misuse():
    return [
        outcome(counters.add.call_one, 1),
        outcome(counters.add.call),
        outcome(counters.add, 1),
        outcome(counters.plain),
        outcome(procs.spawn, "no_actor", dict),
    ]


@case
def an_endpoint_raises():
    try:
        first.run.call_one(int, "no number").get()
    except ActorError as error:
        facts = [type(error.exception).__name__, "no number" in str(error)]
        return facts, first.add.call_one(0).get()


@case
def ports():
    port, receiver = Channel.open()
    first.run.call_one(lambda it: (it.send(1), it.exception(e=KeyError("why"))), port).get()
    ranked, replies = Channel.open_ranked()
    send(counters.run, (abs, -1), {}, ranked)
    return [
        receiver.recv().get(),
        outcome(receiver.recv().get),
        sorted(replies.recv().get() for _ in range(4)),
        outcome(Channel.open()[1].recv().get, timeout=0.05),
    ]


@case
def async_endpoints_queue():
    gate = one.spawn("gate", Gate)
    waiting = gate.wait.call_one()
    gate.open.call_one().get()
    return waiting.get()


@case
def concurrent_endpoints_do_not():
    gate = one.spawn("gate_aside", Gate)
    waiting = gate.wait_aside.call_one()
    gate.open.call_one().get()
    return waiting.get()


@case
def singletons():
    def use():
        return get_or_spawn_controller("total", Counter, 0).get().add.call_one(1).get()

    get_or_spawn_controller("total", Counter, 100).get()
    return sorted(counters.run.call(use).get().values())


@case
def an_actor_in_this_process():
    return this_proc().spawn("here", Counter, 1).add.call_one(1).get()


@case
def sync_and_async_in_one_class():
    class Mixed(Gate):
        @endpoint
        def blocking(self):
            return "ran"

    return one.spawn("mixed", Mixed).blocking.call_one().get()


@case
def hosts_of_a_proc_mesh():
    return this_proc().host_mesh.sizes, outcome(lambda: procs.host_mesh.sizes)


main()
