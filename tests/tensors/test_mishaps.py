"""Failures and interruptions that strike between the engine's steps."""

import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import monarch
from monarch.actor import Actor, ActorError, SupervisionError, current_rank, endpoint
from monarch.tensor_engine._rank import collectives
from monarch.tensor_engine._sending import client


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
