"""The ways to call an endpoint, and what a caller sees when it raises."""

import asyncio
import operator
import pickle
import threading

import pytest
from probes import Gate, Log, Probe

from monarch.actor import (
    Accumulator,
    Actor,
    ActorError,
    Future,
    SupervisionError,
    ValueMesh,
    as_endpoint,
    current_rank,
    endpoint,
)

ADVERBS = ("call", "call_one", "choose", "stream", "broadcast")


def open_in_turn(gates, outcomes):
    """Each reply has reached the caller before the next gate opens."""
    for gpu, outcome in outcomes.items():
        gate = gates.slice(gpus=gpu)
        behind = gate.wait.call_one()
        gate.open.broadcast(outcome)
        behind.exception()


def test_call_is_shaped_like_the_addressed_slice(backend):
    probes = backend.proc_mesh(hosts=2, gpus=2).spawn("probes", Probe)
    probes.on_self.broadcast(lambda self: setattr(self, "home", current_rank().rank))

    def homes(mesh):
        values = mesh.on_self.call(lambda self: self.home).get()
        assert isinstance(values, ValueMesh)
        return values.sizes, values.values()

    assert homes(probes) == ({"hosts": 2, "gpus": 2}, [0, 1, 2, 3])
    assert homes(probes.slice(gpus=1)) == ({"hosts": 2}, [1, 3])
    assert homes(probes.slice(hosts=slice(1, 2))) == ({"hosts": 1, "gpus": 2}, [2, 3])
    assert homes(probes.slice(hosts=1, gpus=0)) == ({}, [2])
    assert homes(probes.flatten("r").slice(r=slice(0, 4, 3))) == ({"r": 2}, [0, 3])
    assert homes(probes.rename(gpus="tp").slice(hosts=0)) == ({"tp": 2}, [0, 1])
    with pytest.raises(ValueError):
        probes.rank.call_one()


def test_choose_reaches_one_actor_and_in_time_all(backend):
    logs = backend.proc_mesh(gpus=3).spawn("logs", Log)
    pair = logs.slice(gpus=slice(1, 3))
    futures = [pair.add.choose(n) for n in range(100)]
    assert [future.get() for future in futures] == list(range(100))
    outside, first, second = logs.read.call().get().values()
    assert outside == []
    assert sorted(first + second) == list(range(100))
    assert min(len(first), len(second)) >= 15


def test_stream_is_in_arrival_order_with_errors_per_item(backend):
    gates = backend.proc_mesh(gpus=3).spawn("gates", Gate)
    futures, values = list(gates.wait.stream()), gates.wait.stream()
    assert [isinstance(future, Future) for future in futures] == [True] * 3
    open_in_turn(gates, {2: "first"})
    assert futures[0].get() == "first"
    open_in_turn(gates, {0: KeyError("second"), 1: "third"})
    assert isinstance(futures[1].exception(), ActorError)
    assert futures[2].get() == "third"

    async def consume():
        assert await anext(values) == "first"
        with pytest.raises(ActorError, match="second"):
            await anext(values)
        return [value async for value in values]

    assert asyncio.run(consume()) == ["third"]


def test_one_error_fails_a_call_while_other_ranks_are_busy(backend):
    gates = backend.proc_mesh(gpus=2).spawn("gates", Gate)
    pending = gates.wait.call()
    gates.slice(gpus=1).open.broadcast(KeyError("rank one"))
    with pytest.raises(ActorError, match="rank one"):
        pending.get()


def test_broadcast_returns_none_and_its_exception_kills(backend):
    probes = backend.proc_mesh(gpus=2).spawn("probes", Probe)
    assert probes.run.broadcast(lambda: 1 / current_rank().rank) is None
    with pytest.raises(SupervisionError, match="ZeroDivisionError"):
        probes.slice(gpus=0).echo.call_one(1).get()
    assert probes.slice(gpus=1).echo.call_one(1).get() == 1


