"""An exception in one of our own handlers fails the node that raised it, and never the sender."""

import contextlib

import pytest

from monarch.actor import Actor, SupervisionError, endpoint, proc_mesh
from monarch.runtime import messages
from monarch.runtime.nodes import agent
from monarch.runtime.proc import context


def broken_handler(peer, message):
    raise KeyError("a planted bug")


class Member(Actor):
    @endpoint
    def plant_bug(self):
        context.running().proc.mailbox.on(messages.Resume, broken_handler)
        return context.running().proc.id

    @endpoint
    def trip(self, victim):
        mailbox = context.running().proc.mailbox
        with mailbox.lock:
            mailbox.send(victim, messages.Resume(mailbox.id, 0))

    @endpoint
    def ping(self):
        return "alive"


def error_of(call):
    """A simulation also raises the bug in whichever wait is driving it. A real node logs it."""
    for _ in range(1000):
        with contextlib.suppress(KeyError):
            if error := call().exception():
                return error


def test_a_proc_fails_with_the_cause_and_its_sender_lives(backend):
    members = backend.proc_mesh(gpus=2).spawn("members", Member)
    sender, victim = (members.slice(hosts=0, gpus=gpu) for gpu in range(2))
    sender.trip.broadcast(victim.plant_bug.call_one().get())
    error = error_of(victim.ping.call_one)
    assert isinstance(error, SupervisionError) and error.rank == 1
    assert "Monarch could not handle a message" in str(error) and "in broken_handler" in str(error)
    assert sender.ping.call_one().get() == "alive"
    assert members.replace_failed().get().ping.call().get().values() == ["alive"] * 2


def test_an_agent_takes_its_host_down_with_the_cause(sim, monkeypatch):
    bystander = proc_mesh(gpus=1).spawn("bystander", Member).get()
    members = proc_mesh(gpus=9).spawn("members", Member).get()
    monkeypatch.setattr(agent.HostAgent, "_relay", broken_handler)
    assert "a planted bug" in str(error_of(members.ping.call))
    assert bystander.ping.call_one().get() == "alive"


def test_the_controller_blames_itself(sim):
    members = proc_mesh(gpus=1).spawn("members", Member).get()
    controller = context.running().proc
    controller.mailbox.handlers[messages.REPLY] = broken_handler
    assert f"could not handle a message in {controller.id}" in str(error_of(members.ping.call))


def test_sending_without_the_lock_is_noticed(sim):
    mailbox = context.running().proc.mailbox
    with pytest.raises(AssertionError):
        mailbox.send(mailbox.host, messages.Resume(mailbox.id, 0))


def test_hosts_start_without_the_lock(backend, monkeypatch):
    backend.proc_mesh(gpus=1).get()
    proc = context.running().proc
    start_host, locked = proc.backend.start_host, []

    def spy(in_process):
        locked.append(proc.mailbox.is_locked())
        return start_host(in_process)

    monkeypatch.setattr(proc.backend, "start_host", spy)
    backend.proc_mesh(hosts=2, gpus=1).get()
    assert locked == [False, False]
