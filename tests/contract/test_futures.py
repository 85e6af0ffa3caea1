"""A Future gives one outcome to any number of waiters, on any thread or loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from monarch.future import ActorFuture
from probes import PATIENCE_S, AsyncProbe, Gate, Probe, run_code

from monarch.actor import ActorError, Future, returns_future


async def awaited(future):
    return await future


def test_outcomes_are_cached_and_a_timeout_spoils_nothing(backend):
    procs = backend.proc_mesh(gpus=2)
    gates = procs.spawn("gates", Gate)
    good, bad = (gates.slice(gpus=n).wait.call_one() for n in range(2))
    for wait in (good.get, good.result, good.exception):
        for timeout in (0, 0.01):
            with pytest.raises(TimeoutError):
                wait(timeout)
    gates.slice(gpus=0).open.broadcast(["value"])
    gates.slice(gpus=1).open.broadcast(KeyError("oops"))
    value = good.get()
    assert value == ["value"]
    assert good.exception() is None
    assert good.result(0) is asyncio.run(awaited(good)) is asyncio.run(good) is value
    error = bad.exception()
    for wait in (bad.get, bad.result, lambda: asyncio.run(awaited(bad))):
        with pytest.raises(ActorError) as caught:
            wait()
        assert caught.value is error


def test_asyncio_takes_a_future_wherever_it_takes_a_coroutine(backend):
    echo = backend.proc_mesh(gpus=1).spawn("probe", Probe).echo.call_one
    with pytest.raises(RuntimeError):
        echo(0).as_asyncio()

    async def main():
        assert await asyncio.create_task(echo(1)) == 1
        assert await asyncio.wait_for(echo(2), PATIENCE_S) == 2
        twice = echo(4)
        assert await asyncio.gather(echo(3), twice, twice, awaited(twice)) == [3, 4, 4, 4]
        converted = echo(5).as_asyncio()
        assert asyncio.isfuture(converted) and await converted == 5
        assert {await done for done in asyncio.as_completed([echo(6), echo(7)])} == {6, 7}
        async with asyncio.TaskGroup() as group:
            task = group.create_task(echo((8, 9)))
        return task.result()

    assert asyncio.run(main()) == (8, 9)
    assert asyncio.run(echo((1, 2))) == (1, 2)


def test_a_cancelled_wait_harms_nothing(backend):
    gate = backend.proc_mesh(gpus=1).spawn("gate", Gate)
    future = gate.wait.call_one()

    async def give_up():
        tasks = [asyncio.create_task(future), future.as_asyncio()]
        tasks[0].cancel()
        await asyncio.sleep(0)
        tasks[1].cancel()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(future, 0.01)
        assert all(task.cancelled() for task in tasks)
        tasks.append(asyncio.create_task(future))  # left for the closing loop to cancel
        await asyncio.sleep(0)

    asyncio.run(give_up())
    gate.open.broadcast("value")
    assert asyncio.run(awaited(future)) == future.get() == "value"


def test_a_cancelled_wait_on_a_stream_loses_no_reply(isolated_backend):
    gate = isolated_backend.proc_mesh(gpus=1).spawn("gate", Gate)

    async def main():
        replies = gate.wait.stream()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(replies), 0.01)
        gate.open.broadcast("value")
        return [value async for value in replies]

    assert asyncio.run(main()) == ["value"]


def test_threads_share_a_future_and_a_mesh(backend):
    procs = backend.proc_mesh(gpus=1)
    gate, probe = procs.spawn("gate", Gate), procs.spawn("probe", Probe)
    future = gate.wait.call_one()

    def echoes(base):
        return [probe.echo.call_one(base + n).get(PATIENCE_S) for n in range(20)]

    async def main():
        waits = (lambda: future.get(PATIENCE_S), lambda: asyncio.run(awaited(future)))
        waiters = [asyncio.create_task(asyncio.to_thread(wait)) for wait in waits]
        calls = await asyncio.gather(*(asyncio.to_thread(echoes, base) for base in (0, 20)))
        gate.open.broadcast(["value"])
        return calls, await asyncio.gather(*waiters)

    calls, values = asyncio.run(main())
    assert calls[0] + calls[1] == list(range(40))
    assert values[0] is values[1] is future.get()


@pytest.mark.timeout(60)  # a simulation that stalls here has no clock left to end it
def test_a_thread_pool_can_call_from_the_controller_and_from_an_actor(backend):
    procs = backend.proc_mesh(gpus=1)
    probe, caller = procs.spawn("probe", Probe), procs.spawn("caller", Probe)

    def fan_out():
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(lambda n: probe.echo.call_one(n).get(PATIENCE_S), range(9)))

    assert fan_out() == caller.run.call_one(fan_out).get() == list(range(9))


@pytest.mark.filterwarnings("ignore:get.. blocks")
def test_get_works_inside_a_running_loop(backend):
    procs = backend.proc_mesh(gpus=1)
    probe, caller = procs.spawn("probe", Probe), procs.spawn("caller", AsyncProbe)

    @returns_future
    async def relay():
        return await probe.echo.call_one(2)

    async def cell():
        return probe.echo.call_one(1).get(), relay().get()

    assert asyncio.run(cell()) == caller.run.call_one(cell).get() == (1, 2)


def test_get_inside_a_running_loop_warns_once():
    output = run_code("""
        import asyncio, warnings
        from monarch.actor import Channel
        async def cell():
            for _ in range(3):
                try:
                    Channel.open()[1].recv().get(0.01)
                except TimeoutError:
                    pass
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            asyncio.run(cell())
        print([warning.filename for warning in caught if "await" in str(warning.message)])
    """)
    assert output == "['<string>']\n"


@pytest.mark.parametrize("wait", [Future.get, asyncio.run], ids=["get", "await"])
def test_lazy_futures_run_once_at_the_first_wait(isolated_backend, wait):
    runs = []

    async def impl(value="async"):
        runs.append(value)
        await asyncio.sleep(0)
        return value

    futures = [
        returns_future(impl)("decorated"),
        Future(impl=impl, requires_loop=False),
        ActorFuture(impl),
        ActorFuture(impl, lambda: runs.append("blocking") or "blocking"),
    ]
    assert runs == []
    expected = ["decorated", "async", "async", "blocking" if wait is Future.get else "async"]
    assert [wait(future) for future in futures] == expected
    assert [future.get() for future in futures] == expected
    assert [asyncio.run(future) for future in futures] == expected
    assert runs == expected
    failing = ActorFuture(returns_future(impl), lambda: 1 / 0)
    assert isinstance(failing.exception(), ZeroDivisionError)


def test_a_lazy_future_survives_a_timeout(isolated_backend):
    gates = isolated_backend.proc_mesh(gpus=3).spawn("gate", Gate)

    @returns_future
    async def through(gate):
        return await gate.wait.call_one()

    blocked, awaited, orphaned = (through(gates.slice(gpus=rank)) for rank in range(3))

    async def time_out_then_finish():
        for future in (awaited, orphaned):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(future, 0.01)
        gates.slice(gpus=slice(0, 2)).open.broadcast("value")
        return await awaited

    with pytest.raises(TimeoutError):
        blocked.get(0.01)
    assert asyncio.run(time_out_then_finish()) == blocked.get() == "value"
    # An awaited function runs on its waiter's loop, and cannot outlive it.
    with pytest.raises(RuntimeError, match="cut short"):
        orphaned.get()


def test_a_result_is_never_awaited_for_the_caller(backend):
    procs = backend.proc_mesh(gpus=1)
    probe, relay = procs.spawn("probe", Probe), procs.spawn("relay", AsyncProbe)

    async def a_future():
        return probe.echo.call_one(1)

    with pytest.raises(ActorError, match="Future"):
        relay.run.call_one(a_future).get()
    with pytest.raises(ActorError, match="Future"):
        probe.run.call_one(lambda: relay.run.call_one(asyncio.sleep, 0)).get()