def test_adverbs_send_at_once_and_refuse_at_the_call_site(backend):
    log = backend.proc_mesh(gpus=1).spawn("log", Log)
    for name in ADVERBS:
        adverb = getattr(log.add, name)
        adverb(entry=name)
        for args, kwargs in [((), {}), ((1, 2), {}), ((1,), {"entry": 1}), ((), {"other": 1})]:
            with pytest.raises(TypeError, match="add"):
                adverb(*args, **kwargs)
        with pytest.raises(TypeError, match="pickle"):
            adverb(threading.Lock())
    assert log.read.call_one().get() == list(ADVERBS)


def test_any_signature_binds(backend):
    class Flexible(Actor):
        @endpoint
        def take(self, first, /, second=2, *rest, port, **others):
            return first, second, rest, port, others

    take = backend.proc_mesh(gpus=1).spawn("flexible", Flexible).take
    names = {"first": 0, "self": 1, "args": 2, "kwargs": 3, "selection": 4}
    assert take.call_one(1, port=5, **names).get() == (1, 2, (), 5, names)
    assert take.call_one(1, 3, 4, port=None).get() == (1, 3, (4,), None, {})


def test_plain_methods_need_as_endpoint(backend):
    class Plain(Probe):
        def double(self, value):
            return 2 * value

        async def later(self):
            await asyncio.sleep(0)
            return "later"

        def by_port(self, port, value):
            port.send(value)

    plain = backend.proc_mesh(gpus=1).spawn("plain", Plain)
    with pytest.raises(TypeError, match="call"):
        plain.echo(1)
    with pytest.raises(RuntimeError, match="double"):
        plain.double(1)
    with pytest.raises(AttributeError, match="nonesuch"):
        plain.nonesuch.call()
    assert as_endpoint(plain.double).call(2).get().values() == [4]
    assert as_endpoint(plain.later).call_one().get() == "later"
    assert as_endpoint(plain.by_port, explicit_response_port=True).call_one(3).get() == 3
    for other in (plain.echo, len, Plain.double):
        with pytest.raises(ValueError):
            as_endpoint(other)


def test_actor_error_carries_the_original_and_its_chain(backend):
    class Loader(Log):
        @endpoint
        async def load(self):
            try:
                {}["weights"]
            except KeyError as error:
                raise OSError(2, "no checkpoint") from error

    loader = backend.proc_mesh(gpus=1).spawn("loader", Loader, "state")
    error = loader.load.call_one().exception()
    assert type(error) is ActorError
    assert error.message == "Actor call loader.load failed."
    assert (type(error.exception), error.exception.errno) == (FileNotFoundError, 2)
    for part in (error.message, "in load", "KeyError: 'weights'", "direct cause", "no checkpoint"):
        assert part in str(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
    assert loader.read.call_one().get() == ["state"]


def test_errors_that_look_like_control_flow_and_errors_through_two_actors(backend):
    def throw(error):
        raise error

    procs = backend.proc_mesh(gpus=1)
    outer, inner = procs.spawn("outer", Probe), procs.spawn("inner", Probe)
    for kind in (StopIteration, StopAsyncIteration, TimeoutError):
        with pytest.raises(ActorError) as caught:
            asyncio.run(outer.run.call_one(throw, kind("odd")))
        assert type(caught.value.exception) is kind
    error = outer.run.call_one(lambda: inner.run.call_one(lambda: 1 / 0).get()).exception()
    assert isinstance(error.exception.exception, ZeroDivisionError)
    assert "outer.run failed" in str(error) and "inner.run failed" in str(error)
    assert repr(outer.echo.call_one(KeyError("a value")).get()) == "KeyError('a value')"


def test_accumulator_folds_in_arrival_order_and_is_reusable(backend):
    procs = backend.proc_mesh(gpus=3)
    gates, probes = procs.spawn("gates", Gate), procs.spawn("probes", Probe)
    joined = Accumulator(gates.wait, ">", operator.add).accumulate()
    open_in_turn(gates, {1: "a", 2: "b", 0: "c"})
    assert joined.get() == ">abc"

    total = Accumulator(probes.echo, 100, operator.add)
    assert total.accumulate(1).get() == 103
    assert asyncio.run(total.accumulate(value=2)) == 106
    with pytest.raises(TypeError, match="unsupported operand"):
        total.accumulate("text").get()
    with pytest.raises(ActorError, match="ZeroDivisionError"):
        Accumulator(probes.run, 0, max).accumulate(lambda: 1 / current_rank().rank).get()
