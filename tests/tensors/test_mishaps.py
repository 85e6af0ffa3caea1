"""Failures and interruptions that strike between the engine's steps."""

import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from runtime.test_interruptions import raise_once

import monarch
from monarch.actor import Actor, ActorError, SupervisionError, current_rank, endpoint, proc_mesh
from monarch.runtime.proc.calling import Calls
from monarch.runtime.transport import Mailbox
from monarch.tensor_engine import _actors
from monarch.tensor_engine._calls import fetch
from monarch.tensor_engine._rank import collectives
from monarch.tensor_engine._sending import client
from monarch.tensor_engine._sending.engine import Engine

from .support import like_first


class Reader(Actor):
    @endpoint
    def read(self, tensor):
        return tensor.tolist()

    @endpoint
    def pid(self):
        return os.getpid()

    @endpoint
    def ask(self, tensor, other):
        time.sleep(0.05)
        return other.slice(**current_rank()).pid.call_one().get()


@monarch.remote(propagate=lambda x, *_: x.clone())
def late(x, seconds, failing_rank):
    time.sleep(seconds)
    if current_rank().rank == failing_rank:
        raise ValueError("on one rank")
    return x.clone()


def test_a_lost_engine_does_not_hold_up_the_actors_that_survive(simulation, procs):
    readers = procs.spawn("readers", Reader)
    pids, survivor = readers.pid.call().get().values(), readers.slice(hosts=0, gpus=0)
    with procs.activate():
        reply = readers.read.call(late(torch.ones(1), 60, None))
    simulation.sleep(1)
    os.kill(pids[1], signal.SIGKILL)
    with pytest.raises((SupervisionError, ActorError)):
        reply.get()
    assert survivor.pid.call_one().get(timeout=10) == pids[0]


def test_a_call_with_an_exited_engines_tensor_is_not_sent(mesh, spawn):
    readers, x = spawn(Reader), torch.ones(1)
    mesh.exit()
    with pytest.raises(RuntimeError, match="has exited"):
        readers.read.call(x)
    assert len(readers.pid.call().get()) == 4


def test_a_call_that_waits_for_its_tensors_holds_up_no_other_sender(mesh, spawn):
    first, second, x = spawn(Reader), spawn(Reader), torch.ones(1)
    asked, read = first.ask.call(x, second), second.read.call(x)
    assert asked.get().values() == second.pid.call().get().values()
    assert read.get().values() == [[1.0]] * 4


def test_a_healthy_actor_does_not_report_success_on_a_failed_sum(mesh, spawn):
    total = late(torch.ones(1), 0, 1).reduce("gpus")
    with pytest.raises(monarch.RemoteException, match="on one rank"):
        spawn(Reader).slice(hosts=0, gpus=0).read.call_one(total).get()


def test_a_failure_reaches_a_borrower_through_a_rank_that_sent_nothing(mesh):
    side, host = monarch.Stream("side"), mesh.slice(hosts=0)
    with side.activate(), host.activate():
        x = late(torch.ones(2), 0.2, 1).slice_mesh(gpus=0).to_mesh(mesh.slice(hosts=1))
    borrowed, borrow = monarch.get_active_stream().borrow(x)
    with borrow, pytest.raises(monarch.RemoteException, match="on one rank"):
        monarch.inspect(borrowed)


@pytest.mark.parametrize("was_sent", [False, True])
def test_ctrl_c_while_a_batch_is_sent_loses_and_doubles_nothing(simulation, mesh, was_sent):
    def interrupted(*args, send=client.RankClient._send):
        if was_sent:
            send(*args)
        raise KeyboardInterrupt

    x, begun = torch.zeros(100), 0
    with (
        mock.patch.object(client.RankClient, "_send", interrupted),
        pytest.raises(KeyboardInterrupt),
    ):
        while begun := begun + 1:
            x.add_(1)
    assert monarch.inspect(x).tolist() == [begun] * 100


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(
    "place",
    [(Calls, "invoke"), (Mailbox, "send"), (_actors, "issue"), (Engine, "flush")],
    ids=lambda place: place[1],
)
@pytest.mark.parametrize("adverb", ["call", "broadcast"])
def test_ctrl_c_while_tensors_go_to_actors_strands_nothing(
    simulation, mesh, spawn, monkeypatch, place, after, adverb
):
    readers, x = spawn(Reader), torch.ones(1)
    assert readers.read.call(x).get().values() == [[1.0]] * 4
    monkeypatch.setattr(fetch, "input_guard", lambda *_: None)  # so that the call is sent first
    raise_once(monkeypatch, *place, KeyboardInterrupt(), after)
    with pytest.raises(KeyboardInterrupt):
        getattr(readers.read, adverb)(x)
    assert readers.read.call(x + 1).get().values() == [[2.0]] * 4


