"""Channels, `send`, and endpoints that reply on a port."""

import asyncio
import threading

import pytest
from monarch.actor_mesh import ranked_port
from probes import Log, Probe

from monarch.actor import (
    Actor,
    ActorError,
    Channel,
    Port,
    PortReceiver,
    SupervisionError,
    current_rank,
    endpoint,
    port,
    send,
)


def take(receiver, count):
    return [receiver.recv().get() for _ in range(count)]


def test_a_port_travels_and_keeps_each_senders_order(backend):
    probes = backend.proc_mesh(gpus=2).spawn("probes", Probe)
    sender, receiver = Channel[tuple].open()
    assert isinstance(sender, Port) and isinstance(receiver, PortReceiver)

    def count_up():
        for n in range(30):
            sender.send((current_rank().rank, n, bytes(300_000 if n % 7 == 0 else 0)))

    probes.run.broadcast(count_up)
    received = take(receiver, 60)
    for rank in range(2):
        assert [n for origin, n, _ in received if origin == rank] == list(range(30))


def test_recv_claims_a_message_only_when_waited_on(isolated_backend):
    sender, receiver = Channel.open()
    ignored, expired, cancelled = receiver.recv(), receiver.recv(), receiver.recv()
    with pytest.raises(TimeoutError):
        expired.get(0.01)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(cancelled, 0.01))
    for n in range(4):
        sender.send(n)
    assert [f.get() for f in (receiver.recv(), cancelled, expired, ignored)] == [0, 1, 2, 3]
    assert cancelled.get() == 1

    async def compete():
        waiters = [asyncio.create_task(receiver.recv()) for _ in range(3)]
        await asyncio.sleep(0)
        for letter in "abc":
            sender.send(letter)
        return await asyncio.gather(*waiters)

    assert sorted(asyncio.run(compete())) == ["a", "b", "c"]


def test_forms_of_send_and_exceptions_arrive_unwrapped(isolated_backend):
    sender, receiver = Channel.open()
    value = ["exception", "as data"]
    sender.send(value)
    value.clear()
    sender.send("result", None)
    sender.send(("result", 1))
    sender.exception(KeyError("new"))
    sender.send("exception", OSError("old"))
    with pytest.raises(TypeError):
        sender.send("other", 1)
    sender.send("after")
    assert take(receiver, 3) == [["exception", "as data"], None, ("result", 1)]
    with pytest.raises(KeyError, match="new"):
        receiver.recv().get()
    with pytest.raises(OSError, match="old"):
        receiver.recv().get()
    assert receiver.recv().get() == "after"


def test_a_once_port_is_used_once(isolated_backend):
    sender, receiver = Channel.open(once=True)
    with pytest.raises(TypeError):
        sender.send(threading.Lock())
    sender.send(1)
    with pytest.raises(RuntimeError):
        sender.send(2)
    assert receiver.recv().get() == 1
    with pytest.raises(ValueError):
        receiver.recv().get(1)


def test_a_second_recv_made_early_on_a_once_port_fails_too(isolated_backend):
    sender, receiver = Channel.open(once=True)
    with pytest.raises(ValueError):
        first, second = receiver.recv(), receiver.recv()
        sender.send(1)
        assert first.get() == 1
        second.get(1)


def test_send_directs_replies_to_a_port(backend):
    procs = backend.proc_mesh(gpus=3)
    logs, probes = procs.spawn("logs", Log), procs.spawn("probes", Probe)
    sender, receiver = port(logs.add)
    assert send(logs.add, ("all",), {}, sender) is None
    send(logs.add, (), {"entry": "unanswered"})
    send(logs.add, ("third",), {}, port=sender, selection=2)
    assert sorted(take(receiver, 4)) == ["all", "all", "all", "third"]
    common = ["all", "unanswered"]
    assert logs.read.call().get().values() == [common, common, [*common, "third"]]
    send(logs.add, ("chosen",), {}, sender, "choose")
    assert receiver.recv().get() == "chosen"
    assert sum("chosen" in log for log in logs.read.call().get().values()) == 1
    with pytest.raises(TypeError):
        send(logs.add, (), {}, sender)

    send(probes.run, (lambda: 1 / 0,), {}, sender, 0)
    with pytest.raises(ActorError, match="ZeroDivisionError"):
        receiver.recv().get()

    plain_sender, plain = Channel.open()
    pairs = [Channel.open_ranked(), ranked_port(probes.run), (plain_sender, plain.ranked())]
    for sender, receiver in pairs:
        send(probes.slice(gpus=slice(1, 3)).run, (lambda: current_rank().rank * 10,), {}, sender)
        assert sorted(take(receiver, 2)) == [(0, 0), (1, 10)]


def test_replies_can_go_to_a_third_party(backend):
    probes = backend.proc_mesh(gpus=2).spawn("probes", Probe)
    worker, listener = probes.slice(gpus=0), probes.slice(gpus=1)

    def listen(self):
        sender, self.receiver = Channel.open()
        return sender

    send(worker.echo, ("hello",), {}, listener.on_self.call_one(listen).get())
    assert listener.on_self.call_one(lambda self: self.receiver.recv().get()).get() == "hello"


def test_explicit_response_ports(backend):
    class Deferring(Actor):
        @endpoint(explicit_response_port=True)
        def ask(self, port, question):
            self.pending = port, question
            return threading.Lock()  # dropped, so never pickled

        @endpoint
        def answer(self):
            port, question = self.pending
            port.send(f"{question} {current_rank().rank}")

        @endpoint(explicit_response_port=True)
        async def delegate(self, port, helper):
            helper.run.broadcast(lambda: port.send("from the helper"))

        @endpoint(explicit_response_port=True)
        def refuse(self, port):
            port.exception(KeyError("refused"))

        @endpoint(explicit_response_port=True)
        def escape(self, port):
            raise KeyError("escaped")

    procs = backend.proc_mesh(gpus=2)
    actors = procs.spawn("deferring", Deferring)
    helper, one = procs.spawn("helper", Probe).slice(gpus=1), actors.slice(gpus=0)
    asked = actors.ask.call("rank")
    with pytest.raises(TimeoutError):
        asked.get(0.01)
    actors.answer.broadcast()
    assert asked.get().values() == ["rank 0", "rank 1"]
    actors.ask.broadcast("nobody listens")
    assert actors.answer.call().get().values() == [None, None]
    with pytest.raises(TypeError):
        actors.ask.call()
    assert one.delegate.call_one(helper).get() == "from the helper"
    with pytest.raises(KeyError, match="refused"):
        one.refuse.call_one().get()
    for future in (one.escape.call_one(), one.answer.call_one()):
        with pytest.raises(SupervisionError, match="escaped"):
            future.get()
