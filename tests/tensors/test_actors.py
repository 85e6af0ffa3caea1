"""Tensors as arguments of actors, and actors and async code as controllers."""

import asyncio

import pytest
import torch

import monarch
from monarch.actor import Actor, ActorError, as_endpoint, endpoint, proc_mesh

from .support import ALL, fail_on, failure_of, local, ranks, refused, value, values


class Keeper(Actor):
    def __init__(self, first=None):
        self.seen = [] if first is None else [first.item()]

    @endpoint
    def add(self, item):
        self.seen.append(item.item() if isinstance(item, torch.Tensor) else item)
        return self.seen

    @endpoint(propagate=lambda a, b: a + b)
    def combine(self, scale, a, *, b):
        return (a + b) * scale

    @endpoint(propagate=lambda x: x.add_(1))
    def bump(self, x):
        return x.add_(1)

    @endpoint(propagate="inspect")
    def note(self, x):
        self.seen.append(x.item())

    @endpoint(propagate=torch.empty_like)
    def invert(self, x):
        return torch.tensor(1 / x.item())

    def plain(self, x):
        return -x


class AsyncKeeper(Actor):
    @endpoint(propagate=torch.empty_like)
    async def square(self, x):
        await asyncio.sleep(0)
        return x * x


class Driver(Actor):
    @endpoint
    def total(self, procs):
        mesh = monarch.spawn_tensor_engine(procs)
        with mesh.activate():
            total = monarch.inspect(mesh.rank(ALL).reduce(ALL)).item()
        mesh.exit()
        return total


def test_each_actor_gets_its_own_ranks_tensor(mesh, spawn):
    keepers = spawn(Keeper, ranks(mesh))
    x = ranks(mesh) * 10
    assert keepers.add.call(x).get().values() == [[0, 0], [1, 10], [2, 20], [3, 30]]
    assert keepers.slice(hosts=1, gpus=0).add.call_one(x).get() == [2, 20, 20]
    assert keepers.add.choose(x).get()[-1] in (0, 10, 20, 30)
    assert sorted(future.get()[-1] for future in keepers.add.stream(x)) == [0, 10, 20, 30]


def test_tensors_must_be_where_the_actors_are(mesh, spawn):
    keepers = spawn(Keeper)
    with mesh.slice(hosts=0).activate():
        x = torch.ones(())
    with refused(ValueError):
        keepers.add.call(x)
    with refused(ValueError):
        spawn(Keeper, x)
    assert keepers.slice(hosts=0).add.call(x).get().values() == [[1], [1]]


def test_tensors_of_another_proc_mesh_are_refused(simulation, mesh):
    strangers, x = proc_mesh(hosts=2, gpus=2).spawn("strangers", Keeper), torch.ones(())
    with refused(ValueError):
        strangers.add.call(x)


def test_misuse_is_refused_here_too(mesh, spawn):
    keepers, x, y = spawn(Keeper), torch.ones(()), torch.ones(())
    x.drop()
    with refused(TypeError, "DROPPED"):
        keepers.add.call(x)
    with monarch.Stream("other").borrow(y)[1], refused(TypeError, "MUTATING_BORROW"):
        keepers.bump.call(y)


def test_calls_with_and_without_tensors_keep_their_order(mesh, spawn):
    keepers, x = spawn(Keeper), torch.zeros(())
    for _ in range(3):
        keepers.add.broadcast(x)
        keepers.add.broadcast("plain")
        x.add_(1)
    expected = [0, "plain", 1, "plain", 2, "plain", "end"]
    assert keepers.add.call("end").get().values() == [expected] * 4


def test_a_local_tensor_is_an_ordinary_argument(mesh, spawn):
    with local():
        x = torch.tensor(5)
    assert spawn(Keeper).add.call(x).get().values() == [[5]] * 4


def test_a_returned_tensor_is_an_ordinary_one(mesh, spawn):
    result = spawn(Keeper).bump.call(ranks(mesh)).get().values()
    assert [(type(it), it.item()) for it in result] == [(torch.Tensor, n + 1) for n in range(4)]


def test_rref_leaves_results_on_the_workers(mesh, spawn):
    keepers, x = spawn(Keeper), ranks(mesh)
    result = keepers.combine.rref(10, x, b=torch.ones(()))
    assert values(result + 1) == [11, 21, 31, 41]
    assert values(as_endpoint(keepers.plain, propagate=torch.neg).rref(x)) == [0, -1, -2, -3]
    assert values(spawn(AsyncKeeper).square.rref(x)) == [0, 1, 4, 9]


def test_an_actors_write_is_ordered_in_the_stream(mesh, spawn):
    keepers, x = spawn(Keeper), ranks(mesh)
    keepers.bump.rref(x).mul_(2)
    keepers.bump.broadcast(x)
    assert values(x * 10) == [30, 50, 70, 90]


def test_inspect_works_and_cached_modes_do_not(mesh, spawn):
    keepers, x = spawn(Keeper), ranks(mesh)
    assert keepers.note.rref(x) is None
    for cached in (keepers.add, as_endpoint(keepers.plain, propagate="cached")):
        with refused(NotImplementedError):
            cached.rref(x)
    assert keepers.add.call(None).get().values() == [[n, None] for n in range(4)]


def test_an_error_in_rref_fails_its_result_and_spares_the_actor(mesh, spawn):
    keepers = spawn(Keeper)
    failure = failure_of(keepers.invert.rref(ranks(mesh) - 2))
    assert (failure.rank, type(failure.exception)) == (2, ZeroDivisionError)
    assert failure.worker_frames[-1].name == "invert"
    assert keepers.add.call(1).get().values() == [[1]] * 4


def test_a_failed_tensor_fails_the_call_and_spares_the_actor(mesh, spawn):
    keepers, bad = spawn(Keeper), fail_on(ranks(mesh), 1)
    with pytest.raises((ActorError, monarch.RemoteException)):
        keepers.add.call(bad).get()
    assert failure_of(keepers.invert.rref(bad + 1)).rank == 1
    assert len(keepers.add.call(1).get()) == 4


def test_rref_on_stopped_actors_does_not_hang(mesh, spawn):
    keepers, x = spawn(Keeper), ranks(mesh)
    keepers.stop().get()
    with pytest.raises(Exception, match="stopped"):
        monarch.fetch_shard(keepers.bump.rref(x + 1)).result(timeout=60)
    assert values(x) == [0, 1, 2, 3]


def test_an_actor_can_be_the_controller(procs, mesh, spawn):
    driver = spawn(Driver, on=procs.slice(hosts=1, gpus=1))
    assert driver.total.call_one(procs).get() == 6
    assert value(torch.ones(())) == 1


def test_async_code_awaits_fetches_and_adverbs(idle_mesh):
    async def main():
        with idle_mesh.activate():
            x = monarch.remote(lambda x: x + 1)(ranks(idle_mesh))
            fetched, called = monarch.fetch_shard(x), monarch.remote(float).call(x)
            streamed = monarch.remote(float).stream(x)
        assert (await fetched).item() == value(x) == 1
        assert (await called).values() == sorted([await it for it in streamed]) == [1, 2, 3, 4]
        with pytest.raises(monarch.RemoteException):
            await monarch.fetch_shard(fail_on(x, 2))

    asyncio.run(main())


def test_a_cancelled_wait_harms_nothing(simulation, idle_mesh):
    async def main():
        with idle_mesh.activate():
            monarch.remote("time.sleep").broadcast(5)
            future = monarch.fetch_shard(torch.ones(()))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(future, 1)
        assert (await future).item() == 1

    asyncio.run(main())