def test_ctrl_c_while_tensors_go_to_a_spawn_leaves_no_actor(simulation, procs, mesh, monkeypatch):
    class Holder(Actor):
        def __init__(self, tensor):
            raise AssertionError("it must not start")

    x = torch.ones(1)
    raise_once(monkeypatch, _actors, "issue", KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        procs.spawn("holders", Holder, x)
    simulation.sleep(1)
    assert procs.spawn("readers", Reader).read.call(x).get().values() == [[1.0]] * 4


def _total(x, group):
    x = x.clone()
    dist.all_reduce(x, group=group)
    return x


total = monarch.remote(_total, propagate=like_first)
WAITS = {
    "reduce": lambda x, group: monarch.inspect(x.reduce("gpus")),
    "to_mesh": lambda x, group: monarch.inspect(x.slice_mesh(gpus=1).to_mesh(x.mesh)),
    "fetch": lambda x, group: monarch.inspect(total(x, group)),
    "call": lambda x, group: monarch.remote(_total).call(x, group).get(),
    "stream": lambda x, group: next(iter(monarch.remote(_total).stream(x, group))).get(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_death_is_a_device_exception_even_if_a_peer_notices_it_first(
    simulation, monkeypatch, wait
):
    def late_news(mailbox, id, cause, mark_gone=Mailbox.mark_gone):
        mailbox.call_later(5, lambda: mark_gone(mailbox, id, cause))

    with proc_mesh(gpus=2).activate() as mesh:
        x, group = mesh.rank("gpus"), mesh.process_group("gpus")
        WAITS[wait](x, group)
        monkeypatch.setattr(Mailbox, "mark_gone", late_news)
        monarch.remote(lambda x: x.item() and os._exit(7), propagate="inspect")(x)
        with pytest.raises(monarch.DeviceException, match="code 7"):
            WAITS[wait](x, group)


def test_any_thread_of_a_remote_function_knows_its_rank(mesh):
    def ask(group):
        found = []
        thread = threading.Thread(target=lambda: found.append(dist.get_rank(group)))
        thread.start()  # as autograd's is, for a backward on the GPU
        thread.join()
        return found

    assert monarch.remote(ask).call(mesh.process_group("gpus")).get().values() == [[0], [1]] * 2


def test_a_rank_that_cannot_join_a_reduction_ends_the_engine(simulation, procs):
    def flat(stream, layout, allocate=collectives._flat):
        if stream.rank.number == 1:
            raise torch.OutOfMemoryError("no room")
        return allocate(stream, layout)

    with mock.patch.object(collectives, "_flat", flat), procs.activate():
        total = torch.ones(20).reduce("gpus")
        with pytest.raises(monarch.DeviceException, match="no room"):
            monarch.inspect(total)


def test_an_old_handle_does_not_displace_the_engine_of_its_replacement(simulation, procs):
    procs.get()
    simulation.kill(procs.slice(hosts=0, gpus=1))
    simulation.sleep(0.5)
    new = procs.replace_failed().get()
    mesh = monarch.spawn_tensor_engine(new)
    assert monarch.spawn_tensor_engine(procs) != mesh
    assert monarch.spawn_tensor_engine(new) == mesh


def test_an_error_in_a_users_collective_is_its_own(mesh):
    def gather_too_few(x, group):
        dist.all_gather([x.clone()], x, group=group)

    reply = monarch.remote(gather_too_few).call(torch.ones(2), mesh.process_group("gpus"))
    assert "world group map" not in str(reply.exception().exception)
